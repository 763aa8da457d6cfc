"""Jobs that train outside the main thread, as under Ray Train or an executor."""

import re

import installs
import pytest
from cuda_builds import gpu_count
from harness import ROOT, TRAINMEDIC, marked_lines, rigged, wait_for
from inspecting import Unwatched, inspect, lines, verdict
from sampling import sample

# How the main thread runs `work(rank)`, and what it does meanwhile.
HOSTS = {
    "joins": """
        def main(rank):
            thread = threading.Thread(target=work, args=[rank])
            thread.start()
            thread.join()
    """,
    "polls": """
        def main(rank):
            thread = threading.Thread(target=work, args=[rank])
            thread.start()
            while thread.is_alive():
                time.sleep(0.1)
    """,
    "ends": """
        def main(rank):
            threading.Thread(target=work, args=[rank]).start()
    """,
    "awaits": """
        import asyncio
        def main(rank):
            asyncio.run(asyncio.to_thread(work, rank))
    """,
}
WORK = """
        def work(rank):
            join(rank, 2)
            first, second = dist.new_group(), dist.new_group()
            model, optimizer = ddp()
            for step in range(8):
                if (rank, step) == (1, 4):
                    Path("fault").write_text(str(os.getpid()))
                    {fault}  # <- fault
                train(model, optimizer, 1)
                dist.all_reduce(torch.ones(1), group=first)
                dist.all_reduce(torch.ones(1), group=second)
            del model
            dist.destroy_process_group()
"""
BARRIER, CYCLE, BLOCK = "dist.barrier()", "dist.all_reduce(torch.ones(1), group=second)", "threading.Event().wait()"
LAUNCH = "mp.start_processes(main, (), 2, start_method='fork')"


def job(lab, host, fault):
    return rigged(lab, HOSTS[host] + WORK.format(fault=fault), LAUNCH)


def assert_named(lab, run, cause):
    run.assert_verdict(cause, {1})
    assert run.lines[:1] == marked_lines(lab.folder / "job.py")


@pytest.mark.drills
@pytest.mark.parametrize(
    ("host", "fault"),
    sample([("joins", CYCLE), ("ends", CYCLE), ("awaits", CYCLE), ("polls", BARRIER)], [("joins", CYCLE)]),
)
def test_a_deadlock_is_proven(lab, host, fault):
    run = lab.run(job(lab, host, fault), "--stall-timeout", "off")

    assert_named(lab, run, "collective-mismatch")
    assert (run.status, run.report["certainty"]) == (124, "proven")


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_cycle_beside_a_main_thread_that_polls_is_only_suspected(lab):
    run = lab.run(job(lab, "polls", CYCLE), "--stall-timeout", "10")

    assert_named(lab, run, "collective-mismatch")
    assert run.report["certainty"] == "likely"


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_blocked_rank_has_its_line_in_top_and_in_the_verdict(lab):
    run = lab.start(job(lab, "polls", BLOCK), "--stall-timeout", "12")
    ((_, line),) = marked_lines(lab.folder / "job.py")

    def top():
        return lab.plain([TRAINMEDIC, "top", run.folder], text=True).stdout

    lab.wait_for_files("fault")
    wait_for(lambda: re.search(rf"is blocked +job.py:{line} work", top()), "the line in top")
    assert_named(lab, run.finish(), "rank-stuck")


@pytest.mark.drills
def test_an_error_that_ends_the_training_thread_is_the_verdict_despite_status_0(lab):
    run = lab.run(job(lab, "polls", "raise ValueError('no transcript')"))

    assert_named(lab, run, "python-exception")
    assert run.report["job_exit_status"] == 0


HEALTHY = {
    "the-main-thread-breaks-the-cycle": """
        def work(rank):
            train(*ddp())
            dist.recv(torch.ones(1), 1 - rank)
            if rank == 1:
                dist.send(torch.ones(1), 0)
        def main(rank):
            thread = threading.Thread(target=work, args=[rank])
            thread.start()
            thread.join(8)
            if rank == 0:
                dist.send(torch.ones(1), 1)
            thread.join()
    """,
    "the-main-thread-starts-the-training-again": """
        def work(rank, model, optimizer, steps, fails):
            train(model, optimizer, steps)
            if fails:
                raise OSError
        def main(rank):
            parts = ddp()
            for steps, fails in [(6, False)] if rank == 0 else [(3, True), (3, False)]:
                thread = threading.Thread(target=work, args=[rank, *parts, steps, fails])
                thread.start()
                thread.join()
                time.sleep(6 * fails)
    """,
    "a-listener-has-the-ident-of-a-thread-that-trained": """
        def listen(group):
            with contextlib.suppress(RuntimeError):
                dist.recv(torch.ones(1), 1, group=group)
        def main(rank):
            group = dist.new_group()
            thread = threading.Thread(target=train, args=ddp())
            thread.start()
            thread.join()
            time.sleep(0.5)
            if rank == 0:
                threading.Thread(target=listen, args=[group], daemon=True).start()
            else:
                dist.destroy_process_group()
            time.sleep(12)
            os._exit(0)
    """,
}


