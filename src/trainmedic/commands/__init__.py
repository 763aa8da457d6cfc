"""The command line. Each command's module adds its arguments, and imports what it needs only when it runs."""

import sys
from collections.abc import Sequence

import trainmedic
from trainmedic.commands import demo, doctor, explain, history, inspect, report, run
from trainmedic.commands.parsing import CommandError, Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="trainmedic", description=(trainmedic.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"trainmedic {trainmedic.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (run, explain, inspect, doctor, history, report, demo):
        command.add_to(commands)
    try:
        parsed, unknown = parser.parse_known_args(arguments)
        if unknown:
            parsed.parser.error(f"unknown option {unknown[0]}")
        status: int = parsed.execute(parsed)
    except CommandError as error:
        from trainmedic.report.terminal import plain

        print(f"trainmedic: {plain(str(error))}", file=sys.stderr)
        return error.status
    return status
