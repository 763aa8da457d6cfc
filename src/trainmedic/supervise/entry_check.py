"""Finds a Python of the job that the probe has not got into, and says why and what would cure it.

Containers have their own check, in `coverage`.
"""

import functools
import os
import re
import subprocess
import time
from collections.abc import Sequence

from msgspec import Struct

from trainmedic import debug, launchers
from trainmedic.collect.deadline import within
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Counters, Process
from trainmedic.process import procfs
from trainmedic.supervise import bytecode_cache, environment
from trainmedic.supervise.environment import BOOT, LINK
from trainmedic.supervise.job import Job, not_ended

WARN_AFTER_S = 3.0  # a younger process may be a short tool, or a launcher that has no ranks yet
DEADLINE_S = 1.0
MAX_CHECKED_PROCESSES = 64

_FRAMEWORK = re.compile(rb"/libtorch|/jaxlib/|/libtensorflow")
_APPEND = 'write PYTHONPATH="YOUR_FOLDERS:$PYTHONPATH" where it is set'
_FLAG_CURES = {
    "I": "it runs with -I. Use -s instead",
    "E": "it runs with -E. Leave that out",
    "S": "it runs with -S. Leave that out",
}


class _Obstacle(Struct, frozen=True):
    """What keeps the probe out of one process."""

    cure: str  # the reason, and then what to do, without a last full stop
    is_inherited: bool = True  # by the Pythons that the process starts


class EntryCheck:
    """Checks the job's Pythons until the probe is in what trains, and warns at most once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._obstacles: dict[tuple[int, tuple[str, ...]], _Obstacle | None] = {}  # with commands
        self._last_checked: RankMap | None = None
        self._is_done = not job.options.wants_probe

    async def check(self, rank_map: RankMap) -> None:
        """Check the processes, if they have been scanned since the last call."""
        self._is_done = self._is_done or any(map(_is_seen_training, rank_map.mains))
        if self._is_done or rank_map is self._last_checked:
            return
        self._last_checked = rank_map
        for process in not_ended(rank_map.processes.values()):
            if process.is_python and not process.python:
                with debug.ignoring(OSError, subprocess.SubprocessError):
                    await self._check_process(process, rank_map)

    async def _check_process(self, process: Process, rank_map: RankMap) -> None:
        key = process.pid, process.command
        if key not in self._obstacles and len(self._obstacles) < MAX_CHECKED_PROCESSES:
            self._obstacles[key] = None
            self._obstacles[key] = await within(DEADLINE_S, lambda: _find_obstacle(process))
        obstacle = self._obstacles.get(key)
        if self._is_done or not obstacle or time.monotonic() - process.started < WARN_AFTER_S:
            return
        if await _may_train(process, obstacle, rank_map) and not process.python:
            self._is_done = True
            warning = f"Python (pid {process.pid}) is watched from outside only: {obstacle.cure}"
            self._job.writer.note_gap(f"steps and collectives. {warning}")
            self._job.console.tell(warning)


def _is_seen_training(main: Process) -> bool:
    return bool(main.membership or main.counters != Counters())


async def _may_train(process: Process, obstacle: _Obstacle, rank_map: RankMap) -> bool:
    """Return whether a process without the probe is more than a launcher or a tool."""
    if any(descendant.python for descendant in rank_map.descendants(process)):
        return False
    command_line = " ".join(process.command)
    is_launcher = launchers.mentions_launcher(command_line, launchers.Trait.PARENT_OF_RANKS)
    if is_launcher and not obstacle.is_inherited:
        return False
    if not any(other.python for other in rank_map.processes.values()):
        return True
    maps = await within(DEADLINE_S, functools.partial(procfs.read, f"/proc/{process.pid}/maps"))
    return bool(_FRAMEWORK.search(maps))


def _find_obstacle(process: Process) -> _Obstacle | None:
    """Return what keeps the probe out, and write this Python's stub if that is all it lacks.

    Return None if the probe may be on its way. This takes the process's memory lock.
    """
    variables = procfs.environ(process.pid)
    is_contained = procfs.link(f"/proc/{process.pid}/ns/mnt") != procfs.link("/proc/self/ns/mnt")
    if is_contained or not variables or environment.probe_obstacle():
        return None
    if flags := sorted(_interpreter_flags(process.command).intersection(_FLAG_CURES)):
        return _Obstacle(_FLAG_CURES[flags[0]], is_inherited=False)
    if LINK not in variables:
        return _Obstacle(f"its environment is cleaned. Pass on PYTHONPATH and {LINK} to it")
    if str(BOOT) in variables.get("PYTHONPATH", "").split(os.pathsep):
        return None
    if bytecode_cache.add_running(process.pid, variables):
        cure = "its PYTHONPATH is replaced, and trainmedic has only now learnt of this Python"
        return _Obstacle(f"{cure}. Start the job again, or {_APPEND}", is_inherited=False)
    return _Obstacle(f"its PYTHONPATH is replaced. To let the probe in, {_APPEND}")


def _interpreter_flags(command: Sequence[str]) -> set[str]:
    """Return the letters of the options that stand before a Python's script, -c or -m."""
    flags: set[str] = set()
    words = iter(command[1:])
    for word in words:
        if not (match := re.match(r"-([^-cmWX]*)([cmWX]?)", word)):
            break
        flags.update(match[1])
        if match[2] in ("c", "m"):
            break
        if match[2] and match[0] == word:  # its value is the next word
            next(words, None)
    return flags
