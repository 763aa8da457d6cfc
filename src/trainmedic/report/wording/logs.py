"""The words for a finding from logs."""

import re
import time

from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.from_logs import facts
from trainmedic.evidence import Cause
from trainmedic.evidence.causes import CAUSES
from trainmedic.evidence.transcript import LoggedMessage, PrintedRow
from trainmedic.report import words
from trainmedic.report.wording import dispatch, templates
from trainmedic.report.wording.dispatch import Row

_ROW_CHARS = 170
_ERROR_CHARS = 140

TEMPLATES: dict[facts.LogFactKind, str] = {
    # Summaries
    "finished": "the job ran to its end",
    "out-of-order": (
        "a fatal error stands before all steps, and the log does not show whether it came first "
        "or last"
    ),
    "document": "the text is a report or a chat, and does not show how one job ended",
    "unreaped": "a process has ended and was never reaped",
    "only-traces": "the log shows what follows a failure, but not the failure",
    "diverged": "the loss was not finite in the last {detail} reports",
    "norm-diverged": "the gradient norm was not finite in the last {detail} reports",
    "frozen": "{who} stood stopped, or in uninterruptible I/O",
    "left-early": "{who} finished while the others still needed {them}",
    "out-of-step": "{who} fell out of step with the others",
    "different-collectives": "ranks waited in different collectives",
    "skipped-step": "{who} skipped a step that the others took, and fell out of step with them",
    "skipped-batch": "{who} skipped a batch that the others did not, and the job later timed out",
    # What a line shows
    "lost-contact": templates.LOST_CONTACT,
    "timed-out": templates.TIMED_OUT,
    "in-call": "in {detail}",
    "waited-in-call": "waited in {detail}",
    "stood-here": "stood here",
    "never-issued": "had finished every collective before it, and never issued that one",
    "maybe-ended-early": (
        "printed no timeout, but may only have been ended before it could print one"
    ),
    "left-no-error": "printed no error, and is not among the launcher's failures",
    "defunct": "pid {pids} ended, and its parent has not noticed",
    "nonfinite": "the loss was not finite",
    "earlier-attempt": "an attempt ended with: {detail}",
    "seen-by-run": "`trainmedic run` saw this in the job's processes",
    "printed-last": "printed last",
    "fell-silent": "printed nothing after this line",
    "named-by-run": "named by `trainmedic run`",
    # Advice
    "give-all-logs": (
        "Give `explain` the output of all ranks and nodes, stderr too, or start the job with "
        "`trainmedic run`."
    ),
    "give-dumps": (
        "The log does not show why. Start the job with `trainmedic run`, or give `explain` the "
        "logs of all nodes. The Flight Recorder's dumps tell more "
        "(TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1)."
    ),
    "find-state": (
        "The job may be running, hung or killed. If it is still there, `trainmedic inspect PID` "
        "tells whether it hangs. If it is gone, ask the scheduler (`sacct -j JOB`), and look for "
        "its stderr."
    ),
    "check-shapes": (
        "This one tensor is larger than the whole GPU. Check the shapes at this line for a "
        "broadcast that you did not mean, or an input that is far too long."
    ),
    "free-gpu": (
        "Find in nvidia-smi what else holds this GPU, and end it or use another GPU. If it is the "
        "job's other ranks, give each its own GPU, and load checkpoints with map_location='cpu'."
    ),
    "dump-all-ranks": "Dump every rank, or run `trainmedic inspect PID` while it hangs.",
    "give-log": "Give `explain` the job's own output, stderr included.",
    "separate-logs": (
        "If stderr and stdout were joined, give `explain` the two files. If the job ran twice, "
        "cut off the first."
    ),
    "read-last-output": (
        "Its last output tells why it ended. While the job hangs, `trainmedic inspect PID` reads "
        "the others."
    ),
    "find-divergence": (
        "Find the step at which it began, and look at that batch, the learning rate and the "
        "precision."
    ),
    "suspect-hardware": (
        "All ranks in sight issued the same collective, which points to a GPU or the network."
    ),
    "suspect-memory": (
        "SIGKILL most often comes from a memory limit: look for `oom` in dmesg, or ask the "
        "scheduler."
    ),
    "rebuild-for-cpu": (
        "The program uses an instruction that this CPU lacks. Build it on, or for, the oldest node."
    ),
    "run-for-stacks": (
        "Start the job with `trainmedic run`, which keeps the Python and native stacks of a crash."
    ),
    "waited-for-batch": (
        f"It was waiting for a data worker. If it hung: {CAUSES['dataloader-stuck'].advice}"
    ),
    # What was not collected
    "native-stack": "the native stack: the log has none",
    "silent-ranks": "what {who} did: the log has no timeout from there",
    "group-members": "which other ranks are in the group that timed out: the log does not say",
    "verbatim": "{detail}",
}
FAILURE_TEMPLATES: dict[facts.FailureKind, str] = {
    "lost-contact": (
        "a rank lost contact with another, and the log does not show what happened to that one"
    ),
    "crashed": "{who} died of {detail}",
    "killed": "{who} was ended by {detail}",
    "exited": "{who} exited with status {detail}, and the log does not show why",
    "cut-off": "the log breaks off in a traceback, before the exception's name",
    "not-started": "a command did not start: {detail}",
    "child-gone": "a child process of {who} went away, and the log does not show why",
    "parent-gone": "a new process lost its parent as it started, and the log does not show why",
    "unexplained": "{who} failed, and the log does not show why",
    "unknown-error": "the log ends in an error of no known kind",
    "raised": "{who} raised {detail}",
    "printed": "{on_ranks}{detail}",
}
_OPEN_ENDS = {
    "no-failure": "the log stops{when}, and does not show the job's end",
    "no-step": "the log stops{when} with no error, and shows neither a step nor the job's end",
    "no-job": "the text has no step of training, no known error and no end of a job",
}
_STANDSTILL_PLACES: dict[Cause, str] = {
    "rendezvous-failed": "before the process group was complete",
    "dataloader-stuck": "waiting for a data worker",
    "exit-hang": "at exit",
    "rank-exited-early": "at exit, while others waited in a collective",
    "rank-stuck": "outside any collective",
    "collective-timeout": "in a collective, and nothing shows for whom they wait",
    "unknown": "where they may be waiting for a GPU or for each other",
}


