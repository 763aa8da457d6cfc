"""What one rank is doing in one snapshot, and what its threads wait for."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from trainmedic.diagnose import call_stacks, training_threads
from trainmedic.diagnose.hangs import framework_calls
from trainmedic.diagnose.rank_map import end_time
from trainmedic.evidence import (
    Collectives,
    Group,
    Operation,
    Process,
    Sample,
    Stack,
    Thread,
)

Operations = tuple[Operation, ...]

# Kernel functions in which a thread sleeps on something other than a GPU.
_ASLEEP_ELSEWHERE = ("nanosleep", "pipe_read", "do_wait", "tty_read")
_NOTHING_SAMPLED = Sample(state="")
_NOTHING_RECORDED = Collectives((), (), ())


class OnGpu(enum.IntEnum):
    """Whether a thread that is in no known collective may be waiting for its GPU."""

    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(frozen=True)
class Wait:
    """A thread's wait for other ranks."""

    thread: Thread
    # It may be waiting for any of these. Empty if only the stack shows the wait.
    operations: Operations = ()
    # The thread certainly issues nothing more until the wait is over.
    blocked: bool = False
    # On NCCL, if it is blocked: it goes on only when all of these have ended.
    needs: Operations = ()

    @property
    def is_on_nccl(self) -> bool:
        return any(operation.backend == "nccl" for operation in self.operations)

    @property
    def timeouts_s(self) -> list[float]:
        """Return the timeout of each operation, with 0 for one that has none."""
        return [operation.timeout_s or 0.0 for operation in self.operations]

    @cached_property
    def call(self) -> str:
        """Return the name of the call that the thread is in."""
        stack = self.thread.stack
        if name := call_stacks.joining_call(stack) or framework_calls.name_of(stack):
            return name
        if name := call_stacks.distributed_call(stack):
            return "send or recv" if name in ("send", "recv") else name
        return "backward" if call_stacks.is_in_backward(stack) else "wait()"


