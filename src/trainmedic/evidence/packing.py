"""Packs evidence for travel between nodes, so that what many ranks share is written once."""

import functools
from collections.abc import Callable, Iterable
from itertools import chain, starmap

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from trainmedic.evidence.job import Evidence
from trainmedic.evidence.processes import Process
from trainmedic.evidence.snapshots import Group, Sample, Snapshot

PACKED_FORMAT = 2
MAX_RANKS = 2**21

Spans = tuple[tuple[int, int, int], ...]  # the start, stop and step of ranges

_decode_sample = msgspec.json.Decoder(Sample).decode


class Packed(Struct):
    """Evidence with each distinct sample stored once, and its groups' members as spans."""

    format: int
    evidence: Evidence  # with no samples in its snapshots
    samples: list[Raw]
    sampled: list[dict[int, int]]  # for each snapshot, by pid: an index into `samples`


def to_spans(numbers: Iterable[int]) -> Spans:
    """Return the ranges that the numbers fall into, in their order."""
    if isinstance(numbers, tuple) and (even := _even_span(numbers)):
        return even
    spans: list[tuple[int, int, int]] = []
    for number in numbers:
        start, stop, step = spans[-1] if spans else (0, 0, 0)
        is_single = stop == start + step
        if spans and is_single and number > start:  # the second number sets the step
            step = number - start
            spans[-1] = start, number + step, step
        elif spans and number == stop:
            spans[-1] = start, stop + step, step
        else:
            spans.append((number, number + 1, 1))
    return tuple(spans)


def _even_span(numbers: tuple[int, ...]) -> Spans:
    """Return the one span of evenly spaced ranks, without a loop over a whole large job."""
    if len(numbers) < 2 or not 0 <= numbers[0] < numbers[1] <= numbers[-1] < MAX_RANKS // 2:
        return ()
    step = numbers[1] - numbers[0]
    spans = ((numbers[0], numbers[-1] + step, step),)
    spanned = from_spans(spans)
    return spans if spanned is numbers or spanned == numbers else ()


@functools.lru_cache(maxsize=2**15)
def from_spans(spans: Spans) -> tuple[int, ...]:
    """Return the numbers in the spans. Raise ValueError if they are too many to be ranks."""
    is_out_of_range = any(abs(bound) > MAX_RANKS for span in spans for bound in span)
    if is_out_of_range or sum(len(range(*span)) for span in spans) > MAX_RANKS:
        raise ValueError(f"a group has more than {MAX_RANKS} members")
    return tuple(chain.from_iterable(starmap(range, spans)))


def pack(evidence: Evidence) -> Packed:
    """Return the evidence in packed form, and leave it unchanged."""
    spans: dict[int, Spans] = {}  # by the id of a tuple of members, which many groups share

    def shorten(group: Group) -> Group:
        if id(group.members) not in spans:
            spans[id(group.members)] = to_spans(group.members)
        return replace(group, members=(), spans=spans[id(group.members)])

    distinct = {
        id(sample): sample
        for snapshot in evidence.snapshots
        for sample in snapshot.samples.values()
    }
    texts = {
        key: msgspec.json.encode(_with_sample_groups(sample, shorten))
        for key, sample in distinct.items()
    }
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts.values()))}
    sampled = [
        {pid: numbers[texts[id(sample)]] for pid, sample in snapshot.samples.items()}
        for snapshot in evidence.snapshots
    ]
    bare = with_snapshots(evidence, lambda snapshot: replace(snapshot, samples={}))
    bare.processes = {
        pid: _with_farewell_groups(process, shorten) for pid, process in evidence.processes.items()
    }
    return Packed(PACKED_FORMAT, bare, list(map(Raw, numbers)), sampled)


def unpack(packed: Packed, known: dict[bytes, Sample]) -> Evidence:
    """Return the evidence, and use `packed` up.

    Samples with the same text become one object, also across calls that share `known`.
    """

    def widen(group: Group) -> Group:
        return replace(group, members=from_spans(group.spans), spans=())

    texts = list(map(bytes, packed.samples))
    samples = [
        known.get(text) or known.setdefault(text, _with_sample_groups(_decode_sample(text), widen))
        for text in texts
    ]
    evidence = packed.evidence
    for snapshot, numbers in zip(evidence.snapshots, packed.sampled, strict=True):
        snapshot.samples = {pid: samples[number] for pid, number in numbers.items()}
    for pid, process in evidence.processes.items():
        evidence.processes[pid] = _with_farewell_groups(process, widen)
        for alias in process.aliases:
            from_spans(alias.spans)  # raises now if it is damaged, and not in the merge
    return evidence


def with_snapshots(evidence: Evidence, change: Callable[[Snapshot], Snapshot]) -> Evidence:
    """Return a copy of the evidence with `change` applied to each snapshot."""
    return replace(
        evidence,
        stall=list(map(change, evidence.stall)),
        before_failure=list(map(change, evidence.before_failure)),
        at_failure=evidence.at_failure and change(evidence.at_failure),
    )


def _with_sample_groups(sample: Sample, change: Callable[[Group], Group]) -> Sample:
    if sample.collectives is None:
        return sample
    groups = tuple(map(change, sample.collectives.groups))
    return replace(sample, collectives=replace(sample.collectives, groups=groups))


def _with_farewell_groups(process: Process, change: Callable[[Group], Group]) -> Process:
    if not (process.farewell and process.farewell.groups):
        return process
    groups = tuple(map(change, process.farewell.groups))
    return replace(process, farewell=replace(process.farewell, groups=groups))
