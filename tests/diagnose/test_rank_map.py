import pytest
from harness import rigged
from scenes import c10d

from trainmedic import launchers
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.hangs import stalls
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Ending, Evidence, Membership, Process, Sample, Snapshot, Thread
from trainmedic.storage.run_folder import RunFolder


def test_a_service_that_started_in_the_same_clock_tick_as_its_script_is_no_rank():
    task = {"SLURM_PROCID": "0"}
    script = Process(10, 9, 1.000002, ("sh",), environment=task, ending=Ending(2.0, 0))
    service = Process(11, 9, 1.000001, ("python",), environment=task, python="3.11")

    assert RankMap(Evidence(root=10, processes={10: script, 11: service})).mains == [script]


def python(pid, parent, started, joined_as=None, data_worker=False, **environment):
    """It joins its group at time 5."""
    membership = None if joined_as is None else Membership("joined", "29500", joined_as, 2, 5.0)
    return Process(
        pid, parent, started, environment=environment, python="3.11", membership=membership, data_worker=data_worker
    )


def map_ranks(*processes):
    return RankMap(Evidence(root=10, processes={process.pid: process for process in processes}))


@pytest.mark.parametrize(
    "helper",
    [
        pytest.param(python(13, 12, 3.0, data_worker=True, LOCAL_RANK="0"), id="data worker"),
        pytest.param(python(13, 12, 3.0, RANK="1"), id="started before the rank joined"),
        pytest.param(python(13, 12, 6.0, LOCAL_RANK="0"), id="with the rank's number on its node"),
        pytest.param(python(13, 9, 6.0, RANK="1"), id="daemon"),
    ],
)
def test_the_helpers_of_a_rank_that_sets_its_own_variables_are_no_ranks(helper):
    ranks = [python(11, 10, 2.0, joined_as=0), python(12, 10, 2.0, joined_as=1)]

    rank_map = map_ranks(python(10, 9, 1.0), *ranks, helper)

    assert (rank_map.mains, rank_map.owner(helper)) == (ranks, ranks[1])


def test_a_rank_that_another_has_started_is_known_before_it_joins():
    ranks = [python(10, 9, 1.0, joined_as=0), python(11, 10, 2.0, LOCAL_RANK="1")]

    assert map_ranks(*ranks).mains == ranks


def test_real_data_workers_of_ranks_that_set_rank_themselves(lab):
    source = """
        def main(rank):
            os.environ["RANK"] = str(rank)
            join(rank, 2)
            for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
                meet("loading")
    """

    run = lab.run(rigged(lab, source, "launch(main, joined=False)"))

    run.assert_healthy()
    rank_map = RankMap(RunFolder(run.folder).read_evidence())
    workers = [process for process in rank_map.processes.values() if process.data_worker]
    assert [main.membership.rank for main in rank_map.mains] == [0, 1]
    assert {rank_map.owner(worker).pid for worker in workers} == {main.pid for main in rank_map.mains}


def test_a_rank_whose_script_has_gone_is_not_adopted_by_its_own_child():
    """Both started in one clock tick, and the child's time came out a little earlier."""
    script = Process(10, 9, 1.0, ("sh",), ending=Ending(1.1, 0))
    rank = Process(11, 9, 1.010002, ("sh",), environment={"RANK": "0"})
    child = Process(12, 11, 1.010001, ("sleep",), environment={"RANK": "0"})

    assert map_ranks(script, rank, child).mains == [rank]


@pytest.mark.parametrize("variable", launchers.RANK_VARIABLES)
@pytest.mark.parametrize("inherited", ["0", "1", "5"])
def test_a_failed_helper_that_has_inherited_a_rank_proves_nothing_of_a_slow_rendezvous(variable, inherited):
    """One task of a launcher spawns both ranks itself, and one of them is late."""
    script, early, late, helper = (
        python(pid, parent, 1.0, **{variable: inherited}) for pid, parent in [(10, 9), (11, 10), (12, 10), (13, 10)]
    )
    early.membership = Membership("joining", "29500", 0, 2, 5.0)
    early.torch = late.torch = helper.torch = "2.13"
    helper.ending = Ending(6.0, 1)
    samples = {
        script.pid: Sample("S", wchan="do_wait"),
        early.pid: Sample("S", threads=(Thread(c10d("init_process_group", 7), main=True),)),
        late.pid: Sample("R"),
    }
    evidence = Evidence(root=10, processes={process.pid: process for process in (script, early, late, helper)})

    assert stalls.explain(Case(evidence, ()), [Snapshot(20.0, samples), Snapshot(30.0, samples)]).proof is None
