"""A job is sampled early only now and then, and stopped early only if no rank could begin a checkpoint."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from scenes import Scene, c10d, user

from trainmedic.collect import progress
from trainmedic.diagnose.finding import Case
from trainmedic.evidence import Counters, Ending, Evidence, Sample, Snapshot, Thread
from trainmedic.evidence.decisions import ProgressStatus
from trainmedic.supervise import early_sampling
from trainmedic.supervise.early_sampling import EarlySampling
from trainmedic.supervise.options import Options
from trainmedic.supervise.policy import USUAL_GAP_COUNT, StallClock
from trainmedic.supervise.stall_evaluator import StallEvaluator
from trainmedic.supervise.stall_watcher import StallWatcher

OTHER_PID = 999


def deadlock(size=2):
    """Ranks 0 and 1 disagree on a collective. Any other rank is free."""
    scene = Scene("gloo", size, [(0, 1)])
    for rank, kind in zip(scene.ranks, ("barrier", "all_reduce"), strict=False):
        rank.issue(kind, 10, group="1")
        rank.stand(c10d(kind, 10), "wait")
    return scene


def case_of(scene):
    return Case(Evidence(processes={rank.process.pid: rank.process for rank in scene.ranks}), ())


def stopped_at(scene, other=lambda number: None, early_until=11.2):
    """Return the time of the snapshot that stops the job. The first is at 10.0. `other` samples another process."""
    case = case_of(scene)
    job = SimpleNamespace(options=Options(("job",), None), evidence=case.evidence, writer=None)
    evaluator = StallEvaluator(job, warn=None)
    evaluator.early_until = early_until
    for number in range(20):
        samples = scene.samples() | ({OTHER_PID: other(number)} if other(number) else {})
        case.evidence.stall = [*case.evidence.stall[-1:], Snapshot(10 + number / 2, samples)]
        if asyncio.run(evaluator.evaluate(case, StallClock(), ProgressStatus())):
            return 10 + number / 2
    return None


def test_a_job_at_a_standstill_is_stopped_at_its_second_snapshot():
    assert stopped_at(deadlock(), lambda _: Sample("S")) == 10.5


def test_a_free_rank_gets_all_of_its_time_after_the_head_start():
    scene = deadlock(3)
    scene.ranks[2].stand(user(50))

    assert (stopped_at(scene), stopped_at(scene, early_until=0.0)) == (14.5, 13.5)


def test_a_thread_at_work_gets_all_of_its_time_after_the_head_start():
    scene = deadlock()
    scene.ranks[0].other_threads = [Thread(user(70), ident=2, state="R")]

    assert (stopped_at(scene), stopped_at(scene, early_until=0.0)) == (14.5, 13.5)


@pytest.mark.parametrize(
    "other",
    [
        lambda number: Sample("S", written_bytes=number * 2**15),
        lambda number: Sample("S", shared_bytes=number),
    ],
    ids=["writes", "shares memory"],
)
def test_another_process_at_work_gets_the_usual_time(other):
    assert stopped_at(deadlock(), other) == 11.5


def test_a_new_process_is_looked_at_again():
    assert stopped_at(deadlock(), lambda number: Sample("S") if number else None) == 11.0


class Sampling:
    """`EarlySampling` for a scene, on a clock that the test moves."""

    def __init__(self, monkeypatch, scene):
        self.now = 1000.0
        for module in (early_sampling, progress):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.progress = progress.ProgressTimes()
        tracker = SimpleNamespace(case=case_of(scene), partial_stall=SimpleNamespace(group=None))
        self.early = EarlySampling(tracker, self.progress)

    def turns_in_silence(self, seconds, is_reported=True):
        """The job moves, and is then silent. Returns how far into that silence each turn came."""
        if is_reported:
            self.progress.record_report(self.now)
        self.early.note_pause(0.25)
        began, turns = self.now, []
        for hundredths in range(1, round(100 * seconds) + 1):
            self.now = began + hundredths / 100
            if self.early.take_turn():
                turns.append(hundredths / 100)
        return turns


@pytest.fixture
def sampling(monkeypatch):
    return Sampling(monkeypatch, deadlock())


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_silence_gets_one_turn_and_a_job_that_keeps_moving_none(sampling, is_reported):
    turns = [sampling.turns_in_silence(seconds, is_reported) for seconds in (0.24, 0.24, 5, 5)]

    assert turns == [[], [], [0.25], [0.25]]


def test_an_answer_that_shows_earlier_progress_does_not_put_the_turn_off(sampling):
    sampling.turns_in_silence(0.2)

    assert sampling.turns_in_silence(1, is_reported=False) == [pytest.approx(0.05, abs=0.011)]


def test_early_samples_are_rationed(sampling):
    turns = sum(len(sampling.turns_in_silence(1)) for _ in range(600))

    assert turns == early_sampling.IN_A_ROW - 1 + 600 / early_sampling.ONE_EVERY_S


def test_a_silence_counts_from_when_progress_was_learnt_and_not_from_the_tick(sampling):
    sampling.progress.latest = sampling.now - 0.125

    assert sampling.turns_in_silence(1, is_reported=False) == [0.13]


@pytest.mark.parametrize("usual_s", [0.3, 0.5])
def test_the_silences_of_every_step_take_few_turns_and_leave_one_for_a_hang(sampling, usual_s):
    turns = sum(len(sampling.turns_in_silence(usual_s)) for _ in range(200))

    assert turns == USUAL_GAP_COUNT
    assert sampling.turns_in_silence(5) == [pytest.approx(1.2 * usual_s, abs=0.011)]


def test_slow_steps_rule_out_an_early_sample_and_a_slow_start_does_not(monkeypatch):
    scene = deadlock()
    sampling = Sampling(monkeypatch, scene)

    def takes_turn_after(pauses_s):
        for pause_s in pauses_s:
            sampling.early.note_pause(pause_s)
        return sampling.turns_in_silence(1)

    assert takes_turn_after([2.0] * 8)
    scene.ranks[0].process.counters = Counters(backwards=1)
    assert takes_turn_after([2.0, 0.25])
    assert not takes_turn_after([1.0] * 4)


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_job_that_may_end_by_itself_is_not_sampled_early(monkeypatch, has_ended):
    scene = deadlock()
    process = scene.ranks[1].process
    if has_ended:
        process.ending = Ending(1.0, 1)
    else:
        process.membership = replace(process.membership, state="left")

    assert not Sampling(monkeypatch, scene).turns_in_silence(1)


@pytest.mark.parametrize(("snapshots", "is_due"), [([Snapshot(10.0, {})], False), ([], True)])
def test_only_a_stalls_first_snapshot_is_brought_forward(snapshots, is_due):
    watcher = StallWatcher.__new__(StallWatcher)
    watcher.stall = SimpleNamespace(snapshots=snapshots, is_snapshot_due=is_due)

    assert not watcher._may_sample_early()
