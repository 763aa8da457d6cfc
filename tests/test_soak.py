"""A few seeds of benchmarks/soak.py: healthy jobs that are paused and disturbed, and must be left alone."""

import dataclasses
import shutil
import sys

import pytest
from harness import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from soaking import plans, trials

pytestmark = pytest.mark.drills

SHORT = [plan for plan in map(plans.draw, range(1, 1000)) if len(plan.pauses) == 1 and plan.longest_s < 4]


def first(launcher, kind):
    return next(one for one in SHORT if one.launcher == launcher and one.disturbance and one.disturbance.kind == kind)


@pytest.mark.parametrize(
    ("launcher", "kind"),
    [
        ("fork", "stop job and supervisor"),
        ("fork", "stop rank"),
        ("fork", "ctrl-z"),
        ("fork", "duty cycle"),
        ("fork", "pdb"),
        ("fork", "dist.breakpoint"),
        pytest.param("fork", "gdb", marks=pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")),
        ("a supervisor each", "stop rank"),
    ],
)
def test_a_disturbed_job_is_left_alone(tmp_path, launcher, kind):
    plan = first(launcher, kind)

    assert trials.run(plan, tmp_path).faults == [], f"seed {plan.seed}: {plan}"


def test_the_soak_notices_a_job_that_is_stopped(tmp_path):
    endless = plans.Pause("ddp", round=1, ranks=[1], manner="sleep", seconds=6000)
    plan = dataclasses.replace(first("fork", "stop rank"), exercises=["ddp"], pauses=[endless], disturbance=None)

    result = trials.run(plan, tmp_path, ["--stall-timeout=3"])

    assert [harm.split()[0] for harm in result.harms] == ["exit", "says", "only"]
    assert result.mishaps == ["the pause in ddp was missed or cut short"]
