"""The soak's healthy job. It follows plan.json, and notes in journal.jsonl what it has really done.

soak_job.py [fork | spawn]      with neither, it is one rank of those that RANK and WORLD_SIZE describe
"""

import atexit
import ctypes
import functools
import json
import os
import sys
import threading
import time
from pathlib import Path

import rig
import soak_pauses
import torch
import torch.distributed as dist
from soak_exercises import Exercises

PLAN = json.loads(Path("plan.json").read_text())
CUE = PLAN["disturbance"]
RELEASE = Path("release")  # made by the soak when its disturbance is over
PR_SET_PTRACER, ANYONE = 0x59616D61, ctypes.c_ulong(-1)


def note(event, rank, **facts):
    with open("journal.jsonl", "a") as journal:
        journal.write(json.dumps({"event": event, "rank": rank, "pid": os.getpid(), **facts}) + "\n")


def point(rank, place, round_=None):
    for number, pause in enumerate(PLAN["pauses"]):
        if (pause["place"], pause["round"]) == (place, round_) and rank in pause["ranks"]:
            started = time.monotonic()
            getattr(soak_pauses, pause["manner"])(pause["seconds"])
            note("paused", rank, number=number, seconds=time.monotonic() - started)
    if CUE and (CUE["place"], CUE["round"], CUE["rank"]) == (place, round_, rank):
        hold_still(rank)


def give_cue(rank):
    if CUE["kind"] in ("gdb", "py-spy"):
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANYONE, 0, 0, 0)  # or Yama would keep them out
    if rank == CUE["rank"]:
        note("cue", rank)


def hold_still(rank):
    give_cue(rank)
    if CUE["kind"] == "pdb":
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 (multiprocessing has replaced it)
        breakpoint()
    while not RELEASE.exists():
        time.sleep(0.1)


def keep_training(rank, exercises):
    """Until the disturbance is over, so that it cannot miss the job."""
    give_cue(rank)
    if CUE["kind"] == "dist.breakpoint":
        dist.breakpoint(CUE["rank"])
    is_over = torch.zeros(1)
    while not is_over:
        for name in PLAN["exercises"]:
            getattr(exercises, name)(lambda: time.sleep(0.04))
        dist.all_reduce(is_over.fill_(RELEASE.exists()))


def main(rank):
    note("started", rank)
    point(rank, "start")
    dist.init_process_group("gloo") if "RANK" in os.environ else rig.join(rank, PLAN["ranks"])
    atexit.register([dist.group.WORLD].clear)  # a model that outlives its group can deadlock with gloo over the GIL
    point(rank, "set-up")
    exercises = Exercises(functools.partial(point, rank, "data worker"))
    for exercises.round in range(PLAN["rounds"]):
        if CUE and (CUE["place"], CUE["round"]) == (None, exercises.round):
            keep_training(rank, exercises)
        for name in PLAN["exercises"]:
            getattr(exercises, name)(functools.partial(point, rank, name, exercises.round))
    dist.barrier()
    point(rank, "last barrier")
    dist.destroy_process_group()
    point(rank, "end")
    threading.Thread(target=point, args=(rank, "exit")).start()  # which the interpreter waits for as it shuts down
    note("finished", rank, rounds=exercises.round + 1)


if __name__ == "__main__":
    if sys.argv[1:]:
        rig.launch(main, PLAN["ranks"], method=sys.argv[1], joined=False)
    else:
        main(int(os.environ["RANK"]))
