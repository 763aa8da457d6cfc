"""Counts how far this process has come, and pushes the counts to the supervisor."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from time import monotonic  # bound now, before a test library can replace it

from . import link

REPORT_EVERY_S = 0.2
MARK_EVERY_S = 0.05
STEPS_AHEAD = 2  # that a host may finish while its GPU still does what came before them

_counts = dict.fromkeys(
    ("steps", "forwards", "backwards", "batches", "messages", "replays", "saves", "launches"), 0
)
_last_counted_at: dict[str, float] = {}
_next_report_at = _next_mark_at = 0.0
_marked_until: dict[str, int] = {}  # by mark, the count of steps at which it ends
_progress_at_last_save: tuple[int, int] | None = None

# The dict's own methods, as each step calls them, and a function of Python would cost far more.
read = _counts.copy  # all counts, with the fields of evidence.Counters
value = _counts.__getitem__  # one of them
current = _counts  # only to be read, where even that call is too much


def count(name: str) -> float:
    """Add 1 to a counter, report all of them if a report is due, and return the time."""
    global _next_report_at
    _counts[name] += 1
    now = _last_counted_at[name] = monotonic()
    if now >= _next_report_at:
        _next_report_at = now + REPORT_EVERY_S
        _report()
    return now


def _report() -> None:
    link.send("progress", counters=_counts, handles_ctrl_c=handles_ctrl_c(), marks=marks())


def mark(name: str, is_reported: bool = True) -> None:
    """Note a sign of work other than a step, which is one of evidence.Mark.

    It is reported at once, as that work may hold the GIL and so silence the responder.
    """
    global _next_mark_at
    uses_cuda = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
    until = _counts["steps"] + 1 + (STEPS_AHEAD if uses_cuda else 0)
    if _marked_until.get(name) == until:
        return
    _marked_until[name] = until
    if is_reported and monotonic() >= _next_mark_at:
        _next_mark_at = monotonic() + MARK_EVERY_S
        _report()


def marks() -> list[str]:
    """Return the marks that no step has ended yet."""
    return [name for name, until in list(_marked_until.items()) if _counts["steps"] < until]


def count_save() -> None:
    """Count a saved file, and report it at once, as a crash may follow.

    Of a checkpoint that is written tensor by tensor, only the first file is reported at once.
    """
    global _next_report_at, _progress_at_last_save
    progress = _counts["steps"], _counts["backwards"]
    if progress != _progress_at_last_save:
        _progress_at_last_save = progress
        _next_report_at = 0.0
    mark("save", is_reported=False)
    count("saves")


def adjust(name: str, change: int) -> None:
    """Correct a counter, without a report."""
    _counts[name] += change


def latest_step() -> tuple[int, float] | None:
    """Return the number of steps and when the last ended. With no optimizer, use the next best."""
    for name in ("steps", "replays", "backwards", "batches"):
        if name in _last_counted_at:
            return _counts[name], _last_counted_at[name]
    return None


def handles_ctrl_c() -> bool:
    """Return whether the job has installed a Python handler of its own for SIGINT."""
    handler = _signal.getsignal(_signal.SIGINT)
    return callable(handler) and handler is not _signal.default_int_handler


def reset() -> None:
    """Set all counters to 0."""
    _counts.update(dict.fromkeys(_counts, 0))
    _last_counted_at.clear()
    _marked_until.clear()
