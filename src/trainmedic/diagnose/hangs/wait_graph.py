"""Who waits for whom in one snapshot of one world.

The members of a group who wait in one collective share one answer, so the work grows with the
number of ranks and not with its square.
"""

import enum
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import TypeVar

from trainmedic.diagnose.hangs.rank_state import RankState, SampleAnalysis
from trainmedic.diagnose.rank_map import World, end_time
from trainmedic.evidence import Group, Operation, Snapshot, collectives
from trainmedic.iterables import group_by

Ranks = frozenset[int]
# Sets that stand for their union. With several large groups, each rank would have its own union.
RankSets = frozenset[Ranks]
T = TypeVar("T")


class PeerStatus(enum.Enum):
    """How far a member of a group has got with another member's operation."""

    ISSUED = enum.auto()
    NOT_YET = enum.auto()
    DIFFERS = enum.auto()  # it issued another kind of collective in its place
    RESIZED = enum.auto()  # it issued the same kind with another size
    UNKNOWN = enum.auto()


_STATUS_OF_DIFFERENCE = {
    None: PeerStatus.ISSUED,
    collectives.Difference.KIND: PeerStatus.DIFFERS,
    collectives.Difference.SIZE: PeerStatus.RESIZED,
}


@dataclass(frozen=True, eq=False)
class Peers:
    """How far the ranks that an operation needs have got with it."""

    needed: Ranks  # for a collective, this includes the rank that issued it
    statuses: frozenset[PeerStatus]  # each that any of them has
    not_yet: Ranks  # have certainly not issued it
    missing: Ranks  # `not_yet`, and those of which it is unknown
    awaited: Ranks  # `missing`, and those that have failed or are frozen


def compare(ours: Operation, theirs: Operation) -> PeerStatus:
    """Return the status of a peer that issued `theirs` where we issued `ours`."""
    if (ours.kind, ours.size) == (theirs.kind, theirs.size):  # as for nearly all of many peers
        return PeerStatus.ISSUED
    return _STATUS_OF_DIFFERENCE[collectives.compare(ours.collective, theirs.collective)]


def once_per_likeness(question: Callable[[RankState], T]) -> Callable[[RankState], T]:
    """Return a function that puts the question to only the first of the ranks that are alike."""
    answers: dict[object, T] = {}

    def answer(state: RankState) -> T:
        if state.likeness not in answers:
            answers[state.likeness] = question(state)
        return answers[state.likeness]

    return answer


