"""What CUDA and NCCL do where their documentation is silent: `nccl_behaviour.py FILE [NAME...]`, without trainmedic.

Each trial has three ranks of its own. FILE gets how far each rank had come after a few seconds:

    host waits     the call has not returned
    GPU waits      it has, but the stream is blocked
    finished       the stream is through
    raised ...     an error, with its first line
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from gpus import choose_gpu

SIZE, ODD = 3, 1
WINDOW_S, SET_UP_S, AT_ONCE = 4, 90, 5
MIB = 2**18  # in elements


def ones(size=1):
    return torch.ones(size, device="cuda")


def reduce_sizes(odd, usual, rank):
    dist.all_reduce(ones(odd if rank == ODD else usual))


def gather_against_reduce(size, rank):
    if rank == ODD:
        dist.all_gather_into_tensor(ones(SIZE), ones())
    else:
        dist.all_reduce(ones(size))


def lone(call, rank):
    if rank == ODD:
        call()


def behind_a_collective(call, rank):
    """`call` comes while the rank's GPU waits in an all-reduce that no peer joins."""
    if rank == ODD:
        dist.all_reduce(ones())
        call()


def many_launches(count):
    value = ones()
    for _ in range(count):
        value.fill_(2)


def copy_on_another_stream(kept):
    with torch.cuda.stream(kept["stream"]):
        kept["pinned"].copy_(kept["value"], non_blocking=True)
        kept["stream"].synchronize()


def copy_beside(call, kept):
    """Copies while another thread is held up in `call`."""

    def run():
        torch.cuda.set_device(kept["value"].device)
        call()

    threading.Thread(target=run, daemon=True).start()
    time.sleep(1)
    copy_on_another_stream(kept)


def dead_peer(rank):
    if rank == ODD:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(ones())


def trials(kept):
    behind = {
        "a known kernel": lambda: many_launches(1),
        "a kernel's first launch": lambda: kept["value"].floor(),
        "500 launches": lambda: many_launches(500),
        "5000 launches": lambda: many_launches(5000),
        "a new allocation": lambda: torch.empty(64 * MIB, device="cuda"),
        "a new pinned allocation": lambda: torch.empty(4 * MIB, pin_memory=True),
        "a copy on another stream": lambda: copy_on_another_stream(kept),
        "a copy from pageable memory": lambda: torch.ones(1).cuda(),
        "abort": lambda: dist.distributed_c10d._abort_process_group(),
    }
    beside = {name: behind[name] for name in ("a kernel's first launch", "5000 launches")}
    beside |= {"item()": lambda: kept["value"].item(), "empty_cache()": torch.cuda.empty_cache}
    behind |= {f"a copy beside {name}": partial(copy_beside, call, kept) for name, call in beside.items()}
    return {
        "all_reduce alone": partial(lone, lambda: dist.all_reduce(ones())),
        "all_reduce of 1 against 128": partial(reduce_sizes, 1, 128),
        "all_reduce of 7 against 8": partial(reduce_sizes, 7, 8),
        "all_reduce of 9 against 8": partial(reduce_sizes, 9, 8),
        "all_reduce of 128 against 1": partial(reduce_sizes, 128, 1),
        "all_reduce of 1 against 16 MiB": partial(reduce_sizes, 1, 16 * MIB),
        "all_gather against all_reduce of 1": partial(gather_against_reduce, 1),
        "all_gather against all_reduce of 676": partial(gather_against_reduce, 676),
        "broadcast of 1 by its root alone": partial(lone, lambda: dist.broadcast(ones(), ODD)),
        "broadcast of 64 MiB by its root alone": partial(lone, lambda: dist.broadcast(ones(64 * MIB), ODD)),
        "send of 1 alone": partial(lone, lambda: dist.send(ones(), 0)),
        "send of 64 MiB alone": partial(lone, lambda: dist.send(ones(64 * MIB), 0)),
        "first send to a peer alone": partial(lone, lambda: dist.send(ones(), 2)),
        "first all_reduce of a group alone": partial(lone, lambda: dist.all_reduce(ones(), group=kept["group"])),
        "destroy alone": partial(lone, dist.destroy_process_group),
        "all_reduce with a dead peer": dead_peer,
        **{f"{name} behind a collective": partial(behind_a_collective, call) for name, call in behind.items()},
    }


def warm_up(rank):
    """Make the connections and load the kernels that are not on trial."""
    for size in (1, 128, 16 * MIB):
        dist.all_reduce(ones(size))
    dist.all_gather_into_tensor(ones(SIZE), ones())
    dist.broadcast(ones(64 * MIB), ODD)
    if rank < 2:
        (dist.send if rank == ODD else dist.recv)(ones(), 1 - rank)
    kept = {"group": dist.new_group(), "stream": torch.cuda.Stream(), "value": ones()}
    kept["pinned"] = torch.ones(1, pin_memory=True)
    dist.barrier()
    torch.cuda.synchronize()
    return kept


def take_part(rank, name, folder):
    note = (folder / str(rank)).write_text
    choose_gpu(rank, SIZE)
    dist.init_process_group("nccl", (folder / "store").as_uri(), rank=rank, world_size=SIZE)
    trial = trials(warm_up(rank))[name]
    try:
        note("host waits")
        trial(rank)
        note("GPU waits")
        torch.cuda.synchronize()
        note("finished")
    except RuntimeError as error:
        note(f"raised {str(error).splitlines()[0]}")
    time.sleep(SET_UP_S)


def observe(name):
    with tempfile.TemporaryDirectory() as temporary:
        folder, fork = Path(temporary), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=take_part, args=(rank, name, folder)) for rank in range(SIZE)]
        notes = [folder / str(rank) for rank in range(SIZE)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SET_UP_S
        while not all(map(Path.exists, notes)) and time.monotonic() < deadline and ranks[0].is_alive():
            time.sleep(0.05)
        time.sleep(WINDOW_S)
        seen = [
            f"exit {one.exitcode}" if one.exitcode else note.read_text() for one, note in zip(ranks, notes, strict=True)
        ]
        for process in ranks:
            process.kill()
            process.join()
        return seen


if __name__ == "__main__":
    names = sys.argv[2:] or list(trials({}))
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        results = dict(zip(names, pool.map(observe, names), strict=True))
    versions = {"torch": torch.__version__, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    Path(sys.argv[1]).write_text(json.dumps(versions | {"trials": results}, indent=1) + "\n")
