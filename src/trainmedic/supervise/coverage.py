"""Tells the user what is watched, what cannot be seen, and what would let it be seen.

A backend's recorder may be unreadable, a container may keep the probe out, and a launcher may start
the ranks on other hosts.
"""

import asyncio
import os
import shlex
import shutil
import time
from collections.abc import Sequence

from msgspec import Struct

from trainmedic import debug, launchers
from trainmedic.collect.deadline import within
from trainmedic.collect.snapshots import ANSWER_DEADLINE_S
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Group, Process
from trainmedic.process import procfs
from trainmedic.report import terminal
from trainmedic.report.wording import coverage
from trainmedic.supervise.environment import (
    BOOT,
    LINK,
    PACKAGE,
    probe_obstacle,
    python_path_with_probe,
)
from trainmedic.supervise.job import Job

ASK_EVERY_S = 1.0
MAX_TRIES = 5  # after the first step, for an answer to go into the line

CONTAINER_DEADLINE_S = 1.0
MAX_CHECKED_PROCESSES = 64
DOCKER = (
    "Docker's daemon runs the container, so only its output can be watched from here. "
    "Put `trainmedic run --` inside the container, before the training command"
)
OWN_NETWORK = (
    "it has a network of its own, from which the probe cannot reach trainmedic. "
    "Let it share the host's"
)

RAY_ELSEWHERE = (
    "the ranks are out of sight, as a Ray cluster that was started elsewhere runs them. "
    "To watch them, start each of its nodes as: "
    "trainmedic run --nodes N --dir SHARED -- ray start --block OPTIONS"
)

_HOST_OPTIONS = (
    *("-H", "-host", "--host", "-hosts"),
    *("-hostfile", "--hostfile", "-machinefile", "--machinefile"),
)
# Their value is a word of its own that may well be a program's name, or a file.
_OPTIONS_WITH_NAMES = (
    *("-J", "--job-name", "-p", "--partition", "-A", "--account", "-q", "--qos"),
    *("-w", "--nodelist", "-x", "-C", "--constraint", "--comment", "--reservation"),
    *("-o", "--output", "-e", "--error", "-i", "--input"),
    *("--prolog", "--epilog", "--task-prolog", "--task-epilog", "--container", "--container-image"),
    *_HOST_OPTIONS,
)


