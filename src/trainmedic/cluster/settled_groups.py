"""Takes the names off the groups that hold up nobody, so that the ranks of a large job look alike.

With tensor, pipeline and data parallelism no two ranks have the same groups, and the leader would
have to judge each by itself. But a group is *settled* if all its members have finished the same
collectives in it, and have received every message. Then no rank waits for it. Its counts and
operations stay, so any progress in it still shows.

A node sees only its own ranks, so it gives an alias to each group that may be settled. The leader
puts the names back on those that are not.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from trainmedic.evidence import Evidence, Group, Operation, Process, Sample, Snapshot, packing
from trainmedic.evidence.packing import Spans
from trainmedic.evidence.processes import GroupAlias
from trainmedic.evidence.trail import GroupCalls

_ALIAS_PREFIX = "settled "

_GroupKey = tuple[str, Spans]  # a name and members


class _GroupLabel(NamedTuple):
    """What a group is to be called in a sample."""

    name: str
    members: tuple[int, ...]
    peers: Mapping[int, int]  # by the present number of each peer


# On each node


def give_aliases(evidence: Evidence) -> Evidence:
    """Return a node's evidence with an alias for each group in which a rank has nothing open."""
    processes = dict(evidence.processes)
    labels: dict[int, dict[_GroupKey, _GroupLabel]] = {}  # by pid
    for pid, process in evidence.processes.items():
        samples = [taken.samples[pid] for taken in evidence.snapshots if pid in taken.samples]
        if aliases := _choose_aliases(process, samples):
            processes[pid] = replace(process, aliases=tuple(aliases.values()))
            labels[pid] = {key: _anonymous(one, samples) for key, one in aliases.items()}

    def relabel(pid: int, sample: Sample) -> Sample:
        own = labels.get(pid, {})
        found = {group.name: own.get(_key(group)) for group in sample.groups}
        return _relabel(sample, {name: label for name, label in found.items() if label})

    def relabel_all(snapshot: Snapshot) -> Snapshot:
        samples = {pid: relabel(pid, sample) for pid, sample in snapshot.samples.items()}
        return replace(snapshot, samples=samples)

    return replace(packing.with_snapshots(evidence, relabel_all), processes=processes)


def _choose_aliases(process: Process, samples: Sequence[Sample]) -> dict[_GroupKey, GroupAlias]:
    """Return aliases that go by a group's shape, so that all of its members choose the same."""
    membership = process.membership
    if membership is None or membership.rank is None:
        return {}
    is_idle: dict[_GroupKey, bool] = {}
    for sample in samples:
        for group in sample.groups:
            key = _key(group)
            is_idle[key] = is_idle.get(key, True) and _is_idle(group, sample)
    aliases: dict[_GroupKey, GroupAlias] = {}
    shapes: list[str] = []
    for name, spans in is_idle:
        members = packing.from_spans(spans)
        if len(members) == membership.size or membership.rank not in members:
            continue
        shapes.append(f"{len(members)} within {members[-1] - members[0]}")
        alias = f"{_ALIAS_PREFIX}{shapes.count(shapes[-1])} of {shapes[-1]}"
        if is_idle[name, spans]:
            aliases[name, spans] = GroupAlias(alias, name, spans, members.index(membership.rank))
    return aliases


def _key(group: Group) -> _GroupKey:
    return group.name, packing.to_spans(group.members)


def _is_idle(group: Group, sample: Sample) -> bool:
    """Return whether a rank has finished all its operations in a group, and noted nothing odd."""
    if group.unread or any(lean.group == group.name for lean in sample.lean_passes):
        return False
    if len(_groups(sample, group.name)) > 1:  # its operations cannot be told from the other's
        return False
    operations = _operations(sample, group.name)
    if not group.posted and any(operation.peer is not None for operation in operations):
        return False
    return all(operation.done and not operation.timed_out for operation in operations)


