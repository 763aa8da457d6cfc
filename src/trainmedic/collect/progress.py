"""When the job and each of its processes last made progress, as their probes report it."""

import time
from collections import deque

from trainmedic.collect.messages import Answer
from trainmedic.evidence import Counters, Process

RESTED_S = 5.0
SAME_ROUND_S = 0.1  # ranks that are in step report within this of each other


class ProgressTimes:
    """The times of the latest progress, on the monotonic clock."""

    def __init__(self) -> None:
        self.latest: float | None = None  # of any kind, anywhere in the job
        self.reported = 0.0  # when a probe last sent its counters unasked, as it does in training
        self.report_gaps_s: deque[float] = deque(maxlen=64)  # between the latest rounds of those
        # By pid, its last step, backward pass or operation: what it cannot do while it waits for
        # its peers.
        self.trained: dict[int, float] = {}
        self.busy_since: dict[int, float] = {}  # by pid, its first progress after a rest
        self._statuses: dict[int, str] = {}
        self._side_statuses: dict[int, str] = {}

    def record(self, process: Process, is_training: bool = True) -> None:
        """Note that the process has made progress just now."""
        now = time.monotonic()
        if process.progressed is None or now - process.progressed >= RESTED_S:
            self.busy_since[process.pid] = now
        self.latest = process.progressed = now
        if is_training:
            self.trained[process.pid] = now

    def record_report(self, sent: float) -> None:
        """Note when a probe has sent its counters unasked."""
        sent = min(sent, time.monotonic())  # a time namespace may have put its clock ahead
        if sent - self.reported > SAME_ROUND_S:
            self.report_gaps_s.append(sent - self.reported)
        self.reported = max(self.reported, sent)

    def record_counters(self, process: Process, counters: Counters) -> None:
        """Keep the counters, and count them as progress, if any has risen."""
        if counters.is_past(process.counters):
            is_training = counters.of_training.is_past(process.counters)
            process.counters = counters
            self.record(process, is_training)

    def record_answer(self, process: Process, answer: Answer) -> None:
        """Count risen counters as progress, and a collective that was issued or has finished."""
        self.record_counters(process, answer.counters)
        if answer.status not in ("", self._statuses.get(process.pid)):
            self._statuses[process.pid] = answer.status
            self.record(process)
        if answer.side_status not in ("", self._side_statuses.get(process.pid)):
            self._side_statuses[process.pid] = answer.side_status
            self.latest = time.monotonic()  # the job has moved, but this rank's training has not

    def forget(self, pid: int) -> None:
        """Drop what is known of a process that has ended, or has run another program."""
        for by_pid in (self.trained, self.busy_since, self._statuses, self._side_statuses):
            by_pid.pop(pid, None)