class CoverageNotice:
    """Prints one line on what is watched, and one for each backend that cannot be read."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._groups: list[Group] = []  # by the latest answers
        self._has_announced = False
        self._tries = 0
        self._warned_backends: set[str] = set()
        self._asked_at = 0.0
        self._progress_when_asked = 0.0
        self._has_checked_ray = False

    async def check(self, rank_map: RankMap) -> None:
        """Read the recorders until they show a collective, and once more at the first step."""
        await self._check_ray()
        ranks = list(filter(_is_in_process_group, rank_map.mains))
        has_stepped = any(map(_has_stepped, rank_map.mains))
        if ranks and not self._has_announced and (has_stepped or self._may_learn_more()):
            await self._ask(ranks)
            if has_stepped:
                self._tries += 1
        if has_stepped and (self._groups or not ranks or self._tries >= MAX_TRIES):
            self._announce()
        self._warn_of_gaps()

    def finish(self, rank_map: RankMap) -> None:
        """Print what is known of a job that has ended before it could be asked."""
        if any(map(_has_stepped, rank_map.mains)):
            self._announce()
        self._warn_of_gaps()

    async def _check_ray(self) -> None:
        """Say so if the job has connected to a Ray cluster of which it has started no node."""
        processes = self._job.evidence.processes
        if self._has_checked_ray or not any(process.uses_ray for process in processes.values()):
            return
        self._has_checked_ray = True
        await self._job.catch_up()
        if not any(entry.stat.name == "raylet" for entry in self._job.tree.live.values()):
            self._job.writer.note_gap(f"steps and collectives: {RAY_ELSEWHERE}")
            self._tell(RAY_ELSEWHERE)

    def _may_learn_more(self) -> bool:
        # A count of one may be of a collective that is not recorded yet.
        is_settled = any(
            group.unread or max(group.issued.values(), default=0) > 1 for group in self._groups
        )
        has_moved = self._job.probes.progress.latest != self._progress_when_asked
        return not is_settled and has_moved and time.monotonic() > self._asked_at + ASK_EVERY_S

    async def _ask(self, ranks: list[Process]) -> None:
        probes = self._job.probes
        self._asked_at = time.monotonic()
        self._progress_when_asked = probes.progress.latest or 0.0
        answers = await asyncio.gather(
            *(probes.ask(rank.pid, "collectives", ANSWER_DEADLINE_S) for rank in ranks)
        )
        recorded = [answer.collectives for answer in answers if answer and answer.collectives]
        self._groups = [group for collectives in recorded for group in collectives.groups]

    def _known_groups(self) -> list[Group]:
        return [*self._groups, *coverage.known_groups(self._job.evidence)]

    def _announce(self) -> None:
        if not self._has_announced:
            self._has_announced = True
            worlds = self._job.rank_map().worlds  # the ranks may have joined since the last scan
            ranks = sum(world.size or len(world.ranks) for world in worlds if world.joined)
            self._tell(coverage.describe_coverage(ranks, self._known_groups()))

    def _warn_of_gaps(self) -> None:
        for unread in (unread for group in self._known_groups() for unread in group.unread):
            if unread.backend not in self._warned_backends:
                self._warned_backends.add(unread.backend)
                gap = coverage.describe_gap(unread)
                self._job.writer.note_gap(gap)
                self._tell(
                    f"cannot see {gap}. No deadlock in them can be proven, and no rank named"
                )

    def _tell(self, text: str) -> None:
        if self._job.options.placement.speaks_for_all:
            self._job.console.tell(text)


def _is_in_process_group(main: Process) -> bool:
    has_joined = main.membership is not None and main.membership.state == "joined"
    return has_joined and not (main.ending or main.farewell)


def _has_stepped(main: Process) -> bool:
    """Return whether a step is over. With no optimizer, a second backward or replay shows it."""
    counters = main.counters
    return counters.steps > 0 or counters.backwards > 1 or counters.replays > 1


class _Sandbox(Struct, frozen=True):
    """How a kind of container is told to mount a folder and to set a variable."""

    name: str
    bind: str
    set_variable: str


_APPTAINER = _Sandbox("`apptainer exec` or `singularity exec`", "--bind {0}", "--env {0}={1}")
_BWRAP = _Sandbox("bwrap, or the like to another sandbox", "--ro-bind {0} {0}", "--setenv {0} {1}")


def find_remedy(pid: int) -> str | None:
    """Return what keeps the probe out of a process in a container, and what would let it in.

    This takes the process's memory lock, so give it a deadline.
    """
    mounts, network = (procfs.link(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "net"))
    if not mounts or mounts == procfs.link("/proc/self/ns/mnt"):
        return None
    variables = procfs.environ(pid)
    sees_files = os.path.isdir(f"/proc/{pid}/root{BOOT}")
    if not procfs.read(f"/proc/{pid}/cmdline"):  # it is exiting, and so has shown nothing above
        return None
    if network != procfs.link("/proc/self/ns/net"):
        return OWN_NETWORK
    return _describe_missing_options(variables, sees_files)


def _describe_missing_options(variables: dict[str, str], sees_files: bool) -> str | None:
    is_apptainer = "APPTAINER_CONTAINER" in variables or "SINGULARITY_CONTAINER" in variables
    sandbox = _APPTAINER if is_apptainer else _BWRAP
    options = []
    if str(BOOT) not in variables.get("PYTHONPATH", "").split(os.pathsep):
        path = shlex.quote(python_path_with_probe(variables))
        options.append(sandbox.set_variable.format("PYTHONPATH", path))
    where = ""
    if LINK not in variables:
        options.append(sandbox.set_variable.format(LINK, f'"${LINK}"'))
        where = " (trainmedic sets that variable, so this goes in a script or under `sh -c`)"
    reason = "its environment is cleaned" if options else "it cannot see the probe's files"
    if not sees_files:
        options.insert(0, sandbox.bind.format(shlex.quote(str(PACKAGE))))
    if not options:
        return None
    return f"{reason}. To let the probe in, add to {sandbox.name}{where}: {' '.join(options)}"


class ContainerCheck:
    """Checks the job's processes until the probe is in what trains, and warns at most once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._checked: set[tuple[int, tuple[str, ...]]] = set()  # pids, with their commands
        self._is_done = not job.options.wants_probe

    async def check(self) -> None:
        """Check the processes that are new since the last call."""
        processes = self._job.evidence.processes.values()
        if self._is_done or any(process.torch or process.other_framework for process in processes):
            self._is_done = True
        elif warning := await self._find_warning():
            self._is_done = True
            self._job.writer.note_gap(f"steps and collectives. {warning}")
            self._job.output.write_message(f"trainmedic: {terminal.plain(warning)}\n")

    async def _find_warning(self) -> str | None:
        for pid, entry in list(self._job.tree.live.items()):
            command = entry.process.command
            has_probe = bool(entry.process.python)
            if has_probe or (pid, command) in self._checked:
                continue
            if entry.stat.name == "docker" and {"run", "exec"} & set(command[1:3]):
                return DOCKER
            if entry.process.is_python and len(self._checked) < MAX_CHECKED_PROCESSES:
                self._checked.add((pid, command))
                remedy = await _find_remedy_in_time(pid)
                if remedy and not probe_obstacle():
                    return f"Python runs in a container, and is watched from outside only: {remedy}"
        return None


