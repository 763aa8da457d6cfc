"""Correct ways to use NCCL, of which the soak's job does a few in every round.

Each calls `point()` once on every rank, at a place that moves from round to round. None branches on what a kernel
computes, so they behave alike on GPUs and on the stand-in. What the collectives and messages deliver is checked.
"""

import threading
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def filled(value, length=1):
    return torch.full((length,), float(value), device="cuda")


def batch():
    return torch.randn(8).cuda()


class Affine(nn.Module):
    """A layer that the stand-in computes. A matrix product would give whatever was in memory, even NaN."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))

    def forward(self, values):
        return values * self.weight + self.bias


def network():
    return nn.Sequential(Affine(), Affine()).cuda()


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


class LongKernel:
    """Keeps the current stream busy for at least that long. The host goes on."""

    def __init__(self, seconds):
        cycles_per_second = 1000 * torch.cuda.get_device_properties().clock_rate
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._start.record()
        torch.cuda._sleep(int(1.02 * seconds * cycles_per_second))
        self._end.record()

    @property
    def seconds(self):
        return self._start.elapsed_time(self._end) / 1000


class NcclExercises:
    def __init__(self, wait):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.round = 0  # the same on all ranks
        self._wait = wait
        self._expected = []
        torch.cuda._sleep(1)  # a kernel's first launch waits for the whole GPU, which in a pause could be a deadlock
        dist.barrier()  # a group's first operation must be one that all its ranks take part in

    def finish(self):
        torch.cuda.synchronize()
        for tensor, value in self._expected:
            assert set(tensor.tolist()) == {value}, f"got {tensor.tolist()}, and not {value}"

    # Models

    def ddp(self, point):
        model, optimizer = self._replicated
        losses = []
        self._in_turn(point, lambda: losses.append(model(batch()).sum()), lambda: losses[0].backward(), optimizer.step)
        optimizer.zero_grad()
        self._wait_for(losses[0])

    def no_sync(self, point):
        model, optimizer = self._replicated
        update(optimizer, model(batch()).sum())  # DDP sorts its buckets in the forward pass that follows the first
        with model.no_sync():
            for _ in range(1 + self.rank):
                model(batch()).sum().backward()
            point()
        update(optimizer, loss := model(batch()).sum())
        self._wait_for(loss)

    def fsdp(self, point):
        model, optimizer = self._sharded
        losses = []
        self._in_turn(point, lambda: losses.append(model(batch()).sum()), lambda: update(optimizer, losses[0]))
        self._wait_for(losses[0])

    def evaluation(self, point):
        score = filled(self.rank)
        self._in_turn(point, partial(dist.broadcast, score, 0))
        self._expect(score, 0)

    def checkpoint(self, point):
        if self.rank == 0:
            torch.save({"weights": filled(1, 64)}, "checkpoint.pt")
        self._in_turn(point, dist.barrier)

    # Collectives

    def collectives(self, point):
        root, total = self.round % self.size, filled(1, 2)
        parts = [filled(1, 2) for _ in range(self.size)]
        self._in_turn(
            point,
            partial(dist.all_reduce, total),
            partial(dist.broadcast, total, root),
            partial(dist.all_gather, parts, total),
            partial(dist.all_gather_into_tensor, filled(0, 2 * self.size), total),
            partial(dist.reduce_scatter_tensor, filled(0, 2), filled(1, 2 * self.size)),
            partial(dist.reduce, filled(1, 5), root),
            partial(dist.gather, total, parts if self.rank == root else None, root),
            partial(dist.scatter, total, parts if self.rank == root else None, root),
            partial(dist.all_to_all_single, filled(0, self.size), filled(1, self.size)),
            partial(dist.all_gather_object, [None] * self.size, self.rank),
        )
        self._expect(total, self.size)

    def barriers(self, point):
        """To NCCL a barrier is an all_reduce of one element, like the one between them."""
        total = filled(1)
        self._in_turn(point, dist.barrier, partial(dist.all_reduce, total), lambda: dist.barrier(async_op=True).wait())
        self._expect(total, self.size)

    def subgroups(self, point):
        """Each rank is in a pair with either neighbour, and the pairs go in one order."""
        total = filled(1)
        calls = [partial(dist.all_reduce, total, dist.ReduceOp.MAX, group) for group in self._pairs]
        self._in_turn(point, *calls)
        self._expect(total, 1)

    def uneven_all_gather(self, point):
        shards = [filled(-1, self._share(rank)) for rank in range(self.size)]
        self._in_turn(point, partial(dist.all_gather, shards, filled(self.rank, self._share(self.rank))))
        self._expect(shards[self.next], self.next)

    def uneven_reduce_scatter(self, point):
        own, shards = filled(0, self._share(self.rank)), [filled(1, self._share(rank)) for rank in range(self.size)]
        self._in_turn(point, partial(dist.reduce_scatter, own, shards))
        self._expect(own, self.size)

    def uneven_all_to_all(self, point):
        """As between experts: every rank sends each a different amount, and some get nothing."""
        outgoing = [self._share(self.rank + 2 * peer) - 1 for peer in range(self.size)]
        incoming = [self._share(peer + 2 * self.rank) - 1 for peer in range(self.size)]
        outgoing[self.rank] = incoming[self.rank] = 1 + self.rank
        tokens, parts = filled(0, sum(incoming)), [filled(0, 1 + count) for count in incoming]
        self._in_turn(
            point,
            partial(dist.all_to_all_single, tokens, filled(7, sum(outgoing)), incoming, outgoing),
            partial(dist.all_to_all, parts, [filled(7, 1 + count) for count in outgoing]),
        )
        self._expect(tokens, 7)

    def coalesced(self, point):
        parts = [filled(1, length) for length in (3, 50, 7)]

        def reduce():
            with dist._coalescing_manager(device=parts[0].device):
                for part in parts:
                    dist.all_reduce(part)

        def gather():
            with dist._coalescing_manager():
                for part in parts:
                    dist.all_gather_into_tensor(filled(0, self.size * len(part)), part)

        self._in_turn(point, reduce, gather)
        self._expect(parts[-1], self.size)

    def coalesced_async(self, point):
        shards = [filled(0, length) for length in (2, 9)]
        wholes = [filled(1, self.size * len(shard)) for shard in shards]
        point()
        with dist._coalescing_manager(async_ops=True) as pending:
            for shard, whole in zip(shards, wholes, strict=True):
                dist.reduce_scatter_tensor(shard, whole)
        pending.wait()
        self._expect(shards[-1], self.size)

    def never_awaited(self, point):
        totals = [filled(1, length) for length in (1, 4, 1)]
        calls = [partial(dist.all_reduce, total, group=self._metrics, async_op=True) for total in totals]
        self._in_turn(point, *calls)
        self._expected += [(total, self.size) for total in totals]
        self._wait_for(filled(0))

    # Messages

    def batched_ring(self, point):
        """Every rank lists its receive first, which only a batch allows."""
        theirs = filled(-1, 3)
        ring = [dist.P2POp(dist.irecv, theirs, self.previous), dist.P2POp(dist.isend, filled(self.rank, 3), self.next)]
        self._in_turn(point, partial(self._run_batch, ring))
        self._expect(theirs, self.previous)

    def batched_star(self, point):
        """One rank's batch has a member for each peer. Theirs have one, and then all meet in a collective."""
        hub, value = self.round % self.size, filled(self.rank, 2)
        if self.rank == hub:
            members = [dist.P2POp(dist.isend, value, peer) for peer in range(self.size) if peer != hub]
        else:
            members = [dist.P2POp(dist.irecv, value, hub)]
        self._in_turn(point, partial(self._run_batch, members), partial(dist.all_reduce, filled(1)))
        self._expect(value, hub)

    def pipeline(self, point):
        value, is_first, is_last = filled(self.rank, 3), self.rank == 0, self.rank == self.size - 1
        calls = [] if is_first else [partial(dist.recv, value, self.previous)]
        calls += [] if is_last else [partial(dist.send, value, self.next), partial(dist.recv, value, self.next)]
        calls += [] if is_first else [partial(dist.send, value, self.previous)]
        self._in_turn(point, *calls)
        self._expect(value, 0)

    def ping_pong(self, point):
        """In pairs, of which the lower rank sends first. An odd rank out goes straight to the collective."""
        partner, theirs = self.rank ^ 1, filled(self.rank ^ 1)
        calls = [partial(dist.send, filled(self.rank), partner), partial(dist.recv, theirs, partner)]
        calls = calls[:: 1 if self.rank < partner else -1] if partner < self.size else []
        self._in_turn(point, *calls, partial(dist.all_reduce, filled(1)))
        self._expect(theirs, partner)

    def never_awaited_send(self, point):
        """Rank 0 collects a figure from each of the others, which do not wait for that."""
        if self.rank == 0:
            figure = filled(0)
            self._in_turn(point, *(partial(dist.recv, figure, peer, self._metrics) for peer in range(1, self.size)))
        else:
            figure = filled(5)
            self._in_turn(point, partial(dist.isend, figure, 0, self._metrics))
        self._expect(figure, 5)

    # Two groups, which odd and even ranks take in opposite orders. No stream holds one operation behind the other.

    def opposite_orders(self, point):
        totals, pending = [filled(1), filled(1)], []

        def start(total, group):
            pending.append(dist.all_reduce(total, group=group, async_op=True))

        first, second = self._twins
        self._in_turn(point, partial(start, totals[0], first), partial(start, totals[1], second))
        for work in pending:
            work.wait()
        self._expect(totals[0], self.size)

    def opposite_orders_mixed(self, point):
        """Only the first is asynchronous."""
        (first, second), totals, pending = self._twins, [filled(1), filled(1)], []
        self._in_turn(
            point,
            lambda: pending.append(dist.all_reduce(totals[0], group=first, async_op=True)),
            partial(dist.all_reduce, totals[1], group=second),
        )
        pending[0].wait()
        self._expect(totals[0], self.size)

    def side_streams(self, point):
        """Both are synchronous, each on a stream of its own."""
        (first, second), totals, main = self._twins, [filled(1), filled(1)], torch.cuda.current_stream()

        def on_the_side():
            self._side_stream.wait_stream(main)
            with torch.cuda.stream(self._side_stream):
                dist.all_reduce(totals[0], group=first)

        self._in_turn(point, on_the_side, partial(dist.all_reduce, totals[1], group=second))
        main.wait_stream(self._side_stream)
        self._expect(totals[0], self.size)

    def threaded(self, point):
        """The main threads wait in different groups, and only the side threads can release them."""
        (own, other), totals = self._twins, [filled(1), filled(1)]
        self._side_stream.wait_stream(torch.cuda.current_stream())

        def answer():
            torch.cuda.set_device(self.rank % torch.cuda.device_count())
            with torch.cuda.stream(self._side_stream):
                point()
                dist.all_reduce(totals[1], group=other)

        side = threading.Thread(target=answer)
        side.start()
        dist.all_reduce(totals[0], group=own)
        self._expect(totals[0], self.size)
        side.join()
        torch.cuda.current_stream().wait_stream(self._side_stream)

    def _in_turn(self, point, *calls):
        """Makes the calls, with `point` before one of them."""
        for index, call in enumerate(calls):
            if index == self.round % len(calls):
                point()
            call()

    def _expect(self, tensor, value):
        self._expected.append((tensor, value))
        self._wait_for(tensor)

    def _wait_for(self, tensor):
        """With "nothing" the host runs ahead."""
        match self._wait:
            case "item":
                tensor.detach().view(-1)[0].item()
            case "synchronize":
                torch.cuda.synchronize()
            case "stream":
                torch.cuda.current_stream().synchronize()
            case "event":
                torch.cuda.current_stream().record_event().synchronize()

    def _share(self, rank):
        return 1 + (rank + self.round) % 5

    @staticmethod
    def _run_batch(members):
        for work in dist.batch_isend_irecv(members):
            work.wait()

    def _connected_group(self, ranks=None):
        """A group's first collective blocks the host while NCCL connects, so all ranks do that in one order."""
        group = dist.new_group(ranks)
        if ranks is None or self.rank in ranks:
            dist.all_reduce(filled(1), group=group)
        return group

    @cached_property
    def _replicated(self):
        model = DistributedDataParallel(network(), device_ids=[torch.cuda.current_device()])
        return model, torch.optim.SGD(model.parameters(), lr=1e-6)

    @cached_property
    def _sharded(self):
        from torch.distributed.fsdp import fully_shard

        model = network()
        for module in (*model, model):
            fully_shard(module)
        return model, torch.optim.SGD(model.parameters(), lr=1e-6)

    @cached_property
    def _pairs(self):
        pairs = [sorted({rank, (rank + 1) % self.size}) for rank in range(self.size)]
        groups = [self._connected_group(pair) for pair in pairs]
        return [group for pair, group in zip(pairs, groups, strict=True) if self.rank in pair]

    @cached_property
    def _twins(self):
        """In this rank's order."""
        return [self._connected_group(), self._connected_group()][:: -1 if self.rank % 2 else 1]

    @cached_property
    def _metrics(self):
        return self._connected_group()

    @cached_property
    def _side_stream(self):
        return torch.cuda.Stream()
