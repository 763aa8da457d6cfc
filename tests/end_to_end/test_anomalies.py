"""Jobs that train on with a fault are warned of and never stopped. Those that only look so are healthy."""

import corruption
import pytest
from harness import ROOT, marked_lines, wait_for
from nodes import Nodes

SCRIPT = ROOT / "tests/jobs/anomalies.py"
LINGER = {"LINGER": "1"}
LOOKALIKES = ("skipped_nan_batches", "masks", "branches", "exchange", "local_sgd", "ignored_parameter")
LOOKALIKES += ("uneven_accumulation",)
# The stand-in lacks kernels for these.
CPU_LOOKALIKES = ("overflow_steps", "post_local_sgd", "sharded_optimizer", "joined")


def job(lab, *names):
    return [lab.interpreter, SCRIPT, "cuda" if hasattr(lab, "build") else "cpu", *names]


def run_until_warned(lab, names, *warnings):
    run = lab.start(job(lab, *names), env=LINGER)
    for warning in warnings:
        run.wait_for_stderr(warning)
    (lab.folder / "seen").touch()
    return run.finish()


def lines_of(name):
    return marked_lines(SCRIPT, f"# <- {name}")


def swap_warning():
    (_, odd), (_, usual) = lines_of("swapped")
    return f"the all_reduce of rank 1 at anomalies.py:{odd} met that of rank 0 at anomalies.py:{usual}"


DRIFT_WARNING = "on rank 1 differed from rank 0's after step 5, and was equal after step 4"
NAN_WARNING = "The weights are NaN on ranks 0-1: the loss of rank 1 was first not finite in step 5"


def assert_nan_is_named(run):
    assert (run.status, run.report["step"], run.report["stopped_by"]) == (0, 5, None)
    run.assert_verdict("nonfinite-loss", {1})
    assert run.lines[:1] == lines_of("nan_batch")


def assert_swap_is_named(run):
    assert (run.status, run.lines) == (0, lines_of("swapped"))
    run.assert_verdict("collective-mismatch", {1})


def test_nan_weights_are_warned_of_with_their_first_step_and_rank(lab):
    assert_nan_is_named(run_until_warned(lab, ["nan_batch"], NAN_WARNING))


@pytest.mark.drills
def test_swapped_collectives_and_drifted_replicas_are_warned_of_and_stay_in_the_verdict(lab):
    run = run_until_warned(lab, ["swapped", "lone_skipped_update"], swap_warning(), "replicas have drifted")

    assert_swap_is_named(run)
    assert "replicas have drifted" in run.report["details"][-1]["text"]
    assert corruption.warnings_in(run.folder, run.stderr) == ["collectives out of step", "replicas that differ"]


@pytest.mark.drills
@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    ("name", "warning", "kind"),
    [("late_nan", "The weights are NaN", "NaN"), ("late_drift", "replicas have drifted", "replicas that differ")],
)
def test_a_fault_is_found_once_the_checks_only_sample(lab, name, warning, kind):
    run = run_until_warned(lab, [name], warning)

    assert (run.status, corruption.warnings_in(run.folder, run.stderr)) == (0, [kind])


@pytest.mark.drills
def test_what_only_looks_like_a_fault_is_healthy(lab):
    lab.run(job(lab, *LOOKALIKES, *CPU_LOOKALIKES)).assert_healthy()


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_job_that_ended_with_nan_is_not_restarted(lab):
    run = lab.run(job(lab, "nan_shards"), "--restarts", "1")

    assert (run.status, run.report["attempts"]) == (0, 1)
    run.assert_verdict("nonfinite-loss", {1})


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_collapsed_loss_scale_is_named(lab):
    run = lab.run(job(lab, "collapsing_scale"))

    assert (run.status, run.report["cause"], run.ranks) == (0, "nonfinite-loss", set())
    assert "scale has collapsed on ranks 0-1: the gradients began to overflow in step 5" in run.report["summary"]


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_job_that_rolls_back_from_nan_ends_healthy(lab):
    run = run_until_warned(lab, ["rolled_back"], "The weights are NaN")

    assert (run.status, run.report["cause"]) == (0, "none")


@pytest.mark.drills
@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("learning_rate_search", "none"),
        ("sweep", "none"),
        ("late_rollback", "none"),
        ("nan_beside_a_sound_model", "nonfinite-loss"),
    ],
)
def test_the_verdict_goes_by_the_weights_that_were_trained_last(lab, name, cause):
    run = lab.run(job(lab, name))

    assert (run.status, run.report["cause"]) == (0, cause)


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_one_missed_collective_shifts_all_later_ones(lab):
    run = lab.run(job(lab, "shifted"))

    assert (run.status, run.report["cause"]) == (0, "collective-mismatch")
    assert set(run.lines) == set(lines_of("shifted"))


