"""Which ranks wait for each other, where each waits for several sets of ranks."""

from hypothesis import given
from hypothesis import strategies as st

from trainmedic.diagnose.hangs.wait_graph import in_cycles

RANKS = st.integers(0, 6)


def reached_from(start, targets):
    reached, frontier = set(), {start}
    while frontier:
        frontier = {target for rank in frontier for target in targets.get(rank, ())} - reached
        reached |= frontier
    return reached


@given(st.dictionaries(RANKS, st.frozensets(st.frozensets(RANKS, max_size=3), max_size=3)))
def test_sets_that_overlap_count_as_their_union(edges):
    targets = {rank: set().union(*sets) - {rank} for rank, sets in edges.items()}
    reached = {rank: reached_from(rank, targets) for rank in edges}
    on_cycles = {rank for rank in edges if rank in reached[rank]}
    after_cycles = set().union(*(reached[rank] for rank in on_cycles))

    assert in_cycles(edges) == {rank for rank in after_cycles & edges.keys() if reached[rank] & on_cycles}