class WaitGraph:
    """The state of each rank in one snapshot, and the ranks that each waits for."""

    def __init__(
        self, world: World, snapshot: Snapshot, analyses: dict[int, SampleAnalysis] | None = None
    ) -> None:
        """`analyses` is a cache by the id of a sample, which several graphs may share."""
        self.world = world
        self.snapshot = snapshot
        self.states: dict[int, RankState] = {}
        if analyses is None:
            analyses = {}
        for rank, process in world.ranks.items():
            time = snapshot.times.get(process.node, snapshot.time)
            if snapshot.times and process.node not in snapshot.times and end_time(process) > time:
                continue  # its node did not answer
            sample = snapshot.samples.get(process.pid)
            if id(sample) not in analyses:
                analyses[id(sample)] = SampleAnalysis(sample)
            self.states[rank] = RankState(rank, process, analyses[id(sample)], time)

        self._member_lists: dict[tuple[int, ...], int] = {}  # a number for each distinct one
        self._member_lists_by_id: dict[int, int] = {}
        self._peers: dict[Hashable, Peers] = {}
        self._rank_sets: dict[Hashable, Ranks] = {}

    @cached_property
    def alike(self) -> dict[SampleAnalysis, list[int]]:
        """Return the ranks that share each sample."""
        return group_by(self.states, lambda rank: self.states[rank].analysis)

    @property
    def alive(self) -> list[RankState]:
        """Return the ranks that have a sample."""
        return [state for state in self.states.values() if state.sample]

    @cached_property
    def waiting(self) -> dict[int, RankState]:
        """Return the ranks that a wait for other ranks holds up."""
        return {rank: state for rank, state in self.states.items() if state.wait}

    @cached_property
    def edges(self) -> dict[int, Ranks]:
        """Return the ranks that each waiting rank waits for."""
        awaited = once_per_likeness(self.awaited)
        return {rank: awaited(state) for rank, state in self.waiting.items()}

    @cached_property
    def roots(self) -> list[RankState]:
        """Return the ranks that are waited for, and wait for nobody."""
        idle = self.union(self.edges.values()).difference(self.waiting)
        return [state for rank, state in self.states.items() if rank in idle]

    @property
    def unseen(self) -> Ranks:
        """Return the ranks that are waited for, and are not in the snapshot."""
        return self.union(self.edges.values()).difference(self.states)

    def states_of(self, ranks: Iterable[int]) -> list[RankState]:
        return [self.states[rank] for rank in ranks]

    def identify(self, group: Group) -> tuple[str, int]:
        """Return a key that is equal on all members of a group, and cheap to compare."""
        number = self._member_lists_by_id.get(id(group.members))
        if number is None:
            number = self._member_lists.setdefault(group.members, len(self._member_lists))
            self._member_lists_by_id[id(group.members)] = number
        return group.name, number

    def union(self, parts: Iterable[Ranks]) -> Ranks:
        """Return the union of some sets, as one object for all the ranks that ask for it."""
        key = frozenset(parts)
        if key not in self._rank_sets:
            self._rank_sets[key] = frozenset().union(*key)
        return self._rank_sets[key]

    def peers(self, state: RankState, operation: Operation) -> Peers:
        """Return how far the ranks that an operation needs have got with it."""
        group = state.groups[operation.group]
        key: Hashable = (
            self.identify(group),
            (group.comparable, group.offsets)
            if operation.peer is None
            else (state.rank, operation.peer, operation.tag),
            operation.backend,
            operation.number,
            operation.kind,
            operation.size,
        )
        known = self._peers.get(key)
        return known or self._peers.setdefault(key, self._find_peers(state, operation))

    def _find_peers(self, state: RankState, operation: Operation) -> Peers:
        members = state.groups[operation.group].members
        needed = frozenset(members if operation.peer is None else {operation.peer} - {state.rank})
        # The making of a group also goes by each process's `settled_groups`.
        likeness = attrgetter("rank" if operation.kind == "new_group" else "likeness")
        present = filter(None, map(self.states.get, needed))
        by_status: dict[PeerStatus, list[int]] = {}
        for alike in group_by(present, likeness).values():
            status = self._status(state, operation, alike[0])
            by_status.setdefault(status, []).extend(peer.rank for peer in alike)
        if unseen := needed.difference(self.states):
            by_status.setdefault(PeerStatus.UNKNOWN, []).extend(unseen)
        not_yet = frozenset(by_status.get(PeerStatus.NOT_YET, ()))
        missing = not_yet.union(by_status.get(PeerStatus.UNKNOWN, ()))
        awaited = missing | (needed & self._failed_or_frozen)
        return Peers(needed, frozenset(by_status), not_yet, missing, awaited)

    @cached_property
    def _failed_or_frozen(self) -> set[int]:
        return {rank for rank, state in self.states.items() if state.has_failed or state.is_frozen}

    def _status(self, state: RankState, operation: Operation, peer: RankState) -> PeerStatus:
        """Return how far one peer has got with an operation. A record that is absent is UNKNOWN."""
        group = state.groups[operation.group]
        peers_group = peer.groups.get(group.name)
        if operation.kind == "new_group":
            if peers_group or group.name in peer.process.settled_groups:
                return PeerStatus.ISSUED
            is_fully_read = peer.groups and not peer.analysis.has_unread
            return PeerStatus.NOT_YET if is_fully_read else PeerStatus.UNKNOWN
        if peers_group is None or self.identify(peers_group) != self.identify(group):
            return PeerStatus.UNKNOWN
        if operation.peer is not None:
            return _message_status(operation, state.rank, group, peers_group)
        return _collective_status(operation, group, peer, peers_group)

    def awaited(self, state: RankState) -> Ranks:
        """Return the ranks that a rank waits for, whether or not they are in the snapshot.

        Where its own part is unknown, the rank is among them itself.
        """
        if state.wait is None:
            return frozenset()
        if state.wait.operations:
            operations = (*state.wait.operations, *self.abandoned(state))
            return self.union(self.peers(state, operation).awaited for operation in operations)
        # Only the stack shows the wait, so it is for every rank that is not in the same call.
        call = state.wait.call
        if call not in self._rank_sets:
            everyone = frozenset((*range(self.world.size or 0), *self.states))
            self._rank_sets[call] = everyone - {
                rank for rank, peer in self.states.items() if peer.wait and peer.wait.call == call
            }
        return self._rank_sets[call]

    def abandoned(self, state: RankState) -> list[Operation]:
        """Return a waiting rank's NCCL collectives that a peer has left without issuing.

        They need not be its oldest unfinished ones: once torch's watchdog has seen the connection
        break, it marks no more as finished, not even those that the peer took part in.
        """
        if not (self._left and state.wait and state.wait.is_on_nccl):
            return []
        newest = {
            operation.group: operation
            for operation in state.analysis.unfinished_on("nccl")
            if operation.peer is None and operation.awaited is not False
        }
        return [op for op in newest.values() if self._left & self.peers(state, op).not_yet]

    @cached_property
    def _left(self) -> Ranks:
        return frozenset(rank for rank, state in self.states.items() if state.has_left)

    def queued_behind(self, state: RankState) -> Ranks:
        """Return the peers that have a rank's oldest NCCL operation queued behind another."""
        head = _oldest_on_nccl(state)
        if head is None:
            return frozenset()
        if head.peer is not None:
            peer = self.states.get(head.peer)
            is_queued = peer and _has_queued_message(peer, head, state.rank)
            return frozenset({head.peer}) if is_queued else frozenset()
        peers = self.peers(state, head)
        if peers not in self._rank_sets:
            present = filter(None, map(self.states.get, peers.needed))
            self._rank_sets[peers] = frozenset(
                peer.rank for peer in present if _has_queued_collective(peer, head)
            )
        return self._rank_sets[peers]


