"""Real NCCL jobs beyond the drills: each way into a deadlock, the healthy jobs that look like one, and the watchdog."""

import sys

import pytest
from cuda_builds import gpu_count
from harness import ROOT, marked_lines, rigged
from sampling import sample

SCRIPT = ROOT / "tests/jobs/nccl_scenarios.py"
DEADLOCKS = (
    "groups_behind_item",
    "groups_behind_float",
    "groups_awaited",
    "groups_in_synchronize",
    "groups_on_a_side_stream",
    "metric_against_gradients",
    "gloo_barrier_against_gradients",
    "ring_of_receives",
    "receives_before_sends",
    "batches_of_receives",
    "gather_of_another_size",
    "mismatch_behind_a_first_launch",
    "mismatch_behind_a_full_queue",
    "mismatch_after_entries_that_never_end",
    "barrier_in_a_mixed_group",
    "cpu_against_gpu_in_a_mixed_group",
    "mismatch_after_a_graph",
    "lone_gloo_group",
    "lone_eager_group",
    "groups_beside_a_heartbeat",
)
HEALTHY = ("lookalikes", "shifted_numbers", "graph_on_one_rank", "messages_posted_early", "second_gpu")
HEALTHY += ("reads_from_second_gpu", "capture_from_cpp")
QUICK_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
STALL_TIMEOUT = "12"


def start(lab, name, stall_timeout="off", **named):
    return lab.start([lab.interpreter, SCRIPT, name], "--stall-timeout", stall_timeout, **named)


def assert_named(run, name, cause, ranks=frozenset({1})):
    run.assert_verdict(cause, ranks)
    assert set(marked_lines(SCRIPT, f"# <- {name}")) & set(run.lines[:1])


@pytest.mark.parametrize("name", sample(DEADLOCKS, ["metric_against_gradients", "batches_of_receives"]))
def test_a_deadlock_is_proven(nccl_lab, name):
    run = start(nccl_lab, name).finish()

    assert_named(run, name, "collective-mismatch")
    assert (run.status, run.report["certainty"]) == (124, "proven")


@pytest.mark.not_in_ci
def test_receives_that_wait_for_each_other_from_the_start_name_both(nccl_lab):
    run = start(nccl_lab, "receives_from_the_start").finish()

    assert_named(run, "receives_from_the_start", "collective-mismatch", {0, 1})
    assert (run.status, run.report["certainty"]) == (124, "proven")


@pytest.mark.not_in_ci
def test_a_deadlock_is_proven_under_blocking_wait(nccl_lab):
    name = "mismatch_after_entries_that_never_end"

    assert_named(start(nccl_lab, name, env=BLOCKING_WAIT).finish(), name, "collective-mismatch")


@pytest.mark.not_in_ci
def test_a_stuck_rank_is_named_under_blocking_wait(nccl_lab):
    assert_named(start(nccl_lab, "stuck", STALL_TIMEOUT, env=BLOCKING_WAIT).finish(), "stuck", "rank-stuck")


@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sends_before_receives", "collective-mismatch"),
        ("groups_from_the_start", "collective-mismatch"),
        ("stuck_behind_unrecorded_waits", "rank-stuck"),
    ],
)
def test_a_hang_with_no_proof_still_names_its_rank_and_line(nccl_lab, name, cause):
    assert_named(start(nccl_lab, name, STALL_TIMEOUT).finish(), name, cause)


@pytest.mark.not_in_ci
def test_ranks_that_all_wait_for_their_gpus_are_not_named(nccl_lab):
    start(nccl_lab, "all_in_unrecorded_waits", STALL_TIMEOUT).finish().assert_verdict("unknown", set())


@pytest.mark.parametrize("name", sample(HEALTHY, ["lookalikes"]))
def test_a_healthy_job_is_left_alone(nccl_lab, name):
    if "second_gpu" in name and 0 < gpu_count(nccl_lab.interpreter) < 4:
        pytest.skip("needs four GPUs")

    start(nccl_lab, name).finish().assert_healthy()


