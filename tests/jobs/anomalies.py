"""anomalies.py DEVICE NAME...: two ranks train on with a fault, or with something that only looks like one.

The model has only kernels that the stand-in computes. Rank 1 does what is odd, from step 5.
"""

import contextlib
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpus import choose_gpu
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

DEVICE, *NAMES = sys.argv[1:]
ODD_STEP, LATE_STEP = 5, 400
scenarios = {}
kept = []  # optimizers that live to the job's end


def scenario(function):
    scenarios[function.__name__] = function
    return function


def full(value, size=4):
    return torch.full((size,), float(value), device=DEVICE)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(full(1))
        self.bias = nn.Parameter(full(0.5))

    def forward(self, batch):
        return (batch * self.weight + self.bias).sum()


def replicated(module=None, **options):
    model = DistributedDataParallel(module or Affine(), **options)
    return model, sgd(model)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def is_odd(step):
    return dist.get_rank() == 1 and step >= ODD_STEP


def linger():
    """Stay until the test has seen the warning, if it wants to."""
    while "LINGER" in os.environ and not Path("seen").exists():
        time.sleep(0.05)


# Numbers that are not finite


@scenario
def nan_batch(rank):
    model, optimizer = replicated()
    for step in range(12):
        batch = full(math.nan if rank == 1 and step == ODD_STEP else 1)
        loss = model(batch)
        loss.backward()  # <- nan_batch
        optimizer.step()
        optimizer.zero_grad()


def train_until_seen(spoil):
    """Spoil the weights long after the checks have stopped reading every step."""
    model, optimizer = replicated()
    is_seen, step = full(0, 1), 0
    while not is_seen.item():
        step += 1
        update(optimizer, model(full(1)))
        if step == LATE_STEP and dist.get_rank() == 1:
            spoil(model.module.weight.data)
        dist.all_reduce(is_seen.fill_(Path("seen").exists()))


@scenario
def late_nan(_rank):
    train_until_seen(lambda weight: weight.fill_(math.nan))


@scenario
def late_drift(_rank):
    train_until_seen(lambda weight: weight.add_(1000))


@scenario
def nan_shards(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Affine(), mesh=init_device_mesh(DEVICE, (2,)))
    optimizer = sgd(model)
    for step in range(12):
        update(optimizer, model(full(math.nan if rank == 1 and step == ODD_STEP else 1)))


