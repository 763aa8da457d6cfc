"""Parses the stack dumps of py-spy and faulthandler, and the dead or frozen processes in `ps`."""

import re
import sys
from dataclasses import dataclass, field

from trainmedic import launchers
from trainmedic.evidence import Frame
from trainmedic.evidence.transcript import Backtrace, LoggedStacks, Mark
from trainmedic.logs.lines import LineOrigin, LogLine
from trainmedic.logs.parsers.log_builder import MAX_FRAMES, LogBuilder

KEYWORDS = ("most recent call first", "MainThread", "<defunct>")
_MAX_GAP_LINES = 4  # of other text, in the middle of a dump

_PROCESS = re.compile(r"Process (\d{1,9}): (\S.*)")
_SPY_THREAD = re.compile(r'Thread (?:0x[0-9A-F]+|\d+) \((?:idle|active|active\+gil)\)(?:: "(.*)")?')
_SPY_FRAME = re.compile(r"\s*(\S{1,200}) \(([^()]{1,500}?)(?::(\d{1,9}))?\)$")
_FAULT_THREAD = re.compile(
    r"(Current thread|Thread|Stack) (?:0x[0-9a-f]+ (?:\[.{0,40}\] )?)?\(most recent call first\):"
)
_FAULT_FRAME = re.compile(r'\s*File "(.*?)", line (?:(\d{1,9})|\?\?\?) in (.*)')
_HEADING = re.compile(r"\W{0,10}rank ?(\d{1,6})\W{0,10}", re.IGNORECASE)
_LOCAL_RANK = re.compile(r"--local[-_]rank[= ](\d{1,3})\b")
_ZOMBIE = re.compile(r"(?<![\w.:])(\d{2,9})\s.{0,200}<defunct>")
_FROZEN = re.compile(
    r"(?:[^\s\d]\S{0,40} +)?(\d{2,9}) [^:]{0,80}?(?<= )[TD][sl+<N]{0,4} "
    r".{0,60}\d:\d\d\S* .{0,80}python"
)


@dataclass
class _OpenDump:
    """A dump whose threads are still being listed. Its entry gets the stack of the best one."""

    entry: LoggedStacks | Backtrace
    is_spy: bool
    last_line: int = 0
    wants_thread: bool = True  # the one that is being listed
    is_settled: bool = False  # no later thread is a better one
    frames: list[Frame] = field(default_factory=list)

    def begin_thread(self, line: LogLine, may_be_best: bool, is_best: bool) -> None:
        self.wants_thread = may_be_best and not self.is_settled
        self.is_settled |= is_best
        self.frames = []
        self.last_line = line.number

    def feed_frame(self, line: LogLine) -> bool:
        frame = _parse_spy_frame(line.text) if self.is_spy else parse_fault_frame(line.text)
        if frame is None:
            return False
        self.last_line = line.number
        if self.wants_thread and frame.line and len(self.frames) < MAX_FRAMES:
            self.frames.append(frame)
            self.entry.stack = tuple(self.frames)
        return True


