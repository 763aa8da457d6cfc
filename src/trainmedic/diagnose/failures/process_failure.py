"""Makes the finding for a process that raised, crashed, was killed or exited."""

import re
from collections.abc import Sequence
from typing import Final, Literal

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.call_stacks import file_name
from trainmedic.diagnose.facts import BlindSpot, Circumstance, Crashed, Hint, Outcome, UsualAdvice
from trainmedic.diagnose.failures.first_failure import Failure, abort_message, fatal_signal, is_oom
from trainmedic.diagnose.finding import (
    Case,
    Finding,
    QuotedError,
    telling_frames,
)
from trainmedic.evidence import Crash, Native, NativeFrame, Process, Signature
from trainmedic.signal_names import Signal, signal_name

_VICTIM_ROWS: dict[str, Literal["lost-contact", "timed-out"]] = {
    "peer": "lost-contact",
    "timeout": "timed-out",
}
_RUNTIME_OR_DRIVER = re.compile(
    r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi|cuda|nvidia-[\w-]+|hsa-runtime64)"
    r"|ld-linux[\w-]*|ld|linux-vdso)(-[\d.]+|-[0-9a-f]{8})?\.so|\[vdso"
)
# The file and line, the function's signature, and the check.
_K2_CHECK = re.compile(r"^\[F\] \S*?([\w.]+:\d+):.*? (Check failed.*)", re.MULTILINE)


def explain(
    case: Case, failure: Failure, failures: Sequence[Failure] = (), with_victims: bool = True
) -> Finding:
    """Return the finding for a failure.

    `failures` are all of the job's: among them the same one on other ranks, and its victims'.
    """
    elsewhere = [another for another in failures if another.process is not failure.process]
    alike = [failure, *(another for another in elsewhere if _is_same(failure, another))]
    culprits = list({same.process.pid: same.process for same in alike}.values())
    finding = _EXPLAINERS[failure.kind](failure, culprits)
    finding.culprits = culprits
    if not failure.sure:
        finding.cap_certainty()
    _apply_signature(finding, failure.signature)
    if failure.signature.id == "k2-check-failed":
        _add_failed_check(case, finding)
    if (symptom := failure.symptom) and symptom.error:
        frame = call_stacks.own_frame(symptom.stack)
        finding.rows.append(
            Circumstance(
                "raised-in-parent", frame, processes=[symptom.process], detail=symptom.error.text
            )
        )
        if finding.frames and frame:  # as the only line, the parent's would look guilty
            finding.frames.append(frame)
    if with_victims:
        finding.rows += victim_facts(case, elsewhere)
    return finding


def _is_same(left: Failure, right: Failure) -> bool:
    """Return whether two processes failed in the same way, in the same place."""
    if left.signature != right.signature:
        return False
    if left.error and right.error:
        return (left.error.name, left.error.stack[:1]) == (right.error.name, right.error.stack[:1])
    if left.process.crash and right.process.crash:
        return left.process.crash.threads[:1] == right.process.crash.threads[:1]
    return False


def _apply_signature(finding: Finding, signature: Signature) -> None:
    """Give a finding the cause and the advice of its error's signature."""
    # How the process ended is known here, so a signature that only guesses must not say less.
    if signature.vague and signature.cause == finding.cause == "native-crash":
        return
    if signature.is_secondary or signature.cause not in (finding.cause, "unknown"):
        finding.cause = signature.cause
        if signature.vague:
            finding.cap_certainty()
    elif finding.exception and signature.symptom_of == "child" and signature.cause == "unknown":
        # A launcher says only that a child has failed, and that child was not seen.
        finding.cause = finding.certainty = "unknown"
    if signature.advice:
        finding.advice = [signature]
    if signature.asynchronous:
        finding.advice.insert(0, Hint("late-cuda-error"))


def _add_failed_check(case: Case, finding: Finding) -> None:
    """Show the check that k2 has printed, as its exception is the same for all of them."""
    checks = _K2_CHECK.findall(case.evidence.output)
    if not checks:
        return
    place, text = checks[-1]
    finding.rows = [Circumstance("abort-message", detail=f"[F] {place}: {text}")]
    signature = case.recognise(text)
    if signature and not signature.symptom_of:  # an error of CUDA, as a rule
        _apply_signature(finding, signature)


def victim_facts(case: Case, failures: Sequence[Failure]) -> list[Circumstance]:
    """Return which ranks lost contact as a result, and which timed out."""
    facts = []
    for symptom, kind in _VICTIM_ROWS.items():
        victims = [failure for failure in failures if failure.symptom_of == symptom]
        if ranks := case.rank_map.ranks_of(victim.process for victim in victims):
            facts.append(Circumstance(kind, call_stacks.own_frame(victims[0].stack), ranks=ranks))
    return facts


