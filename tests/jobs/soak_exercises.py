"""Correct ways to use torch.distributed, of which the soak's job does a few in every round.

Each calls `point()` once on every rank, at a place where a delay leaves the other ranks in an odd position.
"""

import contextlib
import threading
import traceback
from functools import cached_property

import rig
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader, Dataset

from trainmedic import guard


def batch():
    return torch.randn(4, 8)


class Batches(Dataset):
    def __init__(self, point):
        self.point = point

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.point(index)
        return batch()


class Exercises:
    def __init__(self, worker_point):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.model, self.optimizer = rig.ddp()
        self.round = 0  # the same on all ranks
        self._worker_point = worker_point

    def ddp(self, point):
        loss = self.model(batch()).sum()
        point()
        rig.update(self.optimizer, loss)

    def accumulation(self, point):
        for _ in range(2):
            self.model(batch()).sum().backward()
        point()
        self._step()

    def no_sync(self, point):
        with self.model.no_sync():
            for _ in range(1 + self.rank):
                self.model(batch()).sum().backward()
            point()
        self._step()

    def join(self, point):
        model, optimizer = self._joinable
        with Join([model]):
            rig.train(model, optimizer, 1 + self.rank)
            point()

    def fsdp(self, point):
        model, optimizer = self._sharded
        loss = model(batch()).sum()
        point()
        rig.update(optimizer, loss)

    def collectives(self, point):
        root, value = self.round % self.size, torch.ones(2)
        parts = [torch.ones(2) for _ in range(self.size)]
        calls = [
            lambda: dist.all_reduce(value),
            lambda: dist.broadcast(value, root),
            lambda: dist.all_gather(parts, value),
            lambda: dist.reduce(value, root),
            lambda: dist.gather(value, parts if self.rank == root else None, root),
            lambda: dist.scatter(value, parts if self.rank == root else None, root),
            lambda: dist.all_to_all_single(torch.ones(self.size), torch.ones(self.size)),
            lambda: dist.all_gather_object([None] * self.size, "x" * 50 * self.rank),
            dist.barrier,
        ]
        calls.insert(self.round % len(calls), point)
        for call in calls:
            call()

    def subgroups(self, point):
        first, *others = self._pairs
        dist.all_reduce(torch.ones(1), group=first)
        point()
        for group in others:
            dist.all_reduce(torch.ones(1), group=group)

    def pipeline(self, point):
        value, before, after = torch.ones(3), self.rank - 1, self.rank + 1
        if before >= 0:
            dist.recv(value, before)
        point()
        if after < self.size:
            dist.send(value, after)
            dist.recv(value, after)
        if before >= 0:
            dist.send(value, before)

    def ring(self, point):
        incoming = dist.irecv(torch.ones(1), (self.rank - 1) % self.size)
        point()
        outgoing = dist.isend(torch.ones(1), (self.rank + 1) % self.size)
        incoming.wait()
        outgoing.wait()

    def asynchronous(self, point):
        """Odd and even ranks take the two groups in opposite orders."""
        one, other = self._twins[:: -1 if self.rank % 2 else 1]
        pending = dist.all_reduce(torch.ones(1), group=one, async_op=True)
        point()
        dist.all_reduce(torch.ones(1), group=other)
        pending.wait()

    def threaded(self, point):
        """The ranks' main threads wait in different groups, and only their side threads can release them."""
        own, other = self._twins[:: -1 if self.rank % 2 else 1]

        def answer():
            point()
            dist.all_reduce(torch.ones(1), group=other)

        side = threading.Thread(target=answer)
        side.start()
        dist.all_reduce(torch.ones(1), group=own)
        side.join()

    def evaluation(self, point):
        if self.rank == 0:
            with torch.no_grad():
                self.model.module(batch())
        point()
        dist.broadcast(torch.ones(1), 0)

    def checkpoint(self, point):
        if self.rank == 0:
            torch.save(self.model.state_dict(), "checkpoint.pt")
        point()
        dist.barrier()

    def workers(self, point):
        x = next(self._loader)
        point()
        rig.update(self.optimizer, self.model(x).sum())

    def guarded(self, point):
        for index, x in enumerate(guard.together([batch() for _ in range(2 + self.rank)])):
            is_bad = (index, self.rank) == (0, self.round % self.size)
            loss = self.model(x / (not is_bad)).sum()
            if index == 0:
                point()
            if not guard.should_skip(loss):
                rig.update(self.optimizer, loss)

    def caught_exception(self, point):
        try:
            self.model.module(batch()[:, 1:])
        except RuntimeError:
            if self.rank == self.round % self.size:
                traceback.print_exc()
            point()
        with contextlib.suppress(RuntimeError):
            torch.empty(2**60, dtype=torch.uint8)
        self._step()

    def _step(self):
        rig.train(self.model, self.optimizer, 1)

    @cached_property
    def _joinable(self):
        return rig.ddp()

    @cached_property
    def _sharded(self):
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(rig.network())
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    @cached_property
    def _pairs(self):
        pairs = [sorted({rank, (rank + 1) % self.size}) for rank in range(self.size)]
        groups = [dist.new_group(pair) for pair in pairs]
        return [group for pair, group in zip(pairs, groups, strict=True) if self.rank in pair]

    @cached_property
    def _twins(self):
        return [dist.new_group(), dist.new_group()]

    @cached_property
    def _loader(self):
        samples = Batches(self._worker_point)
        return iter(DataLoader(samples, None, num_workers=1, prefetch_factor=1, multiprocessing_context="fork"))
