"""Finds the ranks that skipped a backward pass which their peers did not skip."""

from trainmedic.diagnose import call_stacks, training_threads
from trainmedic.diagnose.rank_map import World
from trainmedic.evidence import Process, Skip, Snapshot, Stack


def is_sure(skip: Skip) -> bool:
    """Return whether a skip certainly left out a step.

    Otherwise it may be a micro-batch, or a model that runs more forward passes on some ranks.
    """
    return skip.synced and skip.is_abandoned


def skipped_by_all(world: World) -> set[int]:
    """Return the numbers of the forward passes that every rank skipped."""
    return set.intersection(*(_pass_numbers(process.skips) for process in world.ranks.values()))


def confirmed_skips(world: World) -> dict[int, Skip]:
    """Return each rank's first sure skip that a peer has gone past without skipping."""
    first_skips: dict[int, Skip] = {}
    for rank, process in world.ranks.items():
        for skip in filter(is_sure, process.skips):
            if any(_went_past(peer, skip) for peer in world.ranks.values()):
                first_skips.setdefault(rank, skip)
    return first_skips


def skippers(world: World, snapshot: Snapshot) -> dict[int, Skip]:
    """Return the ranks that skipped more often than some peer, each with its first lone skip."""
    skips_by_rank = {
        rank: _all_skips(process, snapshot)
        for rank, process in world.ranks.items()
        if process.counters.forwards
    }
    if len(skips_by_rank) < 2 or not any(skips_by_rank.values()):
        return {}
    fewest = min(map(len, skips_by_rank.values()))
    everywhere = set.intersection(*map(_pass_numbers, skips_by_rank.values()))
    return {
        rank: next((skip for skip in skips if skip.counters.forwards not in everywhere), skips[0])
        for rank, skips in skips_by_rank.items()
        if len(skips) > fewest
    }


def sure_skippers(world: World, snapshot: Snapshot) -> dict[int, Skip]:
    """Return those of `skippers` whose skip is sure."""
    return {rank: skip for rank, skip in skippers(world, snapshot).items() if is_sure(skip)}


def _pass_numbers(skips: list[Skip]) -> set[int]:
    return {skip.counters.forwards for skip in skips}


def _went_past(peer: Process, skip: Skip) -> bool:
    number = skip.counters.forwards
    return peer.counters.forwards > number + 1 and number not in _pass_numbers(peer.skips)


def _all_skips(process: Process, snapshot: Snapshot) -> list[Skip]:
    """Return a rank's reported skips, and its latest forward pass if that is left behind too."""
    sample = snapshot.samples.get(process.pid)
    latest = process.farewell and process.farewell.open_forward
    stack: Stack = ()
    if sample and sample.threads and (latest := sample.open_forward):
        stack = training_threads.stack_of(sample)
    if latest and (latest.is_abandoned or _has_looped(latest.stack, stack)):
        return [*process.skips, latest]
    return process.skips


def _has_looped(forward: Stack, now: Stack) -> bool:
    """Return whether the code is at or above a forward pass's line again, in a later iteration."""
    callers = call_stacks.callers(forward)
    for then, frame in zip(reversed(callers), reversed(now), strict=False):
        if then != frame:
            is_same_function = (then.file, then.function) == (frame.file, frame.function)
            return is_same_function and frame.line < then.line
    return len(now) > len(callers)
