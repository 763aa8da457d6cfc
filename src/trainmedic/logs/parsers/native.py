"""Parses crashes and native backtraces, as the process, a debugger or the kernel reports them."""

import re

from trainmedic.binaries.symbols import demangle
from trainmedic.evidence import NativeFrame
from trainmedic.evidence.transcript import Backtrace
from trainmedic.logs.lines import LineOrigin, LogLine, contains_any
from trainmedic.logs.parsers import signals
from trainmedic.logs.parsers.log_builder import LogBuilder

_MAX_NATIVE_FRAMES = 80
_MAX_HANDLER_FRAMES = 8
# How many lines may lie between a crash and its Python stacks, between a crash and its first
# native frame, and between two native frames.
_PYTHON_STACK_GAP = 12
_FIRST_FRAME_GAP = 240
_FRAME_GAP = 2
_FATAL = "Segmentation fault|Aborted|Bus error|Illegal instruction|Floating[ -]point exception"

KEYWORDS = (
    "Fatal Python error", "fatal exception", "Signal handler", "*** SIG", "received signal SIG",
    "Signal: ", "terminated with signal SIG", "Caught signal", "Segmentation fault", "segfault at",
    "traps: ",
)  # fmt: skip
_CRASH = re.compile(
    rf"Fatal Python error: ({_FATAL})|Windows fatal exception: (access violation)"  # faulthandler
    r"|Signal handler: signal (\d\d?)\b"  # RETURNN
    r"|\*\*\* (SIG[A-Z]{3,4}) (?:\(@|received)"  # glog, Abseil
    r"|(?:Program|\") (?:received|terminated with) signal (SIG(?:SEGV|ABRT|BUS|ILL|FPE))"  # gdb
    r"|Caught signal (\d\d?) \("  # UCX
    rf"|\] Signal: ({_FATAL})"  # Open MPI
    r"|^(Segmentation fault): 11|`(Segmentation fault)` is detected"  # MXNet, Paddle
    r"|\[\d{1,9}\]:? (?:trap )?(segfault|general protection|invalid opcode|divide error) "  # Linux
)
_KERNEL = re.compile(r"\[(\d{1,9})\]:? .{0,200} in ([^\s\[]{1,200})\[")
_FRAME_FORMATS = (
    # c10
    re.compile(
        r"\s*frame #\d+: (?P<symbol>.{1,1500}?) \+ 0x\w+ \(0x\w+ in (?P<library>[^)]{1,500})\)"
    ),
    # gdb
    re.compile(
        r"#\d+ +(?:0x\w+ in )?(?P<symbol>\S.{0,1500}?) \([^()]{0,900}\)"
        r"(?: from (?P<library>\S+)| at (?P<file>[^\s:]+):(?P<line>\d{1,9}))?$"
    ),
    # glibc, as k2, Kaldi, RETURNN, Open MPI and UCX print it too
    re.compile(
        r"(?:\[[\w.:-]{1,80}\] )?(?:\[[ \d]{1,3}\] |\[bt\] \(\d+\) | ?\d+ +)?"
        r"(?P<library>[^\s(\[]{1,500})(?:\((?P<symbol>.{0,1500}?)(?:\+0x\w+)?\))? ?\[0x[0-9a-f]+\]$"
    ),
    # glog and Abseil
    re.compile(r"(?:PC: |\s+)@ +0x[0-9a-f]+ +(?:(?:\(unknown\)|\d+)  )?(?P<symbol>.+)"),
    # UCX with symbols
    re.compile(
        r" ?\d+ 0x[0-9a-f]{16} (?P<symbol>.{1,1500}?)\(\)  "
        r"(?:\?\?\?:0|(?P<file>[^\s:]+):(?P<line>\d{1,9}))"
    ),
)
_NO_SYMBOL = (None, "", "??", "(unknown)", "<unknown function>")
# The functions that report an error. They and their callees are not where it happened.
_HANDLER = re.compile(
    r"signal_?handler|SignalHandler|ucs_handle_error|sigaction|__restore_rt|faulthandler_"
    r"|segfault_logger"
    r"|^(?:k2::internal|kaldi)::(?:GetStackTrace|Logger|MessageLogger|KaldiGetStackTrace)"
    r"|^kaldi::KaldiAssertFailure|^google::LogMessage"
    r"|^c10::(?:Error::Error|detail::torch\w+Fail|ThrowEnforceNotMet)"
)
_SIGNAL_TRAMPOLINE = re.compile(r"lib(?:c|pthread|ucs)[.-][^/]*$")


