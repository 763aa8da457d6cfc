"""What the tests' own training jobs share. Ranks are forked from one process, so torch is imported only once."""

import os
import time
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it, in every rank
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PAUSE_S = 4  # time for many snapshots


def pause():
    time.sleep(PAUSE_S)


def forever():
    time.sleep(6000)


def meet(point):
    """Waits for every rank to reach `point`. It uses the store, since a barrier would add to the job's collectives."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{point}/{dist.get_rank()}", "here")
    store.wait([f"{point}/{rank}" for rank in range(dist.get_world_size())])


def join(rank, size, name="store", **options):
    dist.init_process_group("gloo", f"file://{Path(name).absolute()}", rank=rank, world_size=size, **options)
    meet("joined")  # a rank that left now could break the set-up of a slower one
    torch.manual_seed(rank)


def _enter(rank, main, size, options):
    if options is not None:
        join(rank, size, **options)
    main(rank)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def launch(main, size=2, method="fork", joined=True, **options):
    """No RANK is set, as under mp.spawn."""
    assert "RANK" not in os.environ
    mp.start_processes(_enter, (main, size, options if joined else None), size, start_method=method)


def network(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 2))


def ddp(*middle):
    model = DistributedDataParallel(network(*middle))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, steps=3):
    for _ in range(steps):
        update(optimizer, model(torch.randn(4, 8)).sum())
