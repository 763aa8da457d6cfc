"""Which unfinished operations can never end, if certain ranks issue nothing more.

An operation never ends for one of three reasons:

- It is unanswered: a rank that it needs will never issue it, or has issued something else.
- It never starts: it is queued behind an operation that never ends.
- It needs all its peers, and the part of one of them never starts.

On NCCL this rests on documented behaviour alone: a stream runs its work in order, and an operation
cannot end before the ranks whose data it needs have started theirs. A send, a broadcast or a reduce
may end early into NCCL's buffers, so they make no cycle.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.hangs.rank_state import OnGpu, Operations, RankState, Wait
from trainmedic.diagnose.hangs.wait_graph import Peers, PeerStatus, Ranks, RankSets, WaitGraph
from trainmedic.evidence import Operation, collectives
from trainmedic.iterables import group_by

# A rank's part in these families can finish without some of the other members. None is any family.
_ROOTED = ("broadcast", "reduce", "gather", "scatter", "all_to_all", None)
_MISMATCHES = frozenset({PeerStatus.DIFFERS, PeerStatus.RESIZED})


@dataclass(eq=False)
class _QueuedPart:
    """The part that some alike ranks have in an operation, while it cannot start yet."""

    states: list[RankState]  # any one of them stands for all
    operation: Operation
    ahead: list[Operation]  # these must end first
    depth: int  # its place among the rank's queued operations
    key: Hashable = None  # equal for all parts of the operation; None if no peer needs this one


class BlockedOperations:
    """The operations that never end, on the assumption that some ranks issue nothing more."""

    def __init__(
        self,
        earlier: WaitGraph,
        later: WaitGraph,
        steady: set[int],
        stuck: set[int],
        gone: set[int],
    ) -> None:
        """`steady` ranks are the same in both snapshots. `stuck` and `gone` ones issue no more."""
        self.failed = {rank for rank in gone if later.states[rank].has_failed}
        self._earlier = earlier
        self._later = later
        self._gone = gone
        self._halted = stuck | gone
        # The parts that never start: by their ranks' likeness and operation, and by their key.
        self._never_start: set[tuple[Hashable, Operation]] = set()
        self._parts_by_key: dict[Hashable, set[_QueuedPart]] = {}
        # Caches, as all members of a group ask the same questions.
        self._unanswered: dict[tuple[Peers, bool], bool] = {}
        self._broken: dict[Peers, bool] = {}
        self._queued_ranks: dict[Hashable, Ranks] = {}
        self._find_what_never_starts(steady)

    def stays_stuck(self, state: RankState) -> bool:
        """Return whether all of a rank's waiting threads are blocked for good."""
        if not all(self._blocks_for_good(state, wait) for wait in state.waits):
            return False
        # When a gloo collective ends, a callback on its future can issue more from gloo's thread.
        on_gloo = state.analysis.unfinished_on("gloo")
        return all(self._never_ends(state, op) for op in on_gloo if op.peer is None)

    def dooms(self, state: RankState, wait: Wait) -> bool:
        """Return whether a wait means that the rank can never train on.

        On NCCL that holds even if the thread may run on, once a stream or the communicator is lost.
        """
        if self._blocks_for_good(state, wait):
            return True
        if not wait.is_on_nccl:
            return False
        doubtful = [operation for operation in state.analysis.unfinished if operation.doubtful]
        return any(
            self._never_ends(state, operation)
            and (_is_awaited(state, operation) or self._is_broken(state, operation))
            for operation in (*wait.operations, *doubtful, *self._later.abandoned(state))
        )

    def before_first_blocked(self, state: RankState) -> Operations:
        """Return a rank's NCCL operations before its first blocked one, if all peers took part."""
        unfinished = state.analysis.unfinished_on("nccl")
        for count, operation in enumerate(unfinished):
            if self._never_ends(state, operation):
                return unfinished[:count]
            if self._later.peers(state, operation).statuses != {PeerStatus.ISSUED}:
                break
        return ()

    def queued_for(self, state: RankState) -> RankSets:
        """Return the ranks whose part in what a rank waits for can never start."""
        keys = [self._key(state, operation) for operation in state.awaited_operations]
        for key in keys:
            if key not in self._queued_ranks:
                parts = self._parts_by_key.get(key, ())
                self._queued_ranks[key] = frozenset(
                    peer.rank for part in parts for peer in part.states
                )
        return frozenset(self._queued_ranks[key] for key in keys)

    def _blocks_for_good(self, state: RankState, wait: Wait) -> bool:
        """Return whether a thread is certainly blocked, and never wakes."""
        if wait.is_on_nccl:  # it needs all of them
            return any(self._never_ends(state, operation) for operation in wait.needs)
        # Any one of them may be the one that it waits for.
        never_end = [self._never_ends(state, operation) for operation in wait.operations]
        return wait.blocked and bool(never_end) and all(never_end)

    def _never_ends(self, state: RankState, operation: Operation) -> bool:
        if self._never_start and (state.likeness, operation) in self._never_start:
            return True
        needs_queued_part = (
            self._parts_by_key
            and _needs_all_peers(operation)
            and self._parts_by_key.get(self._key(state, operation))
        )
        return bool(needs_queued_part) or self._is_unanswered(state, operation)

    def _is_unanswered(self, state: RankState, operation: Operation) -> bool:
        """Return whether the peers will never do what the operation needs."""
        peers = self._later.peers(state, operation)
        needs_all = _needs_all_peers(operation)
        if (peers, needs_all) in self._unanswered:
            return self._unanswered[peers, needs_all]

        mismatches = self._mismatches(state, operation)
        # What may end early into NCCL's buffers is not held up by a peer that is only stuck.
        may_end_early = operation.backend == "nccl" and not needs_all
        never_issuing = self._gone if may_end_early else self._halted
        lacks_a_peer = (
            PeerStatus.DIFFERS in mismatches
            or not peers.needed.isdisjoint(self.failed)
            or not peers.not_yet.isdisjoint(never_issuing)
        )
        # Unless it needs them all, one more peer that comes may be enough for it.
        nobody_may_come = peers.missing <= self._halted
        if lacks_a_peer:
            is_unanswered = needs_all or nobody_may_come
        else:
            is_unanswered = PeerStatus.RESIZED in mismatches and nobody_may_come
        self._unanswered[peers, needs_all] = is_unanswered
        return is_unanswered

    def _is_broken(self, state: RankState, operation: Operation) -> bool:
        """Return whether a member has failed, or has issued something else in its place."""
        peers = self._later.peers(state, operation)
        if peers not in self._broken:
            has_failed_member = not peers.needed.isdisjoint(self.failed)
            self._broken[peers] = has_failed_member or bool(self._mismatches(state, operation))
        return self._broken[peers]

    def _mismatches(self, state: RankState, operation: Operation) -> frozenset[PeerStatus]:
        """Return the mismatches that both snapshots show.

        One snapshot is not enough: a peer that was moving may have been read halfway into a call.
        """
        mismatches = self._later.peers(state, operation).statuses & _MISMATCHES
        if not mismatches:
            return mismatches
        earlier_state = self._earlier.states[state.rank]
        return mismatches & self._earlier.peers(earlier_state, operation).statuses

    def _key(self, state: RankState, operation: Operation) -> Hashable:
        """Return a key shared by all parts of one operation, or None if its number cannot tell."""
        group = state.groups[operation.group]
        group_key = self._later.identify(group)
        if operation.peer is None:
            key = group_key, group.offsets, operation.backend, operation.number
            return key if group.comparable else None
        if group.posted is None or not operation.number or operation.backend != "nccl":
            return None
        is_send = operation.kind == "send"
        route = (state.rank, operation.peer) if is_send else (operation.peer, state.rank)
        return group_key, route, operation.number, operation.alone

    def _find_what_never_starts(self, steady: set[int]) -> None:
        """Assume that no queued part ever starts, then release those that may, until none does."""
        parts = sorted(self._queued_parts(steady), key=lambda part: part.depth)
        for part in parts:
            self._never_start.add((part.states[0].likeness, part.operation))
            if part.operation.kind != "recv":  # a send needs nothing from it
                part.key = self._key(part.states[0], part.operation)
            if part.key is not None:
                self._parts_by_key.setdefault(part.key, set()).add(part)
        while True:
            remaining = [part for part in parts if not self._try_release(part)]
            if len(remaining) == len(parts):
                return
            parts = remaining

    def _try_release(self, part: _QueuedPart) -> bool:
        """Release a part if all that is ahead of it may end, and return whether it did."""
        if any(self._never_ends(part.states[0], operation) for operation in part.ahead):
            return False
        self._never_start.discard((part.states[0].likeness, part.operation))
        self._parts_by_key.get(part.key, set()).discard(part)
        return True

    def _queued_parts(self, steady: set[int]) -> Iterator[_QueuedPart]:
        """Yield the queued parts of steady ranks that wait: only those can be shown in a cycle."""
        waiting = (state for rank, state in self._later.waiting.items() if rank in steady)
        for states in group_by(waiting, lambda state: state.likeness).values():
            analysis = states[0].analysis
            is_held_up_aside = analysis.routine is analysis.operations
            for depth, (operation, ahead) in enumerate(analysis.queued.items()):
                if is_held_up_aside or not analysis.is_aside(operation):
                    yield _QueuedPart(states, operation, ahead, depth)


def _needs_all_peers(operation: Operation) -> bool:
    """Return whether a rank's part cannot end before every peer has started its own."""
    family = collectives.family(operation.backend, operation.kind)
    if operation.backend != "nccl":
        return family not in _ROOTED
    if operation.kind in ("recv", "barrier") or (operation.connecting and operation.peer is None):
        return True
    # An uneven or empty collective has no size, and may need nothing from some peers.
    return family not in (*_ROOTED, "send") and bool(operation.size)


def _is_awaited(state: RankState, operation: Operation) -> bool:
    """Return whether a stream waits for an NCCL operation, or is about to."""
    if operation.awaited is not None:
        return operation.awaited
    analysis = state.analysis
    # The first receive from a peer blocks while it connects, before `recv` comes to wait for it.
    is_connecting = call_stacks.distributed_call(analysis.stack) == "recv"
    if is_connecting and analysis.site(operation) == analysis.stack:
        return not analysis.works_in_a_thread
    # The probe does not see the waits that C++ makes. Then the thread must surely wait for its GPU.
    return analysis.on_gpu is OnGpu.YES
