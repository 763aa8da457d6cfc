"""Explains a job that makes no progress, whether or not it is proven that it never will."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Final

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.facts import AllPresent, Hint, Outcome, RankActivities
from trainmedic.diagnose.failures import first_failure, process_failure
from trainmedic.diagnose.finding import Case, Finding, telling_frames
from trainmedic.diagnose.hangs import divergence, late_entries, mismatch, parents, stuck_ranks
from trainmedic.diagnose.hangs.proof import Proof, prove
from trainmedic.diagnose.hangs.rank_state import (
    OnGpu,
    RankState,
    SampleAnalysis,
    processes_of,
    ranks_of,
    uses_nccl,
)
from trainmedic.diagnose.hangs.wait_graph import Ranks, WaitGraph, in_cycles
from trainmedic.diagnose.rank_map import RankMap, World, last_progress
from trainmedic.evidence import Certainty, Process, Snapshot


@dataclass
class Hang:
    """The finding on a stall, and what the decision to end the job depends on."""

    finding: Finding
    proof: Proof | None = None
    is_waited_on: bool = False  # some rank verifiably waits
    # The processes that the job waits for. Empty if some of them cannot be seen from here.
    awaited: list[Process] = field(default_factory=list)
    world: World | None = None
    timeouts_s: dict[Hashable, float] = field(default_factory=dict)  # by a rank's wait


def explain(case: Case, snapshots: list[Snapshot]) -> Hang:
    """Explain a stall from its last one or two snapshots. A proof takes two."""
    latest = snapshots[-1]
    live_worlds = [world for world in case.rank_map.worlds if world.ended > latest.time]
    if not live_worlds:
        return _explain_without_ranks(case, snapshots)
    stalled_worlds = [world for world in live_worlds if world.pids.intersection(latest.standing)]
    hangs = (_explain_world(case, world, snapshots) for world in stalled_worlds or live_worlds)
    return max(hangs, key=_seriousness)


def _seriousness(hang: Hang) -> tuple[bool, bool, float]:
    """Rank a proof first, then a verified wait, then the longest time without progress."""
    assert hang.world
    return hang.proof is not None, hang.is_waited_on, -last_progress(hang.world.ranks.values())


def _explain_without_ranks(case: Case, snapshots: list[Snapshot]) -> Hang:
    """Explain the stall of a job with no live ranks, by treating its main processes as such."""
    rank_map = case.rank_map
    live = snapshots[-1].samples
    mains = [main for main in rank_map.mains if main.pid in live]
    if not mains:  # the training is over, and what started it is still there
        mains = _innermost(rank_map, live)
    world = World(ranks=dict(enumerate(mains)))
    graphs = [WaitGraph(world, snapshot) for snapshot in snapshots]
    proof = prove(rank_map, graphs)
    if not proof:
        mains = parents.look_below(rank_map, mains, snapshots[-1])
        graphs = [WaitGraph(World(ranks=dict(enumerate(mains))), taken) for taken in snapshots]
    states = list(graphs[-1].states.values())
    finding = stuck_ranks.explain(case, graphs, states, "proven" if proof else "likely")
    return Hang(finding, proof, awaited=mains)


def _innermost(rank_map: RankMap, pids: Collection[int]) -> list[Process]:
    """Return those of these processes from which no other of them descends."""
    return [
        process
        for process in filter(None, map(rank_map.processes.get, pids))
        if not any(descendant.pid in pids for descendant in rank_map.descendants(process))
    ]


def _explain_world(case: Case, world: World, snapshots: list[Snapshot]) -> Hang:
    analyses: dict[int, SampleAnalysis] = {}
    graphs = [WaitGraph(world, snapshot, analyses) for snapshot in snapshots]
    graph = graphs[-1]
    # The ranks of two jobs that name the same address may have been mixed up.
    is_ambiguous = sum(known.address == world.address for known in case.rank_map.worlds) > 1
    proof = None if is_ambiguous else prove(case.rank_map, graphs)
    return Hang(
        _explain_graphs(case, *_without_harmless_operations(case, graphs, proof)),
        proof,
        is_waited_on=any(map(_verifiably_waits, graph.waiting.values())),
        awaited=[] if graph.unseen else processes_of(graph.roots or graph.alive),
        world=world,
        timeouts_s=_timeouts_s(graph),
    )


def _without_harmless_operations(
    case: Case, graphs: list[WaitGraph], proof: Proof | None
) -> tuple[list[WaitGraph], Proof | None]:
    """Return graphs in which the ranks wait in what blocks them, with the proof on those."""
    if proof is None or not proof.harmless:
        return graphs, proof
    analyses: dict[int, SampleAnalysis] = {}
    corrected = [
        WaitGraph(graph.world, late_entries.finish(graph.snapshot, proof.harmless), analyses)
        for graph in graphs
    ]
    if corrected_proof := prove(case.rank_map, corrected):
        return corrected, corrected_proof
    return graphs, proof


def _explain_graphs(case: Case, graphs: list[WaitGraph], proof: Proof | None) -> Finding:
    finding = look_behind_cleanup(case, graphs[-1], _find_cause(case, graphs, proof))
    return divergence.look_back(graphs[-1], finding)


def _find_cause(case: Case, graphs: list[WaitGraph], proof: Proof | None) -> Finding:
    """Return the first explanation that fits, from the most specific to the least."""
    graph = graphs[-1]
    certainty: Certainty = "proven" if proof else "likely"
    if versions := mismatch.first_disagreement(graph):
        return mismatch.explain_disagreement(graph, versions, certainty)
    if proof and proof.lost:
        return _explain_lost_ranks(case, graphs, proof)
    if cycle := _find_cycle(graph, proof):
        return mismatch.explain_cycle(graph, cycle, certainty)
    if graph.roots or not graph.edges:
        return explain_absence(case, graphs, graph.roots or _suspects_without_waiters(graph))
    return _blame_nobody(graph)


def _explain_lost_ranks(case: Case, graphs: list[WaitGraph], proof: Proof) -> Finding:
    """Blame the ranks that are gone, unless more of them finished cleanly than are left waiting."""
    finished = sum(not (state.has_failed or state.process.raised) for state in proof.lost)
    if finished <= len(proof.doomed):
        return stuck_ranks.explain(case, graphs, proof.lost, "proven")
    return mismatch.explain_overrun(
        proof.graph.world,
        going_on=ranks_of(proof.doomed),
        finished=ranks_of(proof.lost),
        stacks=[state.telling_stack for state in proof.doomed],
    )


def _find_cycle(graph: WaitGraph, proof: Proof | None) -> set[int]:
    """Return the ranks that wait for each other, also through operations queued on a stream."""
    if proof:
        nobody: Ranks = frozenset()
        return in_cycles(
            {rank: sets | {graph.edges.get(rank, nobody)} for rank, sets in proof.queued.items()}
        )
    if graph.roots:  # without a proof, a rank that does not wait is the likelier cause
        return set()
    edges = {rank: frozenset({awaited}) for rank, awaited in graph.edges.items()}
    return in_cycles(edges) or in_cycles(
        {rank: sets | {graph.queued_behind(graph.states[rank])} for rank, sets in edges.items()}
    )


def _verifiably_waits(state: RankState) -> bool:
    """Return whether a waiting rank is in more than a backward pass, which may just be slow."""
    assert state.wait
    return bool(state.wait.operations) or not call_stacks.is_in_backward(state.wait.thread.stack)


def _timeouts_s(graph: WaitGraph) -> dict[Hashable, float]:
    """Return the longest timeout of each wait whose operations all have one."""
    timeouts_s: dict[Hashable, float] = {}
    for ranks in graph.alike.values():
        wait = graph.states[ranks[0]].leading_wait
        # NCCL's timeouts run whether or not a thread is blocked.
        if not (wait and (wait.blocked or wait.is_on_nccl)):
            continue
        if wait.operations and all(wait.timeouts_s):
            key = ranks[0], *(operation.identity for operation in wait.operations)
            timeouts_s[key] = max(wait.timeouts_s)
    return timeouts_s


def _suspects_without_waiters(graph: WaitGraph) -> list[RankState]:
    """Return the ranks that are frozen or have failed, else those not exiting, else all."""
    damaged = [state for state in graph.states.values() if state.is_frozen or state.has_failed]
    staying = [
        state
        for state in graph.alive
        if not (call_stacks.is_exiting(state.stack) or state.analysis.has_returned)
    ]
    return damaged or staying or graph.alive


def explain_absence(case: Case, graphs: list[WaitGraph], suspects: list[RankState]) -> Finding:
    """Explain ranks that are in no collective that can be seen. They may yet be in a hidden one."""
    graph = graphs[-1]
    # A rank that may only be waiting for its GPU is the less suspect.
    on_gpu = min((state.analysis.on_gpu for state in suspects), default=OnGpu.NO)
    suspects = [
        state
        for state in suspects
        if state.analysis.on_gpu is on_gpu or state.is_frozen or state.is_gone
    ]
    finding = stuck_ranks.explain(case, graphs, suspects, "likely")
    if finding.cause != "rank-stuck":
        return finding
    if _has_unread_collectives(graph):
        return _unreadable(graph)
    if _may_all_be_victims(on_gpu, len(suspects), len(graph.states)):
        ranks = [state.rank for state in suspects]
        summary = Outcome("waiting-on-gpu", ranks=ranks, peers=graph.states)
        return _undecided(graph, summary, Hint("gpu-wait"))
    if on_gpu is OnGpu.YES:
        finding.advice = [Hint("gpu-wait")]
    return finding


def _may_all_be_victims(on_gpu: OnGpu, suspects: int, ranks: int) -> bool:
    """Return whether so many ranks seem to wait for their GPUs that they may wait for a peer."""
    if ranks < 2 or on_gpu is OnGpu.NO:
        return False
    return 2 * suspects >= ranks if on_gpu is OnGpu.YES else suspects == ranks


def _has_unread_collectives(graph: WaitGraph) -> bool:
    return any(analysis.has_unread for analysis in graph.alike)


def _unreadable(graph: WaitGraph) -> Finding:
    summary = Outcome("collectives-unreadable", ranks=graph.states)
    return _undecided(graph, summary, Hint("unreadable-collectives"))


def _undecided(graph: WaitGraph, summary: Outcome, hint: Hint) -> Finding:
    return Finding("unknown", "unknown", summary, rows=[RankActivities(graph)], advice=[hint])


def _blame_nobody(graph: WaitGraph) -> Finding:
    """Explain ranks that all wait, for each other's data or for ranks that cannot be seen."""
    waits = filter(None, (state.wait for state in graph.states.values()))
    are_joining = all(call_stacks.is_joining(wait.thread.stack) for wait in waits)
    is_starting = are_joining or all(map(_is_connecting, graph.alike))
    if not (is_starting or graph.unseen) and _has_unread_collectives(graph):
        return _unreadable(graph)

    on_nccl = any(uses_nccl(state.groups.values()) for state in graph.states.values())
    all_present = AllPresent(is_starting, on_nccl)
    finding = Finding(
        "rendezvous-failed" if is_starting else "collective-timeout",
        "likely",
        all_present,
        frames=telling_frames(state.telling_stack for state in graph.states.values()),
        rows=[RankActivities(graph)],
        advice=[all_present],
        unseen=graph.unseen,
    )
    if graph.unseen:
        where: Final = "peers-not-on-nodes" if graph.snapshot.times else "peers-not-on-host"
        finding.summary = Outcome(where, ranks=graph.states, peers=graph.unseen)
        finding.advice = [Hint("unseen-ranks")]
    return finding


def _is_connecting(analysis: SampleAnalysis) -> bool:
    """Return whether a rank is in its very first NCCL call, which makes the communicator."""
    issued = sum(group.issued.get("nccl", 0) for group in analysis.groups.values())
    return (
        issued == 1
        and len(analysis.unfinished) == len(analysis.operations)
        and not analysis.has_unread
        and bool(call_stacks.distributed_call(analysis.stack))
    )


def look_behind_cleanup(case: Case, graph: WaitGraph, finding: Finding) -> Finding:
    """Replace a mismatch by the exception that its culprit is unwinding, if there is one.

    A rank that is out of step in `finally: barrier()` failed of the exception.
    """
    if finding.cause != "collective-mismatch":
        return finding
    culprit_pids = {process.pid for process in finding.culprits}
    for state in graph.states.values():
        error = state.analysis.trainer and state.analysis.trainer.handling
        is_suspect = not culprit_pids or state.process.pid in culprit_pids
        if is_suspect and error and error.name not in first_failure.CONTROL_FLOW:
            failure = first_failure.failure_from_error(case, state.process, error)
            deeper = process_failure.explain(case, failure)
            deeper.rows.append(RankActivities(graph, [state.rank]))
            return deeper
    return finding