def readable_symbol(symbol: str) -> str:
    """Demangle a symbol, and drop its return type, template arguments and parameters."""
    symbol = (
        demangle(symbol).replace("(anonymous namespace)::", "").replace("operator()", "operator")
    )
    outside_brackets = ""
    depth = 0
    for character in symbol:
        if character in "<({":
            depth += 1
        elif not depth:
            outside_brackets += character
        elif character in ">)}":
            depth -= 1
    words = outside_brackets.replace("::::", "::").split()
    return max((word for word in words if word not in ("const", "&")), key=len, default=symbol)


class BacktraceParser:
    """Follows one backtrace for each writer."""

    def __init__(self, builder: LogBuilder) -> None:
        self._builder = builder
        self._open: dict[LineOrigin, tuple[Backtrace, int]] = {}  # with its last line so far

    def recent_crash(self, line: LogLine) -> Backtrace | None:
        """Return the crash that this line comes right after."""
        backtrace, last_line = self._open.get(line.origin, (None, 0))
        if backtrace and backtrace.signal and line.number - last_line <= _PYTHON_STACK_GAP:
            return backtrace
        return None

    def feed(self, line: LogLine) -> bool:
        """Return whether the line reports a crash, or is a native frame."""
        if contains_any(line.text, KEYWORDS) and (crash := _CRASH.search(line.text)):
            backtrace = self._add_crash(line, signals.name(crash[crash.lastindex or 0]))
        elif frame := _parse_frame(line.text):
            backtrace = self._continued_by(line) or self._builder.add(Backtrace, line)
            _append_frame(backtrace, frame)
        else:
            return False
        self._open[line.origin] = backtrace, line.number
        return True

    def _add_crash(self, line: LogLine, signal: str | None) -> Backtrace:
        if kernel := _KERNEL.search(line.text):
            origin = LineOrigin(pid=int(kernel[1]))
            frames = (NativeFrame(kernel[2]),)
            return self._builder.add(Backtrace, line, origin, signal=signal, native=frames)
        return self._builder.add(Backtrace, line, signal=signal)

    def _continued_by(self, line: LogLine) -> Backtrace | None:
        if "frame #0: c10::Error::" in line.text:  # it begins the stack of an exception
            return None
        backtrace, last_line = self._open.get(line.origin, (None, 0))
        max_gap = _FRAME_GAP if backtrace and backtrace.native else _FIRST_FRAME_GAP
        return backtrace if line.number - last_line <= max_gap else None


def _append_frame(backtrace: Backtrace, frame: NativeFrame) -> None:
    """Add a frame, so that the backtrace starts below the handler that printed it."""
    depth = len(backtrace.native)
    is_trampoline = not depth and not frame.symbol and _SIGNAL_TRAMPOLINE.search(frame.library)
    if _HANDLER.search(frame.symbol or "") and depth < _MAX_HANDLER_FRAMES:
        backtrace.native = ()
    elif depth < _MAX_NATIVE_FRAMES and not is_trampoline:
        backtrace.native += (frame,)


def _parse_frame(text: str) -> NativeFrame | None:
    if "0x" not in text and not text.startswith("#"):
        return None
    match = next(filter(None, (pattern.match(text) for pattern in _FRAME_FORMATS)), None)
    if not match:
        return None
    fields = match.groupdict()
    return NativeFrame(
        library=fields.get("library") or "",
        symbol=None if fields["symbol"] in _NO_SYMBOL else readable_symbol(fields["symbol"]),
        file=fields.get("file"),
        line=int(fields["line"]) if fields.get("line") else None,
    )
