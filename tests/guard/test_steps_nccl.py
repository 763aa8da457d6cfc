"""`guard.steps` on NCCL, where the host runs ahead of a GPU whose stream may be blocked.

DDP waits for the GPU in its first ten steps, so most faults come later.
"""

import pytest
from rescuing import Job, ServedJob, Server, draw, guard_lines, resumed

pytestmark = pytest.mark.nccl
more = pytest.mark.not_in_ci


@pytest.fixture
def job(nccl_lab):
    server, count = Server(nccl_lab, "--gpu"), iter(range(100))

    def make(*faults, **plan):
        folder = nccl_lab.folder / f"job{next(count)}"
        folder.mkdir()
        return ServedJob(server, folder, faults, **{"real_kernels": not nccl_lab.uses_standin} | plan)

    return make


def last_begun(run, rank):
    return int((run.folder / f"steps.{rank}").read_text().split()[-1])


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=more)], ids=["ddp", "fsdp2"])
def test_a_host_that_is_steps_ahead_saves_the_step_that_its_gpu_has_finished(job, fsdp):
    run = job((12, 1, "outrun", "start"), steps=22, fsdp=fsdp).fail()

    assert last_begun(run, 0) >= 15
    assert resumed(run.finish().stderr) == [12]
    run.assert_exact()


@pytest.mark.parametrize("call", ["full queue", pytest.param("first launch", marks=more)])
def test_a_host_that_is_blocked_inside_cuda_saves_its_shards(job, call):
    run = job((12, 0, call, "start"), (12, 1, "idle", "start"), steps=15, fsdp=True).finish()

    assert resumed(run.stderr) == [12], guard_lines(run.stderr)
    run.assert_exact()


@more
def test_faults_of_all_kinds_while_every_host_is_ahead(job):
    drawn = draw(6, 0, ("kill", "segfault", "exception", "sigterm"))
    faults = [(30 * (number + 1), *fault[1:]) for number, fault in enumerate(drawn)]
    run = job(*faults, steps=200, slow_gpus=[0, 1]).finish()

    assert len(resumed(run.stderr)) == len(faults), guard_lines(run.stderr)
    run.assert_exact()


@more
def test_faults_of_all_kinds_while_the_hosts_wait_for_each_step(job):
    job(*draw(10, 1, ("kill", "segfault", "exception", "hang", "sigterm")), steps=42, waits=True).assert_rescued()


@more
def test_updates_that_an_abort_has_let_through_are_never_saved(job):
    run = job((12, 1, "idle", "start"), (15, 0, "abort", "start"), steps=22).finish()

    assert resumed(run.stderr) in ([], [12])
    assert resumed(run.stderr) or "after NCCL had failed" in guard_lines(run.stderr)
    run.assert_exact()


@more
def test_the_watchdogs_timeout_starts_a_rescue(job):
    run = job((12, 1, "sleep", "start"), steps=22, timeout_s=8).finish()

    assert resumed(run.stderr) == [12]
    run.assert_exact()


@more
def test_an_update_in_a_cuda_graph_ends_the_protection(job):
    run = job((3, 0, "capture", "backward"), (5, 1, "kill", "start"), waits=True, real_kernels=False).finish()

    assert "rank 0 will not be rescued after a fault: the step is captured" in guard_lines(run.stderr)
    assert resumed(run.stderr) == []


@more
def test_a_rank_whose_context_is_lost_gets_its_peers_weights(job):
    job((4, 1, "assert", "forward"), waits=True).assert_rescued()


@more
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp2"])
def test_a_deadlock_costs_one_step(nccl_lab, fsdp):
    faults = [(12, 1, "deadlock", "start"), (90, 0, "deadlock", "end")]  # beyond a full queue of launches
    job = Job(nccl_lab, faults, steps=96, gpu=True, fsdp=fsdp, real_kernels=not nccl_lab.uses_standin)

    job.assert_rescued(job.run("--stall-timeout=20"))


@more
def test_nothing_is_taken_from_a_faulty_gpu(nccl_lab):
    if not nccl_lab.uses_standin:
        pytest.skip("only the stand-in can be given an ECC error")
    job = Job(nccl_lab, [(4, 1, "ecc", "forward")], gpu=True, waits=True)

    run = job.run()

    assert "on rank 1, the GPU was faulty" in guard_lines(run.stderr)
    assert resumed(run.stderr) == []
    job.assert_exact()
