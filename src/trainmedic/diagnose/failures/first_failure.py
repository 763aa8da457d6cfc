"""Finds the first failure among a job's processes, and tells it from its victims."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from trainmedic import launchers
from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.rank_map import end_time
from trainmedic.evidence import (
    Crash,
    MemoryFacts,
    Process,
    Raised,
    Signature,
    Stack,
    causes,
)
from trainmedic.signal_names import Signal

FATAL_SIGNALS = (Signal.SIGSEGV, Signal.SIGABRT, Signal.SIGBUS, Signal.SIGILL, Signal.SIGFPE)
SOON_S = 10.0  # from an error to the exit that it causes; a DataLoader checks its workers every 5 s
LAG_S = 2.0  # how much later than the probe reports it an exit, or progress, is seen from outside
NEARLY_FULL = 0.95  # of a memory limit
CONTROL_FLOW = ("StopIteration", "StopAsyncIteration", "Empty")  # if handled, these are no errors

# Stands for an error that matches no signature. It names no cause, and is no symptom.
UNRECOGNISED = Signature(id="", pattern="", example="", cause="unknown")
_ANNOUNCED_ABORT = re.compile(
    r"(?:\[rank(?P<rank>\d+)\]:.{0,200}?)?(?P<message>Aborting process on rank \d+ due to .*)"
)


@dataclass(frozen=True)
class Failure:
    """How and when one process failed."""

    process: Process
    time: float
    kind: Literal["exception", "crash", "signal", "exit"]
    status: int | None = None  # -N for signal N
    error: Raised | None = None
    signature: Signature = UNRECOGNISED
    sure: bool = True  # that this is what ended the process, or the one above it
    symptom: "Failure | None" = None  # how it showed in the process above

    @property
    def symptom_of(self) -> str | None:
        return self.signature.symptom_of

    @property
    def stack(self) -> Stack:
        """Return its exception's stack, if it has one."""
        return self.error.stack if self.error else ()

    @property
    def is_oom_kill(self) -> bool:
        return self.process.ending is not None and is_oom(self.process.ending.memory)

    @property
    def is_secondary(self) -> bool:
        """Return whether it only follows from what another rank did."""
        return self.signature.is_secondary


def job_failures(case: Case, until: float) -> list[Failure]:
    """Return the failures of the main processes and their launchers, each traced to its cause."""
    if launchers.serves_jobs(case.evidence.command):  # a cluster does not fail with its jobs
        roots = filter(None, map(case.rank_map.processes.get, case.evidence.roots))
        return failures_among(case, roots, until)
    of_mains = failures_among(case, case.rank_map.mains, until)
    of_launchers = failures_among(case, case.rank_map.launchers(), until)
    earliest = min((failure.time for failure in of_mains), default=until)
    failures = [failure for failure in of_launchers if failure.time < earliest] + of_mains
    return [trace_to_child(case, failure, until) for failure in failures]


def root_failure(failures: list[Failure]) -> Failure | None:
    """Return the earliest failure that is not a symptom of another.

    Time alone will not do, as a peer's error can come before the one that caused it.
    """
    return min(
        failures,
        key=lambda failure: (failure.is_secondary, failure.symptom_of == "child", failure.time),
        default=None,
    )


def failures_among(case: Case, processes: Iterable[Process], until: float) -> list[Failure]:
    """Return failures in order of time, without those that a launcher's clean-up caused."""
    unordered = filter(None, (find_failure(case, process, until) for process in processes))
    failures = sorted(unordered, key=lambda failure: failure.time)
    return [failure for failure in failures if not _was_cleaned_up(case, failure, failures)]


def _was_cleaned_up(case: Case, failure: Failure, failures: list[Failure]) -> bool:
    """Return whether a launcher ended this process because another had failed."""
    is_interrupt = failure.signature.cause == "killed"
    if not (failure.kind == "signal" or is_interrupt) or failure.is_oom_kill:
        return False
    if failure.status == -Signal.SIGTERM and case.rank_map.has_unseen_peer(failure.process):
        return True
    return any(_set_off_cleanup(trigger, failure) for trigger in failures if trigger is not failure)