def train_scaled(steps, spoil):
    model, optimizer = replicated()
    scaler = torch.amp.GradScaler(DEVICE)
    for step in range(steps):
        loss = model(full(1))
        scaler.scale(loss).backward()
        if spoil(step):
            model.module.weight.grad.fill_(math.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@scenario
def collapsing_scale(_rank):
    train_scaled(45, lambda step: step >= ODD_STEP)


@scenario
def rolled_back(_rank):
    model, optimizer = replicated()
    for step in range(8):
        update(optimizer, model(full(math.nan if step == ODD_STEP else 1)))
    linger()
    model.module.load_state_dict(Affine().state_dict())
    for _ in range(3):
        update(optimizer, model(full(1)))


def diverge(model, optimizer, good_steps=ODD_STEP):
    for step in range(good_steps + 3):
        update(optimizer, model(full(1 if step < good_steps else math.nan)))


@scenario
def learning_rate_search(_rank):
    """The search's optimizer outlives it, and another one trains the same weights."""
    model = Affine()
    kept.append(sgd(model))
    diverge(model, kept[-1])
    model.load_state_dict(Affine().state_dict())
    kept.append(sgd(model))
    for _ in range(3):
        update(kept[-1], model(full(1)))


@scenario
def sweep(_rank):
    failed, model = Affine(), Affine()
    kept.extend((sgd(failed), sgd(model)))
    diverge(failed, kept[-2])
    for _ in range(20):
        update(kept[-1], model(full(1)))


@scenario
def late_rollback(_rank):
    """By then the weights are read only every few seconds."""
    model = Affine()
    kept.append(sgd(model))
    diverge(model, kept[-1], good_steps=50)
    model.load_state_dict(Affine().state_dict())
    update(kept[-1], model(full(1)))


@scenario
def nan_beside_a_sound_model(_rank):
    broken, sound = Affine(), Affine()
    kept.extend((sgd(broken), sgd(sound)))
    for step in range(30):
        update(kept[-2], broken(full(1 if step < ODD_STEP else math.nan)))
        update(kept[-1], sound(full(1)))


@scenario
def nan_in_a_graph(_rank):
    model, batch = Affine(), full(1)
    optimizer = sgd(model)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        update(optimizer, model(batch))
    with torch.cuda.graph(graph, stream=stream):
        model(batch).backward()
        optimizer.step()
    for step in range(1, 12):
        batch.fill_(math.nan if step == ODD_STEP else 1)
        graph.replay()


@scenario
def overflow_steps(_rank):
    train_scaled(40, lambda step: step < 18 or step == 30)


@scenario
def skipped_nan_batches(_rank):
    model = Affine()
    optimizer = sgd(model)
    for step in range(16):
        loss = model(full(math.nan if step in (5, 6, 7, 15) else 1))
        loss.backward()
        if math.isfinite(loss.item()):
            optimizer.step()
        optimizer.zero_grad()


@scenario
def masks(_rank):
    module = Affine()
    module.mask, module.unset = nn.Parameter(full(-math.inf)), nn.Parameter(full(math.nan))
    model, optimizer = replicated(module, find_unused_parameters=True)
    for _ in range(12):
        update(optimizer, model(full(1)))


# Collectives of one size


@scenario
def swapped(_rank):
    loss, accuracy = full(0), full(0)
    for step in range(12):
        if is_odd(step):
            dist.all_reduce(accuracy)  # <- swapped
            dist.all_reduce(loss)
        else:
            dist.all_reduce(loss)  # <- swapped
            dist.all_reduce(accuracy)


@scenario
def resized(_rank):
    for step in range(12):
        dist.all_reduce(full(1, size=7 if is_odd(step) else 8))  # <- resized


@scenario
def other_reduction(_rank):
    for step in range(12):
        dist.all_reduce(full(1), dist.ReduceOp.MAX if is_odd(step) else dist.ReduceOp.SUM)  # <- other_reduction


def average(value):
    dist.all_reduce(value)


@scenario
def shifted(rank):
    loss, accuracy, count = full(0), full(0), full(0)
    for step in range(12):
        if not (rank == 1 and step == ODD_STEP):
            average(loss)  # <- shifted
        average(accuracy)  # <- shifted
        average(count)
    if rank == 1:
        average(loss)


@scenario
def branches(rank):
    mine, theirs, zeros = full(1), full(0), full(0)
    for step in range(6):
        for source in range(2):
            if rank == source:
                dist.broadcast(mine, source)
                dist.all_reduce(mine)
            else:
                dist.broadcast(theirs, source)
                dist.all_reduce(zeros)
        if (rank + step) % 2:
            dist.all_reduce(mine)
            dist.all_reduce(theirs)
        else:
            dist.all_reduce(mine)
            dist.all_reduce(theirs)


@scenario
def exchange(rank):
    mine, theirs = full(1), full(0)
    for _ in range(6):
        if rank == 0:
            dist.broadcast(mine, rank)
            dist.broadcast(theirs, 1 - rank)
        else:
            dist.broadcast(theirs, 1 - rank)
            dist.broadcast(mine, rank)


@scenario
def joined(rank):
    """The rank that has joined answers DDP's buckets from Python, and ends with other weights."""
    model, optimizer = replicated()
    loss, accuracy = full(0), full(0)
    for epoch in range(4):
        with Join([model]):
            for _ in range(3 + 3 * ((rank + epoch) % 2) + rank):
                update(optimizer, model(full(rank)))
        for _ in range(3):
            dist.all_reduce(loss)
            dist.all_reduce(accuracy)


# Replicas


@scenario
def lone_skipped_update(rank):
    model, optimizer = replicated()
    for step in range(12):
        model(full(1)).backward()
        if not (rank == 1 and step == ODD_STEP):
            optimizer.step()
        optimizer.zero_grad()


@scenario
def bypassed(rank):
    model, optimizer = replicated()
    for step in range(12):
        update(optimizer, (model.module if step >= ODD_STEP else model)(full(rank)))


@scenario
def local_sgd(rank):
    model, optimizer = replicated()
    for step in range(12):
        with model.no_sync() if step > 2 else contextlib.nullcontext():
            update(optimizer, model(full(rank)))


@scenario
def post_local_sgd(rank):
    model, optimizer = replicated()
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    for _ in range(12):
        update(optimizer, model(full(rank)))


@scenario
def ignored_parameter(rank):
    module = Affine()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["weight", ".weight"])
    model, optimizer = replicated(module)
    for _ in range(12):
        update(optimizer, model(full(rank)))


@scenario
def sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, _ = replicated()
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
    for _ in range(12):
        update(optimizer, model(full(rank)))


@scenario
def uneven_accumulation(rank):
    """Rank 1 makes more backward passes, and also trains a model of its own."""
    model, optimizer = replicated()
    private = Affine()
    private_optimizer = sgd(private)
    for _ in range(12):
        if rank == 1:
            update(private_optimizer, private(full(1)))
            with model.no_sync():
                model(full(1)).backward()
        update(optimizer, model(full(rank)))


def main(rank):
    if DEVICE == "cuda":
        choose_gpu(rank, 2)
    place = {} if "RANK" in os.environ else {"init_method": f"file://{Path('store').absolute()}"}
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", rank=rank, world_size=2, **place)
    for name in NAMES:
        scenarios[name](rank)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    linger()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]))
    else:
        import torch._dynamo  # the first optimizer would import it, in every rank

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
