"""Issues each form of operation on two ranks, and saves what rank 0's Flight Recorder holds of each.

recorder_forms.py BACKEND FILE
"""

import contextlib
import json
import os
import pickle
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from gpus import choose_gpu


def forms(rank, device):
    def ones(size=2):
        return torch.ones(size, device=device)

    def coalesce(call, **options):
        with dist._coalescing_manager(**options):
            call(ones(2))
            call(ones(3))

    def batch():
        messages = [dist.P2POp(dist.isend, ones(), 1 - rank), dist.P2POp(dist.irecv, ones(), 1 - rank)]
        for work in dist.batch_isend_irecv(messages):
            work.wait()

    pair = [ones(), ones()] if rank == 0 else None
    common = {
        "all_reduce": lambda: dist.all_reduce(ones()),
        "barrier": dist.barrier,
        "broadcast": lambda: dist.broadcast(ones(), 0),
        "reduce": lambda: dist.reduce(ones(), 0),
        "all_gather": lambda: dist.all_gather([ones(), ones()], ones()),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(ones(4), ones()),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(ones(), ones(4)),
        "all_to_all_single": lambda: dist.all_to_all_single(ones(), ones()),
        "gather": lambda: dist.gather(ones(), pair, 0),
        "scatter": lambda: dist.scatter(ones(), pair, 0),
        "coalesced_all_reduce": lambda: coalesce(dist.all_reduce),
        "send": lambda: (dist.recv if rank else dist.send)(ones(), 1 - rank, tag=3),
        "recv": lambda: (dist.send if rank else dist.recv)(ones(), 1 - rank),
        "batch": batch,
    }
    if device.type == "cpu":
        return common | {"recv_any": lambda: dist.send(ones(), 0) if rank else dist.recv(ones())}
    if hasattr(dist, "gather_single"):
        common["gather_single"] = lambda: dist.gather_single(ones(), ones(4) if rank == 0 else None, 0)
    return common | {
        "uneven_all_gather": lambda: dist.all_gather([ones(1), ones(2)], ones(1 + rank)),
        "reduce_scatter": lambda: dist.reduce_scatter(ones(), [ones(), ones()]),
        "uneven_reduce_scatter": lambda: dist.reduce_scatter(ones(1 + rank), [ones(1), ones(2)]),
        "all_reduce_in_a_batch": lambda: coalesce(dist.all_reduce, device=device),
        "broadcasts_in_a_batch": lambda: coalesce(lambda tensor: dist.broadcast(tensor, 0), device=device),
    }


def entries(name):
    native = torch._C._distributed_c10d
    if name == "nccl":
        return pickle.loads(native._dump_nccl_trace()).get("entries", [])
    options = {"backend": name} if name != "gloo" else {}
    return pickle.loads(native._dump_fr_trace(**options)).get("entries", [])


def is_settled(name):
    """ProcessGroupNCCL never retires the members of a batch, which stay scheduled."""
    return all(entry["retired"] or (name, entry["state"]) == ("nccl", "scheduled") for entry in entries(name))


def main(rank, backend, file):
    device = choose_gpu(rank, 2) if backend == "nccl" else torch.device("cpu")
    with torch.cuda.device(device) if backend == "nccl" else contextlib.nullcontext():
        store = f"file://{Path(f'store-{os.getppid()}').absolute()}"
        dist.init_process_group(backend, store, rank=rank, world_size=2)
        name, spans = dist.group.WORLD._get_backend(device).name(), {}
        for form, issue in forms(rank, device).items():
            start = len(entries(name))
            issue()
            spans[form] = slice(start, len(entries(name)))
        dist.barrier()
        deadline = time.monotonic() + 60
        while not is_settled(name) and time.monotonic() < deadline:
            time.sleep(0.1)  # nccl2 retires its entries once a second
        recorded = entries(name)
        dist.destroy_process_group()
    for entry in recorded:
        entry["frames"] = []
    if rank == 0:
        is_hooked = hasattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks")
        head = {"torch": torch.__version__, "name": name, "is_hooked": is_hooked}
        Path(file).write_text(
            json.dumps(head | {"forms": {form: recorded[span] for form, span in spans.items()}}) + "\n"
        )


if __name__ == "__main__":
    mp.start_processes(main, sys.argv[1:], 2, start_method="fork")
