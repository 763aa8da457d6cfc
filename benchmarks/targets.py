#!/usr/bin/env python3
"""The targets for speed, each beside an earlier commit in the same run. They are set for idle cores.

hang      from a provable hang to a free machine, on gloo and on the NCCL stand-in
crash     from a crash that ends the job by itself to a free machine, beyond torchrun alone
profile   where the time of those two goes in this checkout, by the times in `--debug`
restart   from a rank's death to the first line of the next attempt
step      what is added to a step of a tiny DDP model, and what bare hooks would add
start     what is added to `python -c "import torch"`, from start to exit
scale     the leader's time and memory for a verdict on simulated ranks
"""

import argparse
import compileall
import json
import math
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import cuda_builds  # noqa: E402
from drilling import contenders, trials  # noqa: E402
from hooks import check_out  # noqa: E402

BASELINE = "3d35984"
DRILLS = ROOT / "tests/drills"
HANGS = {
    "gloo": (DRILLS, ("nan_skip", "subgroup_cycle", "recv_deadlock")),
    "the NCCL stand-in": (DRILLS / "nccl", ("skip_behind_item", "lone_barrier", "group_order")),
}
CRASHES = ("exception", "sigkill", "segv_thread")
# The stages up to trainmedic's exit. Each ends with the first line of `--debug` after the fault that has these words.
HANG_STAGES = {
    "to the first snapshot": "stalled for",
    "to the proof": "stopping the job",
    "to the last process's end": "no process is left",
}
CRASH_STAGES = {"held for its native stack": "releasing pid", "torchrun's own end": "the command has ended"}
trials.CAP_S = 8  # a run that has not freed the machine by then is shown as "inf"
TURNS = 250
LAYOUTS_IN_3D = {
    "3d": "the same with groups in three dimensions",
    "3d-messages": "the same, with messages between the stages",
    "3d-queued": "the same, with a collective open in every group",
}
NCCL_BUILD = "cuda-old"
DIES_ONCE = """
import os, time
print(time.monotonic(), flush=True)
if os.environ["TRAINMEDIC_ATTEMPT"] == "1":
    import torch
    torch.ones(1, requires_grad=True).sum().backward()
    time.sleep(0.5)
    print(time.monotonic(), flush=True)
    os.kill(os.getpid(), 9)
"""


@dataclass
class Version:
    """A checkout of trainmedic, or with no `root` none at all. It serves as a contender in a drill."""

    root: Path | None = None
    options: tuple[str, ...] = ()

    def run(self, folder, *options):
        if self.root is None:
            return []
        program = ["env", f"PYTHONPATH={self.root / 'src'}", sys.executable, "-m", "trainmedic"]
        return [*program, "run", f"--dir={folder}/run", *options, "--"]

    def command(self, drill, folder):
        return [*self.run(folder, *self.options), *contenders.torchrun(drill, folder, limited=False)]


def show(what, before, now, target=""):
    print(f"| {what} | {before} | {now} | {target} |", flush=True)


def new_folder():
    return Path(tempfile.mkdtemp())


def medians(versions, rounds, measure):
    """For each version the median of what `measure` gives, with the versions taking turns."""
    turns = [[measure(version) for version in versions] for _ in range(rounds)]
    return [statistics.median(results) for results in zip(*turns, strict=True)]


def run_drill(version, jobs, name, folder):
    """Returns the time from the fault to a free machine."""
    facts = json.loads((jobs / "drills.json").read_text())[name]
    if jobs.name == "nccl":
        facts["env"] = facts.get("env", {}) | cuda_builds.with_gpus(NCCL_BUILD, {"PATH": os.environ["PATH"]})
    outcome = trials.run(trials.Drill(name, jobs, facts, rank=1, step=5, pause_s=25), version, folder)
    if not outcome.faulted:
        sys.exit(f"{name} did not come to its fault:\n{(folder / 'output.txt').read_text()}")
    return outcome.freed_s or math.inf


def freed_s(versions, rounds, jobs, name):
    return medians(versions, rounds, lambda version: run_drill(version, jobs, name, new_folder()))


def hang(versions, rounds):
    for backend, (jobs, names) in HANGS.items():
        times = [freed_s(versions, rounds, jobs, name) for name in names]
        cells = (
            f"{statistics.median(column):.2f} s ({', '.join(f'{one:.2f}' for one in column)})"
            for column in zip(*times, strict=True)
        )
        show(f"provable hang to a free machine, median, on {backend}", *cells, "1.0 s")


def crash(versions, rounds):
    for name in CRASHES:
        alone_s, *watched = freed_s([Version(), *versions], rounds, DRILLS, name)
        cells = (f"{seconds - alone_s:+.2f} s" for seconds in watched)
        show(f"{name}, beyond torchrun's {alone_s:.2f} s", *cells, "+0.2 s")


def stages_s(jobs, name, stages):
    """Returns the length of each stage, which is 0 if it did not take place, and then of the rest."""
    folder = new_folder()
    total_s = run_drill(Version(ROOT, ("--debug",)), jobs, name, folder)
    fault = datetime.fromtimestamp((folder / "fault_time").stat().st_mtime)
    lines = re.findall(r"trainmedic debug (\S+) (.*)", (folder / "output.txt").read_text())
    timed = [(datetime.fromisoformat(f"{fault.date()} {clock}") - fault, text) for clock, text in lines]
    ends_s = [0.0]
    for words in stages.values():
        found = (since.total_seconds() for since, text in timed if words in text)
        ends_s.append(next((seconds for seconds in found if seconds >= ends_s[-1]), ends_s[-1]))
    return [later - earlier for earlier, later in pairwise([*ends_s, total_s])]