@pytest.mark.drills
@pytest.mark.not_in_ci
@pytest.mark.parametrize("name", ["lone_skipped_update", "bypassed"])
def test_a_job_whose_replicas_differ_is_not_called_healthy(lab, name):
    run = lab.run(job(lab, name))

    assert (run.status, run.report["cause"], run.report["certainty"]) == (0, "none", "unknown")
    assert "was equal after step 4" in run.report["summary"]
    assert "replicas have drifted apart" in run.stderr


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_each_check_can_be_switched_off(lab):
    names = "swapped", "lone_skipped_update", "nan_batch"

    lab.run(job(lab, *names), "--probe-off", "nonfinite,pairing,replicas").assert_healthy()


@pytest.mark.drills
def test_ranks_on_two_nodes_are_compared_by_one_of_them(lab):
    nodes = Nodes(lab, job(lab, "swapped", "lone_skipped_update"), env=[LINGER, LINGER])
    wait_for(lambda: all(text in nodes.runs[0].stderr for text in (swap_warning(), "drifted")), "the warnings")
    (lab.folder / "seen").touch()
    nodes.finish()

    assert nodes.statuses == [0, 0]
    assert nodes.verdict == ("collective-mismatch", [(1, nodes.host(1))])
    assert "left running" not in nodes.runs[1].stderr


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_the_first_rank_with_nan_is_found_across_nodes(lab):
    nodes = Nodes(lab, job(lab, "nan_batch"), env=[LINGER, LINGER])
    nodes.runs[0].wait_for_stderr(NAN_WARNING)
    (lab.folder / "seen").touch()
    nodes.finish()

    assert nodes.statuses == [0, 0]
    assert nodes.verdict == ("nonfinite-loss", [(1, nodes.host(1))])


def test_nan_is_seen_on_a_gpu(nccl_lab):
    assert_nan_is_named(run_until_warned(nccl_lab, ["nan_batch"], NAN_WARNING))


@pytest.mark.not_in_ci
def test_swapped_collectives_and_drifted_replicas_are_seen_on_nccl(nccl_lab):
    assert_swap_is_named(run_until_warned(nccl_lab, ["swapped", "bypassed"], swap_warning(), DRIFT_WARNING))


def test_sizes_that_differ_and_do_not_hang_are_seen_on_nccl(nccl_lab):
    run = run_until_warned(nccl_lab, ["resized"], "had 28 bytes on rank 1 and 32 on rank 0")

    assert (run.status, run.lines) == (0, lines_of("resized"))
    run.assert_verdict("collective-mismatch", set())  # of two ranks, neither is the odd one


def test_a_maximum_that_meets_a_sum_is_seen(lab):
    assert_other_reduction_is_seen(lab)


@pytest.mark.not_in_ci
def test_a_maximum_that_meets_a_sum_is_seen_on_nccl(nccl_lab):
    assert_other_reduction_is_seen(nccl_lab)


@pytest.mark.drills
def test_a_message_from_cpp_that_shifts_the_numbers_of_gloo_makes_no_reductions_differ(lab):
    command = lab.python("""
        import torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", store=dist.FileStore("store", 3), rank=rank, world_size=3)
            ops, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
            if rank < 2:
                ops.wait_tensor((ops.irecv if rank else ops.isend)(torch.ones(1), 1 - rank, 0, group))
            for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.SUM) * 6:
                dist.all_reduce(torch.ones(1), op)
            dist.destroy_process_group()
        torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
    """)

    lab.run(command).assert_healthy()


def assert_other_reduction_is_seen(lab):
    run = run_until_warned(lab, ["other_reduction"], "had MAX on rank 1 and SUM on rank 0")

    assert (run.status, run.lines) == (0, lines_of("other_reduction"))
    run.assert_verdict("collective-mismatch", set())


@pytest.mark.not_in_ci
def test_what_only_looks_like_a_fault_is_healthy_on_nccl(nccl_lab):
    nccl_lab.run(job(nccl_lab, *LOOKALIKES)).assert_healthy()


@pytest.mark.not_in_ci
def test_nan_is_seen_in_a_job_whose_steps_are_replays_of_a_graph(nccl_lab):
    run = nccl_lab.run(job(nccl_lab, "nan_in_a_graph"))

    assert (run.status, run.report["cause"], run.report["step"]) == (0, "nonfinite-loss", 5)


def assert_checks_change_nothing(lab, device):
    command = [lab.interpreter, ROOT / "tests/jobs/unchanged_by_checks.py", device]

    run, plain = lab.start(command), lab.plain(command)

    assert plain.returncode == 0, plain.stderr.decode()
    run.finish().assert_healthy()
    assert run.stdout.decode() == plain.stdout.decode()
    assert b"False" not in run.stdout


@pytest.mark.drills
def test_the_checks_change_nothing_in_a_job(lab):
    assert_checks_change_nothing(lab, "cpu")


def test_the_checks_never_wait_for_a_gpu_and_leave_a_capture_alone(nccl_lab):
    assert_checks_change_nothing(nccl_lab, "cuda")
