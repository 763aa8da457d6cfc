"""steps_in_turns.py SOCKET [empty|reading]: one rank of a tiny DDP model, which trains whenever its turn comes.

It answers each line on the socket with the median microseconds of some steps. The last argument puts bare hooks where
the probe has its three, to show the least that a probe in Python costs. They are empty, or they only read what the
checks need of a step: the time, and a forward pass's frames, output and count of collectives.
"""

import os
import socket
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

WARM_UP, STEPS = 500, 11
BATCH = torch.randn(16, 32)
kept = {}


def do_nothing(*_):
    pass


def read_time(*_):
    kept["time"] = time.monotonic()


def read_forward(model, output):
    frame = sys._getframe(2)
    while frame:
        _code, _instruction, frame = frame.f_code, frame.f_lasti, frame.f_back
    issued = model.process_group._get_sequence_number_for_group()
    kept["forward"] = time.monotonic(), issued, torch.is_grad_enabled(), output.numel(), output._base, output.data


def install_hooks(on_forward, on_other):
    def wrap(original, hook):
        def wrapper(*args, **kwargs):
            hook(*args)
            return original(*args, **kwargs)

        return wrapper

    ddp = nn.parallel.DistributedDataParallel
    ddp._post_forward = wrap(ddp._post_forward, on_forward)
    torch.autograd._make_grads = wrap(torch.autograd._make_grads, on_other)
    register_optimizer_step_post_hook(on_other)
    os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"  # as the probe sets it


def time_step(model, optimizer):
    began = time.perf_counter()
    optimizer.zero_grad()
    model(BATCH).square().mean().backward()
    optimizer.step()
    return 1e6 * (time.perf_counter() - began)


def train(turns):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(WARM_UP):
        time_step(model, optimizer)
    for _ in turns:
        print(statistics.median([time_step(model, optimizer) for _ in range(STEPS)]), file=turns, flush=True)
    del model  # if it outlives the group, its destructor can deadlock with gloo's worker over the GIL
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[2:]:
        install_hooks(*{"empty": (do_nothing, do_nothing), "reading": (read_forward, read_time)}[sys.argv[2]])
    import torch._dynamo  # the first optimizer would import it, while the job is on one core

    # A step waits for gloo's thread, and the time to wake another core varies more than the hooks take.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(sys.argv[1])
        train(link.makefile("rw"))
