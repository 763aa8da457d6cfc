"""Makes the finding for a job that failed: who had the root cause, and what followed from it."""

import re
from itertools import pairwise

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.facts import Hint, Outcome, UsualAdvice
from trainmedic.diagnose.failures import process_failure
from trainmedic.diagnose.finding import QuotedError, telling_frames
from trainmedic.diagnose.from_logs import facts, gpu_memory
from trainmedic.diagnose.from_logs.facts import LogFact, LogFinding, Writers, ranks_of
from trainmedic.diagnose.from_logs.job_logs import JobLogs
from trainmedic.diagnose.from_logs.logged_failures import (
    COMMAND_MISSING,
    DEATHS,
    ERRORS,
    FEW_LINES,
    OF_VICTIMS,
    LoggedFailure,
    Role,
    with_role,
)
from trainmedic.diagnose.from_logs.root_cause import is_launchers_report
from trainmedic.evidence import Certainty, Culprit, Native, NativeFrame
from trainmedic.evidence.causes import CauseTrait
from trainmedic.evidence.transcript import Backtrace, Entry, LoggedExit, LoggedMessage

MAX_KERNELS = 3
MAX_ALARMS = 2
_MAX_RANKS_ON_A_NODE = 8
_VICTIMS_CLAIMS = {Role.PEER: LogFact("lost-contact"), Role.TIMEOUT: LogFact("timed-out")}
_SIGNAL_NAME = re.compile(r"\bSIG[A-Z0-9]+")


def explain(root: LoggedFailure, job: JobLogs) -> LogFinding:
    """Return the finding that `root` ended the job."""
    duplicates = [failure for failure in job.failures if _is_same_failure(root, failure)]
    # The real summary names the culprits and the library, so it is set once those are known.
    finding = LogFinding(root.cause, _certainty(root), Outcome("ended-unexplained"))
    finding.absent = _with_zombie(_find_culprits(root, duplicates, job), root, job)
    _cite_cause(finding, root, duplicates)
    _cite_last_words(finding, root, job)
    if root.cause == "native-crash":
        _add_native_crash(finding, root, duplicates, job)
    _summarise(finding, root)
    _add_advice(finding, root, duplicates)
    unlike = [failure for failure in job.failures if not _is_same_failure(root, failure)]
    others = [
        failure
        for failure in unlike
        if failure.log is not root.log or failure.entry.line != root.entry.line
    ]
    _cite_consequence(finding, root, others)
    if root.role not in OF_VICTIMS:
        _cite_victims(finding, others)
    return finding


def _is_same_failure(root: LoggedFailure, failure: LoggedFailure) -> bool:
    """Return whether `failure` is the root cause, perhaps on another rank or in other words."""
    if failure is root:
        return True
    if failure.role is Role.WARNING:
        return root.role is Role.WARNING and failure.signature is root.signature
    if root.role in (Role.CRASH, Role.KILL):
        return failure.signal == root.signal
    if not root.has(CauseTrait.GENERIC):
        return failure.cause == root.cause and failure.role in (root.role, Role.ROOT, Role.VAGUE)
    if not root.exception or not failure.exception or failure.role is not root.role:
        return False
    is_same_place = root.exception.stack[:1] == failure.exception.stack[:1]
    return is_same_place and root.exception.name == failure.exception.name


def _certainty(root: LoggedFailure) -> Certainty:
    if root.cause == "unknown":
        return "unknown"
    is_plain = root.role in (*ERRORS, Role.CRASH, Role.STOP) and not root.is_vague
    # A process aborts for a reason, which the log may give in words that no signature knows.
    if is_plain and root.is_fatal and root.signal != "SIGABRT":
        return "proven"
    return "likely"


def _find_culprits(
    root: LoggedFailure, duplicates: list[LoggedFailure], job: JobLogs
) -> list[Culprit]:
    names_a_rank = root.is_first_exit or root.blamed_rank is not None
    if root.role in (*OF_VICTIMS, Role.STOP, Role.ALARM) and not names_a_rank:
        return []
    if blamed := blamed_ranks(duplicates):
        return [Culprit(rank, "", None) for rank in sorted(blamed)]
    if root.cause == "node-lost" and root.entry.host:
        return [Culprit(None, root.entry.host, None)]
    if root.has(CauseTrait.REPORTED_BY_VICTIMS):
        return []
    exits = _exits(job)
    exit_by_rank = {ending.rank: ending.entry for ending in exits}
    failed = _ranked_duplicates(root, duplicates) or _guess_from_exits(root, exits, job)
    entry_by_rank = {failure.rank: failure.entry for failure in failed}
    culprits = [_to_culprit(entry, exit_by_rank.get(rank)) for rank, entry in entry_by_rank.items()]
    return sorted(culprits, key=lambda culprit: culprit.rank or 0)


