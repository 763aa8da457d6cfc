"""Whether a process that is seen only from outside is making progress, or still could.

A process's outlook is the best among its main thread, the threads that could release that one,
and its suppliers: the other processes of the job, apart from its peers, that it may wait for. Where
the training runs in another thread, that one takes the main thread's place.
"""

import enum
from collections.abc import Iterator
from functools import cached_property
from itertools import filterfalse

from trainmedic import launchers
from trainmedic.diagnose import call_stacks, training_threads
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Process, Stack, Thread
from trainmedic.evidence.observation import (
    AUTOGRAD_WORKER,
    GLOO_WORKER,
    GPU_THREADS,
    Observation,
    ThreadActivity,
)

BUSY_SHARE = 0.05  # of a core; gloo's idle loop takes a tenth of that
NEW_PAGES = 256
ENDLESS_SLEEP_S = 1800.0  # torch's longest default timeout
SLOW_DISK_S = 60.0
# Parts of a wchan in which the kernel itself holds a thread, and not a slow disk.
_HELD_BY_KERNEL = ("refrigerator", "vfork", "kernel_clone", "do_fork", "percpu_rwsem")


class Outlook(enum.IntEnum):
    """How likely a thread or a process is to go on, from worst to best."""

    DEAD_END = enum.auto()  # only another part of the job could wake it
    MAY_WAKE = enum.auto()  # by a timer or from outside, or there is no telling
    BUSY = enum.auto()  # in one place: a long computation, a spin, or a wait for a GPU
    WORKING = enum.auto()


def is_frozen(activity: ThreadActivity) -> bool:
    """Return whether a thread is stopped, or in uninterruptible sleep that will not end soon."""
    if activity.woke:
        return False
    if activity.state != "D":
        return activity.state == "T"
    is_held = call_stacks.sleeps_in(activity.wchan, _HELD_BY_KERNEL)
    return is_held or (activity.idle_s or 0) >= SLOW_DISK_S


