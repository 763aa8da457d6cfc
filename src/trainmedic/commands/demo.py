"""trainmedic demo"""

import argparse
import importlib.util
import shlex
import sys
from pathlib import Path

from trainmedic.commands import run
from trainmedic.commands.parsing import CommandError, Commands
from trainmedic.supervise.options import Options

SCENARIOS = {
    "skipped-batch": "one rank skips a NaN batch, and all deadlock at the next evaluation",
    "defunct-rank": "one rank fails and turns <defunct>, which its launcher never notices",
    "silent-segfault": "a native thread crashes with no trace",
    "hidden-segfault": "a helper process crashes, and its rank sees only EOFError",
}
EXAMPLES = """\
examples:
  trainmedic demo
  trainmedic demo hidden-segfault"""
JOBS = Path(__file__).resolve().parent.parent / "demos"


def add_to(commands: Commands) -> None:
    summary = "run a small three-rank job on the CPU into a real failure, and show the verdict"
    listing = "\n".join(f"  {name:17}{text}" for name, text in SCENARIOS.items())
    epilog = f"scenarios:\n{listing}\n\n{EXAMPLES}"
    parser = commands.add_parser("demo", help=summary, description=summary, epilog=epilog)
    default = next(iter(SCENARIOS))
    parser.add_argument(
        "scenario", nargs="?", choices=SCENARIOS, default=default, metavar="SCENARIO", help=f"default: {default}"
    )
    parser.set_defaults(execute=_execute)


def _execute(parsed: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise CommandError(
            f"the demo needs PyTorch; install it with `{shlex.quote(sys.executable)} -m pip install torch numpy`"
        )
    script = JOBS / f"{parsed.scenario.replace('-', '_')}.py"
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=3", "--local-addr=127.0.0.1")
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    command = ("env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", sys.executable, *torchrun, *rendezvous, str(script))
    print(f"Demo: {SCENARIOS[parsed.scenario]}.\nThe job is {script}\n", file=sys.stderr, flush=True)
    run.watch(Options(command, run.new_folder()))
    return 0
