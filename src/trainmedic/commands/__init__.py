"""The command line.

Each command is a module of its name, with SUMMARY, EPILOG, `add_arguments` and `execute`. Only the
one that is named is loaded, and it imports what it needs only when it runs. An `Error` that it
raises is printed in one line.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

import trainmedic
from trainmedic.commands import output
from trainmedic.commands.parsing import Parser, switch
from trainmedic.commands.setting_sources import Settings
from trainmedic.errors import Error

INTERRUPTED = 130  # the exit status after Ctrl-C
_COMMANDS = (
    "run",
    "top",
    "stacks",
    "explain",
    "inspect",
    "doctor",
    "history",
    "report",
    "settings",
    "selftest",
    "demo",
    "completion",
)
_WITHOUT_SETTINGS = ("doctor", "selftest", "demo", "completion")
EPILOG = """\
examples:
  trainmedic run -- torchrun --nproc-per-node=4 train.py    watch a job
  trainmedic explain slurm-123.out                          a job that has failed
  trainmedic inspect 4242                                   a job that is hung now
  trainmedic doctor --gpu H100                              before the job starts
  trainmedic selftest                                       check trainmedic on this machine

Each command has its own --help. Set NO_COLOR=1 for output without colours."""


def make_parser(names: Sequence[str] = _COMMANDS) -> Parser:
    """Return the parser of the whole command line, which knows these commands."""
    description = (trainmedic.__doc__ or "").partition("\n")[0]
    parser = Parser(prog="trainmedic", description=description, epilog=EPILOG)
    parser.add_argument(
        "--version", action="version", version=f"trainmedic {trainmedic.__version__}"
    )
    commands = parser.add_subparsers(prog=parser.prog, metavar="COMMAND", required=True)
    for name in names:
        command = importlib.import_module(f"{__name__}.{name}")
        command_parser = commands.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, epilog=command.EPILOG
        )
        command.add_arguments(command_parser)
        command_parser.add_argument(
            "--debug", action="store_true", help="log what trainmedic does, and why, to stderr"
        )
        command_parser.set_defaults(
            execute=command.execute,
            parser=command_parser,
            has_settings=name not in _WITHOUT_SETTINGS,
            uses_all_settings=name in ("run", "settings"),
        )
    parser.commands = commands.choices
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. An unknown option points to its own command's help."""
    words = sys.argv[1:] if arguments is None else arguments
    named = [word for word in words[:1] if word in _COMMANDS]
    parsed, unknown = make_parser(named or _COMMANDS).parse_known_args(words)
    if unknown:
        parsed.parser.error(f"unknown option {unknown[0]}")
    return parsed


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the status to exit with."""
    try:
        parsed = parse(arguments)
        if parsed.debug or parsed.parser.read_variable("debug", switch):
            _start_debug_log(parsed.parser.prog)
        if parsed.has_settings:
            parsed.settings = Settings(parsed.parser, parsed.uses_all_settings)
            parsed.settings.export_variables()
        return int(parsed.execute(parsed))
    except Error as error:
        output.note(output.printable(str(error)))
        return error.status
    except KeyboardInterrupt:
        return INTERRUPTED


def _start_debug_log(command: str) -> None:
    from trainmedic import debug

    if sys.stderr:  # if it is closed, descriptor 2 may come to be any file
        debug.enable(output.printable)
        debug.log("%s, release %s on Python %s", command, trainmedic.__version__, sys.version)
