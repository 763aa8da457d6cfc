"""Runs one drill under one contender, and notes what an outsider can see."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import harness

CAP_S = 60  # from the fault, or from the launcher's exit if there is none
RUN_LIMIT_S = 300


@dataclass(frozen=True)
class Drill:
    name: str
    folder: Path
    facts: dict  # its entry in drills.json
    rank: int
    step: int
    pause_s: float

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
    load: float


def run(drill, contender, folder):
    """A folder that already holds an outcome is not run again."""
    saved = folder / "outcome.json"
    if not saved.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        saved.write_text(json.dumps(asdict(_execute(drill, contender, folder))))
    return Outcome(**json.loads(saved.read_text()))


def _execute(drill, contender, folder):
    lab = harness.Lab(folder)
    environment = lab.environment | {
        "PATH": os.environ["PATH"],
        "TMPDIR": str(folder),
        "PYTHONDONTWRITEBYTECODE": "1",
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
        return _watch(launcher, lab)
    finally:
        lab.close()
        launcher.wait()


def _watch(launcher, lab):
    stamp, give_up = lab.folder / "fault_time", time.time() + RUN_LIMIT_S
    while True:
        status, now = launcher.poll(), time.time()
        fault_time = stamp.stat().st_mtime if stamp.exists() else None
        left = None if status is None else lab.survivors()
        if fault_time or left:
            give_up = min(give_up, (fault_time or now) + CAP_S)
        if left == set() or now > give_up:
            freed_s = now - fault_time if fault_time and left == set() else None
            return Outcome(status, bool(fault_time), freed_s, len(left or ()), os.getloadavg()[0])
        time.sleep(0.25 if left else 0.05)