class ObservedProcess:
    """A process in the last snapshot, with what each of its threads did while it was watched."""

    def __init__(self, case: Case, observation: Observation, process: Process) -> None:
        self._case = case
        self._observation = observation
        self.process = process
        self.sample = case.evidence.stall[-1].samples[process.pid]
        self.activities = observation.threads[process.pid]
        """By thread id."""
        trainer = training_threads.trainer(self.sample)
        self._tid = trainer.tid if trainer and trainer.tid in self.activities else None
        self.main = (trainer if self._tid else self.sample.main) or Thread((), main=True)
        """The thread that stands for it. It has no stack if that is not Python or was not read."""
        self.activity = self.activities[self._tid or process.pid]
        """Of that thread."""
        self.uses_gpu = any(
            thread.name.startswith(GPU_THREADS) for thread in self.activities.values()
        )
        can_wait = process.membership is not None and self.activity.state not in "ZT"
        self.waits_for_peers = can_wait and _is_in_collective(self.main, self.activity)

    @cached_property
    def outlook(self) -> Outlook:
        """Return the best outlook among this process and its suppliers."""
        if self.native_deadlock:
            return Outlook.DEAD_END
        return max(member._own_outlook() for member in (self, *self.suppliers))

    @cached_property
    def native_deadlock(self) -> list[int]:
        """Return a chain of threads into a cycle that holds up the main thread or the GIL.

        They wait for each other in native code, which no Python stack shows.
        """
        wanting_gil = (tid for tid, thread in self.activities.items() if thread.obstacle == "gil")
        tids = self._tid or self.process.pid, *wanting_gil
        return next(filter(None, map(self._wait_chain, tids)), [])

    def _wait_chain(self, tid: int) -> list[int]:
        """Return the thread, the one that it waits for, and so on until one repeats, or else []."""
        chain = [tid]
        while (awaited := self.activities[chain[-1]].awaited) in self.activities:
            chain.append(awaited)
            if awaited in chain[:-1]:
                return chain
        return []

    @cached_property
    def suppliers(self) -> "list[ObservedProcess]":
        """Return those of `possible_suppliers` that have been sampled."""
        return [
            ObservedProcess(self._case, self._observation, supplier)
            for supplier in self.possible_suppliers()
            if supplier.pid in self._case.evidence.stall[-1].samples
        ]

    def possible_suppliers(self) -> list[Process]:
        """Return the processes of the job, other than its peers, that it may be waiting for."""
        if self.waits_for_peers:
            return []
        rank_map = self._case.rank_map
        helpers = rank_map.helpers(self.process)
        loaders, other_helpers = _split_off_loaders(rank_map, helpers)
        if call_stacks.is_waiting_for_batch(self.main.stack):
            return loaders or helpers
        if self.activity.state == "Z":
            return []
        if not self.main.stack:
            return helpers

        threads = [self.main, *self._partners]
        is_in_multiprocessing = any(
            call_stacks.is_in_multiprocessing(thread.stack) for thread in threads
        )
        if not is_in_multiprocessing and all(thread.parked for thread in threads):
            return []
        if not self._partners:  # then no thread waits for a batch
            helpers = other_helpers
        if is_in_multiprocessing and not call_stacks.is_exiting(self.main.stack):
            return helpers + _queue_feeders(rank_map)
        return helpers

    @cached_property
    def _partners(self) -> list[Thread]:
        """Return the other Python threads that might release the main thread."""
        of_job, _ = training_threads.without_hosts(self.sample)
        threads = [thread for thread in of_job if thread is not self.main]
        if self.waits_for_peers:
            # A thread of the user's may yet send the message that lets a peer answer.
            is_message = call_stacks.distributed_call(self.main.stack) in ("send", "recv")
            if not (is_message or self.main.calling == "wait"):
                return []
            return [
                thread for thread in threads if any(map(call_stacks.is_user_code, thread.stack))
            ]
        if call_stacks.is_polling_for_others(self.main.stack):
            return []
        if call_stacks.is_calling_service(self.main.stack):
            return threads
        return list(filterfalse(call_stacks.is_service, threads))

    def _own_outlook(self) -> Outlook:
        if self.native_deadlock:
            return Outlook.DEAD_END
        of_partners = (
            self._assess(partner, self.activities.get(partner.tid or 0))
            for partner in self._partners
        )
        of_main = self._assess(self.main, self.activity)
        return max([of_main, *of_partners, *filter(None, self._background_work())])

    def _background_work(self) -> Iterator[Outlook | None]:
        """Yield the work of threads that may sleep as they like.

        While they work, the main thread is not waiting in vain.
        """
        activities = self.activities
        for thread in self.sample.side_threads:
            if thread.tid in activities and _serves_main_thread(thread, activities[thread.tid]):
                yield _python_work(activities[thread.tid])
        if (host := self._hosting_thread()) and host.cpu_share >= BUSY_SHARE:
            yield _python_work(host)
        if not call_stacks.is_polling_for_others(self.main.stack) and self.activity.state != "Z":
            in_python = {self.process.pid, *(thread.tid for thread in self.sample.threads)}
            yield from (_native_work(activities[tid]) for tid in activities.keys() - in_python)

    def _hosting_thread(self) -> ThreadActivity | None:
        """Return what the main thread did, if it runs code of the job beside the training."""
        threads, _ = training_threads.without_hosts(self.sample)
        is_host = not self.main.main and any(thread.main for thread in threads)
        return self.activities[self.process.pid] if is_host else None

    def _assess(self, thread: Thread, activity: ThreadActivity | None) -> Outlook:
        if activity is None:
            return Outlook.MAY_WAKE
        if activity.state == "Z" or is_frozen(activity) or _only_polls(thread.stack, activity):
            return Outlook.DEAD_END
        if work := _python_work(activity):
            return work
        is_asleep = activity.state == "S" and not activity.woke
        if is_asleep and self._is_wait_endless(thread, activity):
            return Outlook.DEAD_END
        return Outlook.MAY_WAKE

    def _is_wait_endless(self, thread: Thread, activity: ThreadActivity) -> bool:
        """Return whether only another part of the job could wake a thread that is asleep."""
        if thread.parked or (thread.tid and self._wait_chain(thread.tid)):
            return True
        if self.process.membership and _is_in_collective(thread, activity):
            return not self.uses_gpu  # a GPU may still be at work on it
        if activity.obstacle == "timer":
            return activity.may_sleep_beyond(ENDLESS_SLEEP_S)
        if activity.is_timed is not False:
            return False
        if activity.obstacle == "poll":
            return call_stacks.may_wait_for_child(thread.stack)
        return activity.obstacle in ("child", "pipe")


