"""Sorts the job's processes for the clean-up.

`Roles` says which of them train, launch and help. From that, `find_detached` tells what the job
has detached on purpose, such as an upload or a daemon, from what is to be ended.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from trainmedic import debug, launchers
from trainmedic.evidence import Process
from trainmedic.iterables import distinct
from trainmedic.process import procfs
from trainmedic.process.procfs import Stat

if TYPE_CHECKING:  # the keeper needs this module, and not the rules
    from trainmedic.diagnose.rank_map import RankMap
    from trainmedic.supervise.job import Job

# A process with one of these is ended even if it has detached itself. PMIX_RANK alone is not taken
# as reason enough for that.
RANK_VARIABLES = tuple(name for name in launchers.RANK_VARIABLES if name != "PMIX_RANK")
GPU_DEVICES = frozenset(("/dev/nvidia-uvm", "/dev/kfd"))  # what CUDA and ROCm open to compute
SETTLE_S, STARTING_CPU_S = 1.0, 0.05
BUSY_WINDOW_S, BUSY_BYTES = 0.2, 2**12
_DETACHING_SIGNALS = (signal.SIGHUP, signal.SIGQUIT)  # nohup ignores one, a script's `&` the other


class Roles(Struct, frozen=True):
    """What is known of the job's processes. Those that have ended are as they were last seen."""

    session: int  # the one that the command was started in
    outputs: frozenset[str]  # the job's stdout and stderr, as /proc names them
    root: Stat | None = None
    mains: tuple[Stat, ...] = ()  # ranks, and whatever else trains
    launchers: tuple[Stat, ...] = ()
    data_workers: frozenset[int] = frozenset()
    helpers: frozenset[int] = frozenset()  # the descendants of mains
    children_of_ranks: frozenset[int] = frozenset()


def has_own_rank(variables: dict[str, str]) -> bool:
    """Return whether these variables give a rank that trainmedic itself was not given.

    Every process of a Slurm task inherits the task's rank, which so says nothing of it.
    """
    return any(
        variables[name] != os.environ.get(name) for name in RANK_VARIABLES if name in variables
    )


def is_torchrun(process: Process) -> bool:
    """Return whether a process is torch's elastic agent, and has loaded torch."""
    return bool(process.torch) and launchers.runs_launcher(
        process.command, launchers.Trait.ELASTIC_AGENT
    )


def find_roles(job: Job) -> Roles:
    """Return the roles of the job's processes by the evidence so far."""
    rank_map = job.rank_map()
    processes = job.evidence.processes.values()
    ranks = {process.pid for process in processes if _is_rank(process, rank_map)}
    mains = _find_mains(job, rank_map, ranks)
    ancestors = [ancestor for main in mains.values() for ancestor in rank_map.ancestors(main)]
    torchruns = filter(is_torchrun, processes)  # one may have no ranks just now
    launcher_pids = distinct(process.pid for process in (*ancestors, *torchruns))
    live = [entry.process for entry in job.tree.live.values()]
    # The descendants of a shell script are not its helpers, even if it is all that we know of.
    with_helpers = ranks | {pid for pid, main in mains.items() if main.is_python}
    return Roles(
        session=os.getsid(0),
        outputs=job.output.names,
        root=job.tree.last_stat(job.evidence.root or 0),
        mains=_last_stats(job, mains),
        launchers=_last_stats(job, (pid for pid in launcher_pids if pid not in mains)),
        data_workers=frozenset(process.pid for process in live if process.data_worker),
        helpers=_find_descendants(live, rank_map, with_helpers),
        children_of_ranks=_find_children(live, rank_map, ranks),
    )


def _find_mains(job: Job, rank_map: RankMap, ranks: set[int]) -> dict[int, Process]:
    """Return, by pid, the ranks and whatever else trains or seems to."""
    known = [
        process
        for process in job.evidence.processes.values()
        if process.pid in ranks or (process.progressed and not process.data_worker)
    ]
    likely = [main for main in rank_map.mains if not _is_detached_script(main, job)]
    return {process.pid: process for process in (*known, *likely)}


def _find_descendants(live: list[Process], rank_map: RankMap, pids: set[int]) -> frozenset[int]:
    return frozenset(
        process.pid
        for process in live
        if any(ancestor.pid in pids for ancestor in rank_map.ancestors(process))
    )


def _find_children(live: list[Process], rank_map: RankMap, pids: set[int]) -> frozenset[int]:
    parents = {process.pid: rank_map.parent(process) for process in live}
    return frozenset(pid for pid, parent in parents.items() if parent and parent.pid in pids)


def _last_stats(job: Job, pids: Iterable[int]) -> tuple[Stat, ...]:
    return tuple(filter(None, map(job.tree.last_stat, pids)))


def _is_rank(process: Process, rank_map: RankMap) -> bool:
    if process.membership:
        return True
    is_numbered = rank_map.owner(process) is process and rank_map.rank(process) is not None
    return is_numbered and has_own_rank(process.environment)


def _is_detached_script(main: Process, job: Job) -> bool:
    """Return whether a supposed main process is only something like an upload.

    Where nothing is seen to train, the rank map takes a script's latest Python for the main one.
    """
    entry = job.tree.live.get(main.pid)
    if entry is None or main.torch or main.other_framework or main.pid == job.evidence.root:
        return False
    has_own_session = entry.stat.session != os.getsid(0)
    return has_own_session and has_let_go_of_output(main.pid, job.output.names)