class SampleAnalysis:
    """What follows from one sample alone.

    In a large job thousands of ranks share one sample, and so one analysis.
    """

    def __init__(self, sample: Sample | None) -> None:
        self.sample = sample
        self.seen = sample or _NOTHING_SAMPLED
        """The sample, or an empty one for a process that has none."""
        self._recorded = self.seen.collectives or _NOTHING_RECORDED
        self.threads = self.seen.threads
        self.trainer = training_threads.trainer(self.seen)
        """The thread that stands for the rank."""
        self.stack = self.trainer.stack if self.trainer else ()
        self.kernel_state, self.wchan = training_threads.kernel_state(self.seen)
        self.operations = self._recorded.operations
        self.groups = {group.name: group for group in self.seen.groups}

    def site(self, operation: Operation) -> Stack:
        """Return the stack from which an operation was issued."""
        return self._recorded.sites[operation.site]

    def is_aside(self, operation: Operation) -> bool:
        """Return whether an operation's group is used by a thread beside the training."""
        return self.groups[operation.group].aside

    @cached_property
    def collectives(self) -> dict[tuple[str, str, int], Operation]:
        """Return the operations other than messages, by group, backend and number."""
        return {
            (operation.group, operation.backend, operation.number): operation
            for operation in self.operations
            if operation.peer is None
        }

    def counterpart(self, collective: Operation) -> Operation | None:
        """Return this rank's version of another rank's collective, if it is on record."""
        return self.collectives.get((collective.group, collective.backend, collective.number))

    @cached_property
    def unfinished(self) -> Operations:
        return tuple(operation for operation in self.operations if not operation.done)

    def unfinished_on(self, backend: str) -> Operations:
        return tuple(operation for operation in self.unfinished if operation.backend == backend)

    @cached_property
    def has_open_messages(self) -> bool:
        return any(operation.peer is not None for operation in self.unfinished)

    @cached_property
    def routine(self) -> Operations:
        """Return the operations without those of side threads, which fall between them at random.

        If it is a side thread's operation that holds up the rank, return `operations` itself.
        """
        if self.wait and any(map(self.is_aside, self.wait.operations)):
            return self.operations
        aside = {name for name, group in self.groups.items() if group.aside}
        return tuple(operation for operation in self.operations if operation.group not in aside)

    @cached_property
    def queued(self) -> dict[Operation, list[Operation]]:
        """Return each NCCL operation that cannot start yet, with those that must end first.

        Unbatched messages with one peer run in order. So while one is open, the next send to that
        peer is included too, although it has not been issued.
        """
        queued: dict[Operation, list[Operation]] = {}
        last_messages: dict[tuple[str, int | None], Operation] = {}  # by group and peer
        for index, operation in enumerate(self.operations):
            if operation.done:
                continue
            ahead = [self.operations[index - gap] for gap in operation.after if gap <= index]
            if operation.alone:
                channel = operation.group, operation.peer
                if channel in last_messages:
                    ahead.append(last_messages[channel])
                last_messages[channel] = operation
            if ahead:
                queued[operation] = ahead

        for (group, peer), message in last_messages.items():
            posted = self.groups[group].posted
            if posted is not None:
                number = posted.get(f"nccl send {peer} 0", 0) + 1
                next_send = Operation(
                    group, "nccl", "send", number, False, message.site, peer, alone=True
                )
                queued[next_send] = [message]
        return queued

    @cached_property
    def has_unread(self) -> bool:
        """Return whether some of the rank's operations cannot be read."""
        return any(group.unread for group in self.groups.values())

    @cached_property
    def on_gpu(self) -> OnGpu:
        """Return whether the training waits for its GPU, in work that is not on record.

        Graph replays, symmetric memory and libraries such as DeepEP leave no entries.
        """
        trainer = self.trainer
        if not (trainer and trainer.stack) or _is_asleep_elsewhere(trainer):
            return OnGpu.NO
        uses_cuda = any(thread.turns for thread in self.threads)
        if not (uses_cuda or uses_nccl(self.groups.values())):
            return OnGpu.NO
        is_sure = (
            call_stacks.is_reading_tensor(trainer)
            or call_stacks.is_synchronizing_device(trainer.stack)
            or call_stacks.is_in_gpu_library(trainer.stack)
        )
        return OnGpu.YES if is_sure else OnGpu.MAYBE

    @cached_property
    def works_in_a_thread(self) -> bool:
        """Return whether an active thread other than the main one has issued operations."""
        active = {thread.ident for thread in self.seen.side_threads if not thread.parked}
        return any(operation.thread in active for operation in self.operations)

    @cached_property
    def has_returned(self) -> bool:
        """Return whether Ray Train's training function is over, and has left no thread at work."""
        return self.seen.has_returned and not (self.waits or self.may_issue_more)

    @cached_property
    def waits(self) -> list[Wait]:
        """Return the waits of all threads: the trainer's first, then those of threads that lead."""
        waits = filter(None, map(self._find_wait, self.threads))
        return sorted(
            waits, key=lambda wait: (wait.thread is not self.trainer, not wait.thread.leads)
        )

    @cached_property
    def wait(self) -> Wait | None:
        """Return the wait that holds up the rank as a whole.

        That is the wait of the trainer, of a thread that leads, or of one that the trainer only
        watches.
        """
        if self.trainer is None or not self.waits:
            return None
        only_watches = call_stacks.is_exiting(self.stack) or call_stacks.is_in_threading(self.stack)
        first = self.waits[0]
        return first if first.thread is self.trainer or first.thread.leads or only_watches else None

    @cached_property
    def may_issue_more(self) -> bool:
        """Return whether any thread might still issue an operation."""
        if not all(wait.blocked for wait in self.waits):
            return True
        blocked = [wait.thread for wait in self.waits]
        threads, native_threads = training_threads.without_hosts(self.seen)
        if any(training_threads.may_act(thread) for thread in threads if thread not in blocked):
            return True
        return any(map(call_stacks.native_may_act, native_threads))

    def _find_wait(self, thread: Thread) -> Wait | None:
        """Return what a thread waits for, by the surest sign that there is."""
        if not thread.stack:
            return None
        entered = tuple(op for op in self.unfinished if _has_entered_wait(thread, op))
        if entered:
            return Wait(thread, entered, blocked=True)
        issued_here = self._issued_by_current_call(thread)
        return (
            self._find_gloo_wait(thread, issued_here)
            or self._find_nccl_wait(thread, issued_here)
            or self._find_unrecorded_wait(thread)
        )

    def _issued_by_current_call(self, thread: Thread) -> Operations:
        """Return the unfinished operations of the torch.distributed call that a thread is in."""
        if not call_stacks.distributed_call(thread.stack):
            return ()
        return tuple(
            operation
            for operation in self.unfinished
            if operation.thread in (0, thread.ident)
            and operation.kind != "new_group"
            and call_stacks.callers(self.site(operation)) == call_stacks.callers(thread.stack)
        )

    def _find_gloo_wait(self, thread: Thread, issued_here: Operations) -> Wait | None:
        """Return the thread's wait for gloo, which blocks the thread itself."""
        innermost_file = thread.stack[0].file
        if issued_here and all(operation.backend == "gloo" for operation in issued_here):
            is_whole_call = innermost_file.endswith("distributed_c10d.py")
            return Wait(thread, issued_here if is_whole_call else self.unfinished, blocked=True)

        on_gloo = self.unfinished_on("gloo")
        may_wait_for_nccl = bool(self.unfinished_on("nccl"))
        if not may_wait_for_nccl and (awaited := self._awaited_in_cpp(thread, on_gloo)):
            return Wait(thread, awaited, blocked=True)
        is_in_future = innermost_file.endswith("/torch/futures/__init__.py")
        is_in_wait = not may_wait_for_nccl and _is_in_native_wait(thread)
        if on_gloo and (is_in_future or is_in_wait):
            return Wait(thread, on_gloo)  # not surely blocked: it may wait for something else
        return None

    def _awaited_in_cpp(self, thread: Thread, on_gloo: Operations) -> Operations:
        """Return the collectives of which a functional collective or a backward pass awaits one.

        The probe sees neither of these waits.
        """
        own = tuple(
            operation
            for operation in on_gloo
            if operation.peer is None
            and (operation.thread == thread.ident or not self.is_aside(operation))
        )
        if call_stacks.is_waiting_for_tensor(thread.stack):
            return own
        # With none of its own collectives open, a backward pass may be waiting for a GPU.
        waits_for_gradients = call_stacks.is_in_backward(thread.stack) and any(
            not site or call_stacks.is_under_backward(site) for site in map(self.site, own)
        )
        return own if waits_for_gradients else ()

    def _find_nccl_wait(self, thread: Thread, issued_here: Operations) -> Wait | None:
        """Return the thread's wait for NCCL, which blocks a stream and lets the thread run on."""
        heads = _queue_heads(self.unfinished_on("nccl"))
        if not heads or not self._may_wait_for_gpu(thread):
            return None
        needs = self._certainly_needed(thread, issued_here)
        # What no stream waits for comes last, and is left out where the thread's wait is known.
        heads.sort(key=lambda head: head.awaited is False)
        if needs:
            heads = [head for head in heads if head.awaited is not False or head in needs]
        return Wait(thread, tuple(heads) or needs[:1], blocked=bool(needs), needs=needs)

    def _may_wait_for_gpu(self, thread: Thread) -> bool:
        if thread.main and thread is not self.trainer:  # it only hosts the training
            return False
        has_issued = any(op.thread == thread.ident for op in self.operations)
        is_issuer = thread is self.trainer or has_issued
        is_in_call = bool(call_stacks.distributed_call(thread.stack))
        return is_issuer and (is_in_call or not _is_asleep_elsewhere(thread))

    def _certainly_needed(self, thread: Thread, issued_here: Operations) -> Operations:
        """Return the NCCL operations that must all end before the thread goes on."""
        blocking = tuple(op for op in issued_here if op.kind == "barrier" or op.connecting)
        if blocking:
            return blocking
        if self._recorded.on_another_gpu:
            return ()
        if call_stacks.is_synchronizing_device(thread.stack):
            return self.unfinished_on("nccl")
        waits_for_its_stream = (
            call_stacks.is_reading_tensor(thread)
            and not self._recorded.several_gpus  # the tensor may be on another
            and thread.turns  # only this tells one long .item() from many short ones on the CPU
            and not call_stacks.is_under_backward(thread.stack)
        )
        if not waits_for_its_stream:
            return ()
        on_nccl = self.unfinished_on("nccl")
        return tuple(op for op in on_nccl if (op.holds_main if thread.main else op.holds_followed))

    def _find_unrecorded_wait(self, thread: Thread) -> Wait | None:
        """Return a wait that only the thread's stack shows."""
        if self.groups and framework_calls.name_of(thread.stack):
            return Wait(thread)
        may_be_waiting = call_stacks.is_in_backward(thread.stack) or (
            thread is self.trainer and _is_in_native_wait(thread)
        )
        if call_stacks.is_in_torch_distributed(thread.stack) or (
            may_be_waiting and not self.operations
        ):
            return Wait(thread)
        return None


