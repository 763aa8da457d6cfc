"""The thread that answers the supervisor's questions. It sleeps until it is asked.

Every answer holds the counters. The other modules add fields to the answers to these questions:

    pulse        whether any collective has been issued or has finished
    glance       the training's stack, the latest step, and whether operations are in flight
    threads      what each thread is doing, for a snapshot
    collectives  the groups and their operations, for a snapshot
    farewell     never asked: a process sends it when it exits or leaves its group
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
from _thread import start_new_thread  # bound now, before gevent can replace it

from . import counters, frames, hooks, link, threads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

EXIT_WAIT_S = 2.0
FATAL_SIGNALS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGILL, _signal.SIGFPE, _signal.SIGABRT}

on_question: list[Callable[[], None]] = []
on_fork: list[Callable[[], None]] = [counters.reset, frames.resume_gc, threads.reset_after_fork]

# By question and name, a function that reads some fields of the answer.
_sources: dict[str, dict[str, Callable[[], dict[str, Any]]]] = {
    question: {} for question in ("pulse", "glance", "threads", "collectives", "farewell")
}
_is_started = False
_answering = _thread.allocate_lock()


def add_field(question: str, name: str, read_value: Callable[[], Any]) -> None:
    """Add one field to the answers to a question."""
    add_fields(question, name, lambda: {name: read_value()})


def add_fields(question: str, name: str, read_fields: Callable[[], dict[str, Any]]) -> None:
    """Add fields that are read together. `name` stands for them if they cannot be read."""
    _sources[question][name] = read_fields


def start() -> None:
    """Start the thread, unless it runs already or is switched off."""
    global _is_started
    if _is_started or not hooks.is_enabled("thread"):
        return
    _is_started = True
    # `threads` needs these later, when a stuck thread may hold the import lock.
    import bisect  # noqa: F401
    import dis  # noqa: F401

    # The new thread inherits the mask, so the job's signals always reach the job's threads.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, set(range(1, 32)) - FATAL_SIGNALS)
    try:
        start_new_thread(hooks.guarded(_serve), ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def stop() -> None:
    """Wait for the current answer, and allow no more.

    At exit Python ends threads by unwinding them, which aborts the process inside C++ code.
    """
    if _is_started:
        _answering.acquire(timeout=EXIT_WAIT_S)
        link.send("shutting-down")


def reset_after_fork() -> None:
    """Start afresh in a forked child, which has no responder and none of its parent's progress."""
    global _is_started, _answering
    _is_started = False
    _answering = _thread.allocate_lock()
    for reset in on_fork:
        reset()


def send_farewell() -> None:
    """Send the final state of a process that exits or leaves its group."""
    link.send("farewell", **_gather_fields("farewell"))


def _serve() -> None:
    add_field("threads", "threads", threads.describe_python_threads)
    add_field("threads", "native_threads", threads.describe_native_threads)
    add_field("threads", "own_read_bytes", lambda: threads.own_read_bytes)
    add_fields("glance", "stack", threads.glance)
    add_field("glance", "stepped", counters.latest_step)
    link.answer("listening")
    for packet in iter(link.next_question, b""):
        question, number = packet.decode().split()
        if not _answering.acquire(False):
            return  # `stop` has taken it
        try:
            for hook in on_question:
                hook()
            fields = _gather_fields(question)
        finally:
            _answering.release()
        link.answer("answer", number=int(number), **fields)


def _gather_fields(question: str) -> dict[str, Any]:
    """Return the fields of an answer. `problem` names any that could not be read."""
    fields: dict[str, Any] = {
        "counters": counters.read(),
        "handles_ctrl_c": counters.handles_ctrl_c(),
    }
    for name, read_fields in list(_sources[question].items()):
        try:
            fields.update(read_fields())
        except Exception as error:
            fields["problem"] = f"{name}: {frames.summarize_error(error)}"
    fields["marks"] = counters.marks()  # last, as a field's reader may set one
    return fields