def _with_zombie(culprits: list[Culprit], root: LoggedFailure, job: JobLogs) -> list[Culprit]:
    """Take the only defunct process for the one that had the only fatal error."""
    pids = {mark.entry.pid for mark in job.recent_marks("defunct")}
    if len(pids) != 1 or len(culprits) > 1 or root.role not in DEATHS:
        return culprits
    culprit = next(iter(culprits), Culprit(None, "", None))
    return [Culprit(culprit.rank, culprit.host, culprit.pid or pids.pop())]


def blamed_ranks(failures: list[LoggedFailure]) -> frozenset[int]:
    """Return the ranks that these errors' own texts hold at fault."""
    return frozenset(failure.blamed_rank for failure in failures if failure.blamed_rank is not None)


def _exits(job: JobLogs) -> list[LoggedFailure]:
    return [failure for failure in job.failures if isinstance(failure.entry, LoggedExit)]


def _to_culprit(entry: Entry, exit_entry: Entry | None) -> Culprit:
    """Return an entry's process, with the host and pid that its launcher gave as it ended."""
    fallback = exit_entry or entry
    return Culprit(entry.rank, entry.host or fallback.host, entry.pid or fallback.pid)


def _ranked_duplicates(root: LoggedFailure, duplicates: list[LoggedFailure]) -> list[LoggedFailure]:
    ranked = [failure for failure in duplicates if failure.rank is not None]
    if root.role is Role.KILL:  # the launcher kills the others, if they outlive its SIGTERM
        return [failure for failure in ranked if failure.is_first_exit] or ranked
    return ranked


def _guess_from_exits(
    root: LoggedFailure, exits: list[LoggedFailure], job: JobLogs
) -> list[LoggedFailure]:
    """Return the exit of the rank that printed an error with no rank on it, if that is clear."""
    exits = [ending for ending in exits if ending.rank is not None and ending.signal != "SIGTERM"]
    if root.cause == "host-oom" and not root.exception:
        return [ending for ending in exits if ending.signal == "SIGKILL"][:1]
    # The first rank that a launcher saw fail may be a quicker victim.
    victims = {failure.rank for failure in with_role(job.failures, *OF_VICTIMS)}
    if None in victims:
        return []
    return _sole_or_first_exit(exits, victims)


def _sole_or_first_exit(
    exits: list[LoggedFailure], victims: set[int | None]
) -> list[LoggedFailure]:
    exits = [ending for ending in exits if ending.rank not in victims]
    first = [ending for ending in exits if ending.is_first_exit]
    own = [ending for ending in exits if ending.is_first_exit or ending.signal != "SIGKILL"]
    return own if len(ranks_of(own)) == 1 else first[:1]


def _cite_cause(finding: LogFinding, root: LoggedFailure, duplicates: list[LoggedFailure]) -> None:
    """Cite the root cause, the other kernels with the same fault, and the best stack."""
    finding.cite("Seen" if root.cause == "unknown" else "Cause", root, frame=root.own_frame)
    kernels = [fault for fault in duplicates if fault.message and fault.message.digest]
    for fault in [fault for fault in kernels if fault is not root][:MAX_KERNELS]:
        finding.cite("Also", fault, frame=fault.own_frame)
    traced = root
    if root.role is not Role.STOP:
        traced = max([root, *duplicates], key=lambda failure: bool(failure.own_frame))
    if traced is not root:
        finding.cite("Raised", traced, frame=traced.own_frame)
    if root.role in (Role.PEER, Role.CHILD, Role.FAILURE) and root.cause != "python-exception":
        return  # the stack is only a victim's
    finding.frames = telling_frames([root.stack, traced.stack])
    if traced.stack and not traced.message:  # a sanitizer's stack is not Python's
        finding.python_stack = traced.stack


def _cite_last_words(finding: LogFinding, root: LoggedFailure, job: JobLogs) -> None:
    """Cite the unknown errors next to an abort or an unexplained end. They may give its reason."""
    if root.cause != "unknown" and root.signal != "SIGABRT":
        return
    alarms = [
        alarm
        for alarm in with_role(job.failures, Role.ALARM)
        if alarm.log is root.log and alarm.entry.line != root.entry.line
        if alarm.distance(root) <= FEW_LINES and not alarm.is_worded_as_warning
    ]
    for alarm in alarms[:MAX_ALARMS]:
        finding.cite("Before" if alarm.precedes(root) else "Then", alarm)


