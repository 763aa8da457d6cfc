"""Finds which processes of this host are ranks, which of them train together, and their numbers.

With no probe to ask, a rank shows by the threads of its process group or by the variables that it
was started with. The variables alone mislead: helpers and wrappers inherit them, and the ranks of
mp.spawn and Lightning's first rank have none.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainmedic import launchers
from trainmedic.diagnose import call_stacks
from trainmedic.evidence import Stack
from trainmedic.inspection.process_table import ProcessInfo, ProcessTable, by_age
from trainmedic.iterables import distinct, group_by
from trainmedic.launchers import number_in

Team = list[ProcessInfo]  # the ranks of one job on this host, oldest first


class RankClaim(NamedTuple):
    """The variable by which a process seems to be a rank, and its value."""

    variable: str
    number: int


@dataclass
class RankAssignment:
    """The ranks of one job on this host, by number."""

    ranks: dict[int, ProcessInfo]
    size: int | None = None  # of the whole job, on all hosts
    absent: tuple[int, ...] = ()  # they were started on this host, and are gone
    is_guessed: bool = False


def number_by_age(team: Team) -> RankAssignment:
    """Number ranks that do not show their numbers in the order in which they were started."""
    return RankAssignment(dict(enumerate(team)), is_guessed=len(team) > 1)


def _number(process: ProcessInfo, *variables: str) -> int | None:
    """Return the value of the first of these variables that holds a number."""
    numbers = (number_in(process.environment, variable, digits=7) for variable in variables)
    return next((number for number in numbers if number is not None), None)


def rank_claim(process: ProcessInfo) -> RankClaim | None:
    """Return the rank in a process's variables, which it may merely have inherited."""
    for variable in launchers.RANK_VARIABLES:
        # Everything in a batch script or under `srun --pty bash` is task 0.
        if variable == "SLURM_PROCID" and (_number(process, "SLURM_STEP_NUM_TASKS") or 1) == 1:
            continue
        if (number := _number(process, variable)) is not None:
            return RankClaim(variable, number)
    return None


def torchrun_id(process: ProcessInfo) -> str | None:
    """Return what identifies the torchrun that a process descends from, if any.

    Each torchrun makes a folder with a random name, and all that it starts inherits a path in it.
    """
    error_file = process.environment.get("TORCHELASTIC_ERROR_FILE", "")
    folder, separator, _ = error_file.partition("/attempt_")
    return folder if separator else None


def _own_claim(process: ProcessInfo) -> RankClaim | None:
    """Return its claim, unless it has merely inherited that from another Python."""
    claim = rank_claim(process)
    if process.has_joined and not process.multiprocessing_parent:
        return claim
    python_above = next((parent for parent in process.ancestors() if parent.python), None)
    return None if python_above and rank_claim(python_above) == claim else claim


def _is_rank(process: ProcessInfo) -> bool:
    if process.has_joined:
        return True
    if process.is_launcher or process.is_session or process.is_shell or process.is_data_worker:
        return False
    claim = _own_claim(process)
    if claim is None:
        return False
    descendants = process.descendants()
    if process.python:  # it is a launcher if other ranks descend from it
        return not any(
            child.has_joined or rank_claim(child) not in (None, claim) for child in descendants
        )
    # It may be a program of its own, or a wrapper such as `time`.
    parent = process.parent
    is_outermost = parent is None or parent.is_shell or rank_claim(parent) != claim
    return is_outermost and not any(child.python for child in descendants)


def _lightning_first_rank(rank: ProcessInfo) -> ProcessInfo | None:
    """Return the rank's parent if that is rank 0, which in Lightning starts the others."""
    parent = rank.parent
    if not (parent and parent.python and parent.program == rank.program):
        return None
    has_rank_0_child = any(_number(child, "LOCAL_RANK") == 0 for child in parent.children)
    return parent if _number(rank, "LOCAL_RANK") and not has_rank_0_child else None


def find_teams(table: ProcessTable) -> list[Team]:
    """Return the ranks of each job on this host."""
    ranks = list(filter(_is_rank, table.values()))
    first_ranks = {rank: first for rank in ranks if (first := _lightning_first_rank(rank))}
    ranks = distinct([*ranks, *first_ranks.values()])
    ties = [
        *_with_equal(torchrun_id, ranks),
        *map(list, first_ranks.items()),
        *_ties_by_connection(ranks),
        *_ties_by_rendezvous(ranks),
        *_ties_by_parent(ranks),
    ]
    team_of = {rank: frozenset([rank]) for rank in ranks}
    for tie in ties:
        merged = frozenset().union(*(team_of[rank] for rank in tie))
        team_of.update(dict.fromkeys(merged, merged))
    return [_without_strays(team, table) for team in distinct(team_of.values())]


def _with_equal(key: Callable[[ProcessInfo], Hashable], ranks: Iterable[ProcessInfo]) -> list[Team]:
    """Group the ranks by a key, and leave out those for which it is None."""
    return [group for value, group in group_by(ranks, key).items() if value is not None]


def _ties_by_connection(ranks: list[ProcessInfo]) -> Iterator[Team]:
    joined = {rank for rank in ranks if rank.has_joined}
    for rank in joined:
        for holders in rank.peers:
            yield [rank, *joined.intersection(holders)]


