#!/usr/bin/env python3
"""Run the drills side by side under trainmedic, torchrun and NVIDIA's ft_launcher, and judge them by drills.json.

    drills.py                                       every drill in tests/drills, under every contender
    drills.py nan_skip sigstop                      only these
    drills.py --under trainmedic trainmedic-20s     without the rivals

Each tool runs with its defaults, and with a limit of 20 s for a hang. A drill has the same random rank and step under
all of them. trainmedic, python and torchrun must be on PATH; ft_launcher is installed into .tools/. The exit status is
1 if trainmedic got a drill wrong, and the runs' folders are then kept.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

from drilling import contenders, scoring, tables, trials  # noqa: E402


def parse_arguments():
    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--under", nargs="+", choices=contenders.CONTENDERS, default=contenders.CONTENDERS)
    parser.add_argument("--jobs", type=path, default=TESTS / "drills", help="a folder with a drills.json")
    parser.add_argument("--only", choices=["faulty", "healthy"])
    parser.add_argument("--seed", type=int, default=1, help="draws each drill's rank and step")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--step", type=int)
    parser.add_argument("--pause", type=float, default=25, help="length of a harmless slow phase")
    parser.add_argument("--deadline", type=float, default=10, help="seconds that trainmedic has for a provable fault")
    parser.add_argument("--at-once", type=int, default=4, help="hung jobs idle, so several fit on a core")
    parser.add_argument("--keep", type=path, help="a folder for the runs; those that are in it are not repeated")
    return parser.parse_args()


def choose_drills(args):
    known = json.loads((args.jobs / "drills.json").read_text())
    if unknown := set(args.names) - set(known):
        sys.exit(f"no such drill: {', '.join(sorted(unknown))}")
    for name in args.names or known:
        facts, draw = known[name], random.Random(f"{args.seed} {name}")
        rank, step = draw.randrange(facts["nproc"]), draw.choice([2, 3, 5, 11])
        if args.only in (None, "healthy" if facts["healthy"] else "faulty"):
            rank, step = rank if args.rank is None else args.rank, step if args.step is None else args.step
            yield trials.Drill(name, args.jobs, facts, rank, step, args.pause)


def main():
    args = parse_arguments()
    if not shutil.which("trainmedic"):
        sys.exit("trainmedic is not on PATH")
    field = [contenders.CONTENDERS[name] for name in args.under]
    # A drill's contenders run next to each other, so that they meet the same load.
    pairs = [(drill, one) for drill in choose_drills(args) for one in field if one.can_run(drill)]
    if not pairs:
        sys.exit("nothing to run")
    contenders.install({one for _, one in pairs})
    home = args.keep or Path(tempfile.mkdtemp(prefix="drills-"))

    def attempt(drill, contender):
        folder = home / f"{drill.name}-{drill.rank}-{drill.step}-{contender.name}"
        score = scoring.judge(drill, contender, folder, trials.run(drill, contender, folder))
        print(f"{folder.name:48} {tables.cell(score)}", file=sys.stderr, flush=True)
        return score

    with ThreadPoolExecutor(args.at_once) as pool:
        scores = list(pool.map(attempt, *zip(*pairs, strict=True)))

    loads = [score.outcome.load for score in scores]
    print(tables.details(scores), tables.summary(scores), sep="\n\n")
    print(f"\nLoad average: median {statistics.median(loads):.1f}, highest {max(loads):.1f}")
    promised = [score for score in scores if score.is_promised]
    wrong = {score.folder: faults for score in promised if (faults := score.broken_promises(args.deadline))}
    print(f"trainmedic got {len(promised) - len(wrong)} of {len(promised)} drills wholly right")
    for folder, faults in wrong.items():
        print(f"  {folder}: {'; '.join(faults)}")
    if not wrong and not args.keep:
        shutil.rmtree(home)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
