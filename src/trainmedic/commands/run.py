"""`trainmedic run`: its options, and the start of the front and the supervisor."""

import argparse
import gc
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmedic.cluster import meeting, placement
from trainmedic.commands.parsing import Parser
from trainmedic.commands.run_options import OPTIONS
from trainmedic.errors import Error
from trainmedic.storage import DEFAULT_PARENT
from trainmedic.supervise.options import CANNOT_START, Options

SUMMARY = "watch a training command, name the cause of a hang or crash, and clean up"
EPILOG = """\
examples:
  trainmedic run -- torchrun --nproc-per-node=4 train.py
  trainmedic run --stall-timeout 10m --restarts 3 -- ./train.sh
  srun trainmedic run -- python train.py

Durations read 20, 20s, 5m or 1h30m. Each option can also be set in the environment,
as in TRAINMEDIC_STALL_TIMEOUT=10m, or in a file: see `trainmedic settings --help`.
The exit status is the job's own, or 124 if trainmedic stopped the job."""


def add_arguments(parser: Parser) -> None:
    parser.usage = "trainmedic run [OPTION...] -- COMMAND..."
    parser.error_status = CANNOT_START
    for option in OPTIONS:
        settings: dict[str, Any] = {"type": option.read, "metavar": option.metavar}
        if option.name == "notify":
            settings = {"action": "append", "metavar": option.metavar}
        elif option.metavar is None:
            settings = {"action": "store_true", "default": None}
        parser.add_argument(f"--{option.name}", dest=option.field, help=option.help, **settings)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(parsed: argparse.Namespace) -> int:
    command = parsed.command[1:] if parsed.command[:1] == ["--"] else parsed.command
    if not command or not command[0]:
        parsed.parser.error("no command to run, as in `trainmedic run -- python train.py`")
    chosen = _chosen_options(parsed)
    place, chosen["meeting"] = _find_other_nodes(parsed.parser, command, chosen)
    if "folder" not in chosen:
        is_unnamed = place is not None and place.name == placement.UNNAMED
        if is_unnamed and not chosen["meeting"]:
            parsed.parser.error(
                "--nodes needs --dir, naming a folder that all nodes share, or a secret and --meet"
            )
        chosen["folder"] = new_folder(place.name if place and not is_unnamed else None)
    urls = _after_last_off(chosen.pop("notify", ()))
    status = watch(
        Options(tuple(command), notify=urls, placement=place or placement.ALONE, **chosen)
    )
    return status if status >= 0 else _die_of(-status)


def _find_other_nodes(
    parser: Parser, command: list[str], chosen: dict[str, Any]
) -> tuple[placement.Placement | None, meeting.Meeting | None]:
    """Return this supervisor's place and its meeting, and take their options out of `chosen`."""
    count, endpoint = chosen.pop("nodes", None), chosen.pop("meet", None)
    variable = os.fsencode(os.environ.get(meeting.SECRET_VARIABLE, ""))
    secret = chosen.pop("secret", meeting.trim_secret(variable))
    place = placement.find(os.environ, command, count)
    if not secret:
        if endpoint:
            parser.error(f"--meet needs the same {meeting.SECRET_VARIABLE} on all nodes")
        return place, None
    if place is None and count is None:
        place = placement.from_skypilot(os.environ)
        if endpoint and place is None:
            parser.error("--meet needs --nodes, as no launcher tells of other supervisors")
    return place, meeting.find(os.environ, place, secret, endpoint) if place else None


def _chosen_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """Return the options that a flag, or else a variable, or else a file gives, by field."""
    chosen = {}
    for option in OPTIONS:
        value = getattr(parsed, option.field)
        if value is None and (setting := parsed.settings.find(option)):
            value = setting.value
        if value is not None:
            chosen[option.field] = value
    return chosen


def _after_last_off(urls: Sequence[str]) -> tuple[str, ...]:
    """Return the URLs to notify. `off` takes back all before it."""
    newest_first = itertools.takewhile(lambda url: url.strip() != "off", reversed(urls))
    return tuple(newest_first)[::-1]


def _die_of(number: int) -> int:
    """Die of a signal. Only a container's first process survives its own, and gets a status."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    return 128 + number


def new_folder(name: str | None = None) -> Path:
    """Return the path of a run folder in the default place. Without a name it gets a unique one."""
    return DEFAULT_PARENT / (name or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def watch(options: Options) -> int:
    """Run the job under a supervisor. Return the status to exit with, or -N to die of signal N."""
    if sys.platform != "linux":
        raise Error("watching a job needs Linux", CANNOT_START)
    # Modules never become garbage. Keeping the collector off them speeds up the start and the exit,
    # and leaves their pages shared with the keeper.
    gc.disable()
    from trainmedic.supervise import front

    def supervise(link: front.Front) -> int:
        from trainmedic.supervise import launch  # after the fork, which keeps the front small

        gc.freeze()
        gc.enable()
        return launch.run(options, link)

    gc.freeze()
    try:
        return front.run(supervise)
    finally:
        gc.enable()