def profile(_, rounds):
    cases = [(f"a hang on {backend}", jobs, names, HANG_STAGES) for backend, (jobs, names) in HANGS.items()]
    for what, jobs, names, stages in [*cases, *((name, DRILLS, [name], CRASH_STAGES) for name in CRASHES)]:
        runs = [stages_s(jobs, name, stages) for name in names * rounds]
        for stage, times in zip([*stages, "verdict, files and exit"], zip(*runs, strict=True), strict=True):
            show(f"{what}: {stage}", "", f"{statistics.median(times):.2f} s")


def restart(versions, rounds):
    def measure(version):
        command = [*version.run(new_folder(), "--restarts=1"), sys.executable, "-c", DIES_ONCE]
        _, died, started = map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split())
        return started - died

    show("from a death to the next attempt", *(f"{one:.2f} s" for one in medians(versions, 3 * rounds, measure)))


def time_steps(launchers):
    """Start a job behind each launcher, with its options. Return the microseconds of a step, by turn and job.

    A turn takes a few milliseconds, so whatever else slows the core slows all the jobs alike.
    """
    jobs, links = [], []
    for launcher, options in launchers:
        listener = socket.create_server(str(new_folder() / "turns"), family=socket.AF_UNIX)
        listener.settimeout(60)
        job = [sys.executable, ROOT / "benchmarks/jobs/steps_in_turns.py", listener.getsockname(), *options]
        jobs.append((subprocess.Popen([*launcher, *job], stderr=subprocess.DEVNULL), listener))
    for _, listener in jobs:
        with listener:
            links.append(listener.accept()[0].makefile("rw"))

    def take_turn(link):
        print(file=link, flush=True)
        return float(link.readline())

    # In changing order, as a job's time also depends on which one ran before it.
    shuffled = ({link: take_turn(link) for link in random.sample(links, len(links))} for _ in range(TURNS))
    turns = [[times[link] for link in links] for times in shuffled]
    for link in links:
        link.close()
    for job, _ in jobs:
        job.wait()
    return turns


def step(versions, rounds):
    turns = []
    for _ in range(2 * rounds):  # a process is as a whole a little faster or slower than the next
        watched = [(version.run(new_folder()), []) for version in versions]
        turns += time_steps([([], []), ([], ["empty"]), ([], ["reading"]), *watched])
    alone_us = statistics.median(turn[0] for turn in turns)
    shares = (statistics.median(turn[job] / turn[0] - 1 for turn in turns) for job in range(1, 5))
    empty, reading, *cells = (f"{share * alone_us:+.0f} µs, {share:+.1%}" for share in shares)
    show(f"added to a DDP step of {alone_us:.0f} µs", *cells, "+4%")
    show("the same by three empty hooks, without trainmedic", empty, empty)
    show("the same by three hooks that only read what the checks need", reading, reading)


def start(versions, rounds):
    def measure(version):
        command = [*version.run(new_folder()), sys.executable, "-c", "import torch"]
        began = time.monotonic()
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        return time.monotonic() - began

    alone_s, *watched = medians([Version(), *versions], 7 * rounds, measure)
    cells = (f"{seconds - alone_s:+.2f} s, {seconds / alone_s - 1:+.1%}" for seconds in watched)
    show(f"added to `import torch`, which takes {alone_s:.2f} s", *cells, "+5%")


def simulate(version, nodes, layout, rounds, writers=1):
    script = ROOT / "benchmarks/jobs/simulated_round.py"
    command = [sys.executable, script, new_folder(), str(nodes), layout]
    variables = os.environ | {"PYTHONPATH": f"{version.root / 'src'}:{version.root / 'tests'}"}
    shares = [[]]
    if writers > 1:
        subprocess.run([*command, "answer", "0", str(nodes)], env=variables, check=True)  # the leader comes first
        shares = [[str(first + 1), str(writers)] for first in range(writers)]
    for writer in [subprocess.Popen([*command, "answer", *share], env=variables) for share in shares]:
        writer.wait()
    runs = [subprocess.check_output([*command, "judge"], env=variables).split() for _ in range(rounds)]
    cpu_s, memory_mb = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    return f"{cpu_s:.2f} s, {memory_mb:.0f} MB"


def scale(versions, rounds):
    before, now = versions
    cores = os.cpu_count()
    cells = simulate(before, 2048, "hybrid", rounds), simulate(now, 2048, "hybrid", 3 * rounds, cores)
    show("verdict on 16,384 SIMULATED ranks with hybrid groups", *cells, "1 s")
    for layout, what in LAYOUTS_IN_3D.items():
        show(what, "not run", simulate(now, 2048, layout, 3 * rounds, cores), "1 s")
    for layout, what in (("hybrid", "hybrid groups"), ("3d", "groups in three dimensions")):
        show(f"131,072 with {what}", "not run", simulate(now, 16384, layout, rounds, cores), "10 s, 2 GB")


def main():
    rows = {row.__name__: row for row in (hang, crash, profile, restart, step, start, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="by default all")
    parser.add_argument("--baseline", default=BASELINE, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=1, help="more give steadier medians")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(rows):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(PATH=path, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TRAINMEDIC_HISTORY="off")
    print(f"Load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.\n")
    print(f"| | {args.baseline} | this checkout | target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home:
        tempfile.tempdir = home
        versions = [Version(check_out(args.baseline, new_folder(), ("src", "tests"))), Version(ROOT)]
        for version in versions:  # as after `pip install`
            compileall.compile_dir(version.root / "src", quiet=1)
        for name in args.rows or rows:
            rows[name](versions, args.rounds)


if __name__ == "__main__":
    main()