class RankState:
    """One rank at the time of a snapshot."""

    def __init__(self, rank: int, process: Process, analysis: SampleAnalysis, time: float) -> None:
        self.rank = rank
        self.process = process
        self.analysis = analysis
        self.time = time
        self.sample = analysis.sample
        self.operations = analysis.operations

        has_said_farewell = bool(process.farewell and process.farewell.time <= time)
        self.has_left = end_time(process) <= time or has_said_farewell or analysis.has_returned
        """It has ended, left its group, run its last exit handler, or returned to Ray Train."""
        self.is_defunct = analysis.seen.state == "Z" and not self.has_left
        self.is_frozen = analysis.kernel_state in ("T", "D")
        self.has_failed = self._has_failed()
        self.is_gone = self.has_left or self.has_failed
        self.stack = analysis.seen.stack if self.has_failed else analysis.stack
        """That of its training, or else that of the main thread, which winds up after a failure."""

        can_wait = not (self.is_gone or self.is_frozen)
        self.waits = analysis.waits if can_wait else []
        self.wait = analysis.wait if can_wait else None
        self.groups = analysis.groups
        if self.has_left and not analysis.seen.collectives:
            self.groups = {group.name: group for group in process.last_groups}
        is_like_others = can_wait and not analysis.has_open_messages  # whose partners differ
        self.likeness: SampleAnalysis | int = analysis if is_like_others else rank
        """A key shared by the ranks that wait for the same peers, and look the same to them."""

    @property
    def awaited_operations(self) -> Operations:
        """Return the operations that may be what holds up the rank."""
        return self.wait.operations if self.wait else ()

    @property
    def leading_wait(self) -> Wait | None:
        """Return its wait, if that is of a thread which the rank cannot do without."""
        return self.wait if self.wait and self.wait.thread.leads else None

    @property
    def telling_stack(self) -> Stack:
        """Return the stack that best shows where the rank is held up."""
        if self.wait is None:
            return self.stack
        operations = self.wait.operations
        # NCCL lets the thread run on, so where the operation was issued says more.
        if operations and operations[0].backend == "nccl":
            return self.analysis.site(operations[0]) or self.wait.thread.stack
        return self.wait.thread.stack

    def _has_failed(self) -> bool:
        """Return whether it is dead, defunct, or on its way out after an error.

        A rank whose work goes on in another thread has not failed.
        """
        process = self.process
        if end_time(process) <= self.time:
            return process.status not in (0, None) or process.crash is not None
        if not (process.raised or self.is_defunct) or self.analysis.works_in_a_thread:
            return False
        has_fatal_error = any(
            process.is_fatal(error) for error in process.raised if error.time <= self.time
        )
        is_leaving = self.has_left or call_stacks.is_exiting(self.analysis.seen.stack)
        return self.is_defunct or (has_fatal_error and is_leaving)


