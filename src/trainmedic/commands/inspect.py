"""`trainmedic inspect`: its arguments and its exit status."""

import argparse
import os
import re
import signal
import sys

from trainmedic.commands import output
from trainmedic.commands.parsing import Parser, seconds
from trainmedic.errors import Error
from trainmedic.supervise.options import GRACE_S

SURVIVORS_STATUS = 1
SUMMARY = "diagnose a running job that was started without trainmedic"
EPILOG = """\
examples:
  trainmedic inspect 4242                       any process of the job, \
such as one that nvidia-smi lists
  trainmedic inspect --stall-timeout 1m 4242    no step of this job takes a minute
  trainmedic inspect --kill 4242

Without --kill it changes nothing, and never pauses the job."""


def _parse_pid(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a process id, as `ps` or `nvidia-smi` shows them"
        )
    return int(text)


def _parse_limit(text: str) -> float:
    if (limit := seconds(text)) <= 0:
        raise argparse.ArgumentTypeError("0 would call every job hung")
    return limit


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--stall-timeout",
        type=_parse_limit,
        metavar="T",
        help="count T without progress as a hang, and watch for up to that long",
    )
    parser.add_argument(
        "--kill", action="store_true", help="then list the job's processes, and end them"
    )
    parser.add_argument(
        "--grace",
        type=seconds,
        default=GRACE_S,
        metavar="T",
        help=f"with --kill, most time to save a checkpoint on SIGTERM (default: {GRACE_S:g}s)",
    )
    parser.add_argument("pid", type=_parse_pid, metavar="PID", help="any process of the job")


def execute(parsed: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise Error("inspect reads Linux's /proc; run it on the host of the job")
    import asyncio

    return asyncio.run(_inspect(parsed))


async def _inspect(parsed: argparse.Namespace) -> int:
    from trainmedic import report
    from trainmedic.inspection.session import Inspection
    from trainmedic.report import terminal

    session = await Inspection.open(parsed.pid)
    if parsed.kill:
        session.check_right_to_end()
    _notify(f"Inspecting {session.describe()}")
    verdict = await session.judge(parsed.stall_timeout)
    if not parsed.json:
        is_undecided = verdict.cause == "none" and verdict.certainty == "unknown"
        title = "No hang found" if is_undecided else None
        output.write_if_possible(
            1, terminal.render(verdict, terminal.Style.for_descriptor(1), title)
        )
    survivors = []
    if parsed.kill:
        output.note("To be ended:", *session.list_processes())
        if verdict.cause != "none" or _confirm_kill():
            survivors = await session.end(parsed.grace, _notify)
            verdict.stopped_by = "trainmedic"
        else:
            _notify("Left running")
    if parsed.json:
        output.write_if_possible(1, report.to_json(verdict))
    return SURVIVORS_STATUS if survivors else 0


def _confirm_kill() -> bool:
    """Return whether to end a job that is not hung.

    A pid is easily mistyped, so someone at a terminal is asked.
    """
    if not (os.isatty(0) and os.isatty(2)):
        return True
    output.write_if_possible(2, b"trainmedic: No hang was found. End this job all the same? [y/N] ")
    # asyncio's handler would leave the read blocked.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return os.read(0, 1024).strip().lower() in (b"y", b"yes")
    finally:
        signal.signal(signal.SIGINT, previous)


def _notify(sentence: str) -> None:
    output.note(f"{sentence}.")
