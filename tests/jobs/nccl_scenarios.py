"""Three NCCL ranks in the scenario that the first argument names. Rank 1 makes the fault, at step 3.

They are forked, so that torch is imported once. No scenario branches on a value that a kernel computes.
"""

import contextlib
import ctypes
import datetime
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from gpus import choose_gpu
from torch.nn.parallel import DistributedDataParallel

SIZE, CULPRIT, FAULT_STEP, STEPS = 3, 1, 3, 8
PAUSE_S = 3.0  # for several snapshots
MIXED = "cpu:gloo,cuda:nccl"
SCENARIOS = {}


def scenario(backend="nccl", **options):
    return lambda function: SCENARIOS.setdefault(function.__name__, (function, backend, options))[0]


def ones(size=1):
    return torch.ones(size, device="cuda")


def steps(rank):
    """For each step, whether this rank makes its fault in it."""
    return [(rank, step) == (CULPRIT, FAULT_STEP) for step in range(STEPS)]


def two_groups():
    groups = dist.new_group(), dist.new_group()
    for group in groups:
        dist.all_reduce(ones(), group=group)
    return groups


def ddp(*middle):
    return DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), *middle).cuda())


def train(model):
    loss = model(torch.ones(2, 4, device="cuda")).sum()
    loss.backward()
    return loss.item()


def long_kernel():
    torch.cuda._sleep(int(PAUSE_S * 1000 * torch.cuda.get_device_properties().clock_rate))


# Deadlocks


@scenario()
def groups_behind_item(rank):
    first, second = two_groups()
    for is_due in steps(rank):
        for group in (second, first) if is_due else (first, second):
            total = ones()
            dist.all_reduce(total, group=group)  # <- groups_behind_item
            total.item()


@scenario()
def groups_behind_float(rank):
    first, second = two_groups()
    for is_due in steps(rank):
        for group in (second, first) if is_due else (first, second):
            total = ones()
            dist.all_reduce(total, group=group)  # <- groups_behind_float
            float(total)


@scenario()
def groups_awaited(rank):
    first, second = two_groups()
    for is_due in steps(rank):
        for group in (second, first) if is_due else (first, second):
            dist.all_reduce(ones(), group=group, async_op=True).wait()  # <- groups_awaited


@scenario()
def groups_in_synchronize(rank):
    first, second = two_groups()
    for is_due in steps(rank):
        for group in (second, first) if is_due else (first, second):
            dist.all_reduce(ones(), group=group, async_op=True)  # <- groups_in_synchronize
            torch.accelerator.synchronize()


@scenario()
def groups_on_a_side_stream(rank):
    first, second = two_groups()
    with torch.cuda.stream(torch.cuda.Stream()):
        for is_due in steps(rank):
            for group in (second, first) if is_due else (first, second):
                total = ones()
                dist.all_reduce(total, group=group)  # <- groups_on_a_side_stream
                total.cpu()


@scenario()
def metric_against_gradients(rank):
    model, (metrics, _) = ddp(), two_groups()
    for is_due in steps(rank):
        if is_due:
            total = ones()
            dist.all_reduce(total, group=metrics)  # <- metric_against_gradients
            total.item()
        train(model)


@scenario()
def gloo_barrier_against_gradients(rank):
    model, on_cpu = ddp(), dist.new_group(backend="gloo")
    for is_due in steps(rank):
        if is_due:
            dist.barrier(on_cpu)  # <- gloo_barrier_against_gradients
        train(model)


@scenario()
def ring_of_receives(rank):
    before, after = (rank - 1) % SIZE, (rank + 1) % SIZE
    for is_due in steps(rank):
        token = ones()
        if rank == CULPRIT and not is_due:
            dist.send(token, after)
            dist.recv(token, before)
        else:
            dist.recv(token, before)  # <- ring_of_receives
            dist.send(token, after)
        token.item()


@scenario()
def receives_before_sends(rank):
    for is_due in steps(rank) if rank < 2 else ():
        calls = [dist.isend, dist.irecv] if rank == CULPRIT and not is_due else [dist.irecv, dist.isend]
        works = [call(ones(), 1 - rank) for call in calls]  # <- receives_before_sends
        for work in works:
            work.wait()
        torch.cuda.synchronize()


@scenario()
def receives_from_the_start(rank):
    dist.barrier()
    if rank < 2:
        dist.recv(ones(), 1 - rank)  # <- receives_from_the_start
        dist.send(ones(), 1 - rank)


