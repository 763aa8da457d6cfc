"""Takes a snapshot of the live job from the kernel, the probes and, failing those, py-spy."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence

from trainmedic.collect import sockets, stacks
from trainmedic.collect.probes import Probes
from trainmedic.collect.tree import LiveProcess, ProcessTree
from trainmedic.diagnose import training_threads
from trainmedic.evidence import Sample, Snapshot
from trainmedic.process import procfs

ANSWER_DEADLINE_S = 1.0
POLLING_BYTES = 2**16  # NCCL's watchdog asks the store every second, which is no sign of work
MAX_OUTSIDE_READS = 24
READERS = 4


async def take(
    tree: ProcessTree,
    probes: Probes,
    ranks: Collection[int],
    read_silent: Collection[int] = (),
    only: Collection[int] | None = None,
) -> Snapshot:
    """Sample every live process, or `only` these pids.

    `ranks` and `read_silent` are pids. Those of `read_silent` whose probe does not answer are
    read with py-spy, in that order.
    """
    tree.scan()
    entries = {pid: entry for pid, entry in tree.live.items() if only is None or pid in only}
    samples = await sample_all(entries, probes, ranks)
    _add_unseen_writes(
        {pid: samples[pid] for pid, entry in entries.items() if not entry.process.data_worker},
        ranks,
    )
    silent = [
        pid
        for pid in read_silent
        if pid in entries and entries[pid].process.is_python and not samples[pid].threads
    ]
    await _add_stacks_from_outside(samples, silent, ranks)
    still_live = {pid: sample for pid, sample in samples.items() if pid in tree.live}
    return Snapshot(time.monotonic(), still_live)


async def read_stacks(
    tree: ProcessTree, probes: Probes, ranks: Sequence[int], helpers: Sequence[int]
) -> dict[int, Sample]:
    """Sample those pids that live. No Flight Recorder is read, as that would slow a rank down."""
    entries = {pid: tree.live[pid] for pid in (*ranks, *helpers) if pid in tree.live}
    taken = await asyncio.gather(
        *(_sample(entries[pid], probes, pid in ranks, with_collectives=False) for pid in entries)
    )
    samples = dict(zip(entries, taken, strict=True))
    silent = [pid for pid in entries if entries[pid].process.is_python and not samples[pid].threads]
    await _add_stacks_from_outside(samples, silent, ranks)
    return samples


async def sample_all(
    entries: Mapping[int, LiveProcess], probes: Probes, ranks: Collection[int]
) -> dict[int, Sample]:
    """Return a sample of each process by pid, from the kernel and its probe alone."""
    samples = await asyncio.gather(
        *(_sample(entry, probes, is_rank=pid in ranks) for pid, entry in entries.items())
    )
    return dict(zip(entries, samples, strict=True))


def _add_unseen_writes(samples: Mapping[int, Sample], ranks: Collection[int]) -> None:
    """Add what the kernel's count of written bytes leaves out: mappings and send().

    What is sent to a rank is not added.
    """
    connections = sockets.connections()
    held = {
        pid: [connections[file] for file in procfs.files(pid).values() if file in connections]
        for pid in samples
    }
    ends_in_ranks = {connection.own for pid in ranks for connection in held.get(pid, ())}
    for pid, sample in samples.items():
        unseen = procfs.dirtied_bytes(pid) + sum(
            connection.sent_bytes
            for connection in held[pid]
            if connection.peer not in ends_in_ranks
        )
        sample.written_bytes += unseen
        sample.shared_bytes = procfs.shared_bytes(pid)
        sample.io_bytes += unseen // POLLING_BYTES


async def _sample(
    entry: LiveProcess, probes: Probes, is_rank: bool, with_collectives: bool = True
) -> Sample:
    process = entry.process
    read, written = probes.io(process.pid)
    sample = Sample(
        entry.stat.state,
        io_bytes=read + written,
        written_bytes=written,
        wchan=procfs.wchan(process.pid),
        has_threads=entry.stat.threads > 1,
    )
    if not probes.is_listening(process.pid) or sample.state in "Tt":
        return sample

    # Read the threads' states before the probe wakes and takes the GIL from them.
    tasks = procfs.tasks(process.pid) if is_rank else {}
    answer = await probes.ask(process.pid, "threads", ANSWER_DEADLINE_S)
    if answer is None:
        if probes.is_listening(process.pid):  # or else the process is on its way out
            sample.problem = "its probe did not answer, as when a thread holds the GIL"
        return sample
    sample.threads = answer.threads
    sample.native_threads = answer.native_threads
    sample.has_returned = answer.has_returned
    sample.counters = answer.counters
    sample.open_forward = answer.open_forward
    sample.strict_forward = answer.strict_forward
    sample.lean_passes = answer.lean_passes
    sample.feeds = answer.feeds
    sample.written_bytes += answer.sent_bytes
    for thread in sample.threads:
        if thread.tid in tasks:
            _, thread.state, thread.switches, thread.wchan = tasks[thread.tid]

    if with_collectives and process.membership and process.membership.state == "joined":
        if answer := await probes.ask(process.pid, "collectives", ANSWER_DEADLINE_S):
            sample.collectives = answer.collectives
            sample.calls = answer.calls
            sample.problem = answer.problem
        elif probes.is_listening(process.pid):
            sample.problem = "its Flight Recorder did not answer"
    return sample


async def _add_stacks_from_outside(
    samples: Mapping[int, Sample], silent: list[int], ranks: Collection[int]
) -> None:
    readers = asyncio.Semaphore(READERS)
    await asyncio.gather(
        *(_read_from_outside(pid, samples[pid], readers) for pid in silent[:MAX_OUTSIDE_READS])
    )
    training_threads.guess_followed(
        [samples[pid] for pid in silent if pid in ranks],
        [samples[pid] for pid in ranks if pid in samples and pid not in silent],
    )


async def _read_from_outside(pid: int, sample: Sample, readers: asyncio.Semaphore) -> None:
    async with readers:
        try:
            sample.threads = await stacks.python_stacks(pid)
        except stacks.StackError as error:
            # A process that is exiting has no executable left, and no stack is to be expected.
            has_executable = procfs.link(f"/proc/{procfs.readable_id(pid)}/exe")
            if has_executable or isinstance(error, stacks.DeniedError):
                sample.problem = f"no Python stack: {error}"
