"""13 faulty jobs and 8 healthy ones on torch's real NCCL backends. drills/nccl/drills.json holds the right answers."""

import json
from itertools import product
from pathlib import Path

import pytest
from cuda_builds import BUILDS
from harness import ROOT, torchrun
from sampling import sample
from test_drills import run_drill

pytestmark = pytest.mark.nccl

FOLDER = Path(__file__).parents[1] / "drills/nccl"
DRILLS = json.loads((FOLDER / "drills.json").read_text())
OLD, NEW = BUILDS
# Where a real machine may differ from the stand-in's defaults.
VARIANTS = {
    "spin": {"STANDIN_SPIN": "1"},
    "remote": {"STANDIN_REMOTE": "1"},
    "unbuffered": {"STANDIN_EAGER_BYTES": "0"},
}

# CI runs each drill on both builds, but for these, whose recorder entries say the same on both.
ONLY_ON = {
    **dict.fromkeys(("different_sizes", "segfault", "device_assert", "loader_stuck", "never_waited"), OLD),
    **dict.fromkeys(("early_exit", "absent_from_init", "fsdp_skip", "slow_rank", "subset_group"), NEW),
}
IN_CI = [(build, name) for build, name in product(BUILDS, DRILLS) if ONLY_ON.get(name, build) == build]
# Each variant with two drills that it bears on, where possible on the build that CI has not run them on.
VARIANTS_IN_CI = [
    (NEW, "spin", "different_sizes"),
    (OLD, "spin", "slow_rank"),
    (NEW, "remote", "segfault"),
    (OLD, "remote", "early_exit"),
    (OLD, "unbuffered", "recv_cycle"),
    (NEW, "unbuffered", "batched_ring"),
]


@pytest.mark.parametrize(("nccl_lab", "name"), sample(product(BUILDS, DRILLS), IN_CI), indirect=["nccl_lab"])
def test_nccl_drill(nccl_lab, name):
    run_drill(nccl_lab, FOLDER / f"{name}.py", DRILLS[name], seed=f"{name} {nccl_lab.build}")


@pytest.mark.parametrize(
    ("nccl_lab", "variant", "name"), sample(product(BUILDS, VARIANTS, DRILLS), VARIANTS_IN_CI), indirect=["nccl_lab"]
)
def test_nccl_drill_under_other_assumptions(nccl_lab, variant, name):
    if not nccl_lab.uses_standin:
        pytest.skip("a setting of the stand-in, and this machine has real GPUs")
    nccl_lab.environment |= VARIANTS[variant]

    run_drill(nccl_lab, FOLDER / f"{name}.py", DRILLS[name], seed=f"{name} {nccl_lab.build} {variant}")


@pytest.mark.not_in_ci
def test_a_rank_that_is_killed_between_two_collectives_is_named(nccl_lab):
    job = f"""
        import os, signal, sys, torch, torch.distributed as dist
        sys.path.append("{ROOT}/tests/jobs")
        from gpus import choose_gpu
        choose_gpu(rank := int(os.environ["RANK"]), 2)
        dist.init_process_group("nccl")
        for step in range(12):
            if (rank, step) == (1, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            total.item()
    """

    run = nccl_lab.run(torchrun(nccl_lab.write("job.py", job)), "--stall-timeout", "off")

    run.assert_verdict("killed", {1})