def _summarise(finding: LogFinding, root: LoggedFailure) -> None:
    """Set the summary, and the exception and the signal that it names."""
    kind, detail = _describe(root)
    finding.summary = facts.LoggedFailureSummary(
        kind, detail, finding.blamed_ranks, root.is_about_data_worker, finding.native
    )
    if kind == "raised":
        finding.exception = parse_error(detail)
    finding.signal = finding.native.signal if finding.native else root.signal
    if root.cause == "killed":
        finding.signal = find_signal_name(detail)
    if root.signature and root.signature.explanation:
        finding.rows.append(facts.SignatureMeaning(root.signature.explanation, finding.summary))


def parse_error(text: str) -> QuotedError:
    """Return the error in a traceback's last line."""
    type_name, _, message = text.partition(": ")
    return QuotedError(type_name, message)


def find_signal_name(text: str) -> str | None:
    """Return the first signal that a text names."""
    return next(iter(_SIGNAL_NAME.findall(text)), None)


def _describe(root: LoggedFailure) -> tuple[facts.FailureKind, str]:
    """Return the kind of failure, and its signal, status or error."""
    entry = root.entry
    if root.signal:
        return "crashed" if root.role is Role.CRASH else "killed", root.signal
    if isinstance(entry, LoggedExit):
        return "exited", str(entry.status)
    if root.matches(COMMAND_MISSING):
        return "not-started", facts.without_clutter(entry.text)
    if root.cause == "unknown":
        return _describe_unexplained(root), ""
    if root.exception:
        from_name = entry.text[max(entry.text.find(root.exception.name), 0) :]
        return "raised", facts.without_clutter(from_name).rstrip(":")
    digest = entry.digest if isinstance(entry, LoggedMessage) else ""
    return "printed", digest or (root.signature and root.signature.explanation) or entry.text


def _describe_unexplained(root: LoggedFailure) -> facts.FailureKind:
    if root.role is Role.PEER:
        return "lost-contact"
    if root.role is Role.ALARM:
        return "unknown-error"
    if root.has_lost_parent:
        return "parent-gone"
    if root.exception and not root.exception.name:
        return "cut-off"
    if root.exception and root.role is Role.CHILD and root.rank is not None:
        return "child-gone"
    return "unexplained"


def _add_native_crash(
    finding: LogFinding, root: LoggedFailure, duplicates: list[LoggedFailure], job: JobLogs
) -> None:
    nearby = _nearby_endings(root, job)
    signal = root.signal or next((entry.signal for entry in nearby if entry.signal), "SIGABRT")
    frames = _first_native_stack([*(failure.entry for failure in duplicates), *nearby])
    path, symbol = process_failure.innermost_library(frames)
    library = path.rpartition("/")[2] if path else None
    finding.native = Native(signal, library, symbol)
    if symbol or library:
        finding.native_stack = frames
    if path and path != library:
        finding.rows.append(facts.LogRow("Library", LogFact("verbatim", path)))
    if library:
        finding.advice.append(Hint("check-library", library))
    elif signal == "SIGILL":
        finding.advice.append(LogFact("rebuild-for-cpu"))
    elif signal == "SIGBUS":
        finding.advice.append(Hint("sigbus"))
    if not frames:
        finding.not_collected.append(LogFact("native-stack"))
        finding.advice.append(LogFact("run-for-stacks"))


def _nearby_endings(root: LoggedFailure, job: JobLogs) -> list[LoggedExit | Backtrace]:
    nearby = root.log.entries[max(root.index - 3, 0) : root.index + 4]
    endings = [
        entry
        for before, entry in pairwise([root.entry, *nearby])
        if isinstance(entry, LoggedExit | Backtrace) and not _is_stack_of_error(entry, before, root)
    ]
    if isinstance(root.entry, LoggedExit) and with_role(job.failures, *OF_VICTIMS):
        # The stack of a victim's C++ exception stands right above the launcher's summary.
        return [entry for entry in endings if entry.signal]
    return endings


def _is_stack_of_error(entry: LoggedExit | Backtrace, before: Entry, root: LoggedFailure) -> bool:
    """Return whether it is the C++ stack of an error, such as a victim's, and not of the crash."""
    if not isinstance(entry, Backtrace) or entry.signal:
        return False
    if isinstance(before, LoggedMessage) and root.signal not in (None, "SIGABRT"):
        return True
    return None not in (entry.rank, root.rank) and entry.rank != root.rank


def _first_native_stack(entries: list[Entry]) -> tuple[NativeFrame, ...]:
    stacks = (entry.native for entry in entries if isinstance(entry, Backtrace))
    return next(filter(None, stacks), ())


def _add_advice(finding: LogFinding, root: LoggedFailure, duplicates: list[LoggedFailure]) -> None:
    has_exact_line = root.message and root.message.digest  # from a sanitizer or a core dump
    is_late = any(failure.signature and failure.signature.asynchronous for failure in duplicates)
    if is_late and not has_exact_line:
        finding.advice.append(Hint("late-cuda-error"))
    if not _advise_on_memory(finding, [root, *duplicates[:MAX_ALARMS]]):
        _add_usual_advice(finding, root)
    if root.role is Role.STOP and call_stacks.is_waiting_for_batch(root.stack):
        finding.advice.append(LogFact("waited-for-batch"))


