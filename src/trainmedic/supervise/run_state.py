"""What lasts from one attempt at a job to the next."""

from __future__ import annotations

import os
import resource
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from trainmedic.supervise import environment
from trainmedic.supervise.front import Front
from trainmedic.supervise.group_signals import GroupSignalDetector
from trainmedic.supervise.options import Options

if TYPE_CHECKING:
    from trainmedic.evidence.decisions import RestartDecision
    from trainmedic.supervise.event_log import EventLog
    from trainmedic.supervise.job_label import JobLabel
    from trainmedic.supervise.metrics.reporter import MetricsReporter
    from trainmedic.supervise.notify import Notifier
    from trainmedic.supervise.rescue import Place


class AttemptStart(NamedTuple):
    """How an attempt began. Its evidence is made from this."""

    time: float
    wall_time: float
    launch_blocking: bool
    probe_obstacle: str | None  # why the probe was kept out
    folder_problem: str | None  # why the run folder could not be made


class RunState:
    """The state of one `trainmedic run`. The parts that the job need not wait for come on use."""

    def __init__(self, options: Options, front: Front) -> None:
        self.options = options
        self.front = front
        # The user's own soft and hard limit, which each attempt's job is to get.
        self.open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.group_signals = GroupSignalDetector()
        self.restarts: list[RestartDecision] = []  # one for each failed attempt
        self.token = os.urandom(8).hex()  # names this supervisor
        self.rescue_folder = environment.rescue_folder(options.folder)

    @property
    def attempt(self) -> int:
        """The number of the present attempt, from 1."""
        return len(self.restarts) + 1

    @cached_property
    def label(self) -> JobLabel:
        from trainmedic.supervise import job_label

        return job_label.describe(self.options)

    @cached_property
    def notifier(self) -> Notifier:
        from trainmedic.supervise.notify import Notifier

        return Notifier(self.options.notify, self.options.on_verdict, self.label)

    @cached_property
    def events(self) -> EventLog:
        from trainmedic.supervise.event_log import EventLog

        return EventLog(self.options, self.label)

    @cached_property
    def metrics(self) -> MetricsReporter | None:
        if not self.options.wants_metrics:
            return None
        from trainmedic.supervise.metrics.reporter import MetricsReporter

        return MetricsReporter(self.options, self.label, self.token)

    @cached_property
    def rescue_place(self) -> Place:
        from trainmedic.supervise.rescue import Place

        return Place(self.rescue_folder)
