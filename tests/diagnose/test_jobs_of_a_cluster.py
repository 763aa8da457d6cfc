"""Telling apart the jobs on a cluster that serves many."""

import shlex

import pytest

from trainmedic import launchers
from trainmedic.cluster import placement
from trainmedic.diagnose import served_jobs
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Evidence, Membership, Process, Sample, Snapshot
from trainmedic.evidence.anomalies import Drift
from trainmedic.supervise.coverage import describe_misplacement


@pytest.mark.parametrize(
    ("command", "serves_jobs"),
    [
        ("ray start --head --block", True),
        ("/venv/bin/ray start --block --address=head:6379", True),
        ("bash -c 'ulimit -n 65536; ray start --head --block --num-cpus=8'", True),
        ("bash -c 'ray start --head --block & python train.py'", False),
        ("ray start --head", False),
        ("xray start --block", False),
        ("python train.py --block", False),
    ],
)
def test_which_commands_serve_jobs(command, serves_jobs):
    assert launchers.serves_jobs(shlex.split(command)) == serves_jobs


def test_a_head_and_workers_from_another_slurm_step_meet():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "0"}
    command = ["ray", "start", "--block"]

    assert placement.find(step, command, 4) == placement.find({}, command, 4)


@pytest.mark.parametrize(
    ("command", "advice"),
    [("ray job submit -- python train.py", "out of sight"), ("ray start --head", "Add --block")],
)
def test_a_ray_command_that_hides_the_ranks_gets_advice(command, advice):
    assert advice in describe_misplacement(command.split())


def cluster(*addresses):
    """Each job has two ranks, and last moved at the time of its number."""
    processes = {1: Process(1, 0, 0.0)}
    for job, address in enumerate(addresses, 1):
        for rank in range(2):
            membership = Membership("joined", address, rank, 2, 0.5)
            pid = 10 * job + rank
            processes[pid] = Process(pid, 1, 0.1, membership=membership, progressed=float(job))
    return Evidence(root=1, processes=processes)


def test_a_job_is_judged_on_snapshots_of_all_its_ranks_since_it_last_moved():
    evidence = cluster("1", "2", "3", "4")
    samples = dict.fromkeys([10, 11, 20, 30, 31], Sample("S"))
    evidence.stall = [Snapshot(2.5, samples, stalled_s=9), Snapshot(5.0, samples, stalled_s=9)]
    rank_map = RankMap(evidence)

    parts = {job.world.address: served_jobs.evidence_of(job, evidence, rank_map) for job in served_jobs.find(rank_map)}

    stalls = {address: [snapshot.stalled_s for snapshot in part.stall] for address, part in parts.items()}
    assert stalls == {"1": [1.5, 4.0], "2": [], "3": [2.0], "4": []}
    assert (set(parts["1"].processes), set(parts["1"].stall[-1].samples)) == ({1, 10, 11}, {10, 11})


def test_one_jobs_drift_stays_out_of_the_verdict_on_another():
    evidence = cluster("1", "2")
    evidence.drift = Drift(evidence.processes[20].membership.world, (1,), 0, "weight", 5, 4)
    rank_map = RankMap(evidence)

    parts = {job.world.address: served_jobs.evidence_of(job, evidence, rank_map) for job in served_jobs.find(rank_map)}

    assert (parts["1"].drift, parts["2"].drift) == (None, evidence.drift)


@pytest.mark.parametrize(
    "traits", [{"uses_ray": True}, {"membership": Membership("joined", "2", 0, 2, 0.5)}], ids=["controller", "rank"]
)
def test_another_worker_of_the_node_is_not_taken_for_a_rank_that_is_elsewhere(traits):
    rank = Process(11, 1, 0.2, torch="2.13", membership=Membership("joined", "1", 1, 2, 0.5))
    processes = {1: Process(1, 0, 0.0), 10: Process(10, 1, 0.1, torch="2.13", **traits), 11: rank}

    worlds = RankMap(Evidence(root=1, processes=processes)).worlds

    assert [world.ranks for world in worlds if world.address == "1"] == [{1: rank}]


def test_jobs_whose_ranks_may_be_mixed_up_are_not_judged():
    jobs = served_jobs.find(RankMap(cluster("1", "1", "2")))

    assert [job.world.address for job in jobs] == ["2"]
