"""Samples of the ranks' calls and weights, for comparing ranks while they train. None is stored."""

from msgspec import Struct

from trainmedic.evidence.anomalies import Nonfinite
from trainmedic.evidence.code import Stack


class GroupIdentity(Struct, frozen=True):
    """A process group, as one of its members knows it."""

    name: str
    first_member: int  # the groups that one split makes may have one name
    created_s: float  # by the member's wall clock


class SampledSite(Struct, frozen=True):
    """A kind of collective, and the stack from which it is called."""

    kind: str
    stack: Stack


class SampledCall(Struct, frozen=True, array_like=True):
    """A collective. Those of a group with the same backend and number pair up across ranks."""

    backend: str
    number: int
    site: int  # a key of the `sites` that it comes with
    root: int  # -1 for a kind that has none
    step: int
    size: int = 0  # of its first tensor, in bytes
    reduction: str = ""  # such as SUM, if it is known
    position: int = 0  # among the collectives that the rank has called from Python in the group


class WeightSample(Struct, frozen=True):
    """Checksums of a few parameters after a step."""

    backwards: int
    collectives: int
    step: int
    checksums: dict[str, tuple[float, float]]  # by name: a sum, and the size of its terms


class MemberReadings(Struct):
    """The latest samples that one rank has taken in one group."""

    world: str  # as `Membership.world`
    rank: int
    group: GroupIdentity
    updated_s: float = 0.0  # by its host's wall clock
    calls: list[SampledCall] = []
    weights: list[WeightSample] = []


class RankNonfinite(Struct, frozen=True):
    """What is not finite in one process."""

    world: str  # for a process in no group, anything that tells it from others
    rank: int | None
    nonfinite: Nonfinite


class Readings(Struct):
    """The samples of some ranks, such as those of one node."""

    sites: dict[int, SampledSite] = {}
    members: list[MemberReadings] = []
    nonfinite: list[RankNonfinite] = []

    def __bool__(self) -> bool:
        return bool(self.members or self.nonfinite)