@scenario()
def batches_of_receives(rank):
    dist.barrier()
    for is_due in steps(rank) if rank < 2 else ():
        for call in [dist.isend, dist.irecv] if rank == CULPRIT and not is_due else [dist.irecv, dist.isend]:
            for work in dist.batch_isend_irecv([dist.P2POp(call, ones(), 1 - rank)]):  # <- batches_of_receives
                work.wait()


@scenario()
def gather_of_another_size(rank):
    for is_due in steps(rank):
        size = 5 if is_due else 4
        dist.all_gather([ones(size) for _ in range(SIZE)], ones(size))  # <- gather_of_another_size
        torch.cuda.synchronize()


@scenario()
def mismatch_behind_a_first_launch(rank):
    """CUDA loads a kernel at its first launch, and for that it waits for the GPU."""
    model = ddp()
    for step, is_due in enumerate(steps(rank)):
        if is_due:
            dist.all_reduce(ones(10**6))  # <- mismatch_behind_a_first_launch
        model(torch.ones(2, 4, device="cuda")).sum().backward()
        if step == FAULT_STEP:
            ones().floor()


@scenario()
def mismatch_behind_a_full_queue(rank):
    model, value = ddp(), ones()
    for is_due in steps(rank):
        if is_due:
            dist.all_reduce(ones(10**6))  # <- mismatch_behind_a_full_queue
        model(torch.ones(2, 4, device="cuda")).sum().backward()
        for _ in range(3000):
            value.fill_(2)


@scenario()
def mismatch_after_entries_that_never_end(rank):
    dist.all_gather([ones(1 + peer) for peer in range(SIZE)], ones(1 + rank))
    with contextlib.suppress(ValueError, RuntimeError):
        dist.all_gather_into_tensor(ones(2), ones(5))
    for _ in range(600):
        dist.all_reduce(ones())
    for is_due in steps(rank):
        total = ones(9 if is_due else 8)
        dist.all_reduce(total)  # <- mismatch_after_entries_that_never_end
        total.cpu()


@scenario(MIXED)
def barrier_in_a_mixed_group(rank):
    model = ddp()
    for is_due in steps(rank):
        dist.all_reduce(torch.ones(1))
        if is_due:
            dist.barrier(device_ids=[torch.cuda.current_device()])  # <- barrier_in_a_mixed_group
        train(model)


@scenario(MIXED)
def cpu_against_gpu_in_a_mixed_group(rank):
    model = ddp()
    for is_due in steps(rank):
        if is_due:
            dist.all_reduce(torch.ones(1))  # <- cpu_against_gpu_in_a_mixed_group
        train(model)
        dist.all_reduce(torch.ones(2))


def captured_all_reduce(total):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(total)
        time.sleep(PAUSE_S)  # a dump of the recorder now would spoil the capture
    return graph


@scenario()
def mismatch_after_a_graph(rank):
    total = ones()
    dist.all_reduce(total)
    graph = captured_all_reduce(total)
    graph.replay()
    for is_due in steps(rank):
        dist.all_reduce(ones(9 if is_due else 8))  # <- mismatch_after_a_graph
        torch.cuda.synchronize()


@scenario(device_id=None)
def mismatch_after_a_shrink(rank):
    dist.barrier()
    if rank == 0:
        os._exit(0)
    dist.shrink_group([0])
    for is_due in steps(rank):
        dist.all_reduce(ones(9 if is_due else 8))
        torch.cuda.synchronize()


# Hangs that have no proof, on one backend at least


@scenario()
def sends_before_receives(rank):
    """These sends are too large to end in NCCL's buffers, but where that stops is not documented."""
    for is_due in steps(rank) if rank < 2 else ():
        token = ones(2**22)
        for call in [dist.recv, dist.send] if rank == CULPRIT and not is_due else [dist.send, dist.recv]:
            call(token, 1 - rank)  # <- sends_before_receives
        torch.cuda.synchronize()


@scenario()
def groups_from_the_start(rank):
    first, second = dist.new_group(), dist.new_group()
    for group in (second, first) if rank == CULPRIT else (first, second):
        dist.all_reduce(ones(), group=group)  # <- groups_from_the_start


@scenario()
def stuck(rank):
    model = ddp()
    for is_due in steps(rank):
        if is_due:
            time.sleep(3600)  # <- stuck
        train(model)


