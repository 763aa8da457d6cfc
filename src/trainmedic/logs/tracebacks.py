"""Reads the tracebacks and faulthandler's dumps of a live job, with the parsers of `explain`.

`trainmedic run` imports this module at start-up, so the parsers are imported only when needed.
"""

import re

from trainmedic.evidence import Crash, Printed, Raised, Thread
from trainmedic.evidence.transcript import LoggedException
from trainmedic.iterables import group_by
from trainmedic.logs import lines
from trainmedic.logs.catalogue import Catalogue
from trainmedic.logs.parsers import signals
from trainmedic.signal_names import Signal

_CHARACTER_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_PROBE = "/trainmedic/probe/"


def find_tracebacks(output: str, first_rank: int = 0) -> list[Printed]:
    """Return the complete tracebacks in a job's output, each with its rank if a prefix shows it.

    `first_rank` is the lowest rank on this node, as torchrun's prefix gives only the local rank.
    """
    if "most recent call last" not in output:
        return []
    from trainmedic.logs import parsing

    log = parsing.parse([(1, output)], "", lines.UNKNOWN_ORIGIN, Catalogue(()))
    lines_by_number = group_by(lines.split(output), lambda line: line.number)
    return [
        _to_printed(entry, lines_by_number[entry.line], first_rank)
        for entry in log.entries
        if isinstance(entry, LoggedException) and entry.name and entry.stack
    ]


def _to_printed(exception: LoggedException, row: list[lines.LogLine], first_rank: int) -> Printed:
    # The entry quotes only the start of its line, and a signature may need the rest.
    line = next(line for line in row if exception.name in line.text)
    message = line.text.partition(f"{exception.name}:")[2].strip()
    # A rank on a traceback means that the error ended it. torch's own prefix shows that, but a
    # launcher also labels the errors that were caught.
    is_labelled = line.origin != lines.UNKNOWN_ORIGIN
    ended_rank = line.origin.rank is not None or (is_labelled and exception.fate == "uncaught")
    error = Raised(exception.name, message, exception.stack, time=0.0)
    rank = exception.rank if ended_rank else None
    if rank is not None and line.origin.rank is None and rank == line.origin.local_rank:
        rank += first_rank  # the parser has taken this for the job's only node
    return Printed(error, rank)


def read_dump(dump: str, crash: Crash) -> None:
    """Fill in the signal and the threads of `crash` from what faulthandler wrote."""
    from trainmedic.logs.parsers.dumps import parse_fault_frame

    name = signals.name(dump.partition("\n")[0].removeprefix("Fatal Python error: "))
    crash.signal = int(Signal[name]) if name else None
    blocks = without_probe(dump).split("\n\n")
    blocks = [block for block in blocks if "(most recent call first)" in block]
    threads: list[Thread] = []
    for index, block in enumerate(blocks):
        text = _CHARACTER_ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), block)
        stack = tuple(filter(None, map(parse_fault_frame, text.splitlines())))
        thread = Thread(stack, main=index == len(blocks) - 1)  # the newest thread is dumped first
        is_current = block.startswith(("Current thread", "Stack"))
        crash.in_python_thread |= is_current
        threads.insert(0 if is_current else len(threads), thread)
    crash.threads = tuple(threads)


def without_probe(dump: str) -> str:
    """Return the dump as it would be without the probe's thread and frames."""
    blocks = dump.split("\n\n")
    blocks = [block for block in blocks if not (_PROBE in block and " in _serve\n" in block)]
    rows = "\n\n".join(blocks).splitlines(keepends=True)
    return "".join(row for row in rows if _PROBE not in row)
