"""diverging.py SCENARIO RANKS BACKEND: jobs in which rank 1 leaves its peers at step 5, and that fail much later.

In the `after_` scenarios the ranks differ in ways that do no harm, and at the end rank 0 calls a barrier alone.
No scenario branches on a value that a kernel computes.
"""

import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it, in every rank
import torch.distributed as dist
import torch.multiprocessing as mp
from gpus import choose_gpu
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

CULPRIT, FAULT_STEP, STEPS = 1, 5, 300
DEVICE = "cuda" if sys.argv[3] == "nccl" else "cpu"


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(4, device=DEVICE) for _ in range(2))

    def forward(self, batch, experts=2):
        return sum(batch * weight for weight in list(self.weights)[:experts]).sum()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(STEPS, 4))


def is_due(rank, step):
    return (rank, step) == (CULPRIT, FAULT_STEP)


def loader(batches=STEPS, **options):
    return DataLoader(torch.ones(batches, 4), **options)


def build(wrap=DistributedDataParallel):
    model = wrap(Scale())
    return model, torch.optim.SGD(model.parameters(), lr=0.0, foreach=False)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()


def mean():
    total = torch.ones(1, device=DEVICE)
    dist.all_reduce(total)
    return total.item()


def mean_of_batch():
    dist.all_reduce(torch.ones(3, device=DEVICE))


def lone_barrier(rank):
    if rank == 0:
        dist.barrier()  # <- after_
    mean_of_batch()


# Batches


def dropped_batch(rank, load=loader, wrap=DistributedDataParallel):
    model, optimizer = build(wrap)
    for step, batch in enumerate(load()):  # <- dropped_batch
        if is_due(rank, step) or step == 2:  # all drop that one
            continue
        update(optimizer, model(batch.to(DEVICE)))


def dropped_batch_of_stream(rank):
    dropped_batch(rank, lambda: DataLoader(Stream(), num_workers=1))


def dropped_batch_under_fsdp(rank):
    dropped_batch(rank, wrap=fully_shard)


def dropped_batch_and_exit(rank):
    dropped_batch(rank)
    dist.destroy_process_group()


def dropped_last_batch(rank):
    model, optimizer = build()
    for step, batch in enumerate(loader(FAULT_STEP + 1)):  # <- dropped_last_batch
        if not is_due(rank, step):
            update(optimizer, model(batch.to(DEVICE)))


def dropped_before_logging(rank):
    model, optimizer = build()
    for step, batch in enumerate(loader()):  # <- dropped_before_logging
        if step % 100 == 0:
            mean()
        if not is_due(rank, step):
            update(optimizer, model(batch.to(DEVICE)))


def uneven_data(rank):
    model, optimizer = build()
    for batch in loader(FAULT_STEP if rank == CULPRIT else STEPS):  # <- uneven_data
        update(optimizer, model(batch.to(DEVICE)))


def stopped_early(rank):
    model, optimizer = build()
    for step, batch in enumerate(loader()):  # <- stopped_early
        if is_due(rank, step):
            break
        update(optimizer, model(batch.to(DEVICE)))


def stopped_early_and_exit(rank):
    stopped_early(rank)
    dist.destroy_process_group()


# Gradients


def idle_expert(rank):
    model, optimizer = build()
    for step in range(STEPS):
        loss = model(torch.ones(4, device=DEVICE), experts=1 if is_due(rank, step) else 2)  # <- idle_expert
        update(optimizer, loss)
        mean()


def constant_loss(rank):
    model, optimizer = build()
    for step in range(STEPS):
        loss = model(torch.ones(4, device=DEVICE))  # <- constant_loss
        if is_due(rank, step):
            loss = torch.zeros((), device=DEVICE, requires_grad=True)
        update(optimizer, loss)


# Calls


def extra_call(rank):
    model, optimizer = build(wrap=lambda model: model)
    for step in range(STEPS):
        if is_due(rank, step):
            mean()  # <- extra_call
        mean()
        mean()
        update(optimizer, model(torch.ones(4, device=DEVICE)))


def extra_call_and_exit(rank):
    extra_call(rank)
    dist.destroy_process_group()


def missed_call(rank):
    model, optimizer = build(wrap=lambda model: model)
    for step in range(STEPS):
        if not is_due(rank, step):
            mean()  # <- missed_call
        mean()
        update(optimizer, model(torch.ones(4, device=DEVICE)))


def lone_evaluation(rank):
    model, optimizer = build()
    for step, batch in enumerate(loader()):
        if is_due(rank, step):
            mean()  # <- lone_evaluation
        update(optimizer, model(batch.to(DEVICE)))


# Harmless differences


def after_replaced_batch(rank):
    model, optimizer = build()
    batches = iter(loader())
    for step in range(20):
        if is_due(rank, step):
            next(batches)
        update(optimizer, model(next(batches).to(DEVICE)))
    lone_barrier(rank)


def after_uneven_micro_batches(rank):
    model, optimizer = build()
    batches = iter(loader())
    for _ in range(20):
        with model.no_sync():
            for _ in range(1 + rank):
                model(next(batches).to(DEVICE)).backward()
        update(optimizer, model(next(batches).to(DEVICE)))
    lone_barrier(rank)


def after_branches_and_evaluation(rank):
    model, optimizer = build()
    value = torch.ones(1, device=DEVICE)
    for step, batch in enumerate(loader(20)):
        update(optimizer, model(batch.to(DEVICE)))
        if rank == step % dist.get_world_size():
            dist.broadcast(value, rank)
        else:
            dist.broadcast(value, step % dist.get_world_size())
        if rank == CULPRIT:
            list(loader(3))
            dist.barrier()
        else:
            dist.barrier()
    lone_barrier(rank)


def after_join(rank):
    model, optimizer = build()
    with model.join():
        for batch in loader(FAULT_STEP if rank == CULPRIT else 20):
            update(optimizer, model(batch.to(DEVICE)))
    lone_barrier(rank)


# Models


def model_with_fewer_layers(rank):
    DistributedDataParallel(nn.Sequential(*(Scale() for _ in range(2 if rank == CULPRIT else 3))))


def wider_model_on_rank_0(rank):
    DistributedDataParallel(nn.Linear(4, 8 if rank == 0 else 4).to(DEVICE))


def _enter(rank, name, size, backend):
    if DEVICE == "cuda":
        choose_gpu(rank, size)
    dist.init_process_group(backend, f"file://{Path(f'store-{os.getppid()}').absolute()}", rank=rank, world_size=size)
    globals()[name](rank)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    name, size, backend = sys.argv[1:]
    mp.start_processes(_enter, (name, int(size), backend), int(size), start_method="fork")