class DumpParser:
    """Keeps one stack of each dumped process: the main thread's, or the one that crashed."""

    def __init__(self, builder: LogBuilder) -> None:
        self._builder = builder
        self._open: dict[LineOrigin, _OpenDump] = {}
        self._process_line: LogLine | None = None  # with which py-spy starts
        self._heading: LogLine | None = None  # the rank that someone wrote above a dump
        self._completed: LoggedStacks | Backtrace | None = None  # all its threads were listed

    def feed(self, line: LogLine, crash: Backtrace | None) -> bool:
        """Return whether the line is part of a dump. `crash` is one that came just before it."""
        text = line.text
        dump = self._open.get(line.origin)
        if dump and line.number - dump.last_line > _MAX_GAP_LINES:
            del self._open[line.origin]
            dump = None
        if dump and dump.feed_frame(line):
            return True
        if self._note_heading(line):
            self._open.pop(line.origin, None)
            return False
        if "(" in text and (thread := _SPY_THREAD.match(text.lstrip())):
            self._begin_spy_thread(line, dump, is_main=thread[1] == "MainThread")
        elif "call first" in text and (thread := _FAULT_THREAD.search(text)):
            self._begin_fault_thread(line, dump, crash, is_current=thread[1] != "Thread")
        elif dump and text.startswith("Extension modules: "):  # faulthandler's last line
            self._completed = self._open.pop(line.origin).entry
        else:
            return self._feed_ps(line)
        return True

    def _note_heading(self, line: LogLine) -> bool:
        """Remember a line that says whose dump follows, and return whether this is one."""
        if line.text.startswith("Process ") and _PROCESS.match(line.text):
            self._process_line = line
        elif len(line.text) < 30 and (heading := _HEADING.fullmatch(line.text)):
            self._heading = line._replace(origin=line.origin._replace(rank=int(heading[1])))
        else:
            return False
        return True

    def _feed_ps(self, line: LogLine) -> bool:
        if "<defunct>" in line.text and (row := _ZOMBIE.search(line.text)):
            self._builder.add(Mark, line, LineOrigin(pid=int(row[1])), kind="defunct")
        elif "python" in line.text and (row := _FROZEN.match(line.text.lstrip())):
            self._builder.add(Mark, line, LineOrigin(pid=int(row[1])), kind="frozen")
        else:
            return False
        return True

    def _begin_spy_thread(self, line: LogLine, dump: _OpenDump | None, is_main: bool) -> None:
        if dump is None or (is_main and dump.is_settled):
            dump = self._open[line.origin] = self._open_spy_dump(line)
        dump.begin_thread(line, may_be_best=is_main or not dump.entry.stack, is_best=is_main)

    def _open_spy_dump(self, line: LogLine) -> _OpenDump:
        heading = _if_recent(self._heading, line, within=8)
        self._heading = None
        origin = self._builder.writer(heading or line)._replace(pid=None)
        process_line = _if_recent(self._process_line, line, within=6)
        command = ""
        if process_line and (process := _PROCESS.match(process_line.text)):
            origin = origin._replace(pid=int(process[1]))
            command = process[2]
        if local_rank := _LOCAL_RANK.search(command):
            origin = origin._replace(local_rank=int(local_rank[1]))
        entry = self._builder.add(LoggedStacks, process_line or line, origin)
        # No thread of a launcher or of multiprocessing's tracker is of interest.
        is_launcher = launchers.mentions_launcher(command, launchers.Trait.PARENT_OF_RANKS)
        is_helper = is_launcher or "resource_tracker" in command
        return _OpenDump(entry, is_spy=True, is_settled=is_helper)

    def _begin_fault_thread(
        self, line: LogLine, dump: _OpenDump | None, crash: Backtrace | None, is_current: bool
    ) -> None:
        if crash is self._completed:
            crash = None
        if dump is None or (crash and crash is not dump.entry):
            entry = crash or self._builder.add(LoggedStacks, line)
            dump = self._open[line.origin] = _OpenDump(entry, is_spy=False)
        # The main thread comes last. In a crash, the current one matters more.
        has_crashed = is_current and isinstance(dump.entry, Backtrace)
        dump.begin_thread(line, may_be_best=True, is_best=has_crashed)


def _if_recent(earlier: LogLine | None, line: LogLine, within: int) -> LogLine | None:
    return earlier if earlier and line.number - earlier.number < within else None


def parse_fault_frame(text: str) -> Frame | None:
    """Parse a frame of faulthandler. One whose line is unknown gets line 0."""
    match = _FAULT_FRAME.match(text)
    return Frame(match[1], int(match[2] or 0), match[3]) if match else None


def _parse_spy_frame(text: str) -> Frame | None:
    """Parse a frame of py-spy. A native one gets line 0."""
    match = _SPY_FRAME.match(text)
    if not match or match[2] in ("idle", "active"):
        return None
    name, file, line = match.groups("0")
    function = name.rpartition(".")[2] or name  # newer versions put the class in front
    return Frame(_restore_path(file), int(line) if ".py" in file else 0, function)


def _restore_path(file: str) -> str:
    """Mark a path as Python's or torch's. py-spy cuts it down to its package, which hides that."""
    package = file.partition("/")[0].removesuffix(".py")
    if package in sys.stdlib_module_names and package not in ("test", "code"):
        return f"<python>/{file}"
    return f"<python>/site-packages/{file}" if package == "torch" else file