def _explain_exception(failure: Failure, culprits: list[Process]) -> Finding:
    error = failure.error
    assert error is not None
    return Finding(
        "python-exception",
        "proven",
        Outcome("raised", processes=culprits, detail=error.text),
        frames=telling_frames(link.stack for link in error.chain()),
        rows=[error],
        python_stack=error.stack,
        exception=QuotedError(error.name, error.message),
    )


def _explain_crash(failure: Failure, culprits: list[Process]) -> Finding:
    crash = failure.process.crash or Crash(failure.time)
    number = fatal_signal(failure.status) or crash.signal
    signal = signal_name(number) if number else None
    path, symbol = innermost_library(crash.native)
    library = file_name(path) if path else None
    native = Native(signal or "a fatal signal", library, symbol)
    finding = Finding(
        "native-crash", "proven", Crashed(culprits, native), native=native, signal=signal
    )

    _add_crash_stacks(finding, crash)
    if path:
        finding.rows.append(Circumstance("crashed-library", detail=path))
    if number == Signal.SIGABRT:
        _add_abort_message(finding, crash, culprits)
    if number == Signal.SIGBUS:
        finding.advice.append(Hint("sigbus"))
    elif library:
        finding.advice.append(Hint("check-library", library))
    if failure.process.crash is None:
        reason: Final = (
            "crash-handlers-replaced" if failure.process.python else "crash-without-probe"
        )
        finding.not_collected.append(BlindSpot(reason, processes=culprits))
    return finding


def _add_crash_stacks(finding: Finding, crash: Crash) -> None:
    """Add the stack of the thread that crashed or, if it is not Python's, of the main thread."""
    stacks = [thread.stack for thread in crash.threads[:1]]
    if not crash.in_python_thread:
        stacks = [
            thread.stack for thread in sorted(crash.threads, key=lambda thread: not thread.main)
        ]
    finding.frames = telling_frames(stacks)
    if finding.frames:
        place: Final = "called-from-python" if crash.in_python_thread else "crashed-outside-python"
        finding.rows.append(Circumstance(place, finding.frames[0]))
    finding.native_stack = crash.native
    finding.python_stack = next(iter(stacks), ())


def _add_abort_message(finding: Finding, crash: Crash, culprits: list[Process]) -> None:
    message = abort_message(crash.last_output).rpartition("what():")[2]
    if message:
        finding.rows.append(Circumstance("abort-message", detail=message))
    _, by_watchdog, error = message.partition("watchdog thread terminated with exception: ")
    if by_watchdog:
        finding.summary = Outcome("ended-by-watchdog", processes=culprits, detail=error)


def _explain_kill(failure: Failure, culprits: list[Process]) -> Finding:
    assert failure.status is not None and failure.process.ending is not None
    signal = signal_name(-failure.status)
    memory = failure.process.ending.memory
    summary = Outcome("killed", processes=culprits, detail=signal)
    finding = Finding("killed", "proven", summary, advice=[Hint("foreign-signal")], signal=signal)
    if memory is None:
        return finding

    finding.rows.append(memory)
    if is_oom(memory):
        finding.cause = "host-oom"
        finding.certainty = "proven" if memory.kernel_log else "likely"
        finding.summary = Outcome("out-of-memory", processes=culprits)
        finding.advice = [UsualAdvice("host-oom")]
    elif memory.cgroup_kills is None and memory.host_kills != 0:  # lack of memory is not ruled out
        finding.certainty = "likely"
        finding.not_collected.append(BlindSpot("cgroup-kills"))
    return finding


def _explain_exit(failure: Failure, culprits: list[Process]) -> Finding:
    call = failure.process.exit_call
    if not (call and call.stack and call.time == failure.time):
        summary = Outcome("exited-unexplained", processes=culprits, number=failure.status)
        return Finding("unknown", "unknown", summary, advice=[Hint("read-output")])
    frames = call_stacks.own_frames(call.stack)
    if not call.message:
        summary = Outcome("chose-to-exit", processes=culprits, number=failure.status)
        return Finding("unknown", "unknown", summary, frames=frames, advice=[Hint("read-output")])
    return Finding(
        "python-exception",
        "proven",
        Outcome(
            "exited-with-message", processes=culprits, number=failure.status, detail=call.message
        ),
        frames=frames,
        exception=QuotedError("", call.message),
    )


_EXPLAINERS = {
    "exception": _explain_exception,
    "crash": _explain_crash,
    "signal": _explain_kill,
    "exit": _explain_exit,
}


def innermost_library(frames: tuple[NativeFrame, ...]) -> tuple[str | None, str | None]:
    """Return the innermost library of a native stack, and its innermost symbol.

    The C and C++ runtimes and the GPU driver are passed over.
    """
    paths = (frame.library for frame in frames)
    path = next((path for path in paths if not _RUNTIME_OR_DRIVER.match(file_name(path))), None)
    symbols = (frame.symbol for frame in frames if frame.library == path and frame.symbol)
    return path, next(symbols, None)