def is_starting(process: Stat) -> bool:
    """Return whether a process may be on its way from a shell's fork to `setsid` or `nohup`."""
    is_young = time.monotonic() - process.started < 2 * SETTLE_S
    return is_young and process.state in "RD" and process.cpu_s < STARTING_CPU_S


def find_detached(
    processes: Sequence[Stat], roles: Roles, earlier: Collection[int] = ()
) -> set[int]:
    """Return the pids of those of the job's live processes to leave alone.

    `earlier` is the result of the last call. This may take BUSY_WINDOW_S.
    """
    spared = _DetachedSearch(processes, roles, ()).run(earlier)
    on_gpus = [process for process in processes if process.pid in spared and _uses_gpu(process.pid)]
    if on_gpus:
        spared = _DetachedSearch(processes, roles, on_gpus).run(earlier)
    if new := spared.difference(earlier):
        debug.log("leaving pids %s alone, as the job has detached them", sorted(new))
    return spared


def has_let_go_of_output(pid: int, outputs: Collection[str]) -> bool:
    """Return whether a process has redirected both its stdout and its stderr from the job's."""
    return not any(
        procfs.link(f"/proc/{procfs.readable_id(pid)}/fd/{fd}") in outputs for fd in (1, 2)
    )


def _uses_gpu(pid: int) -> bool:
    return not GPU_DEVICES.isdisjoint(procfs.files(procfs.readable_id(pid)).values())


class _DetachedSearch:
    """One search for detached processes.

    The core of the job is never detached: its command, ranks, launchers and data workers, those
    `on_gpus`, and their ancestors.
    """

    def __init__(self, processes: Sequence[Stat], roles: Roles, on_gpus: Sequence[Stat]) -> None:
        self._processes = {process.pid: process for process in processes}
        self._roles = roles
        known = filter(None, (roles.root, *roles.mains, *roles.launchers, *on_gpus))
        core = [member for process in known for member in self._lineage(self._latest(process))]
        core_pids = {process.pid for process in core}
        self._core = core_pids | roles.data_workers
        self._sessions = core_pids | {roles.session, *(process.session for process in core)}
        # An ignored signal is inherited, and then says nothing of a child's purpose.
        parents = list(filter(None, (*core, procfs.stat(os.getpid()))))
        self._inherited = {
            number for number in _DETACHING_SIGNALS for parent in parents if parent.ignores(number)
        }

    def run(self, earlier: Collection[int]) -> set[int]:
        """Return the pids of the detached processes and of their descendants."""
        candidates = [process for pid, process in self._processes.items() if pid not in self._core]
        kept = {process.pid for process in candidates if process.pid in earlier}
        new = [
            process
            for process in candidates
            if process.pid not in kept and self._looks_detached(process)
        ]
        idle_services = _find_idle(list(filter(self._may_be_service, new)))
        roots = kept | ({process.pid for process in new} - idle_services)
        return {
            process.pid
            for process in candidates
            if any(ancestor.pid in roots for ancestor in self._lineage(process))
        }

    def _latest(self, process: Stat) -> Stat:
        now = self._processes.get(process.pid)
        return now if now and now.identity == process.identity else process

    def _lineage(self, process: Stat) -> list[Stat]:
        """Return the process and its live ancestors."""
        lineage = [process]
        while (parent := self._processes.get(lineage[-1].parent)) and parent not in lineage:
            lineage.append(parent)
        return lineage

    def _looks_detached(self, process: Stat) -> bool:
        return process.session not in self._sessions or self._is_under_nohup(process)

    def _chose_to_ignore(self, process: Stat, number: int) -> bool:
        return process.ignores(number) and number not in self._inherited

    def _is_under_nohup(self, process: Stat) -> bool:
        if self._chose_to_ignore(process, signal.SIGHUP) and not process.ignores(signal.SIGTERM):
            return True
        # nohup leaves no trace if the whole job runs under it, or if the program sets a handler, as
        # rsync does. Then it is assumed of a background command with outputs of its own.
        is_in_background = process.ignores(signal.SIGQUIT)
        survives_hangup = process.ignores(signal.SIGHUP) or process.catches(signal.SIGHUP)
        if not (is_in_background and survives_hangup) or process.pid in self._roles.helpers:
            return False
        return has_let_go_of_output(process.pid, self._roles.outputs)

    def _may_be_service(self, process: Stat) -> bool:
        """Return whether it may be a rank's helper that has a session only to be spared Ctrl-C.

        Libraries start such helpers, and count on the rank to end them.
        """
        if process.pid not in self._roles.children_of_ranks:
            return False
        if any(self._chose_to_ignore(process, number) for number in _DETACHING_SIGNALS):
            return False
        has_children = any(child.parent == process.pid for child in self._processes.values())
        return not has_children and not has_let_go_of_output(process.pid, self._roles.outputs)


def _find_idle(processes: Sequence[Stat]) -> set[int]:
    """Return the pids of those that neither compute nor do I/O within BUSY_WINDOW_S."""
    if not processes:
        return set()
    io_before = {process: sum(procfs.io(process.pid)) for process in processes}
    time.sleep(BUSY_WINDOW_S)
    return {process.pid for process in processes if not _has_worked(process, io_before[process])}


def _has_worked(before: Stat, io_bytes_before: int) -> bool:
    now = procfs.stat(before.pid)
    has_computed = now is not None and now.cpu_s - before.cpu_s > 1.5 / os.sysconf("SC_CLK_TCK")
    return has_computed or sum(procfs.io(before.pid)) - io_bytes_before > BUSY_BYTES