def _name(writers: facts.Writers) -> str:
    pids = words.prefixed("pid ", words.numbers(writers.pids, 3))
    return words.ranks(writers.ranks) or pids or "a rank"


@dispatch.phrase.register
def _statement(fact: facts.LogFact, case: Case) -> str:
    return TEMPLATES[fact.kind].format(
        detail=fact.detail,
        who=_name(fact.who),
        them="it" if len(fact.who.ranks) == 1 else "them",
        pids=words.numbers(fact.who.pids),
    )


@dispatch.advice.register
def _advice(fact: facts.LogFact, case: Case) -> list[str]:
    return [_statement(fact, case)]


@dispatch.phrase.register
def _failure(fact: facts.LoggedFailureSummary, case: Case) -> str:
    who = _name_failed(fact)
    is_whole_summary = fact.kind == "printed"
    summary = FAILURE_TEMPLATES[fact.kind].format(
        who=who,
        on_ranks=f"on {who}: " if fact.ranks else "",
        detail=fact.detail if is_whole_summary else words.first_line(fact.detail, _ERROR_CHARS),
    )
    if is_whole_summary:
        summary = words.first_line(summary)
    if fact.native and (place := words.native_place(fact.native.symbol, fact.native.library)):
        return summary.rstrip(".") + place
    return summary


def _name_failed(fact: facts.LoggedFailureSummary) -> str:
    if fact.is_data_worker:
        return "a data worker" + words.prefixed(" of ", words.ranks(fact.ranks))
    if fact.ranks:
        return words.ranks(fact.ranks)
    return "a process" if fact.kind in ("crashed", "killed") else "the job"


