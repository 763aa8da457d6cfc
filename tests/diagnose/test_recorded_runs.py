"""The evidence of real NCCL jobs on both backends, judged again. recorded/record.py made it.

`gpu` is from real NCCL on an H100, and the others are from the stand-in.
"""

from pathlib import Path

import pytest
from cuda_builds import BUILDS
from msgspec.structs import replace

from trainmedic import api
from trainmedic.logs import catalogue
from trainmedic.report import verdicts
from trainmedic.storage.run_folder import RunFolder

RUNS = Path(__file__).parents[1] / "recorded/runs"
VERDICTS = {
    "groups_behind_item": ("collective-mismatch", "proven"),
    "metric_against_gradients": ("collective-mismatch", "proven"),
    "ring_of_receives": ("collective-mismatch", "proven"),
    "barrier_in_a_mixed_group": ("collective-mismatch", "proven"),
    "stuck_until_the_watchdog": ("rank-stuck", "likely"),
    "evaluating_until_the_watchdog": ("rank-stuck", "likely"),
    "sticky_error": ("cuda-device-assert", "proven"),
}
ONLY_ON_GPU = ("gather_of_another_size", "mismatch_behind_a_first_launch", "mismatch_behind_a_full_queue")


@pytest.mark.parametrize("build", [*BUILDS, "gpu"])
@pytest.mark.parametrize("name", VERDICTS)
def test_a_recorded_run_names_its_cause_rank_and_line(name, build):
    report = api.explain(RUNS / name / build)

    assert (report.cause, report.certainty) == VERDICTS[name]
    assert [culprit.rank for culprit in report.culprits] == [1]
    assert report.locations[0].source.endswith(f"# <- {name}")


@pytest.mark.parametrize("name", ONLY_ON_GPU)
def test_a_mismatch_that_nccl_leaves_undefined_is_proven(name):
    report = api.explain(RUNS / name / "gpu")

    assert (report.cause, report.certainty) == ("collective-mismatch", "proven")
    assert [culprit.rank for culprit in report.culprits] == [1]
    assert report.locations[0].source.endswith(f"# <- {name}")


@pytest.mark.parametrize(
    ("name", "cause"), [("stopped_early_and_exit", "rank-exited-early"), ("extra_call", "collective-mismatch")]
)
def test_a_peer_that_left_is_seen_behind_collectives_that_were_never_marked_as_finished(name, cause):
    report = api.explain(RUNS / name / "gpu")

    assert (report.cause, report.certainty) == (cause, "proven")
    assert [culprit.rank for culprit in report.culprits] == [1]


@pytest.mark.parametrize("late", [1, 4, 100])
@pytest.mark.parametrize("name", ["groups_behind_item", "metric_against_gradients", "ring_of_receives"])
def test_a_deadlock_reads_the_same_before_nccl2_has_retired_what_came_before_it(name, late):
    evidence = RunFolder(RUNS / name / "cuda-new").read_evidence()
    expected = verdicts.judge(evidence, catalogue.load())
    samples = {id(sample): sample for snapshot in evidence.stall for sample in snapshot.samples.values()}
    for sample in samples.values():
        if sample.collectives:
            operations = sample.collectives.operations
            stale = [operation for operation in operations if operation.done][-late:]
            operations = tuple(replace(one, done=False) if one in stale else one for one in operations)
            sample.collectives = replace(sample.collectives, operations=operations)

    report = verdicts.judge(evidence, catalogue.load())

    assert (report.summary, report.details, report.locations) == (
        expected.summary,
        expected.details,
        expected.locations,
    )
