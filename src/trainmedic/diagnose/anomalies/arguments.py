"""Finds collectives that paired up although their sizes or their reductions differ.

NCCL compares no sizes. If two take equally many packets, as 7 and 8 floats do, the collective
finishes on all ranks with a wrong result. Gloo raises an error instead. Neither compares
reductions, so a sum that meets a maximum finishes too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.anomalies import members
from trainmedic.evidence.anomalies import Crossing
from trainmedic.evidence.collectives import SAME_INPUT_SIZE
from trainmedic.evidence.readings import MemberReadings, Readings, SampledCall, SampledSite
from trainmedic.iterables import group_by

Versions = dict[int, SampledCall]  # of one collective, by rank


def find(readings: Readings) -> Crossing | None:
    """Return the first collective that ranks called from one site with different arguments."""
    for group in members.by_group(readings):
        for calls in _differing_calls(group):
            site = readings.sites[next(iter(calls.values())).site]
            if crossing := _compare(group[0].world, site, calls):
                return crossing
    return None


def _differing_calls(group: list[MemberReadings]) -> Iterator[Versions]:
    """Yield the collectives from one site that are not the same on all ranks, oldest first."""
    versions: defaultdict[tuple[int, str, int, int], Versions] = defaultdict(dict)
    for member in group:
        # The members of a batch share a number, and the samples may begin or end within one.
        uses = Counter((call.backend, call.number) for call in member.calls)
        for call in member.calls[1:-1]:
            # Gloo's numbers also count messages that C++ sends, so they alone show no pair.
            position = 0 if call.backend == "nccl" else call.position
            if uses[call.backend, call.number] == 1:
                versions[call.number, call.backend, call.site, position][member.rank] = call
    for _, calls in sorted(versions.items()):
        if len({(call.size, call.reduction) for call in calls.values()}) > 1:
            yield calls


def _compare(world: str, site: SampledSite, calls: Versions) -> Crossing | None:
    reducing = {rank: call for rank, call in calls.items() if call.reduction}
    if len(set(map(_combination, reducing.values()))) > 1:
        crossing, odd, usual = _describe(world, site, reducing, _combination)
        return replace(crossing, reductions=(odd.reduction, usual.reduction))
    sizes = {call.size for call in calls.values() if call.backend == "nccl"}
    if site.kind in SAME_INPUT_SIZE and len(sizes) > 1:
        crossing, odd, usual = _describe(world, site, calls, lambda call: call.size)
        return replace(crossing, sizes=(odd.size, usual.size))
    return None


def _combination(call: SampledCall) -> str:
    """Return how a call combines the ranks' values. A rank may scale its own as it likes."""
    divides_result = call.reduction == "AVG" and call.backend == "gloo"
    return "SUM" if divides_result or call.reduction == "PREMUL_SUM" else call.reduction


def _describe(
    world: str, site: SampledSite, calls: Versions, argument: Callable[[SampledCall], object]
) -> tuple[Crossing, SampledCall, SampledCall]:
    """Return the crossing, a call with the rarest `argument`, and one with the most usual."""
    by_argument = group_by(calls, lambda rank: argument(calls[rank]))
    usual, *_, odd = sorted(by_argument.values(), key=len, reverse=True)
    frame = call_stacks.own_frame(site.stack) or site.stack[0]
    crossing = Crossing(
        world=world,
        kind=site.kind,
        number=calls[odd[0]].number,
        step=min(call.step for call in calls.values()),
        ranks=tuple(odd),
        frame=frame,
        peers=tuple(usual),
        peer_frame=frame,
        are_ranks_at_fault=len(odd) < len(usual),
    )
    return crossing, calls[odd[0]], calls[usual[0]]
