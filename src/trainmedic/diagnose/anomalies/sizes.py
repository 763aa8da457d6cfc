"""Finds NCCL collectives that paired up although their sizes differ.

NCCL compares no sizes. If two take equally many packets, as 7 and 8 floats do, the collective
finishes on all ranks with a wrong result. Gloo raises an error instead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.anomalies import members
from trainmedic.evidence.anomalies import Crossing
from trainmedic.evidence.readings import MemberReadings, Readings, SampledCall, SampledSite

# In these, the first tensor has the same size on every rank.
_KINDS = ("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor")


def find(readings: Readings) -> Crossing | None:
    """Return the first collective that ranks called from one site with different sizes."""
    for group in members.by_group(readings):
        for calls in _calls_from_one_site(group, readings.sites):
            if len({call.size for call in calls.values()}) > 1:
                site = readings.sites[next(iter(calls.values())).site]
                return _describe(group[0].world, site, calls)
    return None


def _calls_from_one_site(
    group: list[MemberReadings], sites: Mapping[int, SampledSite]
) -> Iterator[dict[int, SampledCall]]:
    """Yield each rank's version of a collective, in the order of their numbers."""
    versions: defaultdict[tuple[int, int], dict[int, SampledCall]] = defaultdict(dict)
    for member in group:
        calls = [call for call in member.calls if call.backend == "nccl"]
        # The members of a batch share a number, and the samples may begin or end within one.
        uses = Counter(call.number for call in calls)
        for call in calls[1:-1]:
            if uses[call.number] == 1 and sites[call.site].kind in _KINDS:
                versions[call.number, call.site][member.rank] = call
    return (versions[key] for key in sorted(versions))


def _describe(world: str, site: SampledSite, calls: dict[int, SampledCall]) -> Crossing:
    counts = Counter(call.size for call in calls.values()).most_common()
    (usual, usual_count), (odd, odd_count) = counts[0], counts[-1]
    frame = call_stacks.own_frame(site.stack) or site.stack[0]
    return Crossing(
        world=world,
        kind=site.kind,
        number=next(iter(calls.values())).number,
        step=min(call.step for call in calls.values()),
        ranks=tuple(rank for rank, call in calls.items() if call.size == odd),
        frame=frame,
        peers=tuple(rank for rank, call in calls.items() if call.size == usual),
        peer_frame=frame,
        are_ranks_at_fault=odd_count < usual_count,
        sizes=(odd, usual),
    )
