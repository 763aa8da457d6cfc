"""timed_hooks.py RANKS STEPS: prints as JSON the microseconds that each hook takes in two kinds of step.

Every hook is called through the probe's `guarded` or `run_guarded`. Each such call is timed in CPU time of the
training thread, and a call that does nothing is timed beside it and subtracted.
"""

import gc
import json
import sys
import tempfile
import threading
import time
from collections import Counter
from types import FunctionType

import torch
import torch._dynamo  # the first optimizer would import it, in every rank
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

WARM_UP = 300
BATCH = torch.randn(16, 32)
spent_ns = Counter()
is_in_hook = False


def time_call(function, args, kwargs):
    began = time.thread_time_ns()
    function(*args, **kwargs)
    return time.thread_time_ns() - began


def timed(hook):
    function = getattr(hook, "func", hook)
    name = f"{str(function.__module__).rpartition('.')[2]}.{function.__name__}"

    def call(*args, **kwargs):
        global is_in_hook
        if is_in_hook or threading.current_thread() is not threading.main_thread():
            hook(*args, **kwargs)
            return
        is_in_hook = True
        try:
            time_call(type, (0,), {})  # or the first of the next two would pay for cold caches
            spent_ns[name] += time_call(hook, args, kwargs) - time_call(type, (0,), {})
        finally:
            is_in_hook = False

    return call


def time_all_hooks():
    for function in [found for found in gc.get_objects() if type(found) is FunctionType]:
        code = function.__code__
        if not (code.co_filename.endswith("/probe/hooks.py") and code.co_name in ("call", "wrapper")):
            continue
        for name, cell in zip(code.co_freevars, function.__closure__, strict=True):
            if name in ("hook", "before", "after") and cell.cell_contents:
                cell.cell_contents = timed(cell.cell_contents)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def plain(model, optimizer, steps):
    for _ in range(steps):
        update(model, optimizer, BATCH)


def with_loader_and_all_reduce(model, optimizer, steps):
    for batch in DataLoader([BATCH] * steps, batch_size=None):
        dist.all_reduce(update(model, optimizer, batch))


def train(rank, store, ranks, steps):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with_loader_and_all_reduce(model, optimizer, WARM_UP)
    time_all_hooks()
    results = {}
    for loop in (plain, with_loader_and_all_reduce):
        spent_ns.clear()
        loop(model, optimizer, steps)
        results[loop.__name__] = {name: total_ns / steps / 1000 for name, total_ns in spent_ns.items()}
    if rank == 0:
        print(json.dumps(results), flush=True)
    del model  # if it outlives the group, its destructor can deadlock with gloo's worker over the GIL
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, steps = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store", ranks, steps), ranks, start_method="fork")
