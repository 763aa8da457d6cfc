"""Completes faulthandler's dump of a crashed thread with the threads that we read ourselves."""

import re
from collections.abc import Sequence

from trainmedic.evidence import Thread

_CRASHED_STACK = re.compile(r"Stack \(most recent call first\):\n((?: {2}.*\n)*)")
_THREAD_HEADING = re.compile(r"^(?:Current thread|Thread) 0x", re.MULTILINE)
_COMPARED_FRAMES = 20  # faulthandler and the other readers cut a deep stack in different places


def add_threads(dump: str, threads: Sequence[Thread], crashed_tid: int | None) -> str:
    """Return the dump of the crashed thread as faulthandler would write it for all threads.

    Neither the dump nor `threads` may have the probe's frames.
    """
    if not threads or _THREAD_HEADING.search(dump):
        return dump
    title, _, rest = dump.partition("\n\n")
    stack = _CRASHED_STACK.match(rest)
    crashed_frames = stack[1] if stack else ""
    crashed = _find_crashed(threads, crashed_tid, crashed_frames)
    blocks = []
    if stack:
        rest = rest[stack.end() :]
        if not crashed:
            blocks.append(stack[0])
    for thread in sorted(threads, key=lambda thread: thread.main):
        if thread is crashed:
            blocks.append(
                _thread_block("Current thread", thread, crashed_frames or _format_frames(thread))
            )
        else:
            blocks.append(_thread_block("Thread", thread, _format_frames(thread)))
    return f"{title}\n\n" + "\n".join(blocks) + rest


def _find_crashed(threads: Sequence[Thread], tid: int | None, frames: str) -> Thread | None:
    """Return the thread that crashed, or None if it runs no Python code.

    Thread ids are not always known, and then the thread is known by its frames.
    """
    for thread in threads:
        if tid and thread.tid == tid:
            return thread
    for thread in threads:
        if frames and _innermost(_format_frames(thread)) == _innermost(frames):
            return thread
    return None


def _innermost(frames: str) -> list[str]:
    return frames.splitlines()[:_COMPARED_FRAMES]


def _thread_block(kind: str, thread: Thread, frames: str) -> str:
    return f"{kind} 0x{thread.ident:016x} (most recent call first):\n{frames}"


def _format_frames(thread: Thread) -> str:
    lines = (
        f'  File "{frame.file}", line {frame.line} in {frame.function}\n' for frame in thread.stack
    )
    return "".join(lines).encode("ascii", "backslashreplace").decode()
