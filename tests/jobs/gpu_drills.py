"""Drills for CUDA and NCCL: `torchrun gpu_drills.py NAME`. The last rank misbehaves at step 5."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

NAME = sys.argv[1]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device(os.environ.get("GPU_DRILL_DEVICE", f"cuda:{RANK}"))


def tensor(length=1):
    return torch.ones(length, device=DEVICE)


def misbehave():
    if NAME == "extra-collective":
        dist.broadcast(tensor(), 0)  # <- extra-collective
    elif NAME == "stuck":
        time.sleep(6000)  # <- stuck
    elif NAME == "slow":
        time.sleep(8)
    elif NAME == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif NAME == "out-of-memory":
        tensor(2**42)  # <- out-of-memory
    elif NAME == "device-assert":
        tensor()[tensor().long() + 7].item()  # <- device-assert
    elif NAME == "slow-graph-capture":
        graph, x = torch.cuda.CUDAGraph(), tensor()
        with torch.cuda.graph(graph):
            x += 1
            time.sleep(8)
        graph.replay()


def main():
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    is_unlucky = RANK == SIZE - 1
    if NAME == "absent-from-set-up" and is_unlucky:
        time.sleep(6000)  # <- absent-from-set-up
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        is_due = is_unlucky and step == 5
        if is_due:
            misbehave()
        if SIZE > 1:
            ring = [
                dist.P2POp(dist.isend, tensor(), (RANK + 1) % SIZE),
                dist.P2POp(dist.irecv, tensor(), (RANK - 1) % SIZE),
            ]
            for work in dist.batch_isend_irecv(ring) if NAME == "slow" else ():
                work.wait()
        loss = model(tensor(8) / (0 if is_due and NAME == "skip" else 1)).sum()  # <- skip
        if loss.isfinite():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()
    del model, loss  # a model that outlives its group can deadlock with gloo over the GIL
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
