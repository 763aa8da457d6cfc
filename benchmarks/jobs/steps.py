"""steps.py RANKS STEPS [PAUSE_S WORKERS]: trains a tiny DDP model, and writes the time of each step to steps.json."""

import json
import sys
import tempfile
import time
import warnings
from collections import deque
from itertools import repeat
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it, in every rank
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

warnings.filterwarnings("ignore", "This DataLoader will create")

WARM_UP, KEPT = 500, 20_000
BATCH = torch.randn(16, 32)


class Endless(IterableDataset):
    def __iter__(self):
        return repeat(BATCH)


def train(rank, store, ranks, steps, pause_s, workers):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = DataLoader(Endless(), batch_size=None, num_workers=workers) if workers else repeat(BATCH)
    times_ms, began = deque(maxlen=KEPT), time.perf_counter()
    for step, batch in zip(range(steps), batches, strict=False):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if pause_s:
            time.sleep(pause_s)
        ended = time.perf_counter()
        times_ms.append(1000 * (ended - began))
        began = ended
        if rank == 0 and step % max(steps // 100, 1) == 0:
            Path("step").write_text(str(step))
    if rank == 0:
        Path("steps.json").write_text(json.dumps(list(times_ms)[WARM_UP:]))
    dist.barrier()
    del model  # if it outlives the group, its destructor can deadlock with gloo's worker over the GIL
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, steps, pause_s, workers = (*sys.argv[1:], "0", "0")[:4]
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", int(ranks), int(steps), float(pause_s), int(workers)
        mp.start_processes(train, arguments, int(ranks), start_method="fork")
