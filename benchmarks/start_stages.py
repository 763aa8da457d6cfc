#!/usr/bin/env python3
"""Shows what `trainmedic run` adds to `python -c "import torch"`, stage by stage. It needs idle cores.

The job's own time varies by more than trainmedic adds, so `targets.py start` needs many runs. These stages hardly vary.
They leave out only what the supervisor and the doctor, on the other core, take from the job through shared caches.
"""

import argparse
import compileall
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trainmedic

JOB = ["sh", "-c", 'date +%s.%N; "$0" -X importtime -c "import torch"; date +%s.%N', sys.executable]
IMPORT = re.compile(r"import time: +(\d+) \| +\d+ \| +(\S+)")
PROBE = re.compile(r"_trainmedic_probe|sitecustomize$")
# All that the job waits for and that is not trainmedic's.
LIBRARY = "argparse, ctypes, locale, logging, pathlib, queue, runpy, shutil, socket, subprocess, termios, typing"


def time_python(code):
    command = [sys.executable, "-c", f"import os, time; {code}; print(time.time(), flush=True); os._exit(0)"]
    began = time.time()
    return float(subprocess.check_output(command)) - began


def time_stages():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "trainmedic", "run", f"--dir={folder}/run", "--", *JOB]
        began = time.time()
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        exited = time.time()
    started, ended = map(float, result.stdout.split())
    probe_s = sum(int(micros) for micros, name in IMPORT.findall(result.stderr) if PROBE.match(name)) / 1e6
    added_s = started - began + probe_s + exited - ended
    return {
        "the job": ended - started - probe_s,
        "before the job starts": started - began,
        "  of which Python and its library": time_python(f"import {LIBRARY}"),
        "  of which Python alone": time_python("pass"),
        "the probe's imports": probe_s,
        "after the job has ended": exited - ended,
        "added in all": added_s,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=11)
    runs = parser.parse_args().runs
    os.environ.update(OMP_NUM_THREADS="1", TRAINMEDIC_HISTORY="off")
    compileall.compile_dir(Path(trainmedic.__file__).parent, quiet=1)  # as after `pip install`
    results = [time_stages() for _ in range(runs)]
    medians = {stage: statistics.median(result[stage] for result in results) for stage in results[0]}
    for stage, seconds in medians.items():
        print(f"{stage:36}{seconds * 1000:6.0f} ms{seconds / medians['the job']:8.1%}")


if __name__ == "__main__":
    main()