def _advise_on_memory(finding: LogFinding, errors: list[LoggedFailure]) -> bool:
    """Add what the figures of an out-of-memory error suggest, and return whether they do."""
    for error in errors:
        if foreign := gpu_memory.find_foreign_memory(error.entry.text):
            finding.rows.append(facts.LogRow("Memory", foreign))
            finding.advice.append(LogFact("free-gpu"))
            return True
        if gpu_memory.exceeds_gpu(error.entry.text):
            finding.advice.append(LogFact("check-shapes"))
            return True
    return False


def _add_usual_advice(finding: LogFinding, root: LoggedFailure) -> None:
    if root.signature and root.signature.advice:
        finding.advice.append(LogFact("verbatim", root.signature.advice))
    elif root.role is Role.KILL:
        finding.advice.append(LogFact("suspect-memory"))
    elif root.cause == "unknown":
        finding.advice.append(LogFact("give-all-logs"))
    elif root.role is Role.TIMEOUT:
        finding.advice.append(UsualAdvice(root.cause))


def _cite_consequence(
    finding: LogFinding, root: LoggedFailure, others: list[LoggedFailure]
) -> None:
    """Cite a louder error that the user has seen, to make clear that it is not the cause."""
    later = [failure for failure in others if not failure.precedes(root)]
    errors = [
        error
        for error in with_role(later, *ERRORS, Role.VAGUE, Role.CHILD)
        if error.entry.text != root.entry.text and not is_launchers_report(error)
    ]
    consequence = next(iter(errors or with_role(later, Role.CRASH, Role.KILL)), None)
    if consequence is None:
        return
    finding.cite("Then", consequence, frame=consequence.own_frame)
    blamed = finding.blamed_ranks
    may_be_culprits = not blamed or consequence.rank in (None, *blamed)
    if not finding.frames and may_be_culprits and consequence.role in (Role.VAGUE, Role.EXCEPTION):
        finding.frames = telling_frames([consequence.stack])


def _cite_victims(finding: LogFinding, others: list[LoggedFailure]) -> None:
    blamed = finding.blamed_ranks
    for role, claim in _VICTIMS_CLAIMS.items():
        victims = [victim for victim in with_role(others, role) if victim.rank not in blamed]
        if victims:
            ranks = ranks_of(victims)
            label: facts.RowLabel | Writers = Writers(ranks) if ranks else "Others"
            finding.cite(label, victims[0], claim, victims[0].own_frame)


def explain_early_exit(symptom: LoggedFailure, job: JobLogs) -> LogFinding | None:
    """Return the finding that the peer which ranks lost had left with status 0, if that shows."""
    victims = ranks_of(with_role(job.failures, Role.PEER))
    if not victims:
        return None
    unharmed = job.all_ranks - victims
    finishes = [mark for mark in job.recent_marks("finish") if mark.rank in unharmed]
    exits = [ending for ending in _exits(job) if ending.entry.pid]
    gone = ranks_of(finishes) or _find_unaccounted(symptom, victims, exits, job)
    if not gone:
        return None
    finding = LogFinding("rank-exited-early", "likely", LogFact("left-early", who=Writers(gone)))
    finding.advice.append(UsualAdvice("rank-exited-early"))
    finding.blame(gone)
    if finishes:
        finding.cite(Writers(gone), finishes[0])
    else:
        finding.cite(Writers(gone), exits[-1], LogFact("left-no-error"))
    finding.cite(Writers(victims), symptom, LogFact("lost-contact"), symptom.own_frame)
    return finding


def _find_unaccounted(
    symptom: LoggedFailure, victims: frozenset[int], exits: list[LoggedFailure], job: JobLogs
) -> frozenset[int]:
    """Return the ranks that their launcher neither saw fail nor had to end."""
    ended: list[facts.AnyLocated] = [*exits, *job.recent_marks("dismissal")]
    gone = job.all_ranks - victims - ranks_of(ended)
    adds_up = len({process.entry.pid for process in ended}) + len(gone) == len(job.all_ranks)
    # A rank of another node is not among this launcher's failures either.
    is_on_this_node = len(job.all_ranks) <= _MAX_RANKS_ON_A_NODE and (
        "[127.0.0.1]" in symptom.entry.text
        or all(min(victims) < rank < max(victims) for rank in gone)
        or (gone <= job.writers and len(gone) < len(victims))
    )
    return gone if exits and adds_up and is_on_this_node else frozenset()
