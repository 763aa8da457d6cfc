"""When a job with quick steps is sampled as soon as it falls quiet, and what that may lead to.

Otherwise the first snapshot waits until a pause is surely unusual, which takes a second. The proof
is the same either way. But a job that is stopped sooner has less time to begin a checkpoint, so an
early proof counts only if no rank could begin one, and no other process is writing.
"""

import math
import time

from trainmedic.collect.progress import ProgressTimes
from trainmedic.diagnose.hangs.proof import Proof
from trainmedic.evidence import Process, Snapshot
from trainmedic.supervise.policy import USUAL_GAP_COUNT, StallClock
from trainmedic.supervise.progress_tracker import ProgressTracker

QUICK_GAP_S = 0.6  # a job whose usual pauses are longer would mostly be sampled in one of those
# An early sample may cost a healthy job milliseconds. Start-up has several pauses in a row.
ONE_EVERY_S, IN_A_ROW = 30.0, 8
SHORTEST_SILENCE_S = 0.25  # a probe reports at most five times a second
LONGEST_SILENCE_S = 0.75  # by then the usual snapshot is near
UNUSUAL_FACTOR = 1.2
PULSE_DEADLINE_S = 0.1
HEAD_START_S = 1.2  # from an early snapshot until the usual two would have been taken
IDLE_BYTES = 2**14  # written between two snapshots: more than a poll of the store takes


class EarlySampling:
    """Allows an early sample now and then, and at most one in each silence of the ranks."""

    def __init__(self, tracker: ProgressTracker, progress: ProgressTimes) -> None:
        self._tracker = tracker
        self._progress = progress
        self._allowed_at = -math.inf
        self._clock = StallClock()  # for the usual pauses, without those of start-up
        self._moved_at = -math.inf  # for a job that sends no reports
        self._sampled_at = -math.inf

    def note_pause(self, stalled_s: float) -> None:
        """Take note that the job has moved, after so long."""
        now = time.monotonic()
        # Soon after a report, an answer to a question may only show what came before the silence.
        if now - self._progress.reported > LONGEST_SILENCE_S:
            self._moved_at = self._progress.latest or now
        if any(rank.counters.backwards for rank in self._tracker.case.rank_map.mains):
            self._clock.stalled_s = stalled_s
            self._clock.note_progress()

    @property
    def due_at(self) -> float:
        """When the present silence will have its turn, if it lasts. Infinite if it gets none."""
        began, tracker = max(self._progress.reported, self._moved_at), self._tracker
        if began <= self._sampled_at or time.monotonic() - began > LONGEST_SILENCE_S:
            return math.inf
        ranks = tracker.case.rank_map.mains
        is_quick = self._clock.usual_gap_s <= QUICK_GAP_S
        if tracker.partial_stall.group or not (is_quick and ranks and all(map(_is_sound, ranks))):
            return math.inf
        due_at = began + self._unusual_silence_s()
        return due_at if due_at >= self._allowed_at else math.inf

    def _unusual_silence_s(self) -> float:
        """Return a silence longer than those of every step, which would use up the turns."""
        gaps_s = sorted(gap for gap in self._progress.report_gaps_s if gap < LONGEST_SILENCE_S)
        usual_s = gaps_s[-USUAL_GAP_COUNT] if len(gaps_s) >= USUAL_GAP_COUNT else 0.0
        return max(SHORTEST_SILENCE_S, UNUSUAL_FACTOR * usual_s)

    def take_turn(self) -> bool:
        """Return whether to sample the present silence now."""
        now = time.monotonic()
        if now < self.due_at:
            return False
        self._allowed_at = max(self._allowed_at, now - (IN_A_ROW - 1) * ONE_EVERY_S) + ONE_EVERY_S
        self._sampled_at = now
        return True

    def note_sample(self) -> None:
        """Count what the ranks have told since the turn was taken to the same silence."""
        self._moved_at = min(self._moved_at, self._sampled_at)


def _is_sound(rank: Process) -> bool:
    """Return whether a rank is in its group, and shows no sign of ending the job by itself."""
    has_joined = rank.membership is not None and rank.membership.state == "joined"
    return has_joined and not (rank.raised or rank.crash or rank.exit_call or rank.ending)


def is_at_standstill(proof: Proof, earlier: Snapshot, later: Snapshot) -> bool:
    """Return whether every thread of every rank is blocked for good, and no process writes."""
    are_all_blocked = len(proof.doomed) == len(proof.graph.states) and not any(
        state.analysis.may_issue_more for state in proof.doomed
    )
    return are_all_blocked and all(
        pid in earlier.samples
        and abs(sample.written_bytes - earlier.samples[pid].written_bytes) <= IDLE_BYTES
        and sample.shared_bytes <= earlier.samples[pid].shared_bytes
        for pid, sample in later.samples.items()
    )