def ranks_of(states: Iterable[RankState]) -> set[int]:
    return {state.rank for state in states}


def processes_of(states: Iterable[RankState]) -> list[Process]:
    return [state.process for state in states]


def uses_nccl(groups: Iterable[Group]) -> bool:
    """Return whether any of the groups has an NCCL backend."""
    return any("nccl" in group.issued for group in groups)


def _has_entered_wait(thread: Thread, operation: Operation) -> bool:
    """Return whether the probe has seen the thread enter a wait for this very operation."""
    waiter = operation.thread if operation.kind == "new_group" else operation.waiter
    return bool(waiter) and waiter == thread.ident


def _is_in_native_wait(thread: Thread) -> bool:
    """Return whether the thread is in a native wait(), which may be that of an operation."""
    return thread.calling == "wait" and not call_stacks.is_stdlib(thread.stack[0])


def _is_asleep_elsewhere(thread: Thread) -> bool:
    """Return whether the thread is certainly not waiting for a GPU."""
    is_in_stdlib = call_stacks.is_stdlib(thread.stack[0])
    return is_in_stdlib or call_stacks.sleeps_in(thread.wchan, _ASLEEP_ELSEWHERE)


def _queue_heads(operations: Operations) -> list[Operation]:
    """Return the oldest operation of each queue, which the rest only wait for.

    Of doubtful operations only the newest is surely unfinished, so that one stands for them.
    """
    heads: dict[tuple[str, str | None, int | None], Operation] = {}
    for operation in operations:
        direction = None if operation.peer is None else operation.kind
        queue = operation.group, direction, operation.peer
        if queue not in heads or heads[queue].doubtful:
            heads[queue] = operation
    return list(heads.values())
