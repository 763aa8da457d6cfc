"""Finds DDP replicas whose weights differ, and stay different."""

from typing import NamedTuple

from trainmedic.diagnose.anomalies import members
from trainmedic.evidence.anomalies import Drift
from trainmedic.evidence.readings import MemberReadings, Readings, WeightSample

# Replicas are equal to the bit, unless an optimizer rounds differently on each GPU.
TOLERANCE = 1e-5
LASTING_SAMPLES = 3


class _Difference(NamedTuple):
    step: int
    parameter: str
    equal_step: int | None


def find(readings: Readings) -> Drift | None:
    """Return the drift in the first group that has one."""
    for group in members.by_group(readings):
        replicas = [member for member in group if member.weights]
        if len(replicas) > 1 and (drift := _in_group(replicas)):
            return drift
    return None


def _in_group(replicas: list[MemberReadings]) -> Drift | None:
    peer = replicas[0]
    differences = _compare_all(replicas, peer)
    if len(differences) > len(replicas) / 2:  # the first rank may be the odd one
        peer = next(member for member in replicas if member.rank in differences)
        differences = _compare_all(replicas, peer)
    if not differences:
        return None
    first = min(differences.values(), key=lambda difference: difference.step)
    ranks = tuple(differences)
    return Drift(peer.world, ranks, peer.rank, first.parameter, first.step, first.equal_step)


def _compare_all(replicas: list[MemberReadings], peer: MemberReadings) -> dict[int, _Difference]:
    known = {(sample.backwards, sample.collectives): sample for sample in peer.weights}

    def is_equal(sample: WeightSample) -> bool:
        return known.get((sample.backwards, sample.collectives), sample) == sample

    # Nearly always the samples are equal to the bit, which is far quicker to see.
    unequal = (member for member in replicas if not all(map(is_equal, member.weights)))
    differences = {member.rank: _compare(member, peer) for member in unequal if member is not peer}
    return {rank: difference for rank, difference in differences.items() if difference}


def _compare(member: MemberReadings, peer: MemberReadings) -> _Difference | None:
    """Return the first difference that no later sample takes back, if several samples show one."""
    peer_sums = {key: pair for sample in peer.weights for key, pair in _checksums(sample).items()}
    differing: dict[str, list[int]] = {}  # by parameter: the steps since it was last equal
    equal: dict[str, int] = {}
    for sample in member.weights:
        for key, (total, size) in _checksums(sample).items():
            if key not in peer_sums:
                continue
            parameter = key[0]
            if abs(total - peer_sums[key][0]) > TOLERANCE * size:
                differing.setdefault(parameter, []).append(sample.step)
            else:
                differing.pop(parameter, None)
                equal[parameter] = sample.step
    if len({step for steps in differing.values() for step in steps}) < LASTING_SAMPLES:
        return None
    parameter = min(differing, key=lambda name: differing[name][0])
    return _Difference(differing[parameter][0], parameter, equal.get(parameter))


def _checksums(sample: WeightSample) -> dict[tuple[str, int, int], tuple[float, float]]:
    """Return them by what must be the same for two to be compared."""
    return {
        (parameter, sample.backwards, sample.collectives): checksum
        for parameter, checksum in sample.checksums.items()
    }
