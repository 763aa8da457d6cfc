#!/usr/bin/env python3
"""Run the drills side by side under trainmedic, torchrun and NVIDIA's ft_launcher, and judge them by drills.json.

    drills.py                                       every drill in tests/drills, under every contender
    drills.py nan_skip sigstop                      only these
    drills.py --nccl cuda-new                       those in tests/drills/nccl, on GPUs or else on the stand-in
    drills.py --under trainmedic trainmedic-20s     without the rivals
    drills.py --keep runs --stop-after 0            only the tables, of the runs so far

Each tool runs with its defaults, and with its best set-up for a limit of 20 s on a hang (drilling/contenders.py). A
drill has the same random rank and step under all of them. trainmedic, python and torchrun must be on PATH; ft_launcher
is installed into .tools/.

A job with a provable fault starts up alone, and has the cores until it ends or for 3 s after the fault. Of the others,
two start up at a time. Jobs that only wait overlap. After SIGINT or SIGTERM the tables show what has ended.

The exit status is 1 if trainmedic got a drill wrong or a run is missing, and the runs' folders are then kept.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

import cuda_builds  # noqa: E402
import installs  # noqa: E402
from drilling import analysers, contenders, scoring, tables, trials, turns  # noqa: E402

KINDS = ("provable", "unprovable", "healthy")  # in this order, as some of the later ones keep a core busy


def parse_arguments():
    def path(text):
        return Path(text).resolve()

    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--under", nargs="+", choices=contenders.CONTENDERS, default=contenders.CONTENDERS)
    parser.add_argument("--nccl", choices=cuda_builds.BUILDS, help="run the NCCL drills, on this build of torch")
    parser.add_argument("--jobs", type=path, help="a folder with a drills.json")
    parser.add_argument("--only", choices=["faulty", "healthy"])
    parser.add_argument("--seed", type=int, default=1, help="draws each drill's rank and step")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--step", type=int)
    parser.add_argument("--pause", type=float, default=25, help="length of a harmless slow phase")
    parser.add_argument("--deadline", type=float, default=10, help="seconds that trainmedic has for a provable fault")
    parser.add_argument("--give-up", type=float, default=trials.CAP_S, help="seconds after the fault")
    parser.add_argument("--starting", type=count, default=1, help="jobs with a provable fault that start up at once")
    parser.add_argument("--at-once", type=count, default=12, help="jobs in all; each takes over 1 GB")
    parser.add_argument("--stop-after", type=float, help="seconds after which unfinished runs are dropped")
    parser.add_argument("--keep", type=path, help="a folder for the runs; those that are in it are not repeated")
    args = parser.parse_args()
    args.jobs = args.jobs or TESTS / ("drills/nccl" if args.nccl else "drills")
    return args


def choose_drills(args):
    known = json.loads((args.jobs / "drills.json").read_text())
    if unknown := set(args.names) - set(known):
        sys.exit(f"no such drill: {', '.join(sorted(unknown))}")
    gpus = cuda_builds.with_gpus(args.nccl, {"PATH": os.environ["PATH"]}) if args.nccl else {}
    for name in args.names or known:
        facts, draw = known[name], random.Random(f"{args.seed} {name}")
        facts["env"] = facts.get("env", {}) | gpus
        rank, step = draw.randrange(facts["nproc"]), draw.choice([2, 3, 5, 11])
        if args.only in (None, "healthy" if facts["healthy"] else "faulty"):
            rank, step = rank if args.rank is None else args.rank, step if args.step is None else args.step
            yield trials.Drill(name, args.jobs, facts, rank, step, args.pause, args.give_up, bool(args.nccl))


def plan(args, home):
    """Each run's drill, contender and folder. A drill's contenders run next to each other, to meet the same load."""
    drills = sorted(choose_drills(args), key=lambda drill: KINDS.index(drill.kind))
    field = [contenders.CONTENDERS[name] for name in args.under]
    runs = [
        (drill, one, home / f"{drill.name}-{drill.rank}-{drill.step}-{one.name}")
        for drill in drills
        for one in field
        if one.can_run(drill)
    ]
    # Those that tell least come last, in case time runs out.
    return sorted(runs, key=lambda run: run[0].kind == "healthy" and run[1].stops_nothing)


def run_all(runs, args):
    cores, places = turns.Cores(), threading.Semaphore(args.at_once)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: cores.stopped.set())
    signal.setitimer(signal.ITIMER_REAL, args.stop_after or 0)

    def attempt(drill, contender, folder, turn):
        try:
            if not cores.stopped.is_set() and (outcome := trials.run(drill, contender, folder, turn)):
                score = scoring.judge(drill, contender, folder, outcome)
                print(f"{folder.name:52} {tables.cell(score)}", file=sys.stderr, flush=True)
        finally:
            turn.end()
            places.release()

    with ThreadPoolExecutor(args.at_once) as pool:
        attempts = []
        for drill, contender, folder in runs:
            places.acquire()
            turn = cores.take(args.starting * (1 if drill.kind == "provable" else 2))
            attempts.append(pool.submit(attempt, drill, contender, folder, turn))
    for one in attempts:
        one.result()


def analyse_dumps(runs):
    """After all runs, so that it takes nothing from them."""
    waiting = [
        (drill, folder)
        for drill, _, folder in runs
        if drill.kind != "healthy"
        and any(folder.glob(f"{contenders.DUMPS}*"))
        and not all((folder / f"{name}.txt").exists() for name in analysers.ANALYSERS)
    ]
    if waiting:
        command = [*contenders.with_nvrx(), "python", "-P", analysers.__file__, *(folder for _, folder in waiting)]
        if subprocess.run(command, env=os.environ | waiting[0][0].facts["env"]).returncode:
            print("The analysers failed, so the rivals' ranks and lines are too low. Run this again with --keep.\n")


def check_promises(scores, deadline_s):
    promised = [score for score in scores if score.is_promised]
    wrong = {score.folder: faults for score in promised if (faults := score.broken_promises(deadline_s))}
    print(f"trainmedic got {len(promised) - len(wrong)} of {len(promised)} drills wholly right")
    for folder, faults in wrong.items():
        print(f"  {folder}: {'; '.join(faults)}")
    return not wrong


def main():
    args = parse_arguments()
    if not shutil.which("trainmedic"):
        sys.exit("trainmedic is not on PATH")
    if args.nccl and not installs.find(args.nccl, "python"):
        sys.exit(f"no {args.nccl} in .tools/; run `make cuda-builds`")
    home = args.keep or Path(tempfile.mkdtemp(prefix="drills-"))
    if not (runs := plan(args, home)):
        sys.exit("nothing to run")
    contenders.install({contender for _, contender, _ in runs})
    if args.stop_after != 0:
        run_all([run for run in runs if not trials.saved_outcome(run[2])], args)
    if not (ended := [run for run in runs if trials.saved_outcome(run[2])]):
        sys.exit("no run has ended")
    analyse_dumps(ended)
    scores = [scoring.judge(*run, trials.saved_outcome(run[2])) for run in ended]
    print(*filter(None, (show(scores) for show in tables.ALL)), sep="\n\n")
    print(f"{len(ended)} of {len(runs)} runs have ended")
    passed = check_promises(scores, args.deadline) and len(ended) == len(runs)
    if passed and not args.keep:
        shutil.rmtree(home)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
