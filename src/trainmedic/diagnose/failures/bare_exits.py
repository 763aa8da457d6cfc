"""Weighs an exit that nothing explains against another process's death by a signal.

A rank that the probe has not reached exits in that way when it loses a peer. Its node may well see
that exit before the peer's node sees the peer's end.
"""

from dataclasses import replace

from trainmedic.diagnose.facts import Circumstance
from trainmedic.diagnose.failures import process_failure
from trainmedic.diagnose.failures.first_failure import LAG_S, Failure, fatal_signal
from trainmedic.diagnose.finding import Case, Finding
from trainmedic.signal_names import Signal, signal_name


def explain_beside_death(case: Case, first: Failure, failures: list[Failure]) -> Finding | None:
    """Return the finding if the first failure is a bare exit, and another process died later."""
    if first.kind != "exit" or first.process.exit_call:
        return None
    deaths = sorted(filter(_is_own_death, failures), key=lambda death: death.time)
    if not deaths:
        return None
    if death := next((death for death in deaths if _may_precede(death, first)), None):
        finding = process_failure.explain(case, replace(death, sure=False), failures)
        row = Circumstance("exited-too", processes=[first.process], number=first.status)
    else:
        finding = process_failure.explain(case, first, failures)
        signal = signal_name(-(deaths[0].status or 0))
        row = Circumstance("died-later", processes=[deaths[0].process], detail=signal)
    finding.rows.append(row)
    return finding


def _is_own_death(failure: Failure) -> bool:
    """Return whether a process died in a way that a lost peer rarely causes, unlike an abort."""
    if failure.kind == "signal":
        return failure.is_oom_kill
    return failure.kind == "crash" and fatal_signal(failure.status) not in (None, Signal.SIGABRT)


def _may_precede(death: Failure, exit_: Failure) -> bool:
    # On one node the order is known, and the launcher's SIGTERM may be what the process crashed on.
    return death.process.node != exit_.process.node and death.time - exit_.time <= LAG_S