def _anonymous(alias: GroupAlias, samples: Sequence[Sample]) -> _GroupLabel:
    """Number the peers -1, -2 and so on, by their places, so that none is taken for a rank."""
    peers = _peers(samples, alias.name, alias.spans)
    return _GroupLabel(alias.alias, (), {rank: ~place for place, rank in enumerate(peers)})


# On the leader


def resolve_aliases(evidence: Evidence) -> Evidence:
    """Return merged evidence in which only settled groups have aliases, and use `evidence` up."""
    if not any(process.aliases for process in evidence.processes.values()):
        return evidence
    settled = _find_settled(evidence)
    named: dict[int, tuple[tuple[str, str, Spans], ...]] = {}  # by pid
    for pid, process in evidence.processes.items():
        if not process.aliases:
            continue
        process.settled_groups = tuple(one.name for one in process.aliases if id(one) in settled)
        named[pid] = tuple(
            (one.alias, one.name, one.spans) for one in process.aliases if id(one) not in settled
        )
        process.aliases = ()
    resolved: dict[object, Sample] = {}  # so that ranks that are still alike share a sample

    def resolve(pid: int, sample: Sample) -> Sample:
        if pid not in named:
            return sample
        key = id(sample), named[pid]
        return resolved.get(key) or resolved.setdefault(key, _resolve(sample, named[pid]))

    def resolve_all(snapshot: Snapshot) -> Snapshot:
        samples = {pid: resolve(pid, sample) for pid, sample in snapshot.samples.items()}
        return replace(snapshot, samples=samples)

    return packing.with_snapshots(evidence, resolve_all)


def _find_settled(evidence: Evidence) -> set[int]:
    """Return the ids of the aliases whose groups are settled in each snapshot that has them."""
    holders: dict[tuple[str, str, str, Spans], list[tuple[int, int, GroupAlias]]] = {}
    for pid, process in evidence.processes.items():
        address = process.membership.address if process.membership else ""
        for one in process.aliases:
            key = address, one.alias, one.name, one.spans
            holders.setdefault(key, []).append((one.place, pid, one))
    snapshots = evidence.snapshots
    verdicts: dict[tuple[object, ...], bool] = {}  # thousands of groups have the same samples

    def is_settled_in(snapshot: Snapshot, alias: str, pids: Sequence[int]) -> bool:
        samples = list(map(snapshot.samples.get, pids))
        key = alias, *map(id, samples)
        if key not in verdicts:
            verdicts[key] = _is_settled(alias, samples)
        return verdicts[key]

    settled: set[int] = set()
    for (_, alias, _, spans), members in holders.items():
        places, pids, aliases = zip(*sorted(members), strict=True)
        is_whole = places == tuple(range(len(packing.from_spans(spans))))
        if is_whole and all(is_settled_in(snapshot, alias, pids) for snapshot in snapshots):
            settled.update(map(id, aliases))
    return settled


def _is_settled(alias: str, samples: Sequence[Sample | None]) -> bool:
    """Return whether a group's members, in their order, agree on it, or else none has it."""
    distinct = {id(sample): sample for sample in samples if sample}
    groups = {key: group for key, one in distinct.items() for group in _groups(one, alias)}
    if not groups:
        return True
    if not all(id(sample) in groups for sample in samples):
        return False
    first, *others = (replace(group, posted=group.posted and {}) for group in groups.values())
    return (
        all(other == first for other in others)
        and _have_same_collectives(alias, distinct.values())
        and _have_same_calls(alias, distinct.values())
        and _are_all_received([groups[id(sample)] for sample in samples])
    )


def _have_same_collectives(alias: str, samples: Iterable[Sample]) -> bool:
    versions = {
        (operation.backend, operation.number, operation.kind, operation.size)
        for sample in samples
        for operation in _operations(sample, alias)
        if operation.peer is None
    }
    return len(versions) == len({(backend, number) for backend, number, _, _ in versions})