def _set_off_cleanup(trigger: Failure, victim: Failure) -> bool:
    """Return whether a launcher may have ended the victim on seeing the trigger fail."""
    margin_s = 0.5 if victim.status == -Signal.SIGKILL else 0.0  # a launcher tries SIGTERM first
    return (
        end_time(trigger.process) < victim.time - margin_s
        or (trigger.kind == "crash" and trigger.time < victim.time)
        or (victim.status, trigger.status) == (-Signal.SIGTERM, -Signal.SIGKILL)
    )


def is_violent(failure: Failure) -> bool:
    """Return whether a process was cut off in its work, rather than asked to end."""
    return failure.kind in ("crash", "exception") or failure.status == -Signal.SIGKILL


def fatal_signal(status: int | None) -> int | None:
    """Return the signal in an exit status, if it is that of a crash."""
    return -status if status and -status in FATAL_SIGNALS else None


def is_oom(memory: MemoryFacts | None) -> bool:
    """Return whether a SIGKILL was for lack of memory."""
    if memory is None:
        return False
    if memory.kernel_log or memory.cgroup_kills:
        return True
    fullness = (memory.used_bytes or 0) / (memory.limit_bytes or math.inf)
    resident = memory.resident_bytes
    is_growing = len(resident) > 1 and resident[-1] > 1.05 * resident[0]
    # The host's counter shows that there was a kill, but not whose.
    if memory.cgroup_kills is None and memory.host_kills:
        return is_growing or fullness > NEARLY_FULL
    # Nothing counted a kill, but earlyoom and some schedulers kill before the kernel does.
    return is_growing and fullness > NEARLY_FULL


# How one process failed


def find_failure(
    case: Case, process: Process, until: float, has_quit: bool = False
) -> Failure | None:
    """Return how a process had failed by the time `until`, if it had.

    `has_quit` says that it has stopped working, even if it is alive or exited with status 0.
    """
    status = process.own_status if end_time(process) <= until else None
    crashed = _of_crash(case, process, status, until)
    has_quit |= any(error.ended_training for error in process.raised[-1:])
    error = _fatal_error(process, until, has_quit or (status or 0) > 0)
    if error and (status != 0 or has_quit) and not _crash_outweighs(process, error, until):
        raised = failure_from_error(case, process, error, status, sure=process.is_fatal(error))
        # The watchdog aborts the communicator first, and the main thread may trip over that.
        follows_abort = raised.is_secondary and crashed and crashed.symptom_of == "timeout"
        return crashed if follows_abort else raised
    return crashed or _of_exit(case, process, status)


def _crash_by(process: Process, until: float) -> Crash | None:
    """Return a process's crash before `until`, once it has ended: it may survive the signal."""
    crash = process.crash
    return crash if crash and crash.time <= until and process.ending else None


def _crash_outweighs(process: Process, error: Raised, until: float) -> bool:
    crash = _crash_by(process, until)
    return crash is not None and (crash.time < error.time or not error.uncaught)


def _fatal_error(process: Process, until: float, has_quit: bool) -> Raised | None:
    """Return an uncaught error, or a handled one after which the process only quit."""
    errors = [
        error
        for error in process.raised
        if error.time <= until and (error.uncaught or error.name not in CONTROL_FLOW)
    ]
    if not errors:
        return None
    error = errors[-1]
    if error.uncaught:
        return error
    if process.counters.is_past(error.counters) or process.last_progress > error.time + LAG_S:
        return None  # it carried on
    is_recent = min(_signs_of_exit(process, until), default=error.time) - error.time <= SOON_S
    return error if is_recent and (has_quit or process.exited_on(error)) else None


def _signs_of_exit(process: Process, until: float) -> list[float]:
    """Return when a process asked to exit, finished and ended, as far as it had by `until`."""
    signs = (process.exit_call, process.farewell, process.ending)
    return [sign.time for sign in signs if sign and sign.time <= until]


