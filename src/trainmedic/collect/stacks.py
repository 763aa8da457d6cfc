"""Reads stacks from outside, with py-spy and pystack in a child that can be abandoned."""

import contextlib
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from trainmedic.collect.deadline import within
from trainmedic.debug import log
from trainmedic.evidence import Frame, NativeFrame, Stack, Thread
from trainmedic.process import procfs

PYTHON_DEADLINE_S = 4.0
NATIVE_DEADLINE_S = 6.0
INNER_FRAMES, OUTER_FRAMES = 40, 20  # kept of a deep stack
SAMPLES_PER_S = 100
PAUSED_TRIES = 3  # a pause can catch a thread with a frame half made

_DUMP = "dump --nonblocking --json"
# By what py-spy, pystack or `unwind.py` prints. The first that matches counts.
_REASONS = {
    "PID namespace cannot be entered": "its container's PID namespace cannot be entered",
    "namespaces cannot be entered": "its container's namespaces cannot be entered",
    "no such process|process executable name|ProcessNotFound|failed to open process": (
        "it ended during the read"
    ),
    "unsupported (version|python)|InvalidPythonProcess": (
        "the reader does not know its version of Python"
    ),
    "find (a )?python (version|interpreter)|NotEnoughInformation": (
        "no running Python was found in it, as while one starts or shuts down"
    ),
    "ModuleNotFoundError": "pystack is not installed",
    "failed to (suspend|attach)": "it could not be paused",
}


class StackError(Exception):
    """A stack could not be read. The message says why."""


class DeniedError(StackError):
    """The kernel does not let us read the process's memory."""


class _SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _SpyThread(msgspec.Struct):
    thread_id: int
    thread_name: str | None
    frames: list[_SpyFrame]
    os_thread_id: int | None = None  # known from Python 3.11
    owns_gil: bool = False


class PythonThreads(NamedTuple):
    """The Python threads of a process at one time."""

    threads: tuple[Thread, ...]  # those that are in Python code
    gil_holder: Thread | None  # which may be in none


async def python_stacks(pid: int) -> tuple[Thread, ...]:
    """Return the Python threads of a process, without pausing it. Raises StackError."""
    return (await dump(pid, PYTHON_DEADLINE_S)).threads


async def paused_python_stacks(pid: int) -> tuple[Thread, ...]:
    """Return the Python threads of a crashing process. Raises StackError.

    Only a pause gives a true stack of a thread that runs. py-spy's own comes too late: it looks
    for the interpreter first, and does not recognise one whose stacks are changing.
    """
    pause = [sys.executable, "-I", "-S", str(Path(__file__).with_name("pause.py")), str(pid)]
    command = [*pause, *_py_spy_command(pid, _DUMP)]
    for _ in range(PAUSED_TRIES):
        with contextlib.suppress(StackError):
            return _parse_dump(await _run(command, PYTHON_DEADLINE_S / 2)).threads
    return await python_stacks(pid)


async def dump(pid: int, deadline_s: float) -> PythonThreads:
    """Return the Python threads of a process, and the holder of its GIL. Raises StackError."""
    return _parse_dump(await _run(_py_spy_command(pid, _DUMP), deadline_s))


def _parse_dump(output: bytes) -> PythonThreads:
    try:
        listed = msgspec.json.decode(output, type=list[_SpyThread])
    except msgspec.DecodeError as error:
        log("py-spy's answer is unreadable: %s", error)
        raise StackError("the reader's answer is unreadable") from None
    threads = [
        Thread(
            _convert_stack(entry.frames),
            main=entry is listed[-1],  # the interpreter lists its newest thread first
            name=entry.thread_name or "",
            ident=entry.thread_id,
            tid=entry.os_thread_id,
        )
        for entry in listed
    ]
    holders = (thread for thread, entry in zip(threads, listed, strict=True) if entry.owns_gil)
    return PythonThreads(tuple(thread for thread in threads if thread.stack), next(holders, None))


