"""In a large job, the groups that hold up nobody lose their names. That must change no verdict."""

import pytest
from msgspec.structs import replace
from simulation import ISSUED, PER_NODE, STAGES, Cluster

from trainmedic.cluster import node_reports
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.hangs import stalls
from trainmedic.diagnose.hangs.wait_graph import WaitGraph
from trainmedic.evidence import Group, Operation
from trainmedic.evidence.trail import Calls, GroupCalls, LeanPass, Stretch

NODES, RANK, GROUP = 8, 9, "n1"
PIPELINE, NEXT_STAGE = "p1", RANK + PER_NODE


class ChangedCluster(Cluster):
    """`change` gets each rank, its sample and its snapshot's number, and returns the sample to send."""

    def __init__(self, folder, change, layout, fault):
        super().__init__(folder, NODES if layout == "hybrid" else 2 * NODES, fault, layout)
        self.change = change

    def _evidence(self, node, uptime):
        evidence = super()._evidence(node, uptime)
        for number, snapshot in enumerate(evidence.stall):
            for pid, sample in snapshot.samples.items():
                snapshot.samples[pid] = self.change(evidence.processes[pid].joined_rank, sample, number)
        return evidence


@pytest.fixture
def judge(tmp_path, monkeypatch):
    def run(change, is_large=True, layout="hybrid", fault="mismatch", nodes=None):
        monkeypatch.setattr(node_reports, "LARGE_JOB_RANKS", 0 if is_large else 10**6)
        cluster = ChangedCluster(tmp_path / str(is_large), change, layout, fault)
        cluster.answer(nodes)
        return cluster.judge()

    return run


def recorded(sample, **changes):
    return replace(sample, collectives=replace(sample.collectives, **changes))


def with_last_of_group(sample, **changes):
    operations = list(sample.collectives.operations)
    operations[-3] = replace(operations[-3], **changes)
    assert operations[-3].group == GROUP
    return recorded(sample, operations=tuple(operations))


def with_count(sample, count):
    groups = (replace(group, issued={"nccl": count}) if group.name == GROUP else group for group in sample.groups)
    return recorded(sample, groups=tuple(groups))


def with_calls(rank, sample, total):
    calls = GroupCalls(f"n{rank // PER_NODE}", rank - rank % PER_NODE, total, (Stretch(0, total, (0,)),))
    return replace(sample, calls=Calls((), (("all_reduce", ()),), (calls,)))


def with_pipeline(sample, **changes):
    groups = (replace(group, **changes) if group.name == PIPELINE else group for group in sample.groups)
    return recorded(sample, groups=tuple(groups))


def with_open_receive(sample):
    posted = sample.groups[2].posted | {f"nccl recv {NEXT_STAGE} 0": ISSUED + 1}
    receive = Operation(PIPELINE, "nccl", "recv", ISSUED + 1, False, 1, NEXT_STAGE, awaited=True)
    operations = (*sample.collectives.operations[:-1], receive)
    return recorded(with_pipeline(sample, posted=posted), operations=operations)


def named_groups(evidence):
    samples = evidence.stall[-1].samples.values()
    return {group.name for sample in samples for group in sample.groups if group.members} - {"0"}


def seen_of(evidence, name):
    """By rank, all that the last snapshot holds of a group."""
    return {
        evidence.processes[pid].joined_rank: (
            group,
            [operation for operation in sample.collectives.operations if operation.group == name],
            [calls for calls in (sample.calls.groups if sample.calls else ()) if calls.group == name],
        )
        for pid, sample in evidence.stall[-1].samples.items()
        for group in sample.groups
        if group.name == name
    }


@pytest.mark.parametrize(("layout", "alike"), [("hybrid", 1), ("3d", 1), ("3d-messages", STAGES)])
def test_ranks_in_different_groups_share_their_samples(judge, layout, alike):
    _, whole = judge(lambda rank, sample, _: with_calls(rank, sample, 5), layout=layout)

    assert len(set(map(id, whole.stall[-1].samples.values()))) == alike + 1  # and the culprit's