def _ties_by_rendezvous(ranks: list[ProcessInfo]) -> Iterator[Team]:
    """Yield the ranks that run one script and name one place to meet.

    Two jobs may name one port. Then a number comes up twice, and only connections tell them apart.
    """
    for group in _with_equal(_rendezvous_key, filter(rank_claim, ranks)):
        are_numbers_distinct = len(set(map(rank_claim, group))) == len(group)
        if are_numbers_distinct and len(_with_equal(torchrun_id, group)) <= 1:
            yield group


def _rendezvous_key(rank: ProcessInfo) -> Hashable:
    places = (tuple(map(rank.environment.get, names)) for names in launchers.RENDEZVOUS_VARIABLES)
    place = next(filter(all, places), (rank.stat.parent, rank.directory))
    return place, rank.network, rank.program, _number(rank, *launchers.SIZE_VARIABLES)


def _ties_by_parent(ranks: list[ProcessInfo]) -> Iterator[Team]:
    """Yield ties from the tree, for ranks with no connections that can be seen.

    That is so during the rendezvous, and for another user's processes, whose files are hidden.
    """
    unconnected = [rank for rank in ranks if not rank.peers]
    yield from _with_equal(_starter, unconnected)
    for rank in unconnected:
        if rank.parent in ranks and not rank.files:
            yield [rank, rank.parent]


def _starter(rank: ProcessInfo) -> ProcessInfo | None:
    """Return the rank's parent, if all ranks among its children are likely to be one job."""
    parent = rank.parent
    if parent and not rank.files and (parent.is_launcher or parent.program == rank.program):
        return parent
    return rank.multiprocessing_parent


def _without_strays(ranks: Collection[ProcessInfo], table: ProcessTable) -> Team:
    """Leave out helpers whose parent has died: they still have the variables of their rank."""
    launched = {rank for rank in ranks if _is_launched(rank, table)}
    if launched:
        ranks = [rank for rank in ranks if rank.has_joined or rank in launched]
    return sorted(ranks, key=by_age)


def _is_launched(rank: ProcessInfo, table: ProcessTable) -> bool:
    # torchrun makes each rank the leader of a session, which shows even after torchrun has died.
    if torchrun_id(rank) and rank.stat.session in table:
        return True
    return any(ancestor.is_launcher for ancestor in rank.ancestors())


def assign_ranks(team: Team) -> RankAssignment:
    """Give each rank its number."""
    ranks = _claimed_numbers(team)
    if not ranks or any(rank.has_joined and rank not in ranks.values() for rank in team):
        return number_by_age(team)
    absent = _absent_numbers(ranks)
    # A dead process has no variables, but its launcher may not have fetched its status yet.
    parents = {rank.parent for rank in team if rank.parent and rank.parent.is_launcher}
    zombies = [child for parent in parents for child in parent.children if child.stat.is_dead]
    if len(zombies) == len(absent) == 1:
        ranks[absent.pop()] = zombies[0]
    size = _first_positive(team, launchers.SIZE_VARIABLES)
    return RankAssignment(dict(sorted(ranks.items())), size, tuple(sorted(absent)))


def _claimed_numbers(team: Team) -> dict[int, ProcessInfo]:
    """Return the ranks by the numbers in their variables. Of rivals, one that has joined wins."""
    claims = {rank: claim for rank in team if (claim := _own_claim(rank))}
    for first in map(_lightning_first_rank, team):
        if first in team:
            claims[first] = RankClaim("LOCAL_RANK", 0)
    local_numbers = [number for variable, number in claims.values() if variable == "LOCAL_RANK"]
    node = _first_positive(team, launchers.NODE_RANK_VARIABLES) or 0
    ranks: dict[int, ProcessInfo] = {}
    for rank in sorted(claims, key=lambda rank: (not rank.has_joined, team.index(rank))):
        variable, number = claims[rank]
        if variable == "LOCAL_RANK":
            number += node * (max(local_numbers) + 1)
        ranks.setdefault(number, rank)
    return ranks


def _first_positive(team: Team, variables: Iterable[str]) -> int | None:
    return next(filter(None, (_number(rank, *variables) for rank in team)), None)


def _absent_numbers(ranks: dict[int, ProcessInfo]) -> set[int]:
    """Return the numbers that are missing from the block that torchrun gives this host.

    MPI and Slurm may deal numbers out in any order, so under them none is known to be missing.
    """
    expected: set[int] = set()
    for number, rank in ranks.items():
        local_rank = _number(rank, "LOCAL_RANK")
        local_size = _number(rank, "LOCAL_WORLD_SIZE")
        if torchrun_id(rank) and local_size and local_rank is not None and local_rank <= number:
            first = number - local_rank
            expected.update(range(first, first + local_size))
    return expected - set(ranks)


def ranks_among_children(stacks: dict[ProcessInfo, Stack]) -> Team:
    """Return the multiprocessing children that run what a rank runs, even before they join."""
    targets = {child: call_stacks.process_target(stack) for child, stack in stacks.items()}
    rank_targets = {
        targets[child]
        for child, stack in stacks.items()
        if child.has_joined
        or call_stacks.is_joining(stack)
        or call_stacks.is_spawned_by_torch(stack)
    } - {None}
    return [
        child for child, target in targets.items() if child.has_joined or target in rank_targets
    ]