def failure_from_error(
    case: Case, process: Process, error: Raised, status: int | None = None, sure: bool = False
) -> Failure:
    """Return the failure for an exception, which may be another link of its chain."""
    link, signature = _telling_link(case, error)
    # An error that is caught and raised again dates from its first time.
    repeats = (earlier.time for earlier in process.raised if earlier.text == error.text)
    first_time = min(repeats, default=error.time)
    time = first_time if error.time - first_time < SOON_S else error.time
    return Failure(process, time, "exception", status, link, signature, sure)


def _recognise(case: Case, text: str) -> Signature:
    return case.recognise(text) or UNRECOGNISED


def _telling_link(case: Case, error: Raised) -> tuple[Raised, Signature]:
    """Return the link of an exception's chain to show, and the signature that explains it."""
    outer = _recognise(case, error.text)
    if _is_root(outer):
        return error, outer
    for link in error.chain():
        deeper = _recognise(case, link.text)
        # Clean-up code often trips over a lost peer while the real error unwinds.
        if outer.is_secondary and not deeper.symptom_of:
            return link, deeper
        if outer.symptom_of == "cuda" and _is_root(deeper):
            return link, deeper
        # Toolkits wrap real errors in plain ones. The outer one has the user's line.
        says_more = _is_root(deeper) or deeper.symptom_of not in (None, "child")
        if outer.symptom_of is None and says_more:
            return error, deeper
    return error, outer


def _is_root(signature: Signature) -> bool:
    """Return whether a signature names a specific cause, and is no symptom."""
    return not (signature.symptom_of or causes.has(signature.cause, causes.CauseTrait.GENERIC))


def _of_crash(case: Case, process: Process, status: int | None, until: float) -> Failure | None:
    """Return the failure of a process that died of a fatal signal."""
    crash = _crash_by(process, until)
    is_sure = fatal_signal(status) is not None
    if not is_sure and (crash is None or status == 0):
        return None
    time = crash.time if crash else end_time(process)
    signature = UNRECOGNISED
    if crash and crash.signal == Signal.SIGABRT:
        signature = _recognise(case, abort_message(crash.last_output, case.rank_map.rank(process)))
    crashed = Failure(process, time, "crash", status, signature=signature, sure=is_sure)
    return _same_error_in_python(case, crashed, until) or crashed


def _same_error_in_python(case: Case, abort: Failure, until: float) -> Failure | None:
    """Return the CUDA error that the watchdog aborted on, if the job's own code met it too.

    That one has the line.
    """
    if abort.signature is UNRECOGNISED or abort.symptom_of:
        return None
    for error in abort.process.raised:
        raised = failure_from_error(case, abort.process, error, abort.status, sure=True)
        is_close = error.time <= until and abs(error.time - abort.time) < SOON_S
        is_known = raised.signature is not UNRECOGNISED
        if is_close and is_known and raised.signature.cause == abort.signature.cause:
            return replace(raised, time=min(raised.time, abort.time))
    return None


def abort_message(output: str, rank: int | None = None) -> str:
    """Return what the C++ runtime, or nccl2's watchdog, printed before it aborted.

    All ranks share the output, so what is marked as another rank's is passed over.
    """
    for announcement in reversed(list(_ANNOUNCED_ABORT.finditer(output))):
        if rank is None or announcement["rank"] in (None, str(rank)):
            return announcement["message"]
    _, marker, message = output.rpartition("terminate called")
    return message if marker else ""


def _of_exit(case: Case, process: Process, status: int | None) -> Failure | None:
    """Return the failure of a process that ended badly with no error or crash on record."""
    ending = process.ending
    if not (ending and status):
        return None
    if status < 0:
        return Failure(process, ending.time, "signal", status)
    if printed := _printed_error(case, process):
        return replace(failure_from_error(case, process, printed, status), time=ending.time)
    call = process.exit_call
    time = call.time if call and ending.time - call.time < SOON_S else ending.time
    return Failure(process, time, "exit", status)