@pytest.mark.parametrize(
    "change",
    [
        lambda sample: with_last_of_group(sample, done=False),
        lambda sample: with_last_of_group(sample, kind="all_gather"),
        lambda sample: with_last_of_group(sample, size=4),
        lambda sample: with_count(sample, ISSUED - 1),
        lambda sample: replace(sample, collectives=None),
        lambda sample: replace(sample, lean_passes=(LeanPass(sample.counters, GROUP, 0, ()),)),
        lambda sample: with_calls(RANK, sample, 6),
    ],
)
def test_a_group_keeps_its_name_if_one_member_differs(judge, change):
    def change_one(rank, sample, _):
        sample = with_calls(rank, sample, 5)
        return change(sample) if rank == RANK else sample

    report, whole = judge(change_one)

    plain_report, plain = judge(change_one, is_large=False)
    # A rank that could not be read leaves its other group in doubt too.
    assert named_groups(whole) == ({GROUP} if RANK in seen_of(whole, GROUP) else {GROUP, "l1"})
    assert seen_of(whole, GROUP) == seen_of(plain, GROUP)
    assert report == plain_report


@pytest.mark.parametrize("fault", ["mismatch", "stuck"])
@pytest.mark.parametrize(
    "change",
    [
        with_open_receive,
        lambda sample: with_pipeline(sample, posted=None),
        lambda sample: with_pipeline(sample, posted=sample.groups[2].posted | {f"nccl send {NEXT_STAGE} 0": 1}),
        lambda sample: with_pipeline(sample, posted=sample.groups[2].posted | {"nccl send 57 0": 1}),
        lambda sample: with_pipeline(sample, issued={"nccl": 1}),
    ],
)
def test_a_pipeline_gets_its_name_and_peers_back_if_one_stage_differs(judge, change, fault):
    def change_one(rank, sample, _):
        return change(sample) if rank == RANK else sample

    report, whole = judge(change_one, layout="3d-messages", fault=fault)

    plain_report, plain = judge(change_one, is_large=False, layout="3d-messages", fault=fault)
    assert named_groups(whole) == {PIPELINE}
    assert seen_of(whole, PIPELINE) == seen_of(plain, PIPELINE)
    assert report == plain_report


def test_the_groups_of_a_node_that_has_not_answered_keep_their_names(judge):
    _, whole = judge(lambda rank, sample, _: sample, nodes=range(NODES - 1))

    assert named_groups(whole) == {f"l{local}" for local in range(PER_NODE)}


def test_the_same_reports_can_be_merged_again(tmp_path, monkeypatch):
    monkeypatch.setattr(node_reports, "LARGE_JOB_RANKS", 0)
    cluster = Cluster(tmp_path, NODES, "mismatch", "hybrid")
    cluster.answer()
    state = cluster.read_reports()

    assert named_groups(state.merge({0: state.nodes[0]})) == {f"l{local}" for local in range(PER_NODE)}
    assert named_groups(state.merge(state.nodes)) == set()


def test_progress_in_a_group_without_a_name_still_refutes_a_proof(judge):
    _, whole = judge(lambda _, sample, number: with_count(sample, ISSUED + number))

    proof = stalls.explain(Case(whole, ()), whole.stall).proof
    assert named_groups(whole) == set()
    assert {state.rank // PER_NODE for state in proof.doomed} == set(range(NODES)) - {1}


def test_a_rank_is_still_known_to_have_made_the_group(judge):
    making = Operation(GROUP, "nccl", "new_group", 0, False, 0)

    def change(rank, sample, _):
        return sample if rank else recorded(sample, groups=(*sample.groups, Group(GROUP, (0, RANK, 20))))

    _, whole = judge(change)

    graph = WaitGraph(Case(whole, ()).rank_map.worlds[0], whole.stall[-1])
    assert graph.peers(graph.states[0], making).not_yet == {20}
