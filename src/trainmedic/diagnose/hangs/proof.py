"""Proves from two snapshots that a job cannot go on.

There are three proofs: a deadlock, a rendezvous that a dead rank will never join, and failed ranks
that hang at exit. Each uses only ranks that are the same in both snapshots. A record that is absent
proves nothing, and nor does an operation that is merely unfinished.
"""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.hangs.blocked_operations import BlockedOperations
from trainmedic.diagnose.hangs.rank_state import Operations, RankState, SampleAnalysis, Wait
from trainmedic.diagnose.hangs.wait_graph import RankSets, WaitGraph, once_per_likeness
from trainmedic.diagnose.rank_map import RankMap, end_time
from trainmedic.evidence import Operation, Process, Sample, Snapshot, Thread

# Kernel functions in which a process waits for another of the job's threads or processes.
_WAITING_WITHIN_JOB = ("futex", "pipe_read", "do_wait", "unix_stream")
_WAITING_FOR_CHILD = ("do_wait", "sigsuspend", "pipe_read")
_POLLING_BACKENDS = ("xla", "tensorflow")  # a thread that waits for these wakes to look for signals


@dataclass(frozen=True)
class Proof:
    """The ranks that can never go on, as of the later snapshot."""

    graph: WaitGraph
    doomed: list[RankState]  # they wait for what will never come
    lost: list[RankState]  # they are gone, and are waited for
    # By waiting rank: the peers whose part in its operation can never start.
    queued: dict[int, RankSets] = field(default_factory=dict)
    # By pid: the unfinished operations that have no part in the hang, and may well have ended.
    harmless: dict[int, Operations] = field(default_factory=dict)

    @property
    def timeouts_s(self) -> set[float]:
        """Return the timeouts that the job set on what the doomed ranks wait for."""
        timeouts_s = {
            state.process.membership.timeout_s
            for state in self.doomed
            if state.process.membership and call_stacks.is_joining(state.stack)
        }
        for analysis in {state.analysis for state in self.doomed}:
            timeouts_s |= {op.timeout_s for wait in analysis.waits for op in wait.operations}
        return set(filter(None, timeouts_s))


def prove(rank_map: RankMap, graphs: list[WaitGraph]) -> Proof | None:
    """Return a proof that the job cannot go on, or None if it still might."""
    if len(graphs) != 2:
        return None
    earlier, later = graphs
    steady = _steady_ranks(earlier, later)
    if deadlock := _prove_deadlock(earlier, later, steady):
        return deadlock

    steady_states = later.states_of(sorted(steady))
    failed = [state for state in steady_states if state.has_failed]
    snapshots = earlier.snapshot, later.snapshot
    never_joining = [state for state in failed if _never_joins(rank_map, state.process, *snapshots)]
    if never_joining:
        joining = [state for state in steady_states if call_stacks.is_joining(state.stack)]
        if joining:
            return Proof(later, joining, never_joining)

    are_all_gone = sum(state.is_gone for state in steady_states) == len(later.states)
    if are_all_gone and (
        _wait_for_dead_at_shutdown(steady_states) or _hang_at_exit(rank_map, failed, *snapshots)
    ):
        return Proof(later, [], failed)
    return None


def _steady_ranks(earlier: WaitGraph, later: WaitGraph) -> set[int]:
    """Return the ranks whose training is the same in both snapshots, whatever side threads do."""
    is_unchanged = functools.cache(_is_unchanged)  # thousands of ranks share their samples
    steady = set()
    for rank, now in later.states.items():
        then = earlier.states.get(rank)
        if then is None or then.is_gone != now.is_gone or bool(then.wait) != bool(now.wait):
            continue
        if is_unchanged(then.analysis, now.analysis, bool(now.wait)) or _only_winds_up(then, now):
            steady.add(rank)
    return steady


def _is_unchanged(earlier: SampleAnalysis, later: SampleAnalysis, is_waiting: bool) -> bool:
    """Return whether a rank has made no progress, and is still in the same place."""
    if _training_state(earlier) != _training_state(later):
        return False
    if not (is_waiting and earlier.wait and later.wait):
        return earlier.stack == later.stack
    is_same_wait = _identities(earlier.wait.operations) == _identities(later.wait.operations)
    return is_same_wait and _never_woke(earlier.wait, later.wait)


def _training_state(analysis: SampleAnalysis) -> object:
    """Return a value that changes with any step or operation of the training."""
    counters = analysis.seen.counters
    counts = counters and (counters.of_training, counters.replays)
    issued = [
        (group.name, group.issued, group.posted, group.offsets)
        for group in analysis.groups.values()
        if not group.aside
    ]
    return counts, issued, _identities(op for op in analysis.routine if not op.done)


