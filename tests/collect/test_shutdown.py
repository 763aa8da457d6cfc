"""A probe says when Python shuts down, so that no snapshot waits for its answer."""

from nodes import with_set_up

WAIT_FOR_EVER = "from trainmedic.collect import snapshots; snapshots.ANSWER_DEADLINE_S = 3600"


def test_a_rank_that_is_stuck_in_its_exit_does_not_hold_up_the_snapshots(lab):
    command = lab.python("""
        import subprocess, sys, time, torch, torch.distributed as dist
        rank = len(sys.argv) - 1
        if rank == 0:
            subprocess.Popen([sys.executable, __file__, "peer"])
        dist.init_process_group("gloo", store=dist.FileStore("store"), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1))
        class Stuck:
            group = dist.group.WORLD
            def __del__(self, sleep=time.sleep):
                sleep(3600)
        if rank == 0:
            dist.barrier()
        stuck = Stuck()
    """)

    run = lab.run(command, "--stall-timeout", "5", prefix=with_set_up(WAIT_FOR_EVER))

    run.assert_verdict("rank-exited-early", {1})
    assert not any("did not answer" in gap for gap in run.report["not_collected"])