def _have_same_calls(alias: str, samples: Iterable[Sample]) -> bool:
    trails = (
        tuple(calls for calls in sample.calls.groups if calls.group == alias)
        for sample in samples
        if sample.calls
    )
    return len(set(trails)) <= 1


def _are_all_received(groups: Sequence[Group]) -> bool:
    """Return whether the members, in their order, have posted both ends of every message."""
    ends: dict[str, dict[tuple[str, str, str, str], int]] = {"send": {}, "recv": {}}
    for place, group in enumerate(groups):
        for channel, count in (group.posted or {}).items():
            backend, kind, peer, tag = channel.split()
            sender, receiver = (str(~place), peer) if kind == "send" else (peer, str(~place))
            ends[kind][backend, sender, receiver, tag] = count
    return ends["send"] == ends["recv"]


def _resolve(sample: Sample, named: Iterable[tuple[str, str, Spans]]) -> Sample:
    """Put these names back, and keep the rules from comparing any two groups with one alias."""
    labels = {}
    for alias, name, spans in named:
        peers = {~place: rank for place, rank in enumerate(_peers([sample], alias, spans))}
        labels[alias] = _GroupLabel(name, packing.from_spans(spans), peers)
    sample = _relabel(sample, labels)
    settled = {group.name for group in sample.groups if group.name.startswith(_ALIAS_PREFIX)}
    if not (settled and sample.collectives):
        return sample
    groups = tuple(
        replace(group, comparable=False) if group.name in settled else group
        for group in sample.groups
    )
    calls = sample.calls and replace(
        sample.calls, groups=tuple(one for one in sample.calls.groups if one.group not in settled)
    )
    return replace(sample, collectives=replace(sample.collectives, groups=groups), calls=calls)


# On both


def _groups(sample: Sample, name: str) -> list[Group]:
    return [group for group in sample.groups if group.name == name]


def _peers(samples: Iterable[Sample], name: str, spans: Spans) -> tuple[int, ...]:
    """Return the members of a group that has messages. Most large groups have none."""
    if any(group.posted for sample in samples for group in _groups(sample, name)):
        return packing.from_spans(spans)
    return ()


def _operations(sample: Sample, group: str) -> list[Operation]:
    if sample.collectives is None:
        return []
    return [operation for operation in sample.collectives.operations if operation.group == group]


def _relabel(sample: Sample, labels: Mapping[str, _GroupLabel]) -> Sample:
    """Return a sample with some of its groups, by their present names, labelled anew."""
    recorded, calls = sample.collectives, sample.calls
    if not (labels and recorded):
        return sample

    def relabel_group(group: Group) -> Group:
        if (label := labels.get(group.name)) is None:
            return group
        posted = group.posted and {
            _relabel_channel(channel, label.peers): count for channel, count in group.posted.items()
        }
        return replace(group, name=label.name, members=label.members, posted=posted)

    def relabel_operation(operation: Operation) -> Operation:
        if (label := labels.get(operation.group)) is None:
            return operation
        if operation.peer is not None and operation.peer in label.peers:
            return replace(operation, group=label.name, peer=label.peers[operation.peer])
        return replace(operation, group=label.name)

    def relabel_calls(of_group: GroupCalls) -> GroupCalls:
        if (label := labels.get(of_group.group)) is None:
            return of_group
        return replace(of_group, group=label.name, first_member=min(label.members, default=0))

    recorded = replace(
        recorded,
        groups=tuple(map(relabel_group, recorded.groups)),
        operations=tuple(map(relabel_operation, recorded.operations)),
    )
    calls = calls and replace(calls, groups=tuple(map(relabel_calls, calls.groups)))
    return replace(sample, collectives=recorded, calls=calls)


def _relabel_channel(channel: str, peers: Mapping[int, int]) -> str:
    backend, kind, peer, tag = channel.split()
    return f"{backend} {kind} {peers.get(int(peer), peer)} {tag}"