def _identities(operations: Iterable[Operation]) -> list[Hashable]:
    return [operation.identity for operation in operations]


def _never_woke(earlier: Wait, later: Wait) -> bool:
    """Return whether a thread stayed in one wait, rather than coming back to the same line."""
    then, now = earlier.thread, later.thread
    if then.stack != now.stack or earlier.blocked != later.blocked:
        return False
    if not later.blocked or later.operations[0].kind == "new_group":  # which may poll its store
        return True
    if later.operations[0].backend in _POLLING_BACKENDS:  # and the probe has counted every launch
        return True
    if later.is_on_nccl:  # a thread that waits for a GPU spins, but runs no Python
        return then.turns == now.turns
    return then.state == now.state == "S" and then.switches == now.switches


def _only_winds_up(earlier: RankState, later: RankState) -> bool:
    """Return whether a failed rank has moved only within its exit handlers.

    It may go from waiting for one child to waiting for the next, as RETURNN does for 15 s.
    """
    is_leaving = all(
        state.has_failed and call_stacks.is_exiting(state.stack) for state in (earlier, later)
    )
    return is_leaving and earlier.operations == later.operations


# A deadlock


def _prove_deadlock(earlier: WaitGraph, later: WaitGraph, steady: set[int]) -> Proof | None:
    """Prove that some ranks wait for operations that never end."""
    gone = {rank for rank in steady if later.states[rank].is_gone}
    stuck, blocked = _find_stuck_ranks(earlier, later, steady, gone)
    # A rank with a free side thread is not stuck. It is doomed too if its training never goes on.
    is_doomed = once_per_likeness(functools.partial(_is_training_doomed, blocked))
    doomed = [
        state
        for rank, state in later.states.items()
        if rank in stuck or (rank in steady and is_doomed(state))
    ]
    if not doomed:
        return None
    awaited = later.union(map(once_per_likeness(later.awaited), doomed))
    lost = later.states_of(sorted(awaited & gone))
    ahead = once_per_likeness(blocked.before_first_blocked)
    harmless = {state.process.pid: ahead(state) for state in doomed if ahead(state)}
    return Proof(later, doomed, lost, _queued_peers(later, blocked, doomed), harmless)


def _find_stuck_ranks(
    earlier: WaitGraph, later: WaitGraph, steady: set[int], gone: set[int]
) -> tuple[set[int], BlockedOperations]:
    """Return the ranks that never issue anything again, and the operations that this blocks.

    Start from the assumption that every rank with all its threads blocked is stuck. Release each
    rank whose wait could still end under that assumption, and repeat. What remains waits only for
    ranks that are stuck or gone themselves, so none of it can be the first to move.
    """
    is_fully_blocked = functools.cache(_is_fully_blocked)
    stuck = {
        rank
        for rank in steady
        if later.states[rank].waits
        and is_fully_blocked(earlier.states[rank].analysis, later.states[rank].analysis)
    }
    while True:
        blocked = BlockedOperations(earlier, later, steady, stuck, gone)
        stays_stuck = once_per_likeness(blocked.stays_stuck)
        still_stuck = {rank for rank in stuck if stays_stuck(later.states[rank])}
        if still_stuck == stuck:
            return stuck, blocked
        stuck = still_stuck


def _is_fully_blocked(earlier: SampleAnalysis, later: SampleAnalysis) -> bool:
    """Return whether every thread of a rank is known to stay where it is."""
    # An operation that cannot be read may be what one of the threads waits for.
    if earlier.may_issue_more or later.may_issue_more or later.has_unread:
        return False
    if earlier.operations != later.operations or len(earlier.waits) != len(later.waits):
        return False
    return all(map(_never_woke, earlier.waits, later.waits))


def _is_training_doomed(blocked: BlockedOperations, state: RankState) -> bool:
    """Return whether a thread that the rank cannot do without waits in vain."""
    return state.leading_wait is not None and blocked.dooms(state, state.leading_wait)


def _queued_peers(
    graph: WaitGraph, blocked: BlockedOperations, doomed: list[RankState]
) -> dict[int, RankSets]:
    """Return `Proof.queued` for the doomed ranks, and for the peers that it names for them."""
    queued_for = once_per_likeness(blocked.queued_for)
    queued = {state.rank: queued_for(state) for state in doomed}
    named = graph.union(ranks for sets in queued.values() for ranks in sets) - set(queued)
    return queued | {rank: queued_for(graph.states[rank]) for rank in named}


# A rendezvous that a dead rank will never join