@pytest.mark.drills
@pytest.mark.parametrize("name", sample(HEALTHY, ["the-main-thread-breaks-the-cycle"]))
def test_is_left_alone(lab, name):
    run = lab.run(rigged(lab, f"        import contextlib{HEALTHY[name]}"))

    assert (run.status, run.report["cause"], run.report["stopped_by"]) == (0, "none", None)


@pytest.mark.drills
@pytest.mark.parametrize(
    ("host", "fault", "expected"),
    sample(
        [("joins", BLOCK, "rank-stuck"), ("polls", BARRIER, "collective-mismatch")],
        [("polls", BARRIER, "collective-mismatch")],
    ),
)
def test_inspect_names_the_training_threads_line(lab, host, fault, expected):
    pid = Unwatched(lab, job(lab, host, fault)).pid_in("fault")
    limit = ("--stall-timeout", "3") if host == "polls" else ()  # a thread that wakes might end the wait

    report = inspect(lab, pid, "--kill", *limit)

    assert verdict(report) == (expected, {1} if fault == BLOCK else set())  # two lines make no majority
    assert lines(report)[:1] == marked_lines(lab.folder / "job.py")


RAY_JOB = ROOT / "tests/stacks/ray_train.py"  # it keeps its Ray off the network


@pytest.mark.cluster
@pytest.mark.not_in_ci
def test_a_worker_of_ray_train_that_returns_early_is_proven_gone(lab):
    env = {"DRILL_DIR": str(lab.folder), "DRILL_FAULT": "return"}

    run = lab.run([installs.need("stacks", "python"), RAY_JOB], "--stall-timeout", "off", env=env)

    assert (run.ranks, run.report["certainty"], run.status) == ({1}, "proven", 1)
    assert run.report["cause"] == "rank-exited-early"


@pytest.mark.cluster
@pytest.mark.not_in_ci
def test_inspect_finds_the_ranks_of_ray_train_from_the_driver(lab):
    env = {"DRILL_DIR": str(lab.folder), "DRILL_FAULT": "barrier"}
    driver = Unwatched(lab, [installs.need("stacks", "python"), RAY_JOB], env)
    lab.wait_for_files("fault_time")

    report = inspect(lab, driver.pid)

    assert report["cause"] == "collective-mismatch"
    assert lines(report)[0] in marked_lines(RAY_JOB)


NCCL_SCENARIOS = ROOT / "tests/jobs/nccl_scenarios.py"
NCCL_DEADLOCKS = ("groups_behind_item", "groups_in_synchronize", "groups_on_a_side_stream", "metric_against_gradients")


def run_on_nccl(lab, name, stall_timeout="off", **named):
    command = [lab.interpreter, ROOT / "tests/jobs/nccl_in_thread.py", name]
    return lab.run(command, "--stall-timeout", stall_timeout, **named)


@pytest.mark.parametrize("name", sample(NCCL_DEADLOCKS, ["groups_behind_item"]))
def test_a_deadlock_on_nccl_is_proven(nccl_lab, name):
    run = run_on_nccl(nccl_lab, name)

    run.assert_verdict("collective-mismatch", {1})
    assert set(marked_lines(NCCL_SCENARIOS, f"# <- {name}")) & set(run.lines[:1])
    assert (run.status, run.report["certainty"]) == (124, "proven")


@pytest.mark.not_in_ci
def test_a_thread_that_spins_for_its_gpu_is_proven_to_wait(nccl_lab):
    run = run_on_nccl(nccl_lab, "groups_behind_item", env={"STANDIN_SPIN": "1"})

    run.assert_verdict("collective-mismatch", {1})
    assert run.report["certainty"] == "proven"


@pytest.mark.not_in_ci
def test_a_stuck_rank_on_nccl_is_named(nccl_lab):
    run = run_on_nccl(nccl_lab, "stuck", "12")

    run.assert_verdict("rank-stuck", {1})
    assert set(marked_lines(NCCL_SCENARIOS, "# <- stuck")) & set(run.lines[:1])


@pytest.mark.not_in_ci
@pytest.mark.parametrize("name", ["lookalikes", "second_gpu", "reads_from_second_gpu"])
def test_a_healthy_job_on_nccl_is_left_alone(nccl_lab, name):
    if "second_gpu" in name and 0 < gpu_count(nccl_lab.interpreter) < 4:
        pytest.skip("needs four GPUs")

    run_on_nccl(nccl_lab, name).assert_healthy()
