"""Explains a job that ended by itself after a failure."""

from trainmedic.diagnose import absentees, causes, code, failures, hangs, mismatch, skips, words
from trainmedic.diagnose.failures import Failure
from trainmedic.diagnose.finding import Case, Finding, Row, telling_frames
from trainmedic.diagnose.roster import World, ended
from trainmedic.diagnose.waits import Board
from trainmedic.evidence import Process, Snapshot


def explain(case: Case, found: list[Failure]) -> Finding | None:
    failure = failures.first(found)
    if failure is None:
        return None
    owner = case.roster.owner(failure.process)
    world = next((world for world in case.roster.worlds if owner in world.ranks.values()), None)
    if world and failure.is_secondary:
        return _behind_symptom(case, world, failure, found) or _unexplained(case, failure, found)
    if world and failure.error and code.distributed_call(failure.error.stack):  # it may have unpacked a peer's tensor
        return _mismatch(case, world, failure) or causes.explain(case, failure, found)
    return causes.explain(case, failure, found)


def _behind_symptom(case: Case, world: World, symptom: Failure, found: list[Failure]) -> Finding | None:
    if finding := _mismatch(case, world, symptom):
        return finding
    stall = _stall_before(case, world, symptom)
    if stall and any(one.symptom_of == "timeout" for one in found):
        stall.rows.append(Row("Then", "the job's own timeout ended it"))
        return stall
    board = Board(world, case.evidence.at_failure or Snapshot(symptom.time, {}))
    if skipped := skips.sure_skippers(world, board.snapshot):
        return mismatch.explain_skips(board, skipped)
    return _early_leavers(case, world, symptom, found) or stall


def _mismatch(case: Case, world: World, failure: Failure) -> Finding | None:
    snapshot = case.evidence.at_failure
    if snapshot is None or abs(snapshot.time - failure.time) > failures.SOON_S:
        return None
    board = Board(world, snapshot)
    if not (versions := mismatch.parting(board)):
        return None
    finding = hangs.look_behind_cleanup(case, board, mismatch.explain_parting(board, versions, "proven"))
    how = "aborted" if failure.kind == "crash" else "failed"
    finding.rows.append(Row("Then", f"{case.roster.name(failure.process)} {how} on the mismatch"))
    return finding


def _stall_before(case: Case, world: World, symptom: Failure) -> Finding | None:
    """What was seen while the job waited, if that wait lasted until the failure."""
    stalls = case.evidence.stall, case.evidence.before_failure
    snapshots = next(filter(None, ([one for one in stall if one.time <= symptom.time] for stall in stalls)), [])
    if not snapshots or snapshots[-1].time < world.started:
        return None
    sample = snapshots[-1].samples.get(symptom.process.pid)
    if sample is None or (sample.counters and symptom.process.counters.is_past(sample.counters)):
        return None
    board = Board(world, snapshots[-1])
    waited = any(seat.wait and seat.process is symptom.process for seat in board.seats.values())
    return hangs.explain(case, snapshots).finding if waited else None


def _left_at(process: Process) -> float:
    return min(process.farewell.time if process.farewell else ended(process), ended(process))


def _latest(leaver: Process, symptom: Failure) -> float:
    """How late a rank may seem to have left and still be the cause: endings are seen late, and nodes' clocks differ."""
    return symptom.time + (0 if leaver.farewell and leaver.node == symptom.process.node else failures.LAG_S)


def _early_leavers(case: Case, world: World, symptom: Failure, found: list[Failure]) -> Finding | None:
    victims = {failure.process.pid: failure for failure in found}
    leavers = {
        rank: process
        for rank, process in world.ranks.items()
        if process.pid not in victims and _left_at(process) <= _latest(process, symptom)
    }
    leavers = {rank: one for rank, one in leavers.items() if one.farewell or (one.ending and not one.ending.status)}
    if not leavers:
        return None
    for process in leavers.values():
        until = symptom.time + (0 if process.node == symptom.process.node else failures.LAG_S)
        if failure := failures.failure_of(case, process, until, has_quit=True):
            return causes.explain(case, failure, found)
    owing = {rank: process for rank, process in leavers.items() if _is_behind(process, symptom.process)}
    going_on = {rank: victims[process.pid] for rank, process in world.ranks.items() if process.pid in victims}
    if len(owing) > len(going_on):
        stacks = [one.error.stack for one in going_on.values() if one.error]
        return mismatch.explain_overrun(world, set(going_on), set(owing), stacks)
    leavers = owing or leavers
    stacks = [absentees.last_stack(process) for process in leavers.values()]
    steps = max(process.counters.steps for process in leavers.values())
    who = words.ranks(leavers)
    text = f"left{f' after {steps} steps' if steps else ''}, with no error"
    return Finding(
        "rank-exited-early",
        "proven" if owing else "likely",
        f"{who} finished while the others still needed {'it' if len(leavers) == 1 else 'them'}",
        culprits=list(leavers.values()),
        frames=telling_frames([*stacks, symptom.error.stack if symptom.error else ()]),
        rows=[Row(who, text, code.own_frame(stacks[0])), *causes.victim_rows(case, found)],
        advice=[absentees.ADVICE["rank-exited-early"]],
    )


def _is_behind(leaver: Process, victim: Process) -> bool:
    """Whether it had issued fewer collectives than the victim in a group of both."""
    theirs, ours = (one.farewell.groups or () if one.farewell else () for one in (leaver, victim))
    return any(
        (one.name, one.members) == (other.name, other.members) and sum(one.issued.values()) < sum(other.issued.values())
        for one in theirs
        for other in ours
    )


def _unexplained(case: Case, symptom: Failure, found: list[Failure]) -> Finding:
    """Those who saw the symptom are victims, so nobody is named."""
    finding = causes.explain(case, symptom, [one for one in found if one.signature == symptom.signature])
    finding.culprits, finding.native = [], None
    finding.certainty = "unknown" if finding.cause == "unknown" else "likely"
    finding.rows = [row for row in finding.rows if row.text not in (causes.LOST_CONTACT, causes.TIMED_OUT)]
    return finding