def _message_status(message: Operation, rank: int, group: Group, peers_group: Group) -> PeerStatus:
    """Return whether the peer has posted the other end of a message of `rank`."""
    if group.posted is None or peers_group.posted is None or not message.number:
        return PeerStatus.UNKNOWN
    channel = f"{message.backend} {_other_end(message)} {rank} {message.tag}"
    is_posted = peers_group.posted.get(channel, 0) >= message.number
    return PeerStatus.ISSUED if is_posted else PeerStatus.NOT_YET


def _collective_status(
    collective: Operation, group: Group, peer: RankState, peers_group: Group
) -> PeerStatus:
    """Return whether the peer has issued a collective with the same number, and which."""
    numbers_compare = (
        group.comparable and peers_group.comparable and group.offsets == peers_group.offsets
    )
    if not numbers_compare or collective.backend not in peers_group.issued:
        return PeerStatus.UNKNOWN
    if counterpart := peer.analysis.counterpart(collective):
        return compare(collective, counterpart)
    is_issued = peers_group.issued[collective.backend] >= collective.number
    return PeerStatus.ISSUED if is_issued else PeerStatus.NOT_YET


def _other_end(message: Operation) -> str:
    return "recv" if message.kind == "send" else "send"


def _oldest_on_nccl(state: RankState) -> Operation | None:
    return next((op for op in state.awaited_operations if op.backend == "nccl"), None)


def _has_queued_message(peer: RankState, message: Operation, rank: int) -> bool:
    """Return whether the peer's end of a message of `rank` cannot start yet."""
    wanted = message.group, _other_end(message), rank, message.number
    return any((op.group, op.kind, op.peer, op.number) == wanted for op in peer.analysis.queued)


def _has_queued_collective(peer: RankState, collective: Operation) -> bool:
    """Return whether the peer has issued a collective too, but first waits for something else."""
    head = _oldest_on_nccl(peer)
    if head is None or (head.group == collective.group and head.peer is None):
        return False
    counterpart = peer.analysis.counterpart(collective)
    return counterpart is not None and not counterpart.done


def in_cycles(edges: Mapping[int, RankSets]) -> set[int]:
    """Return the nodes on a cycle, or on a path between cycles. A self-loop is no cycle.

    It removes the nodes with no edge in or no edge out, until there are none. Each set of targets
    is counted once, as thousands of ranks may wait for it.
    """
    nodes = set(edges)
    while True:
        source_counts = Counter(targets for node in nodes for targets in edges[node])
        live_targets = {targets: targets & nodes for targets in source_counts}
        incoming: Counter[int] = Counter()
        for targets, count in source_counts.items():
            incoming.update(dict.fromkeys(live_targets[targets], count))
        kept = set()
        for node in nodes:
            self_loops = sum(node in targets for targets in edges[node])
            leads_on = any(len(live_targets[one]) > (node in one) for one in edges[node])
            if leads_on and incoming[node] > self_loops:
                kept.add(node)
        if kept == nodes:
            return nodes
        nodes = kept
