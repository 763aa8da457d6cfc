"""Whether ranks disagree on a collective, and which of them to blame.

`run`, `inspect` and `explain` share these rules, so they need nothing but what each rank did.
What only a live job shows, such as a break in a rank's routine, breaks ties in `mismatch`.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import combinations

from trainmedic.evidence.collectives import Collective, compare, family


def ranks_disagree(versions: Iterable[Collective]) -> bool:
    """Return whether any two ranks' versions of one collective conflict."""
    return any(compare(left, right) for left, right in combinations(set(versions), 2))


def group_alike(versions: Mapping[int, Collective]) -> dict[int, Hashable]:
    """Return, by rank, a key that is equal for the ranks that issued the same."""
    # The watchdog gives no bytes, so elements are all that its version shares with a dump's.
    by_elements = any(
        version.size is None and version.elements is not None for version in versions.values()
    )
    keys = {
        one: (family(one.backend, one.kind), one.elements if by_elements else one.size)
        for one in set(versions.values())
    }
    return {rank: keys[version] for rank, version in versions.items()}


def outside_majority(choices: Mapping[int, Hashable], voters: int | None = None) -> set[int]:
    """Return the ranks that did not do what more than half did. Without a majority, return none.

    `voters` is the number of ranks to take half of, if that is more than those in `choices`.
    """
    for usual, count in Counter(choices.values()).most_common(1):
        if 2 * count > (voters or len(choices)):
            return {rank for rank, choice in choices.items() if choice != usual}
    return set()


def blame(versions: Mapping[int, Collective], skippers: Collection[int] = ()) -> set[int]:
    """Return the culprits of a mismatch: the ranks that skipped a step, or else the minority."""
    return set(skippers) or outside_majority(group_alike(versions))