def _never_joins(rank_map: RankMap, dead: Process, earlier: Snapshot, later: Snapshot) -> bool:
    """Return whether a rank died before the rendezvous, and nothing can start it again."""
    if dead.membership:
        return False
    is_over = _is_over_on_its_node(rank_map, dead)
    # One that has no framework may have been a set-up step, unless all above it has ended too.
    if not (dead.torch or dead.other_framework or is_over):
        return False
    if is_over and "KUBERNETES_SERVICE_PORT" in dead.environment:
        return False  # the pod may be started again

    since = earlier.times.get(dead.node, earlier.time)
    return not any(
        _may_restart(rank_map, process, dead, (earlier, later))
        for process in rank_map.processes.values()
        if process.node == dead.node and end_time(process) > since
    )


def _may_restart(
    rank_map: RankMap, process: Process, dead: Process, snapshots: Iterable[Snapshot]
) -> bool:
    """Return whether a live process on a dead rank's node might start that rank again."""
    samples = [snapshot.samples.get(process.pid) for snapshot in snapshots]
    owner = rank_map.owner(process)
    is_starter = any(ancestor is process for ancestor in rank_map.ancestors(dead))
    if owner is process and is_starter:  # as Lightning's rank 0 starts the other ranks
        return any(sample is None or _has_active_side_thread(sample) for sample in samples)
    if owner is not None and owner is not dead:  # another rank, or its helper
        return False
    return not all(map(_only_waits_for_children, samples))


def _is_over_on_its_node(rank_map: RankMap, process: Process) -> bool:
    """Return whether a process has ended, and all above it up to the job's command."""
    lineage = [process, *rank_map.ancestors(process)]
    reaches_root = lineage[-1].pid == rank_map.roots.get(process.node)
    return reaches_root and all(ancestor.ending for ancestor in lineage)


def _only_waits_for_children(sample: Sample | None) -> bool:
    """Return whether a process waits for a child or a pipe, and so in the end for the ranks."""
    if sample is None or _has_active_side_thread(sample):
        return False
    return call_stacks.sleeps_in(sample.wchan, _WAITING_FOR_CHILD)


def _has_active_side_thread(sample: Sample) -> bool:
    if not sample.threads:
        return sample.has_threads
    in_python = any(map(call_stacks.may_act, sample.side_threads))
    return in_python or any(map(call_stacks.native_may_act, sample.native_threads))


# Failed ranks that hang at exit


def _wait_for_dead_at_shutdown(states: list[RankState]) -> bool:
    """Return whether the live ranks all wait at JAX's shutdown barrier for one that has died."""
    alive = [state for state in states if state.sample]
    has_lost_one = any(
        state.has_failed and not (state.sample or state.process.farewell) for state in states
    )
    are_waiting = all(call_stacks.is_at_shutdown_barrier(state.stack) for state in alive)
    return has_lost_one and bool(alive) and are_waiting


def _hang_at_exit(
    rank_map: RankMap, failed: list[RankState], earlier: Snapshot, later: Snapshot
) -> bool:
    """Return whether failed ranks that nobody waits for will never finish exiting.

    They are left to finish, unless they and their helpers only wait for each other.
    """
    alive = [state for state in failed if state.sample]
    remaining = [
        process
        for state in alive
        for process in (state.process, *rank_map.helpers(state.process))
        if end_time(process) > earlier.time and not process.data_worker
    ]
    if not alive or not all(_did_no_io(process, earlier, later) for process in remaining):
        return False
    # No launcher spans the nodes to end the others, as torchrun would. So once one node's part of
    # the job is over, nobody will stop the children that the others wait for.
    has_lost_a_node = any(_is_over_on_its_node(rank_map, state.process) for state in failed)
    if has_lost_a_node and all(call_stacks.is_exiting(state.stack) for state in alive):
        return True
    return all(_waits_within_job(later.samples[process.pid]) for process in remaining)


def _did_no_io(process: Process, earlier: Snapshot, later: Snapshot) -> bool:
    then, now = earlier.samples.get(process.pid), later.samples.get(process.pid)
    return then is not None and now is not None and then.io_bytes == now.io_bytes


def _waits_within_job(sample: Sample) -> bool:
    """Return whether only another thread or process of the job can wake a process."""
    if not any(thread.state for thread in sample.threads):  # only its main thread was seen
        return call_stacks.sleeps_in(sample.wchan, _WAITING_WITHIN_JOB)
    return all(map(_stays_asleep, sample.threads))


def _stays_asleep(thread: Thread) -> bool:
    if thread.state == "Z" or call_stacks.is_service(thread):
        return True
    may_time_out = call_stacks.is_waiting_for_thread(thread.stack) and not thread.parked
    return call_stacks.sleeps_in(thread.wchan, _WAITING_WITHIN_JOB) and not may_time_out