async def _find_remedy_in_time(pid: int) -> str | None:
    with debug.ignoring(TimeoutError):
        return await within(CONTAINER_DEADLINE_S, lambda: find_remedy(pid))
    return None


def describe_misplacement(command: Sequence[str]) -> str | None:
    """Return advice, without a full stop, if trainmedic belongs inside this command."""
    program = os.path.basename(command[0])
    if program == "sbatch":
        return "sbatch only submits the job. In its script, write: srun trainmedic run -- COMMAND"
    if program == "ray" and (advice := _describe_ray_misplacement(command)):
        return advice
    names_hosts = any(word.partition("=")[0] in _HOST_OPTIONS for word in command)
    uses_hosts = names_hosts and launchers.is_launcher(program, launchers.Trait.TAKES_HOSTS)
    if not (program == "srun" or uses_hosts):
        return None
    start = _find_inner_command(command)
    options, inner = command[1:start], command[start:]
    if "trainmedic" in map(os.path.basename, inner):
        return None
    corrected = shlex.join([program, *options, "trainmedic", "run", "--", *(inner or ["COMMAND"])])
    return (
        f"{program} starts the ranks where they cannot be seen from here. "
        f"Put trainmedic inside it: {corrected}"
    )


def _describe_ray_misplacement(command: Sequence[str]) -> str | None:
    if tuple(command[1:3]) == ("job", "submit") or {"submit", "exec"} & set(command[1:2]):
        return RAY_ELSEWHERE
    if "start" in command[1:2] and "--block" not in command:
        return "`ray start` returns at once, and the watch ends with it. Add --block"
    return None


def _find_inner_command(command: Sequence[str]) -> int:
    """Return the index of the program that a launcher is to run, or else the command's length."""
    for index, word in enumerate(command[1:], 1):
        is_option = word.startswith("-") or command[index - 1] in _OPTIONS_WITH_NAMES
        if not is_option and (shutil.which(word) or "/" in word):
            return index
    return len(command)