@scenario()
def stuck_behind_unrecorded_waits(rank):
    """To the recorder, a kernel that waits for a peer outside torch's groups is like one that never ends."""
    dist.barrier()
    if rank == CULPRIT:
        time.sleep(3600)  # <- stuck_behind_unrecorded_waits
    torch.cuda._sleep(10**12)
    ones().item()


@scenario()
def all_in_unrecorded_waits(rank):
    dist.barrier()
    torch.cuda._sleep(10**12)
    ones().item()


@scenario(timeout=datetime.timedelta(seconds=10))
def stuck_until_the_watchdog(rank):
    model = ddp()
    for is_due in steps(rank):
        if is_due:
            time.sleep(3600)  # <- stuck_until_the_watchdog
        train(model)


@scenario(timeout=datetime.timedelta(seconds=10))
def evaluating_until_the_watchdog(rank):
    """Its batches are progress, so the job never stalls."""
    model = ddp()
    for is_due in steps(rank):
        for _ in torch.utils.data.DataLoader(range(10**6)) if is_due else ():
            time.sleep(0.1)  # <- evaluating_until_the_watchdog
        train(model)


@scenario()
def sticky_error(rank):
    model = ddp()
    for is_due in steps(rank):
        total = ones()
        if is_due:
            torch.cuda._sleep(10**8)
            torch._assert_async(torch.zeros(1, device="cuda"))
        dist.all_reduce(total)
        total.item()  # <- sticky_error
        train(model)


# Healthy jobs that look like those deadlocks


@scenario()
def lookalikes(rank):
    groups, on_cpu = two_groups(), dist.new_group(backend="gloo")
    own_order = groups[::-1] if rank == CULPRIT else groups
    dist.barrier()

    # Opposite orders, but nothing waits until both are issued.
    long_kernel()
    for work in [dist.all_reduce(ones(), group=group, async_op=True) for group in own_order]:
        work.wait()
    ones().item()

    # Opposite orders and blocking calls, but on two streams. Between them, .item() waits for a kernel.
    for make_stream in (torch.Stream, torch.cuda.Stream):
        dist.all_reduce(ones(), group=own_order[0])
        with make_stream(ones().device):
            long_kernel()
            ones().item()
            dist.all_reduce(ones(), group=own_order[1])
        torch.cuda.synchronize()

    # The stream is blocked, and the thread is always seen in .item(), but of a tensor on the CPU.
    if rank == CULPRIT:
        dist.all_reduce(ones())
        value, until = torch.ones(1), time.monotonic() + PAUSE_S
        while time.monotonic() < until and value.item():
            pass
    dist.barrier(on_cpu)
    if rank != CULPRIT:
        dist.all_reduce(ones())


@scenario()
def messages_posted_early(rank):
    on_cpu = dist.new_group(backend="gloo")
    dist.barrier()
    dist.barrier(on_cpu)

    # Rank 0's receive is open all through a backward pass that waits for the GPU, and not for it.
    order = dist.irecv(torch.zeros(1), 1, on_cpu) if rank == 0 else None
    loss = torch.ones(4, requires_grad=True).cuda().sum()
    if rank == 0:
        long_kernel()
    loss.backward()
    total = ones()
    dist.all_reduce(total)
    total.item()
    if rank < 2:
        order.wait() if order else dist.send(torch.zeros(1), 0, on_cpu)

    # ProcessGroupNCCL gives unbatched messages a communicator of their own, so a batch need not wait for them.
    if rank == 2 or dist.group.WORLD._get_backend(total.device).name() != "nccl":
        return
    for pause_s in (0, PAUSE_S):
        reply = dist.irecv(ones(), 1) if rank == 0 and pause_s else None
        time.sleep(pause_s if rank == 0 else 0)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, ones(), 1 - rank)]):
            work.wait()
        if rank:
            torch.cuda.synchronize()
            dist.send(ones(), 0)
        else:
            reply.wait() if reply else dist.recv(ones(), 1)


@scenario()
def second_gpu(rank):
    """Rank 1's first GPU waits for its peers, and they for its thread, which waits only for its second GPU."""
    on_cpu, second = dist.new_group(backend="gloo"), torch.device("cuda", SIZE)
    dist.barrier()
    for synchronize in (torch.cuda.synchronize, torch.accelerator.synchronize):
        if rank == CULPRIT:
            dist.all_reduce(ones())
            with torch.cuda.device(second):
                long_kernel()
            synchronize(second)
        dist.barrier(on_cpu)
        if rank != CULPRIT:
            dist.all_reduce(ones())
        torch.cuda.synchronize()


