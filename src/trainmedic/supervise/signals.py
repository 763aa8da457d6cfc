"""Passes the signals that we receive on to the job, unless it received them too."""

import asyncio
import math
import signal

from trainmedic.collect.deadline import until
from trainmedic.process import procfs
from trainmedic.supervise import group_signals
from trainmedic.supervise.group_signals import ENDING, GROUP_WAIT_S, GroupSignalDetector

TIME_LIMIT_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)  # sent before a time limit


class ReceivedSignals:
    """The signals of one attempt, and what they ask of us. `root` is the user's command."""

    def __init__(self, root: procfs.Stat | None, detector: GroupSignalDetector) -> None:
        self.is_in_a_hurry = False  # trainmedic is to exit without waiting for anything
        self.is_restart_called_off = False  # no restart is wanted
        self.time_limit_warning: int | None = None  # the latest of TIME_LIMIT_WARNINGS
        self.time_limit_warned_at = -math.inf
        self._root = root
        self._detector = detector
        self._passing_on = asyncio.Lock()
        self._broadcast: int | None = None

    async def pass_on(self, number: int) -> None:
        """Send the signal to the command, unless it has had it already."""
        async with self._passing_on:
            was_broadcast = await until(lambda: self._detector.also_got(number), GROUP_WAIT_S)
            if was_broadcast and number in ENDING:
                self._broadcast = number
            group_signals.pass_on(number, self._root, was_broadcast)

    async def broadcast(self) -> int | None:
        """Return the signal that asked the job to end, if it was sent to more than us."""
        async with self._passing_on:
            return self._broadcast
