#!/usr/bin/env python3
"""What watching costs a healthy job: its steps, its start and its output, each beside the same job unwatched.

    overhead.py            all three
    overhead.py step       or start, or output

The two kinds of run take turns, so that a change in the machine's load reaches both.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trainmedic

JOBS = Path(__file__).resolve().parent / "jobs"
FAST_TAIL = 0.05


def in_turns(command, rounds, folder, measure):
    """What `measure` makes of each plain run, and of each watched one."""
    watched = ["trainmedic", "run", "--dir", f"{folder}/run", "--", *command]
    results = {False: [], True: []}
    for number in range(rounds):
        for is_watched in (False, True) if number % 2 else (True, False):
            results[is_watched].append(measure(watched if is_watched else command))
    return results[False], results[True]


def show(what, plain, watched, unit, target=""):
    change = f"{watched - plain:+.3g} {unit} ({watched / plain - 1:+.1%})"
    print(f"| {what} | {plain:.3g} {unit} | {watched:.3g} {unit} | {change} | {target} |", flush=True)


def step(folder):
    def times_ms(command):
        subprocess.run(command, check=True, cwd=folder, stderr=subprocess.DEVNULL)
        return json.loads(Path(folder, "steps.json").read_text())

    for ranks in (1, 2):
        runs = in_turns([sys.executable, str(JOBS / "steps.py"), str(ranks), "10000"], 6, folder, times_ms)
        # Of the runs' own figures, the median: a process is as a whole a little faster or slower than the next.
        tails = [statistics.median(sorted(one)[int(FAST_TAIL * len(one))] for one in kind) for kind in runs]
        means = [statistics.median(map(statistics.fmean, kind)) for kind in runs]
        name = f"DDP step, {ranks} rank{'s' * (ranks > 1)}"
        show(f"{name}: 5th percentile", *tails, "ms", "+15%")
        show(f"{name}: mean", *means, "ms")


def start(folder):
    def until_first_line_and_exit(command):
        began = time.monotonic()
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
        return float(output) - began, time.monotonic() - began

    for name, imports, rounds in (("Python", "time", 21), ("Python and `import torch`", "torch, time", 11)):
        command = [sys.executable, "-c", f"import {imports}; print(time.monotonic())"]
        runs = in_turns(command, rounds, folder, until_first_line_and_exit)
        show(f"start of {name}", *(statistics.median(one for one, _ in kind) for kind in runs), "s", "+0.3 s")
        show("the same, to its exit", *(statistics.median(one for _, one in kind) for kind in runs), "s")


def output(folder):
    def megabytes_per_s(command):
        with open(f"{folder}/log", "wb") as log:
            subprocess.run(command, check=True, cwd=folder, stdout=log, stderr=subprocess.DEVNULL)
        assert os.path.getsize(f"{folder}/log") == int(command[-1]) * 10**6
        return float(Path(folder, "rate").read_text())

    for name, rate, target in (("offered at 100 MB/s", 100, "not slowed"), ("as fast as it can", 0, "")):
        runs = in_turns([sys.executable, str(JOBS / "printer.py"), str(rate), "300"], 5, folder, megabytes_per_s)
        show(f"output into a file, {name}", *map(statistics.median, runs), "MB/s", target)


def prepare():
    """As after `pip install`, which an editable install is not."""
    compileall.compile_dir(Path(trainmedic.__file__).parent, quiet=1)
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.pop("PYTHONUNBUFFERED", None)


def main():
    parts = {part.__name__: part for part in (step, start, output)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    prepare()
    print(f"Load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.\n")
    print("| | plain | watched | change | target |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)


if __name__ == "__main__":
    main()
