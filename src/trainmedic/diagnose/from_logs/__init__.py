"""Explains a job by its logs.

`logged_failures` classifies the errors of each log, `attempts` sets aside those that the job lived
through, and `root_cause` picks the one that explains the rest. `failed_job`, `collectives` and
`stack_dumps` then make the finding for a failure, a timeout and a hang, and `endings` for logs with
none of these.
"""

from collections.abc import Sequence

from trainmedic.diagnose.finding import telling_frames
from trainmedic.diagnose.from_logs import (
    attempts,
    collectives,
    endings,
    facts,
    failed_job,
    logged_failures,
    platforms,
    printed_verdicts,
    root_cause,
    stack_dumps,
    stages,
)
from trainmedic.diagnose.from_logs.facts import (
    AnyLocated,
    Located,
    LogFact,
    LogFactKind,
    LogFinding,
)
from trainmedic.diagnose.from_logs.job_logs import JobLogs
from trainmedic.diagnose.from_logs.logged_failures import LoggedFailure, Role
from trainmedic.evidence import Signature, causes
from trainmedic.evidence.transcript import (
    Backtrace,
    LoggedCollective,
    LoggedException,
    LoggedProgress,
    Transcript,
)

# How many reports in a row show that training has diverged. A loss scaler lets the gradients
# overflow now and then, on purpose.
NONFINITE_LOSSES = 2
NONFINITE_NORMS = 3


def judge(transcript: Transcript, catalogue: Sequence[Signature]) -> LogFinding:
    """Return why a job failed, or that it did not, by its logs alone."""
    signatures = {signature.id: signature for signature in catalogue}
    last_stages = [stages.find_failed_stage(log, signatures) for log in transcript.logs]
    last_attempts = [stage.attempt for stage in last_stages]
    attempts.apply_progress_across_logs(last_attempts)
    job = JobLogs(last_attempts, root_cause.find_candidates(last_attempts))
    root = root_cause.pick(job.failures)
    finding = _explain_failure(root, job) if root else _explain_without_failure(job)
    finding = printed_verdicts.weigh(finding, job)
    _add_context(finding, job)
    _add_later_stage(finding, last_stages)
    finding.platforms = platforms.identify(finding)

    finding.attempts = max([transcript.attempts, *(attempt.number for attempt in last_attempts)])
    steps = filter(None, (attempt.step for attempt in last_attempts))
    finding.step = finding.step or max(steps, default=None)
    _add_gaps(finding, transcript)
    return finding


def _add_later_stage(finding: LogFinding, last_stages: list[stages.FailedStage]) -> None:
    if later := next(filter(None, (stage.consequence for stage in last_stages)), None):
        finding.cite("Then", later)
        if finding.certainty == "proven":  # no line says which stage was to write the file
            finding.certainty = "likely"


def _add_gaps(finding: LogFinding, transcript: Transcript) -> None:
    """Say what was not read."""
    skimmed = [log for log in transcript.logs if log.whole_from > 1]
    if skimmed and _is_inconclusive(finding):
        log = skimmed[0]
        finding.not_collected.append(facts.SkimmedLog(log.name, log.file_line(log.whole_from)))
    finding.not_collected += [LogFact("verbatim", gap) for gap in transcript.not_collected]


def _is_inconclusive(finding: LogFinding) -> bool:
    return causes.has(finding.cause, causes.CauseTrait.INCONCLUSIVE)


def _explain_failure(root: LoggedFailure, job: JobLogs) -> LogFinding:
    if root.cause == "collective-timeout":
        return _explain_timeout(root, job)
    lost_peer = root.role is Role.PEER and root.cause == "unknown"
    if lost_peer and (early_exit := failed_job.explain_early_exit(root, job)):
        return early_exit
    underlying = (
        _hang_behind(root, job) or _divergence_behind(root, job) or _odd_rank_behind(root, job)
    )
    if underlying:
        underlying.cite("Then", root)
        return underlying
    finding = failed_job.explain(root, job)
    if root.cause == "collective-mismatch" and (skip := job.find_lone_skip("skip", "gap")):
        finding.summary = LogFact("skipped-step", who=facts.writers_of([skip]))
        finding.exception = None  # the summary no longer quotes it
        finding.blame(facts.ranks_of([skip]))
        finding.cite("Skipped", skip)
    return finding


def _hang_behind(root: LoggedFailure, job: JobLogs) -> LogFinding | None:
    """Return the hang that a stop or an unexplained failure ended, if the logs show one."""
    if root.cause not in ("unknown", "rank-stuck") and root.role is not Role.STOP:
        return None
    if root.role is Role.STOP and _waits_follow(root, job):
        return None
    hang = _explain_hang(job)
    if hang is None or hang.cause == "unknown":
        return None
    # The watchdog lists the collective that an error broke off just like one that timed out.
    was_broken_off = root.matches(*logged_failures.NCCL_ERRORS)
    if was_broken_off and hang.cause == "collective-timeout":
        return None
    return hang


def _waits_follow(stop: LoggedFailure, job: JobLogs) -> bool:
    """Return whether collectives timed out only after a stop, which the ranks obey one by one."""
    waits = job.recent(LoggedCollective)
    # A shell's bare "Terminated" may be about any of its children.
    is_for_whole_job = stop.signature or stop.signal == "SIGINT"
    return bool(is_for_whole_job and waits) and all(map(stop.is_before, waits))


def _odd_rank_behind(root: LoggedFailure, job: JobLogs) -> LogFinding | None:
    """Return the finding on who is out of step, where every rank has raised the same mismatch."""
    finding = collectives.explain_mismatch(job) if root.cause == "collective-mismatch" else None
    if finding is None or not finding.blamed_ranks:
        return None
    _add_suspects_line(finding, [*job.recent(LoggedException)])
    return finding