def _printed_error(case: Case, process: Process) -> Raised | None:
    """Return the traceback in the output that belongs to a Python the probe did not reach."""
    if process.python or not process.is_python:
        return None
    rank_map = case.rank_map
    failed = [main for main in rank_map.mains if (main.status or 0) > 0]
    prefixes = {rank_map.rank(process)}
    if failed in ([], [process]) or not rank_map.worlds:
        prefixes.add(None)  # a traceback with no rank can only be this process's
    for printed in reversed(case.evidence.printed):
        if printed.rank in prefixes and _recognise(case, printed.error.text).symptom_of != "child":
            return printed.error
    return None


# From a process's failure down to the child that caused it


def trace_to_child(case: Case, failure: Failure, until: float) -> Failure:
    """Follow a failure down to the child process that caused it, if one did."""
    if failure.error and (in_worker := _worker_error(case, failure.process, failure.error)):
        return in_worker
    descendants = case.rank_map.descendants(failure.process)
    below = failures_among(case, descendants, min(until, failure.time + LAG_S))
    cause = root_failure(
        [trace_to_child(case, child, until) for child in _possible_causes(failure, below)]
    )
    if cause is None:
        return failure
    if failure.error and case.rank_map.owner(failure.process):
        return replace(cause, symptom=failure)
    return cause


def _possible_causes(failure: Failure, below: list[Failure]) -> list[Failure]:
    """Return those of the descendants' failures that may have caused this one."""
    recent = [child for child in below if end_time(child.process) >= failure.time - SOON_S]
    if failure.kind == "exit":
        return _causes_of_exit(failure, recent)
    # A launcher shares its output with its children, and so seems to have printed their error.
    if failure.error and (printers := [child for child in recent if child.error is failure.error]):
        return printers
    if failure.symptom_of == "child" or call_stacks.is_in_multiprocessing(failure.stack):
        return _causes_of_error_about_child(failure, recent, below)
    if failure.kind == "exception" and failure.signature is UNRECOGNISED:
        return _unsure(child for child in recent if child.kind == "crash")
    return []


def _causes_of_error_about_child(
    failure: Failure, recent: list[Failure], below: list[Failure]
) -> list[Failure]:
    """Return the recent failures that explain it or, for a known symptom, the last violent one."""
    explaining = [child for child in recent if _explains(child, failure)]
    if explaining or not failure.symptom_of:
        return explaining
    return _unsure(filter(is_violent, below))[-1:]


def _causes_of_exit(failure: Failure, recent: list[Failure]) -> list[Failure]:
    """Return the children's failures behind a bare exit status."""
    # A shell passes on the status of its last command, as 128+N for signal N.
    same = [
        child for child in recent if failure.status in (child.status, 128 - (child.status or 0))
    ]
    return same[-1:] or _unsure(
        child for child in recent if child.kind != "exit" and not _is_own_fork(child, failure)
    )


def _unsure(failures: Iterable[Failure]) -> list[Failure]:
    return [replace(failure, sure=False) for failure in failures]


def _is_own_fork(child: Failure, parent: Failure) -> bool:
    """Return whether a program killed its own fork, as Apptainer does when it cannot start."""
    is_killed = child.kind == "signal" and not child.is_oom_kill
    is_fork = not child.process.python and child.process.command == parent.process.command
    return is_killed and is_fork


def _explains(child: Failure, symptom: Failure) -> bool:
    """Return whether a child's failure says more than its parent's error about it."""
    # A pool that closes sends SIGTERM itself.
    if child.status == -Signal.SIGTERM and child.kind == "signal":
        return bool(symptom.error and re.search("SIGTERM|Terminated", symptom.error.message))
    return child.kind != "exit" or bool(child.process.exit_call or child.process.membership)


def _worker_error(case: Case, process: Process, error: Raised) -> Failure | None:
    """Return the worker's exception that a DataLoader or a pool has raised again.

    They put the worker's traceback into the message.
    """
    quoted = " ".join(link.message for link in error.chain())
    for worker in case.rank_map.helpers(process):
        for original in worker.raised:
            places = (f"line {frame.line}, in {frame.function}" for frame in original.stack[:1])
            if original.name in quoted and any(place in quoted for place in places):
                return replace(
                    failure_from_error(case, worker, original, sure=True), time=error.time
                )
    return None
