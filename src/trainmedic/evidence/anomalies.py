"""Faults that a job trains on with: numbers that are not finite, and ranks that disagree."""

from typing import Literal

from msgspec import Struct

from trainmedic.evidence.code import Counters, Frame, Stack


class Onset(Struct, frozen=True, omit_defaults=True):
    """When a quantity went bad. Not every step is read, so it lies between two readings."""

    first_bad: Counters  # `steps` is the number of the step, from 0
    last_good: Counters | None = None
    stack: Stack = ()


class Nonfinite(Struct, frozen=True, omit_defaults=True):
    """A process's loss or weights have stayed non-finite, or its loss scale has collapsed."""

    lasting: Literal["weights", "scale", "loss"]
    onset: Onset  # of what lasts
    loss: Onset | None = None  # if the loss was not finite either


class Crossing(Struct, frozen=True, omit_defaults=True):
    """Collectives have paired up that do not belong together.

    Ranks make the same two, and one rank's first meets the other's second. Or they make one, and
    its sizes or its reductions differ.
    """

    world: str  # as `Membership.world`
    kind: str
    number: int  # in its group, of the first that was seen
    step: int
    ranks: tuple[int, ...]
    frame: Frame
    peers: tuple[int, ...]
    peer_frame: Frame
    are_ranks_at_fault: bool = False  # and not `peers`; otherwise nothing shows who is
    sizes: tuple[int, int] | None = None  # of `ranks` and of `peers` in bytes, if they differ
    reductions: tuple[str, str] | None = None  # likewise, such as MAX and SUM


class Drift(Struct, frozen=True, omit_defaults=True):
    """The weights of DDP's replicas differ, and have stayed different."""

    world: str
    ranks: tuple[int, ...]
    peer: int  # that they were compared with
    parameter: str
    step: int  # after which they were first seen to differ
    equal_step: int | None  # after which they were last seen to be equal