@dispatch.rows.register
def _meaning(fact: facts.SignatureMeaning, case: Case) -> list[Row]:
    is_repetition = fact.explanation[:40] in _failure(fact.summary, case)
    return [] if is_repetition else [Row("Meaning", fact.explanation)]


@dispatch.phrase.register
def _open_end(fact: facts.OpenEndSummary, case: Case) -> str:
    when = ""
    if fact.time is not None:
        month, day = divmod(int(fact.time // 86400) - 1, 31)  # as `logs.stamps` counts
        when = time.strftime(f" after {month:02}-{day + 1:02} %H:%M:%S", time.gmtime(fact.time))
    return _OPEN_ENDS[fact.kind].format(when=when)


@dispatch.phrase.register
def _foreign_memory(fact: facts.ForeignMemory, case: Case) -> str:
    return (
        f"{fact.gibibytes:.1f} of the GPU's {fact.total_gibibytes:.1f} GiB were held by other "
        "processes, or outside PyTorch"
    )


@dispatch.phrase.register
def _timeout(fact: facts.TimeoutSummary, case: Case) -> str:
    suspects = words.ranks(fact.suspects) or "the others"
    return f"{_name(facts.Writers(fact.victims))} timed out waiting for {suspects}"


@dispatch.phrase.register
def _standstill(fact: facts.StandstillSummary, case: Case) -> str:
    who = _name(fact.culprits) if fact.culprits else "the processes"
    return f"{who} stood still {_STANDSTILL_PLACES[fact.cause]}"


@dispatch.phrase.register
def _issued(fact: facts.IssuedCollective, case: Case) -> str:
    unit = f"{fact.dtype} element{'s' * (fact.elements != 1)}".lstrip()
    size = f" of {fact.elements:,} {unit}" if fact.elements else ""
    return f"issued {fact.kind}{size} as number {fact.number}"


@dispatch.phrase.register
def _awaited(fact: facts.AwaitedCollective, case: Case) -> str:
    group = words.prefixed(" of group ", fact.subgroup)
    if not fact.number and not fact.kind:
        return f"waited in a collective{group}, and the log does not say in which"
    return f"waited in {fact.kind or 'collective'} number {fact.number}{group}"


@dispatch.phrase.register
def _skimmed(fact: facts.SkimmedLog, case: Case) -> str:
    return (
        f"most of {fact.name} before line {fact.whole_from}: "
        "it is so long that it was only searched for known errors"
    )


@dispatch.rows.register
def _log_row(row: facts.LogRow, case: Case) -> list[Row]:
    label = _name(row.label) if isinstance(row.label, facts.Writers) else row.label
    claim = dispatch.phrase(row.claim, case) if row.claim else ""
    return [Row(label, _with_source(claim, row.source) if row.source else claim, row.frame)]


def _with_source(claim: str, source: facts.AnyLocated) -> str:
    """Return the claim, or else the line itself, and the place where the line stands."""
    entry = source.entry
    digest = entry.digest if isinstance(entry, LoggedMessage) else ""
    line_text = " ".join(facts.without_clutter(entry.text).split())
    text = words.first_line(claim or digest or line_text, _ROW_CHARS)
    times = f" ({entry.repeats} times)" if entry.repeats > 1 else ""
    line = f":{source.log.file_line(entry.line)}" if entry.line else ""
    return f"{text}{times} [{_short_name(source.log.name)}{line}]"


def _short_name(path: str) -> str:
    """Return a log's name, with its folder if it has no number in it, like stderr.log."""
    parts = re.split(r"[/\\]", path)
    return parts[-1] if any(map(str.isdigit, parts[-1])) else "/".join(parts[-2:])


@dispatch.rows.register
def _printed_row(row: PrintedRow, case: Case) -> list[Row]:
    return [Row(row.label, row.text, row.frame)]
