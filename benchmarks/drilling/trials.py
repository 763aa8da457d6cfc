"""Runs one drill under one contender, and notes what an outsider can see."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import harness

from trainmedic.process import procfs

from .turns import Cores

CAP_S = 60  # from the fault, or from the launcher's exit if there is none
RUN_LIMIT_S = 300
ALONE_S = 3  # how long after a provable fault a job keeps its turn
START_S = 15  # when a healthy job that has made no step gives up its turn


@dataclass(frozen=True)
class Drill:
    name: str
    folder: Path
    facts: dict  # its entry in drills.json
    rank: int
    step: int
    pause_s: float
    give_up_s: float | None = None  # if not CAP_S
    uses_nccl: bool = False

    @property
    def script(self):
        return str(self.folder / f"{self.name}.py")

    @property
    def kind(self):
        if self.facts["healthy"]:
            return "healthy"
        return "provable" if self.facts["provable"] else "unprovable"


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if the launcher was still running at the cap
    faulted: bool
    freed_s: float | None  # from the fault until no process of the job is left; None if that was not within the cap
    survivors: int  # processes that outlived the launcher and the cap
    load: float  # the load average at the end
    alone: bool  # whether no other job was starting up at any time after the fault
    cap_s: float
    ranks_ended_s: float | None  # from the fault; a launcher may stay for seconds after that


def saved_outcome(folder):
    try:
        return Outcome(**json.loads((folder / "outcome.json").read_text()))
    except FileNotFoundError:
        return None


def run(drill, contender, folder, turn=None):
    """None if the runs were stopped first. Only a whole run leaves an outcome in its folder."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # Not in the folder: ft_launcher puts sockets there, whose paths must be short.
    with tempfile.TemporaryDirectory() as temporary:
        outcome = _execute(drill, contender, folder, temporary, turn or Cores().take(1))
    if outcome:
        (partial := folder / "outcome.tmp").write_text(json.dumps(asdict(outcome)))
        partial.replace(folder / "outcome.json")
    return outcome


def _execute(drill, contender, folder, temporary, turn):
    lab = harness.Lab(folder)
    lab.environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or a tool would be compiled at each start
    environment = lab.environment | {
        "PATH": os.environ["PATH"],
        "TMPDIR": temporary,
        "DRILL_DIR": str(folder),
        "DRILL_RANK": str(drill.rank),
        "DRILL_STEP": str(drill.step),
        "DRILL_PAUSE": str(drill.pause_s),
        **drill.facts.get("env", {}),
    }
    with open(folder / "output.txt", "wb") as output:
        launcher = subprocess.Popen(
            contender.command(drill, folder),
            env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
    try:
        return _watch(drill, launcher, lab, turn)
    finally:
        lab.close()
        launcher.wait()


def _watch(drill, launcher, lab, turn):
    stamp, started, cap_s = lab.folder / "fault_time", time.time(), drill.give_up_s or CAP_S
    give_up, exited, alone, ranks, ranks_ended_s = started + RUN_LIMIT_S, None, True, None, None
    while not turn.cores.stopped.is_set():
        status, now = launcher.poll(), time.time()
        fault_time = stamp.stat().st_mtime if stamp.exists() else None
        left = None if status is None else lab.survivors()
        exited = exited or (now if left else None)
        if fault_time or left:
            give_up = min(give_up, (fault_time or now) + cap_s)
        if fault_time:
            alone = alone and not turn.cores.held_by_others(turn)
            ranks = _ranks_of(launcher) if ranks is None else ranks
            ranks_ended_s = ranks_ended_s or (None if any(map(_has_rank, ranks)) else now - fault_time)
        if left == set() or now > give_up:
            freed_s = now - fault_time if fault_time and left == set() else None
            load = os.getloadavg()[0]
            return Outcome(status, bool(fault_time), freed_s, len(left or ()), load, alone, cap_s, ranks_ended_s)
        if _only_waits(drill, lab.folder, now - started, fault_time and now - fault_time):
            turn.end()
        time.sleep(_pause_s(drill, exited and now - exited))
    return None


def _ranks_of(launcher):
    family = procfs.descendants([launcher.pid], procfs.pids())
    return [one.pid for one in family if _has_rank(one.pid) and not _has_rank(one.parent)]


def _has_rank(pid):
    """Whether it lives and has a rank. A process whose main thread has exited shows that through another."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                if environment := Path(f"/proc/{pid}/task/{thread}/environ").read_bytes():
                    return b"\0LOCAL_RANK=" in b"\0" + environment
    return False


def _pause_s(drill, since_exit_s):
    """Long if nothing is timed, or if processes stay behind: looking for them takes CPU time."""
    if since_exit_s and since_exit_s > ALONE_S:
        return 1
    return 0.2 if drill.kind == "healthy" else 0.025


def _only_waits(drill, folder, since_start_s, since_fault_s):
    if drill.kind != "healthy":
        return since_fault_s is not None and since_fault_s > (ALONE_S if drill.kind == "provable" else 0)
    outputs = [folder / "output.txt", *folder.glob("logs/job*.log")]
    return since_start_s > START_S or any(b" step 1" in output.read_bytes() for output in outputs)