def _split_off_loaders(
    rank_map: RankMap, helpers: list[Process]
) -> tuple[list[Process], list[Process]]:
    """Return the data workers with the helpers that these have started, and the other helpers."""
    loading = {
        process.pid
        for helper in helpers
        if helper.data_worker
        for process in (helper, *rank_map.descendants(helper))
    }
    loaders = [helper for helper in helpers if helper.pid in loading]
    return loaders, [helper for helper in helpers if helper.pid not in loading]


def _queue_feeders(rank_map: RankMap) -> list[Process]:
    """Return the Pythons that belong to no rank: a script that starts ranks may feed them."""
    return [
        process
        for process in rank_map.processes.values()
        if process.python
        and not rank_map.owner(process)
        and not launchers.runs_launcher(process.command, launchers.Trait.ONLY_POLLS)
    ]


def _is_in_collective(thread: Thread, activity: ThreadActivity) -> bool:
    if call_stacks.is_in_torch_distributed(thread.stack):
        return True
    # A backward pass that uses the CPU may be just that.
    may_be_collective = call_stacks.is_in_backward(thread.stack) or thread.calling == "wait"
    return may_be_collective and activity.cpu_share < BUSY_SHARE


def _only_polls(stack: Stack, activity: ThreadActivity) -> bool:
    """Return whether a thread does nothing but check on other parts of the job."""
    has_io = activity.io_bytes and not call_stacks.is_joining(stack)  # that one polls the store
    is_quiet = not (activity.moved or has_io) and activity.cpu_share < BUSY_SHARE
    return is_quiet and call_stacks.is_polling_for_others(stack)


def _serves_main_thread(thread: Thread, activity: ThreadActivity) -> bool:
    """Return whether it carries batches to the main thread, or runs its backward pass on a GPU."""
    is_carrying = any(frame.function in ("_feed", "_pin_memory_loop") for frame in thread.stack)
    return is_carrying or activity.name.startswith(AUTOGRAD_WORKER)


def _python_work(activity: ThreadActivity) -> Outlook | None:
    """Return WORKING or BUSY for a thread that was so, and None for one that was idle."""
    if activity.moved or activity.io_bytes or activity.faults >= NEW_PAGES:
        return Outlook.WORKING
    return Outlook.BUSY if activity.cpu_share >= BUSY_SHARE else None


def _native_work(activity: ThreadActivity) -> Outlook | None:
    """Return the same for a thread with no Python frames.

    Pools and network loops wake all the time and talk among themselves, so I/O does not count.
    """
    # A share of 1 means that it was never caught asleep, and so may be asking for the GIL too.
    may_want_gil = activity.obstacle == "gil" or activity.cpu_share >= 1
    if activity.name == GLOO_WORKER and activity.woke and not may_want_gil:
        return Outlook.WORKING  # it has run a collective
    if activity.cpu_share < BUSY_SHARE:
        return None
    return Outlook.WORKING if activity.faults >= NEW_PAGES else Outlook.BUSY