@scenario()
def reads_from_second_gpu(rank):
    """As second_gpu, with the wait in .item()."""
    on_cpu = dist.new_group(backend="gloo")
    dist.barrier()
    if rank == CULPRIT:
        dist.all_reduce(ones())
        with torch.cuda.device(SIZE):
            total = ones()
            long_kernel()
            long_kernel()
        total.item()
    dist.barrier(on_cpu)
    if rank != CULPRIT:
        dist.all_reduce(ones())


@scenario()
def capture_from_cpp(rank):
    """A library captures a graph by itself, for long, while a collective is open."""
    runtime, stream = ctypes.CDLL(None), ctypes.c_void_p(torch.cuda.Stream().cuda_stream)
    dist.barrier()
    if rank != CULPRIT:
        time.sleep(PAUSE_S)
    work = dist.all_reduce(ones(), async_op=True)
    if rank == CULPRIT:
        assert runtime.cudaStreamBeginCapture(stream, 0) == 0
        time.sleep(PAUSE_S)
        assert runtime.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())) == 0
    work.wait()


@scenario()
def eager_sends(rank):
    """Both send first, which works while the messages fit NCCL's buffers."""
    dist.barrier()
    if rank < 2:
        for call in [dist.send, dist.recv] if rank else [dist.recv, dist.send]:
            call(ones(), 1 - rank)
        long_kernel()
        dist.send(ones(), 1 - rank)
        dist.recv(ones(), 1 - rank)
        torch.cuda.synchronize()


@scenario()
def graph_on_one_rank(rank):
    """Its three replays pair with three calls of the others, and count as one or as none."""
    total = ones()
    dist.all_reduce(total)
    graph = captured_all_reduce(total) if rank == CULPRIT else None
    for _ in range(3):
        graph.replay() if graph else dist.all_reduce(total)
    torch.cuda.synchronize()
    long_kernel()
    for size in range(2, 8):
        dist.all_reduce(ones(size))
    torch.cuda.synchronize()
    if graph:
        graph.reset()


@scenario(MIXED)
def shifted_numbers(rank):
    """Under the hook, a call that raises takes a number, and gloo and NCCL share one series."""
    dist.all_reduce(ones())
    long_kernel()
    calls = [lambda: dist.broadcast(torch.ones(1), 0, async_op=True)] * 2
    calls += [lambda: dist.all_reduce(ones(2), async_op=True), lambda: dist.all_reduce(ones(3), async_op=True)]
    for work in [call() for call in (calls if rank == CULPRIT else [calls[2], calls[0], calls[3], calls[1]])]:
        work.wait()
    ones().item()

    group = dist.new_group(backend="nccl")
    dist.all_reduce(ones(), group=group)
    if rank == CULPRIT:
        with contextlib.suppress(ValueError, RuntimeError):
            dist.all_gather_into_tensor(ones(2), ones(5), group=group)
    long_kernel()
    for size in (2, 3):
        dist.all_reduce(ones(size), group=group)
    ones().item()


@scenario()
def lone_gloo_group(rank):
    for is_faulty in steps(rank):
        if is_faulty:
            dist.new_group(backend="gloo")  # <- lone_gloo_group
        dist.barrier()


@scenario(device_id=True)
def lone_eager_group(rank):
    for is_faulty in steps(rank):
        if is_faulty:
            dist.new_group()  # <- lone_eager_group
        dist.barrier()


def poll(group):
    while True:
        dist.all_reduce(torch.zeros(1), group=group)
        time.sleep(0.1)


@scenario()
def groups_beside_a_heartbeat(rank):
    first, second = two_groups()
    threading.Thread(target=poll, args=[dist.new_group(backend="gloo")], daemon=True).start()
    for is_faulty in steps(rank):
        total = ones()
        if is_faulty:
            dist.all_reduce(total, group=second)  # <- groups_beside_a_heartbeat
        dist.all_reduce(total, group=first)
        dist.all_reduce(total, group=second)
        total.item()


def _enter(rank, name):
    function, backend, options = SCENARIOS[name]
    device = choose_gpu(rank, SIZE)
    store = f"file://{Path(f'store-{os.getppid()}').absolute()}"
    options |= {"device_id": device} if "device_id" in options else {}
    dist.init_process_group(backend, store, rank=rank, world_size=SIZE, **options)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.start_processes(_enter, (sys.argv[1],), SIZE, start_method="fork")