def _convert_stack(frames: list[_SpyFrame]) -> Stack:
    # From Python 3.11 py-spy gives qualified names, such as Thread.run.
    stack = [
        Frame(frame.filename, frame.line, frame.name.rpartition(".")[2])
        for frame in frames
        if "/trainmedic/probe/" not in frame.filename
    ]
    del stack[INNER_FRAMES:-OUTER_FRAMES]
    return tuple(stack)


async def restless_threads(pid: int, seconds: int) -> set[int]:
    """Sample a process quickly, and return the ids or idents of threads whose stack changed.

    Single dumps would miss the movement of a loop with one slow line. Raises StackError.
    """
    options = (
        "record --nonblocking --idle --threads --format raw --output /dev/stdout "
        f"--rate {SAMPLES_PER_S} --duration {seconds}"
    )
    output = await _run(_py_spy_command(pid, options), seconds + 1.0)
    # There is a line for each distinct stack.
    stack_counts = Counter(re.findall(rb"^thread \((\w+)\)", output, re.MULTILINE))
    return {int(thread, 0) for thread, count in stack_counts.items() if count > 1}


async def native_stacks(pid: int) -> dict[int, tuple[NativeFrame, ...]]:
    """Return the native stacks by thread id. Raises StackError.

    This pauses the process, so it is only for one that is crashing or about to be killed.
    """
    if _is_uninterruptible(pid):
        raise StackError("it is in uninterruptible sleep")
    by_own_tid = {procfs.namespace_tid(pid, tid): tid for tid in procfs.thread_ids(pid)}
    unwind = str(Path(__file__).with_name("unwind.py"))
    pids = str(pid), str(procfs.namespace_tid(pid, pid))
    # -S spares it the start-up hooks of installed packages.
    command = [sys.executable, "-S", unwind, *pids, *filter(None, sys.path)]
    output = await _run(command, NATIVE_DEADLINE_S)
    stacks = msgspec.json.decode(output, type=dict[int, tuple[NativeFrame, ...]])
    return {by_own_tid.get(tid, tid): stack for tid, stack in stacks.items()}


def _is_uninterruptible(pid: int) -> bool:
    return any(task.state == "D" for task in procfs.tasks(pid).values())


def _py_spy_command(pid: int, options: str) -> list[str]:
    beside = [sysconfig.get_path("scripts"), str(Path(sys.argv[0]).resolve().parent)]
    py_spy = shutil.which("py-spy", path=":".join(beside)) or shutil.which("py-spy")
    if py_spy is None:
        raise StackError("py-spy is not installed")
    return [py_spy, *options.split(), "--pid", str(procfs.readable_id(pid))]


async def _run(command: list[str], deadline_s: float) -> bytes:
    """Return a reader's output. Raises StackError."""

    def run() -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=deadline_s, check=False
        )

    try:
        # subprocess waits for the reader after killing it, and that too can take for ever.
        result = await within(deadline_s + 0.5, run)
    except (TimeoutError, subprocess.TimeoutExpired):
        log("%s missed its deadline of %g s", command, deadline_s)
        raise StackError(f"the reader gave no answer in {deadline_s:g} s") from None
    except OSError as error:
        raise StackError(f"the reader did not start: {error.strerror}") from None
    if result.returncode == 0:
        return result.stdout
    errors = procfs.text(result.stderr).strip()
    log("%s exited with status %d: %.200s", command, result.returncode, errors)
    if re.search("permission denied|not permitted", errors, re.IGNORECASE):
        raise DeniedError("ptrace is denied here (in a container, add --cap-add SYS_PTRACE)")
    raise StackError(describe_failure(errors))


def describe_failure(errors: str) -> str:
    """Put a reader's error into our words. Its own speak of its internals, and go to --debug."""
    for pattern, reason in _REASONS.items():
        if re.search(pattern, errors, re.IGNORECASE):
            return reason
    return "the reader could not make sense of its memory, as when it changes during the read"
