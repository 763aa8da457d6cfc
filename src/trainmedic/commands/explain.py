"""`trainmedic explain`: its arguments and its exit status."""

import argparse
import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from trainmedic.commands import default_run, output
from trainmedic.commands.parsing import Parser
from trainmedic.errors import Error

BAR_AFTER_S = 1.0
HEAP_BYTES = 16 * 2**20
SUMMARY = "name the cause of a failure from its logs, or from a run folder"
EPILOG = """\
examples:
  trainmedic explain                           the latest run
  trainmedic explain slurm-123.out
  trainmedic explain --json logs/              all logs of one job, packed or not
  trainmedic explain node1-run node2-run       run folders, merged and judged again
  kubectl logs trainer-0 | trainmedic explain -

The exit status is 0 for any verdict, and 2 if an input cannot be read."""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--signatures",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="your own signatures, in TOML",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a log of one job, a folder of them, a run folder, or - for stdin "
        "(default: the latest run in ./trainmedic-runs)",
    )


def execute(parsed: argparse.Namespace) -> int:
    gc.disable()  # modules never become garbage
    from trainmedic import api
    from trainmedic.report import terminal

    gc.freeze()
    gc.enable()
    # Once glibc has freed this much at once, it stops returning each block's pages to the kernel.
    bytes(HEAP_BYTES)
    paths = parsed.paths or [_latest_run(parsed)]
    with _progress_bar() as advance:
        verdict = api.explain(*paths, signatures=parsed.signatures, on_progress=advance)
    if parsed.json:
        output.write(api.to_json(verdict))
    else:
        output.write(terminal.render(verdict, terminal.Style.for_descriptor(1)))
    return 0


def _latest_run(parsed: argparse.Namespace) -> Path:
    from trainmedic.storage.run_folder import RunFolder

    # Whoever pipes a log in must not take this verdict for the log's.
    is_fed = os.path.isfile("/dev/stdin") or Path("/dev/stdin").is_fifo()
    try:
        run = default_run.announce_latest(parsed, ". Stdin is read only with -" if is_fed else "")
    except Error as error:
        raise Error(f"{error}. To explain a log, name it, or - for stdin") from None
    if not RunFolder(run).has_evidence():  # several nodes save none before their first warning
        raise Error(f"{run} has no evidence yet; `trainmedic top` shows a job that is running")
    return run


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int | None], None] | None]:
    """Yield the callback that moves a bar on stderr, or None if that is no terminal."""
    if not os.isatty(2):
        yield None
        return
    from tqdm import tqdm

    # tqdm knows nothing of NO_COLOR, and would take a colour from TQDM_COLOUR.
    with tqdm(
        desc="reading", unit="B", unit_scale=True, delay=BAR_AFTER_S, leave=False, colour=None
    ) as bar:

        def advance(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
