"""Follows the job's progress, samples it when it stalls, and carries out what is decided.

The course of a stall:

1. `ProgressTracker.tick` sees no new step, and the stall clock runs.
2. Once the pause is longer than the job's usual ones, `Stall` says that a snapshot is due. It
   keeps the last two, and notes who may be writing a checkpoint. `early_sampling` may bring the
   first one forward.
3. `StallEvaluator.evaluate` has `diagnose` explain them. Two identical ones can be a proof.
4. `policy.decide` says whether to wait, warn, end some ranks, or stop.
5. `StallWatcher.carry_out` ends those ranks, or has the `Attempt` stop the job. `AttemptCleanup`
   then ends the processes, and `AttemptFinalizer` gives the verdict.

Any progress begins a new `Stall`. With several nodes, a leader asks each for the snapshots of step
2, and does steps 3 and 4 for all.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from trainmedic import debug
from trainmedic.collect import sockets
from trainmedic.collect.deadline import within
from trainmedic.diagnose import saving
from trainmedic.diagnose.hangs import skips
from trainmedic.evidence import Evidence, Interruption, PartialStop, Process, Report, Snapshot
from trainmedic.evidence.decisions import ProgressStatus, StallDecision
from trainmedic.report import notices, words
from trainmedic.signal_names import signal_name
from trainmedic.supervise import early_sampling, phase_clock, policy, stopping, warm_up
from trainmedic.supervise.coverage import CoverageNotice
from trainmedic.supervise.entry_check import EntryCheck
from trainmedic.supervise.job import Job, not_ended
from trainmedic.supervise.progress_tracker import ProgressTracker
from trainmedic.supervise.stall import Stall
from trainmedic.supervise.stall_evaluator import ClusterStallJudge, StallEvaluator

TICK_S = 0.25
PAUSED_SAMPLE_S = 1.0
RECOVERED_AFTER_S = 3.0  # a collective that times out also looks like progress, for a moment
REACTION_S = 2.0  # for a hung job to act on a signal
LIVED_THROUGH_S = 60.0  # a job that still trains this long after a signal has not been ended by it
SOCKETS_AFTER_S, SOCKETS_DEADLINE_S = 2.0, 0.5


class _Resumption(NamedTuple):
    """The end of a stall that was warned of."""

    time: float
    stalled_s: float


class StallWatcher:
    """Watches this node's part of one attempt. It implements the coordinator's `Watcher`."""

    def __init__(self, job: Job, stop: Callable[[str], None]) -> None:
        """`stop` is called with a reason, to have the whole job stopped."""
        self.tracker = ProgressTracker(job)
        self.coverage = CoverageNotice(job)
        self.stuck: list[Process] = []  # the rank that the job was stopped for
        self._job = job
        self._entry_check = EntryCheck(job)
        self._evidence = job.evidence
        self._stop = stop
        self._resumption: _Resumption | None = None
        self._known_skippers: set[int] = set()
        self._pending_partial_stop: StallDecision | None = None  # from a leader
        self._early = early_sampling.EarlySampling(self.tracker, job.probes.progress)
        self._begin_stall()

    async def run(self, leader_judges_stalls: Callable[[], bool]) -> None:
        """Watch the job until this is cancelled, or a hung job has ignored a signal."""
        while True:
            await self._wait_for_tick(is_led=leader_judges_stalls())
            if decision := self._pending_partial_stop:
                self._pending_partial_stop = None
                await self._end_ranks(decision)
            if interruption := self._interrupted_hang():
                if await self._is_ignored(interruption):
                    self._stop(f"The job did not act on {words.signal_name(interruption.signal)}")
                    return
                # It trains again, so the signal is the verdict after all.
                self._evidence.interruption = Interruption(interruption.time, interruption.signal)
            ended_stall_s = await self.tracker.tick()
            if any(map(warm_up.has_failed, self.tracker.case.rank_map.mains)):
                self._job.warm_up.expect_failure(self.tracker.case.rank_map.mains)
            await self.coverage.check(self.tracker.case.rank_map)
            await self._entry_check.check(self.tracker.case.rank_map)
            self._warn_of_skips()
            self._announce_recovery()
            if ended_stall_s is not None:
                self._on_progress(ended_stall_s)
            if not leader_judges_stalls() and self._may_sample_early() and self._early.take_turn():
                await self._prepare_early_sample()
            elif ended_stall_s is not None:
                continue
            self._job.probes.ask_for_progress()
            if self._has_a_rank_just_raised():
                await self._job.snapshot_failure()
            is_due = self.is_snapshot_due and not self._job.crashes.in_progress
            if is_due and not leader_judges_stalls():
                await self._judge_stall()

    async def _wait_for_tick(self, is_led: bool) -> None:
        """Sleep until the next tick, or until a silence of the ranks is due to be sampled early."""
        probes, tick_at = self._job.probes, time.monotonic() + self._tick_s()
        while not is_led and self._may_sample_early() and (due_at := self._early.due_at) < tick_at:
            await probes.sleep(due_at - time.monotonic())  # it reads any report, which defers that
            if self._early.due_at <= time.monotonic():
                return
        await probes.sleep(tick_at - time.monotonic())

    def _tick_s(self) -> float:
        """Return the time to the next tick, which the second of two early snapshots shortens."""
        due_in_s = self.stall.next_sample_in_s
        is_early = time.monotonic() < self._evaluator.early_until
        return due_in_s if is_early and 0 < due_in_s < TICK_S else TICK_S

    def _may_sample_early(self) -> bool:
        """Return whether the first snapshot is yet to come. The second is never brought forward."""
        return not (self.stall.snapshots or self.is_snapshot_due)

    async def _prepare_early_sample(self) -> None:
        """Take in the ranks' last progress, which would outdate a snapshot, and make one due."""
        ranks, deadline_s = self.tracker.case.rank_map.mains, early_sampling.PULSE_DEADLINE_S
        await asyncio.gather(
            *(self._job.probes.ask(rank.pid, "pulse", deadline_s) for rank in ranks)
        )
        if (ended_stall_s := await self.tracker.tick()) is not None:
            self._on_progress(ended_stall_s)
        self._early.note_sample()
        self._evaluator.early_until = time.monotonic() + early_sampling.HEAD_START_S
        self.stall.sample_again_in(0.0)

    @property
    def is_snapshot_due(self) -> bool:
        return self.stall.is_snapshot_due

    def progress_status(self) -> ProgressStatus:
        tracker, clock, rank_map = self.tracker, self.tracker.clock, self.tracker.case.rank_map
        stalled_s = 0.0 if tracker.has_new_progress else clock.stalled_s
        has_peers = any(world.is_partial for world in rank_map.worlds)
        is_training = any(rank.counters.steps or rank.membership for rank in rank_map.mains)
        return ProgressStatus(
            # Other nodes may already wait for this one's imports, on clocks that do run.
            stalled_s=stalled_s if clock.is_running or tracker.is_importing else None,
            usual_gap_s=clock.usual_gap_s,
            longest_gap_s=clock.longest_gap_s,
            sees_steps=tracker.sees_steps,
            is_writing=bool(self.stall.writers.pids),
            is_held=tracker.is_held,
            is_suspended=tracker.is_suspended,
            has_live_ranks=bool(not_ended(rank_map.mains)),
            has_peers=has_peers,
            trains_alone=is_training and not has_peers,
            phase=self.stall.phase,
        )

    # Stalls

    def _begin_stall(self) -> None:
        self.stall = Stall(self._job, self.tracker)
        self._evaluator = self._new_evaluator()

    def _new_evaluator(self) -> StallEvaluator:
        return StallEvaluator(self._job, self._warn_of_stall)

    def _on_progress(self, stalled_s: float) -> None:
        now, interruption = time.monotonic(), self._evidence.interruption
        if self.stall.snapshots:
            debug.log("the job moves again after %.1f s", stalled_s)
        if self.stall.was_warned_of:
            self._resumption = _Resumption(now, stalled_s)
        if interruption and now - interruption.time > max(
            self._job.options.grace_s, LIVED_THROUGH_S
        ):
            self._evidence.interruption = None
            name = words.signal_name(interruption.signal)
            self._job.writer.note_incident(f"The job lived through {name}.")
        self._evidence.is_stalled = False
        self._evaluator.note_pause(stalled_s)
        self._early.note_pause(stalled_s)
        phase_clock.note_phases_seen(self._job, self.tracker.case.rank_map)
        self._begin_stall()

    async def _judge_stall(self) -> None:
        """Take a snapshot, evaluate the stall, and act."""
        stall, evaluator, clock = self.stall, self._evaluator, self.tracker.clock
        snapshot = await self._sample_stall()
        if self._is_snapshot_outdated():
            return
        stall.add(snapshot)
        if not stall.snapshots:  # the job is paused
            evaluator.forget()
            stall.sample_again_in(PAUSED_SAMPLE_S)
            return
        decision = await evaluator.evaluate(
            self._job.case(), clock, self.progress_status(), stall.writers.pids
        )
        assert evaluator.situation
        hang = evaluator.situation.hang
        stall.awaited = hang.awaited
        stall.culprits = hang.finding.culprits if hang.proof else []
        stall.sample_again_in(evaluator.pause_s(clock.stalled_s))
        if decision and decision.verdict:
            await self._end_ranks(decision)
            clock.restart()
        elif decision:
            self.carry_out(decision)
        elif hang.finding.cause == "collective-mismatch":
            self._job.warm_up.expect_stop()

    async def _sample_stall(self) -> Snapshot:
        return await self._job.snapshot(self.stall.worth_reading())

    def _is_snapshot_outdated(self) -> bool:
        """Return whether, while it was taken, the job has moved, crashed or been interrupted."""
        return bool(
            self.tracker.has_new_progress
            or self._job.crashes.in_progress
            or self._interrupted_hang()
        )

    def carry_out(self, decision: StallDecision) -> None:
        if decision.verdict:  # `run` does it, so that nothing is judged meanwhile
            self._pending_partial_stop = decision
        else:
            self.stuck = self._processes(decision.pids)
            self._evidence.limit = decision.limit
            self._stop(decision.reason)

    async def _end_ranks(self, decision: StallDecision) -> None:
        assert decision.verdict
        self._evidence.partial_stop = PartialStop(
            time.monotonic(), decision.verdict, decision.may_recover
        )
        ranks = self._processes(decision.pids) if decision.pids else self._job.rank_map().mains
        await stopping.end_ranks(self._job, not_ended(ranks))

    def _processes(self, pids: Collection[int]) -> list[Process]:
        return list(filter(None, map(self._evidence.processes.get, pids)))

    # For a leader

    def new_stall_judge(self) -> ClusterStallJudge:
        return ClusterStallJudge(self._new_evaluator)

    async def snapshot_failure(self) -> None:
        await self._job.snapshot_failure()

    async def answer_round(
        self, name: str, awaited: Collection[int], hung_for: Collection[int], has_failure: bool
    ) -> None:
        stall = self.stall
        stall.hung_for = hung_for
        stall.awaited = self._processes(awaited)
        self.tracker.case = self._job.case()
        snapshot = await self._sample_stall()
        if self.tracker.clock.stalled_s >= SOCKETS_AFTER_S:
            await self._add_unanswered_peers(snapshot)
        snapshot.round = name
        if stall is self.stall and not self._is_snapshot_outdated():
            stall.add(snapshot, has_failure)

    async def _add_unanswered_peers(self, snapshot: Snapshot) -> None:
        """Note the addresses that the ranks send to in vain, which shows a network partition."""
        pids = [
            rank.pid for rank in self.tracker.case.rank_map.mains if rank.pid in snapshot.samples
        ]
        with debug.ignoring(OSError):
            unanswered = await within(SOCKETS_DEADLINE_S, lambda: sockets.unanswered(pids))
            for pid, peers in unanswered.items():
                snapshot.samples[pid].unanswered = peers

    # Signals from outside

    def note_interruption(self, number: int) -> Interruption | None:
        """Record a signal that asks the job to end, and whether it found the job hung."""
        is_ctrl_c = number == signal.SIGINT
        if is_ctrl_c and self.tracker.in_debugger:  # at a debugger's prompt it asks no such thing
            return self._evidence.interruption
        situation = self._evaluator.situation
        is_hung = situation is not None and policy.looks_hung(number, self.tracker.clock, situation)
        # A leader answers only for these two. Any other signal is judged as SIGTERM is.
        kind = signal.SIGINT if is_ctrl_c else signal.SIGTERM
        is_hung |= kind in self.stall.hung_for and bool(self.stall.snapshots)
        debug.log("interrupted by %s; hung=%s", signal_name(number), is_hung)
        self._evidence.interruption = Interruption(time.monotonic(), number, is_hung)
        return self._evidence.interruption

    def _interrupted_hang(self) -> Interruption | None:
        interruption = self._evidence.interruption
        return interruption if interruption and interruption.during_hang else None

    async def _is_ignored(self, interruption: Interruption) -> bool:
        """Wait for a hung job's reaction to a signal.

        Return True if it stays as it was and may be stopped, and False once it trains again.
        """
        before = self._evidence.stall[-1]
        ranks = self.tracker.case.rank_map.mains
        counters = {rank.pid: rank.counters for rank in ranks}
        may_stop = self._may_stop_after(interruption.signal)
        if interruption.signal == signal.SIGINT and not may_stop:
            text = "The job has its own handler for Ctrl-C. Press it again to stop the job now"
            self._job.warn(text, is_incident=False)
        while not any(rank.counters.is_past(counters[rank.pid]) for rank in ranks):
            await asyncio.sleep(REACTION_S)
            if may_stop and await self._is_unchanged(ranks, before):
                return True
        return False

    def _may_stop_after(self, number: int) -> bool:
        situation = self._evaluator.situation
        is_proven = bool(situation and situation.hang.proof)
        if number != signal.SIGINT:
            return is_proven and not self._job.options.report_only
        # Python's own handler would end the job, if only it could run.
        return is_proven or not any(
            rank.handles_ctrl_c for rank in self.tracker.case.rank_map.mains
        )

    async def _is_unchanged(self, ranks: list[Process], before: Snapshot) -> bool:
        """Return whether no rank has moved on since that snapshot, and nothing is being saved."""
        snapshot = await self._job.snapshot(not_ended(ranks))
        self.stall.writers.update(snapshot, self._evidence.processes)
        has_moved_on = any(saving.has_moved_on(before, snapshot, rank.pid) for rank in ranks)
        return not (has_moved_on or self.stall.writers.pids)

    # Warnings

    def _warn_of_stall(self, text: str, report: Report, evidence: Evidence) -> None:
        self.stall.was_warned_of = True
        self._job.warn(text, report, evidence)

    def _has_a_rank_just_raised(self) -> bool:
        ranks = [rank for rank in self.tracker.case.rank_map.mains if rank.membership]
        return any(time.monotonic() - error.time < 1 for rank in ranks for error in rank.raised)

    def _announce_recovery(self) -> None:
        """Take back a warning once the job has gone on, unless a failure ended the stall."""
        resumed = self._resumption
        if resumed is None or time.monotonic() - resumed.time <= RECOVERED_AFTER_S:
            return
        self._resumption = None
        has_failed = any(
            rank.ending or (rank.raised and rank.raised[-1].time > resumed.time - 1)
            for rank in self.tracker.case.rank_map.mains
        )
        if not has_failed:
            stalled = words.duration(resumed.stalled_s)
            self._job.warn(f"The job has recovered, after {stalled} without progress")

    def _warn_of_skips(self) -> None:
        """Warn once of each rank that has skipped a backward pass which its peers did not skip."""
        for world in self.tracker.case.rank_map.worlds:
            harmless = set() if world.is_partial else skips.skipped_by_all(world)
            for process in world.ranks.values():
                process.skips = [
                    skip for skip in process.skips if skip.counters.forwards not in harmless
                ]
            for rank, skip in skips.confirmed_skips(world).items():
                if world.ranks[rank].pid not in self._known_skippers:
                    self._known_skippers.add(world.ranks[rank].pid)
                    self._job.warn(notices.describe_skip(rank, skip, self.tracker.case))
