"""The stand-in for CUDA and NCCL does what its README says. With real GPUs the same cases check that README."""

import json
import re

import pytest
from harness import ROOT

pytestmark = pytest.mark.nccl


def test_its_kernels_compute_what_the_cpu_does(nccl_lab):
    job = nccl_lab.plain([nccl_lab.interpreter, ROOT / "tests/jobs/standin_kernels.py"], text=True)

    assert re.fullmatch(r"compared \d+\n", job.stdout), job.stdout + job.stderr


def test_graphs_are_captured_and_replayed_and_groups_shrink(nccl_lab):
    job = nccl_lab.plain([nccl_lab.interpreter, ROOT / "tests/jobs/standin_features.py"], text=True)

    assert (job.returncode, job.stdout.split()) == (
        0,
        ["graph_runs_only_at_replay", "shrunk_group_goes_on_without_a_rank", "query_invalidates_only_a_global_capture"],
    ), job.stderr


# NCCL leaves these undefined. On the GPU the ranks with the smaller operation finished, and here all hang.
KNOWN_DIFFERENCES = {
    "all_reduce of 9 against 8",
    "all_reduce of 128 against 1",
    "all_gather against all_reduce of 1",
    "all_gather against all_reduce of 676",
}


@pytest.mark.not_in_ci
def test_calls_wait_where_they_did_on_a_gpu(nccl_lab):
    if nccl_lab.build != "cuda-old" or not nccl_lab.uses_standin:
        pytest.skip("compares the stand-in with a record of ProcessGroupNCCL")
    on_gpu = json.loads((ROOT / "tests/recorded/nccl_behaviour.json").read_text())["trials"]
    command = [nccl_lab.interpreter, ROOT / "tests/jobs/nccl_behaviour.py", "seen.json"]

    nccl_lab.plain(command, env={"STANDIN_REMOTE": "1"}, check=True)  # the ranks that shared the GPU were as remote

    seen = json.loads((nccl_lab.folder / "seen.json").read_text())["trials"]
    assert {name for name in on_gpu if seen[name] != on_gpu[name]} == KNOWN_DIFFERENCES