def _divergence_behind(root: LoggedFailure, job: JobLogs) -> LogFinding | None:
    is_about_nan = root.cause == "python-exception" and "nan" in root.entry.text.lower()
    if is_about_nan or root.cause == "unknown":
        return _explain_divergence(job)
    return None


def _explain_timeout(root: LoggedFailure, job: JobLogs) -> LogFinding:
    symptoms = logged_failures.with_role(job.failures, *logged_failures.OF_VICTIMS)
    own = [symptom for symptom in symptoms if not symptom.matches(logged_failures.DUMP_SIGNAL)]
    waiters = own or symptoms or [root]
    tracebacks = [waiter for waiter in waiters if waiter.exception and waiter.stack]
    finding = collectives.explain_mismatch(job, tracebacks) or collectives.explain_timeout(
        job, waiters, failed_job.blamed_ranks(waiters)
    )
    if root.signature and root.matches(logged_failures.HCCL_TIMEOUT):  # the usual one is for NCCL
        finding.advice = [LogFact("verbatim", root.signature.advice)]
    dumps = stack_dumps.latest_after_timeout(job, finding.blamed_ranks)
    hang = stack_dumps.explain(job, dumps, job.timed_out)
    if hang and not _is_inconclusive(hang):
        hang.cite("Then", root)
        return hang
    if not finding.frames:
        _add_suspects_line(finding, [*dumps, *_exceptions_after(root, job)])
    return finding


def _exceptions_after(root: LoggedFailure, job: JobLogs) -> list[AnyLocated]:
    """Return later exceptions, as a handler of SIGTERM may raise one where its rank stood."""
    return [
        exception
        for exception in job.recent(LoggedException)
        if exception.log is root.log and exception.entry.line > root.entry.line
    ]


def _add_suspects_line(finding: LogFinding, entries: list[AnyLocated]) -> None:
    for entry in entries:
        if entry.rank in finding.blamed_ranks and entry.own_frame:
            finding.cite(facts.writers_of([entry]), entry, LogFact("stood-here"), entry.own_frame)
            finding.frames = telling_frames([entry.stack])
            return


def _explain_hang(job: JobLogs) -> LogFinding | None:
    """Return what stack dumps or unfinished collectives show, where nothing has timed out."""
    hang = stack_dumps.explain(job, stack_dumps.latest(job))
    # A rank that leaves after the last step breaks off the last collective of the others.
    has_ended = any(attempt.has_errors_at_teardown for attempt in job.attempts)
    records = [] if has_ended else job.recent(LoggedCollective)
    is_waiting = any(not record.entry.done for record in records)
    if is_waiting and (hang is None or _is_inconclusive(hang)):
        return collectives.explain_mismatch(job) or collectives.explain_timeout(job)
    return hang


def _explain_divergence(job: JobLogs) -> LogFinding | None:
    for report in filter(None, map(_last_report_of_values, job.attempts)):
        if report.entry.nonfinite >= NONFINITE_LOSSES:
            summary = LogFact("diverged", report.entry.nonfinite)
        elif report.entry.nonfinite_norms >= NONFINITE_NORMS:
            summary = LogFact("norm-diverged", report.entry.nonfinite_norms)
        else:
            continue
        advice = LogFact("find-divergence")
        finding = LogFinding("nonfinite-loss", "likely", summary, advice=[advice])
        finding.cite("Last", report)
        return finding
    return None


def _last_report_of_values(attempt: attempts.LastAttempt) -> Located[LoggedProgress] | None:
    """Return the last report, or the one before it if it is a summary that changed no count."""
    runs = attempt.entries(LoggedProgress)[-2:]
    counts = {(run.entry.nonfinite, run.entry.nonfinite_norms) for run in runs}
    return runs[0] if len(counts) == 1 else attempt.progress


def _explain_without_failure(job: JobLogs) -> LogFinding:
    if finding := _explain_hang(job) or _explain_divergence(job):
        return finding
    if warning := root_cause.pick_from_last_lines(job.failures):
        return failed_job.explain(warning, job)
    for death in filter(None, map(attempts.find_death_before_steps, job.attempts)):
        return _unexplained("out-of-order", "separate-logs", death)
    if zombies := job.recent_marks("defunct"):
        return _unexplained("unreaped", "read-last-output", zombies[0])
    traces: list[AnyLocated] = [*job.recent_marks("dismissal"), *job.recent(Backtrace)]
    if traces and not any(attempt.has_sure_finish for attempt in job.attempts):
        return _unexplained("only-traces", "give-all-logs", traces[0])
    return endings.explain(job)


def _unexplained(summary: LogFactKind, advice: LogFactKind, seen: AnyLocated) -> LogFinding:
    finding = LogFinding("unknown", "unknown", LogFact(summary), advice=[LogFact(advice)])
    finding.cite("Seen", seen, frame=seen.own_frame)
    return finding


def _add_context(finding: LogFinding, job: JobLogs) -> None:
    """Cite defunct processes, a loss that was not finite, and how an earlier attempt ended."""
    if zombies := job.recent_marks("defunct"):
        finding.cite("Defunct", zombies[0], LogFact("defunct", who=facts.writers_of(zombies)))
    nonfinite = [report for report in job.last_progress if report.entry.nonfinite]
    if nonfinite and finding.cause != "nonfinite-loss":
        finding.cite("Before", nonfinite[0], LogFact("nonfinite"))
    earlier_roots = (root_cause.pick(attempt.earlier) for attempt in job.attempts)
    if earlier := next(filter(None, earlier_roots), None):
        text = facts.without_clutter(earlier.entry.text)
        finding.cite("Earlier", earlier, LogFact("earlier-attempt", text))
