"""The entry point of the rules: from a job's evidence, live or from logs, to its finding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trainmedic.diagnose import checkpoints, from_logs, imports, intervention, toolkits
from trainmedic.diagnose.anomalies.verdict import add_anomalies
from trainmedic.diagnose.facts import Outcome
from trainmedic.diagnose.failures import (
    environment,
    failed_job,
    first_failure,
    nodes,
    process_failure,
)
from trainmedic.diagnose.failures.first_failure import LAG_S, Failure
from trainmedic.diagnose.finding import Case, Finding, QuotedError
from trainmedic.diagnose.hangs import stalls
from trainmedic.diagnose.rank_map import NEVER, last_progress
from trainmedic.evidence import Evidence, Interruption, Process, Report, Signature
from trainmedic.signal_names import Signal, signal_name


class Diagnosis(NamedTuple):
    """A finding, and the case that its facts refer to."""

    case: Case
    finding: Finding


def diagnose(evidence: Evidence, catalogue: Sequence[Signature]) -> Diagnosis:
    """Find what went wrong, from what was seen of a job's processes, from its logs, or both."""
    case, finding = _diagnose_failure(evidence, catalogue)
    return Diagnosis(case, add_anomalies(case, finding))


def has_failed(evidence: Evidence, catalogue: Sequence[Signature]) -> bool:
    """Return whether a job has failed. One that ran to its end with bad numbers has not."""
    return _diagnose_failure(evidence, catalogue).finding.cause != "none"


def _diagnose_failure(evidence: Evidence, catalogue: Sequence[Signature]) -> Diagnosis:
    evidence = intervention.without_effects(evidence)
    case = Case(evidence, catalogue)
    if verdict := intervention.standing_verdict(evidence, case.rank_map):
        return Diagnosis(case, _recall(case, verdict))
    if evidence.transcript is None:
        return Diagnosis(case, add_context(case, _explain_processes(case)))

    logged = from_logs.judge(evidence.transcript, catalogue)
    if not evidence.command:  # there are only logs
        return Diagnosis(case, add_context(case, logged))
    live = _explain_processes(case)
    if live.cause != "unknown" or not _adds_a_cause(logged, case):
        return Diagnosis(case, add_context(case, live))

    # The output of a job that the probe did not reach may say what its processes did not.
    combined = replace(
        logged,
        certainty="likely",
        culprits=logged.culprits if logged.absent else live.culprits,
        not_collected=live.not_collected + logged.not_collected,
        attempts=evidence.attempt,
        step=None,
    )
    return Diagnosis(case, replace(add_context(case, combined), quotes=logged.quotes))


def _adds_a_cause(logged: Finding, case: Case) -> bool:
    """Return whether a job's output tells why it failed, where its processes do not."""
    if logged.cause == "network":  # a transfer to a peer that has died fails in the same words
        failures = first_failure.job_failures(case, NEVER)
        return not any(failure.symptom_of == "peer" for failure in failures)
    return logged.cause not in ("none", "unknown")


def add_context(case: Case, finding: Finding) -> Finding:
    """Add what is known of imports, checkpoints, nodes, GPUs and libraries. It may be the cause."""
    finding = toolkits.blame_lone_callers(case, finding)
    finding = checkpoints.add_checkpoint_context(case, imports.add_import_context(case, finding))
    return environment.add_environment_context(case, nodes.add_node_context(case, finding))


def blamed(report: Report, evidence: Evidence) -> list[Process]:
    """Return the processes of a report's culprits."""
    # In containers, every node may have the same pids.
    by_place = {
        (evidence.host_of(process), process.local_pid): process
        for process in evidence.processes.values()
    }
    places = ((culprit.host, culprit.pid or 0) for culprit in report.culprits)
    return [by_place[place] for place in places if place in by_place]


def _recall(case: Case, verdict: Report) -> Finding:
    """Return the finding behind the verdict that hung ranks were ended for.

    Its summary is that verdict. A report has no typed exception or signal, so those are read from
    the culprit again.
    """
    assert case.evidence.partial_stop
    until = case.evidence.partial_stop.time
    culprits = blamed(verdict, case.evidence)
    finding = Finding(verdict.cause, verdict.certainty, verdict, culprits, native=verdict.native)
    if culprits and (
        failure := first_failure.find_failure(case, culprits[0], until, has_quit=True)
    ):
        explained = process_failure.explain(case, failure)
        if explained.cause == verdict.cause:
            return replace(finding, exception=explained.exception, signal=explained.signal)
    return finding


def _explain_processes(case: Case) -> Finding:
    """Return the finding that follows from the job's processes alone."""
    evidence = case.evidence
    if evidence.start_error:
        summary = Outcome("not-started", detail=evidence.start_error)
        return Finding("unknown", "unknown", summary, exception=QuotedError("", summary.detail))
    interruption = evidence.interruption
    if interruption and not (interruption.during_hang and evidence.stall):
        return _explain_interruption(case, interruption)
    is_still_hung = evidence.exit_status is None and evidence.is_stalled
    if evidence.stall and (interruption or evidence.stop or is_still_hung):
        return stalls.explain(case, evidence.stall).finding
    return _explain_ending(case)


def _explain_ending(case: Case) -> Finding:
    """Return the finding on a job that was neither hung nor interrupted."""
    evidence = case.evidence
    failures = first_failure.job_failures(case, evidence.stop_time)
    if evidence.exit_status == 0 and not any(_is_hidden(case, failure) for failure in failures):
        return Finding("none", "proven", Outcome("succeeded"))
    if finding := failed_job.explain(case, failures):
        return finding
    if evidence.exit_status is None:
        return Finding("unknown", "unknown", Outcome("still-running"))
    return Finding("unknown", "unknown", Outcome("ended-unexplained", number=evidence.exit_status))


def _explain_interruption(case: Case, interruption: Interruption) -> Finding:
    """Blame the signal, unless the job had a failure that does not follow from it."""
    unrelated = [
        failure
        for failure in first_failure.job_failures(case, interruption.time)
        if failure.time < interruption.time - 1
    ]
    if interruption.signal == Signal.SIGHUP:  # often handled, and lived through
        unrelated += [
            failure
            for failure in first_failure.job_failures(case, NEVER)
            if failure.time > interruption.time + LAG_S
            and failure.kind in ("crash", "exception")
            and not failure.symptom_of
        ]
    signal = signal_name(interruption.signal)
    killed = Finding("killed", "proven", Outcome("interrupted", detail=signal), signal=signal)
    return failed_job.explain(case, unrelated) or killed


def _is_hidden(case: Case, failure: Failure) -> bool:
    """Return whether a failure counts although the job ended with status 0.

    `train.py | tee log` ends with status 0 whatever happens to train.py.
    """
    rank_map = case.rank_map
    if last_progress(rank_map.processes.values()) > failure.time + LAG_S:
        return False
    owner = rank_map.owner(failure.process) or failure.process
    # A Python program that runs trials has seen how they ended, and means its 0.
    if not owner.membership and any(ancestor.python for ancestor in rank_map.ancestors(owner)):
        return False
    is_training_error = failure.kind == "exception" and bool(owner.torch or owner.other_framework)
    return failure.kind == "crash" or failure.is_oom_kill or is_training_error
