"""Lists, counts, sizes and times in words."""

from collections.abc import Iterable, Sequence

from trainmedic.diagnose.call_stacks import file_name
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Frame, Location, Process
from trainmedic.evidence.timeline import RankTrack
from trainmedic.iterables import group_by
from trainmedic.signal_names import signal_name as signal_name

_IRREGULAR_PLURALS = {"is": "are", "was": "were", "has": "have", "does": "do"}


def numbers(values: Iterable[int], most_runs: int = 6) -> str:
    """Return numbers as ranges, such as "0, 2-5, 7"."""
    places = {value: place for place, value in enumerate(sorted(set(values)))}
    # Consecutive numbers are all equally far from their places.
    runs = list(group_by(places, lambda value: value - places[value]).values())
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most_runs]]
    return _with_more(shown, hidden=sum(map(len, runs[most_runs:])))


def some(names: Sequence[str], most: int = 3) -> str:
    """Return the first names and a count of the rest, such as "a, b, c and 2 more"."""
    return _with_more(names[:most], hidden=len(names[most:]))


def _with_more(shown: Sequence[str], hidden: int) -> str:
    listed = ", ".join(shown)
    return f"{listed} and {hidden} more" if hidden else listed


def ranks(values: Iterable[int]) -> str:
    """Return a phrase such as "rank 1" or "ranks 0, 2-5", or an empty one if there are none."""
    values = set(values)
    return prefixed("rank " if len(values) == 1 else "ranks ", numbers(values))


def prefixed(prefix: str, value: object) -> str:
    """Return an optional part of a sentence: nothing if the value is None or an empty text."""
    return "" if value in (None, "") else f"{prefix}{value}"


def noted(text: str, *notes: str | None) -> str:
    """Return a text with those notes that are not empty, such as "H100 (sm_90, 80 GiB)"."""
    listed = ", ".join(filter(None, notes))
    return f"{text} ({listed})" if listed else text


def process_name(rank_map: RankMap, process: Process) -> str:
    """Return what to call a process, such as "rank 1" or "a data worker of rank 1 (pid 7)"."""
    rank = rank_map.rank(process)
    pid = process.local_pid
    if rank is not None and rank_map.owner(process) is process:
        return f"rank {rank}"
    if process.data_worker:
        return f"a data worker{prefixed(' of rank ', rank)} (pid {pid})"
    if rank is not None:
        return f"a helper process of rank {rank} (pid {pid})"
    if process.command and (program := file_name(process.command[0])):
        return f"the process {program} (pid {pid})"
    return f"the process with pid {pid}"


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 process", "2 processes" or "3 libraries"."""
    if number == 1:
        return f"{number} {noun}"
    if noun.endswith("y"):
        return f"{number} {noun[:-1]}ies"
    return f"{number} {noun}es" if noun.endswith("s") else f"{number} {noun}s"


def plural(phrase: str, count: int) -> str:
    """Make a phrase's first word agree with `count` subjects: "waits in" becomes "wait in"."""
    if count == 1:
        return phrase
    verb, space, rest = phrase.partition(" ")
    return _IRREGULAR_PLURALS.get(verb, verb.removesuffix("s")) + space + rest


def sentence(text: str) -> str:
    """Return a phrase with a capital and a full stop."""
    stop = "" if text.endswith((".", "!", "?")) else "."
    return text[:1].upper() + text[1:] + stop


def shorten(text: str, most: int) -> str:
    """Return at most `most` characters, with "..." at the end if any are lost."""
    return text if len(text) <= most else text[: most - 3] + "..."


def first_line(text: str, most: int = 200) -> str:
    return shorten(text.strip().partition("\n")[0], most)


def duration(seconds: float) -> str:
    """Return a time such as "45 s", "12 min" or "2.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """Return a number of bytes in the smallest unit that keeps it short."""
    for unit in ("bytes", "KiB", "MiB"):
        if count < 10_240:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.0f} GiB"


def place(frame: Frame | Location) -> str:
    """Return a text such as "train.py:27 main"."""
    return f"{file_name(frame.file)}:{frame.line} {frame.function}"


def native_place(symbol: str | None, library: str | None) -> str:
    """Return a phrase such as " in memcpy (libc.so.6)", with as much of it as is known."""
    return prefixed(" in ", noted(symbol, library) if symbol else library)


def status(number: int, of_signal: str, of_exit: str) -> str:
    """Return `of_signal` with the name of signal N for the status -N, or else `of_exit` with it."""
    return f"{of_signal} {signal_name(-number)}" if number < 0 else f"{of_exit} {number}"


def track_name(track: RankTrack) -> str:
    return f"pid {track.pid}" if track.rank is None else f"rank {track.rank}"
