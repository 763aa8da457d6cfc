"""Parses what NCCL's watchdog and torch's debug check say of a rank's collectives."""

import math
import re

from trainmedic.evidence import Frame
from trainmedic.evidence.collectives import SAME_INPUT_SIZE, normal_kind
from trainmedic.evidence.transcript import LoggedCollective
from trainmedic.logs.lines import LogLine
from trainmedic.logs.parsers.log_builder import MAX_FRAMES, LogBuilder

KEYWORDS = ("WorkNCCL(", "ast enqueued", "Stack trace of the failed collective:")

# The commas show that no wrap has cut a word or a number short, which would look like a mismatch.
_WORK = re.compile(
    r"WorkNCCL\(SeqNum=(?P<number>\d{1,12}), OpType=(?P<kind>\w{1,40}),"
    r"(?: NumelIn=(?P<size>\d{1,18}),)?"
)
_STATUS = re.compile(
    r"ast enqueued (?:NCCL )?work: (-?\d{1,12}), (?:last started work: [^,]{1,80}, )?"
    r"last completed (?:NCCL )?work: (-?\d{1,12})"
)
# Under TORCH_DISTRIBUTED_DEBUG=DETAIL. The first of the two ranks in the message is the writer.
_FINGERPRINT = re.compile(
    r"on ranks\. Rank (?P<member>\d{1,6}) is running collective: CollectiveFingerPrint\("
    r"SequenceNumber=(?P<number>\d{1,12}),? ?OpType=(?P<kind>\w{1,40})[,)]"
    r"(?: TensorShape=\[(?P<shape>[\d, ]{0,100})\],)?"
)
_GROUP = re.compile(
    r"\[(?:(?:PG ID \d+ )?PG (?:GUID )?(\w{1,64}) ?(?:\([^)]{0,80}\))? )?Rank (\d{1,6})\]"
)
_NCCL2_TIMEOUT = re.compile(r"\[TC\]\[rank=(\d{1,6})\]\[name=([^\]]{1,80})\] Operation timed out")
_FRAME = re.compile(r"\s*#(\d{1,4}) (\S{1,200}) from (.{1,500}):(\d{1,9})$")
_UNNAMED = (None, "?")


class WatchdogParser:
    """Makes one entry of each collective, though several lines tell its parts."""

    def __init__(self, builder: LogBuilder) -> None:
        self._builder = builder
        # By the global rank, or else the rank within the group.
        self._latest: dict[int | None, LoggedCollective] = {}
        self._awaiting_stack: dict[int | None, list[LoggedCollective]] = {}  # by the global rank
        self._receiving_stack: LoggedCollective | None = None

    def feed(self, line: LogLine, previous: LogLine | None) -> None:
        """Note the collective that a line names. Other parsers still read the line as an error."""
        if previous and line.text.startswith("WorkNCCL("):  # a wrap has cut off its start
            line = previous._replace(text=f"{previous.text} {line.text}")
        text = line.text
        if "WorkNCCL(" in text and (work := _WORK.search(text)):
            self._read_work(line, work)
        elif "ast enqueued" in text and (status := _STATUS.search(text)):
            self._read_status(line, enqueued=int(status[1]), completed=int(status[2]))
        elif "FingerPrint(" in text and (fingerprint := _FINGERPRINT.search(text)):
            self._read_fingerprint(line, fingerprint)
        elif "[TC]" in text and (timeout := _NCCL2_TIMEOUT.search(text)):
            self._builder.add(LoggedCollective, line, member=int(timeout[1]), group=timeout[2])
        elif "Stack trace of the failed collective:" in text:
            # The line names no group, so of several timeouts of one rank none gets the stack.
            candidates = self._awaiting_stack.pop(line.origin.rank, [])
            self._receiving_stack = candidates[0] if len(candidates) == 1 else None

    def feed_frame(self, line: LogLine) -> bool:
        """Return whether the line is a frame of the failed collective. It has no rank in front."""
        collective = self._receiving_stack
        if not collective or " from " not in line.text:
            return False
        match = _FRAME.match(line.text)
        if not match:
            return False
        depth, function, file, number = match.groups()
        if int(depth) == len(collective.stack) < MAX_FRAMES:
            collective.stack += (Frame(file, int(number), function),)
        else:
            self._receiving_stack = None  # a line is missing, or is another rank's
        return True

    def _read_work(self, line: LogLine, work: re.Match[str]) -> None:
        group, member = _parse_group(line)
        number = int(work["number"])
        kind = work["kind"].strip("_").lower()
        if self._is_repeated_by_runtime(line, group, member, number):
            return
        writer = _writer_key(line, member)
        earlier = self._latest.get(writer)
        if earlier and (earlier.number, earlier.kind) == (number, kind) and group in _UNNAMED:
            group = earlier.group
        entry = self._latest[writer] = self._builder.add(
            LoggedCollective, line, group=group, member=member, number=number, kind=kind
        )
        if work["size"] and normal_kind(kind) in SAME_INPUT_SIZE:
            entry.size = int(work["size"])
        if "terminated with exception" not in line.text:
            self._awaiting_stack.setdefault(line.origin.rank, []).append(entry)

    def _read_fingerprint(self, line: LogLine, fingerprint: re.Match[str]) -> None:
        member, kind = int(fingerprint["member"]), fingerprint["kind"].strip("_").lower()
        if line.origin.rank != member:  # a launcher repeats it, or it is of some subgroup
            return
        number = int(fingerprint["number"])
        entry = self._builder.add(
            LoggedCollective, line, group="0", member=member, number=number, kind=kind
        )
        if fingerprint["shape"] is not None and normal_kind(kind) in SAME_INPUT_SIZE:
            entry.size = math.prod(map(int, re.findall(r"\d+", fingerprint["shape"])))

    def _is_repeated_by_runtime(
        self, line: LogLine, group: str | None, member: int | None, number: int
    ) -> bool:
        """Return whether the C++ runtime repeats a watchdog's line, without the global rank."""
        if line.origin.rank is not None or "what():" not in line.text:
            return False
        return any(
            (earlier.group, earlier.member, earlier.number) == (group, member, number)
            for earlier in self._latest.values()
        )

    def _read_status(self, line: LogLine, enqueued: int, completed: int) -> None:
        group, member = _parse_group(line)
        earlier = self._latest.get(_writer_key(line, member))
        if earlier and earlier.group in _UNNAMED and completed < earlier.number <= enqueued:
            earlier.group = group or earlier.group
            return
        is_done = enqueued == completed
        number = enqueued if is_done else max(completed, 0) + 1
        self._builder.add(
            LoggedCollective, line, group=group, member=member, number=number, done=is_done
        )


def _writer_key(line: LogLine, member: int | None) -> int | None:
    return member if line.origin.rank is None else line.origin.rank


def _parse_group(line: LogLine) -> tuple[str | None, int | None]:
    """Return the group's name, and the writer's rank within it."""
    match = _GROUP.search(line.text)
    if not match:
        return None, None
    member = int(match[2])
    if match[1] is None and line.origin.rank not in (None, member):
        return "?", member  # a subgroup, which a later line may name
    return match[1], member
