#!/usr/bin/env python3
"""Times `trainmedic explain` on large logs against `grep -cE`, and checks its memory and its growth.

Each time is the least of several runs, with the log in the page cache. grep uses one core and explain two, so both the
wall time and the CPU time are given; the first needs idle cores. Each log holds one true cause, which has to be found.
It exits with 1 if the CPU time, its growth or the memory is over its limit. Linux only.

With --profile it shows where the CPU time goes instead.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MOST_TIMES_GREP, MOST_MEGABYTES = 5.0, 200
MOST_GROWTH = 1.25  # of the time per byte, from a quarter of the size to the whole
GREP = ["grep", "-cE", "Traceback|Error|out of memory|Killed|Segmentation fault"]
EXPLAIN = [sys.executable, "-m", "trainmedic", "explain", "--json"]
STAGES = Path(__file__).with_name("jobs") / "explain_stages.py"

CAUSE = "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 5 has a total capacity"
VICTIM = """\
[rank{rank}]: Traceback (most recent call last):
[rank{rank}]:   File "/home/user/job/train.py", line 88, in <module>
[rank{rank}]:     loss.backward()
[rank{rank}]:   File "/venv/lib/python3.11/site-packages/torch/_tensor.py", line 623, in backward
[rank{rank}]: RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [192.0.2.7]:{port}
[rank{rank}]:[E1021 16:33:08.{port} ProcessGroupNCCL.cpp:607] [Rank {rank}] NCCL communicator was aborted on rank {rank}
"""


def step(rng, number):
    stamp = f"2025-03-01 {number // 3600 % 24:02}:{number // 60 % 60:02}:{number % 60:02},{rng.randrange(1000):03}"
    figures = f"loss {rng.random() * 3:.4f} grad_norm {rng.random():.3f} lr {rng.random() / 1000:.2e}"
    return f"{stamp} INFO [train.py:311] epoch {number // 5000} step {number} {figures} rank {number % 8}\n"


def victim(rng, number):
    return VICTIM.format(rank=8 + number % 500, port=rng.randrange(10_000, 60_000))


def word(rng, number):
    return f"sample {number} took {rng.random():.3f} s, no Error; "


# What fills each log, and how far into it the cause stands.
SHAPES = {"training": (step, 1.0), "all errors": (victim, 0.5), "one endless line": (word, 1.0)}


def write(path, shape, megabytes):
    fill, place = SHAPES[shape]
    rng = random.Random(0)
    pieces, size = [], 0
    while size < 8 * 10**6:
        pieces.append(fill(rng, len(pieces)))
        size += len(pieces[-1])
    chunk = "".join(pieces).encode()
    count = max(round(megabytes * 10**6 / len(chunk)), 2)
    with path.open("wb") as file:
        for index in range(1, count + 1):
            file.write(chunk)
            if index == int(count * place):
                file.write(CAUSE.encode() + b"\n")


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float
    output: bytes


def measure(command):
    began = time.monotonic()
    # grep stops at the first match if its output goes to /dev/null, and is fastest in the C locale.
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "LC_ALL": "C"}) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
        process.returncode = 0
    return Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, output)


def least(runs, *commands):
    """The least cost of each command, with the commands taking turns."""
    turns = [list(map(measure, commands)) for _ in range(runs)]
    return [Cost(*map(min, zip(*costs, strict=True))) for costs in zip(*turns, strict=True)]


def compare(path, shape, options):
    """Print a log's row, and return whether a figure is over its limit."""
    write(path, shape, options.megabytes / 4)
    (quarter,) = least(options.runs, [*EXPLAIN, path])
    write(path, shape, options.megabytes)
    grep, explain = least(options.runs, [*GREP, path], [*EXPLAIN, path])
    report = json.loads(explain.output)
    ranks = [culprit["rank"] for culprit in report["culprits"]]
    ratio, growth = explain.cpu_s / grep.cpu_s, explain.cpu_s / (4 * quarter.cpu_s)
    wall = f"{grep.wall_s:8.2f}{explain.wall_s:8.2f}{explain.wall_s / grep.wall_s:7.1f}"
    cpu = f"{grep.cpu_s:10.2f}{explain.cpu_s:8.2f}{ratio:7.1f}"
    verdict = f"{report['cause']} on ranks {ranks}"
    print(f"{shape:18}{wall}{cpu}{explain.megabytes:6.0f}{growth:8.2f}  {verdict}", flush=True)
    is_over = ratio > MOST_TIMES_GREP or explain.megabytes > MOST_MEGABYTES or growth > MOST_GROWTH
    return is_over or (report["cause"], ranks) != ("gpu-oom", [5])


def profile(path, shape, options):
    """Print the CPU time of each stage, as explain_stages.py takes it."""
    write(path, shape, options.megabytes)
    (grep,) = least(options.runs, [*GREP, path])
    runs = [json.loads(measure([sys.executable, STAGES, path]).output) for _ in range(options.runs)]
    stages = ", ".join(f"{stage} {min(run[stage] for run in runs):.2f}" for stage in runs[0])
    print(f"{shape}: grep {grep.cpu_s:.2f} s; {stages}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--log", action="append", choices=SHAPES, help="by default all")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # An installed copy has its bytecode, which a checkout may be set not to write.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        path = Path(folder, "job.log")
        path.write_text(CAUSE)
        (start,) = least(options.runs + 1, [*EXPLAIN, path])
        if not options.profile:
            print(f"{'':18}{'wall time':^23}{'CPU time':^27}")
            print(f"{'log':18}{'grep':>8} explain  ratio{'grep':>10} explain  ratio{'MB':>6}{'growth':>8}  verdict")
            print(f"{'one line':26}{start.wall_s:8.2f}{start.cpu_s:25.2f}")
        show = profile if options.profile else compare
        are_over = [show(path, shape, options) for shape in options.log or SHAPES]
    return any(are_over)


if __name__ == "__main__":
    sys.exit(main())