@pytest.mark.not_in_ci
def test_sends_that_end_in_nccls_buffers_are_no_deadlock(nccl_lab):
    start(nccl_lab, "eager_sends").finish().assert_healthy()


def test_a_recorder_that_is_off_is_warned_of_and_no_rank_is_named(nccl_lab):
    run = start(nccl_lab, "stuck", STALL_TIMEOUT, env={"TORCH_FR_BUFFER_SIZE": "0"})

    run.wait_for_stderr("cannot see the collectives on NCCL")
    run.finish().assert_verdict("unknown", set())
    assert run.coverage == ["3 ranks, NCCL, steps seen, collectives not seen"]
    assert any("collectives on NCCL" in line for line in run.report["not_collected"])


@pytest.mark.not_in_ci
@pytest.mark.parametrize("name", ["stuck_until_the_watchdog", "evaluating_until_the_watchdog"])
@pytest.mark.parametrize("redirection", ["", "2>errors.txt"])
def test_the_watchdogs_abort_keeps_the_culprit(nccl_lab, name, redirection):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", nccl_lab.interpreter, SCRIPT, name]

    run = nccl_lab.run(command, env=QUICK_ABORT)

    assert_named(run, name, "rank-stuck")
    assert run.report["stopped_by"] is None


@pytest.mark.not_in_ci
def test_a_sticky_error_keeps_its_line(nccl_lab):
    run = start(nccl_lab, "sticky_error", env=QUICK_ABORT).finish()

    assert_named(run, "sticky_error", "cuda-device-assert")
    assert "SIGABRT" not in run.report["summary"]


@pytest.mark.not_in_ci
def test_the_survivors_of_a_shrunk_group_are_still_watched(nccl_lab):
    run = start(nccl_lab, "mismatch_after_a_shrink", STALL_TIMEOUT).finish()

    if any("collectives on NCCL" in line for line in run.report["not_collected"]):  # the hook leaves that group out
        run.assert_verdict("unknown", set())
    else:
        assert (run.report["cause"], run.report["certainty"]) == ("collective-mismatch", "proven")
        assert run.ranks <= {1}


@pytest.mark.not_in_ci
def test_gloos_tagged_and_open_receives_lose_no_proof(nccl_lab):
    source = """
        def main(rank):
            group = dist.new_group()
            dist.recv(torch.ones(1), group=group) if rank else dist.send(torch.ones(1), 1, group)
            dist.recv(torch.ones(1), 1 - rank, tag=7)  # <- fault
    """

    run = nccl_lab.run(rigged(nccl_lab, source), "--stall-timeout", "off")

    run.assert_verdict("collective-mismatch", {0, 1}, nccl_lab.folder / "job.py")
    assert (run.report["certainty"], run.report["not_collected"]) == ("proven", [])


@pytest.mark.not_in_ci
def test_a_recorder_that_is_full_of_messages_is_not_taken_for_unreadable(nccl_lab):
    source = """
        def main(rank):
            dist.barrier()
            dist.barrier()
            for _ in range(2100):
                (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
            time.sleep(3)
    """

    nccl_lab.run(rigged(nccl_lab, source)).assert_healthy()


@pytest.mark.not_in_ci
def test_a_wait_is_stopped_once_its_own_timeout_has_failed_to_end_it(nccl_lab):
    source = """
        from gpus import choose_gpu
        def main(rank):
            choose_gpu(rank, 2)
            group = dist.new_group(backend="nccl", timeout=datetime.timedelta(seconds=3))
            for step in range(3):
                if (rank, step) == (1, 2):
                    time.sleep(6000)  # <- fault
                total = torch.ones(1, device="cuda")
                dist.all_reduce(total, group=group)
                total.item()
    """
    hurried = "import sys; from trainmedic import commands; from trainmedic.supervise import policy"
    hurried += "; policy.OVERDUE_S = 3.0; sys.exit(commands.main())"
    command, env = rigged(nccl_lab, source), {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}

    run = nccl_lab.run(command, env=env, prefix=(sys.executable, "-c", hurried))

    run.assert_verdict("rank-stuck", {1}, command[1])
    assert run.status != 0
