"""What an attempt does about a signal from outside, before it passes the signal on."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from trainmedic.cluster.coordinator import Coordinator
from trainmedic.collect.deadline import until
from trainmedic.evidence import Interruption
from trainmedic.supervise import gridengine, group_signals
from trainmedic.supervise.finalizer import AttemptFinalizer
from trainmedic.supervise.job import Job
from trainmedic.supervise.signals import TIME_LIMIT_WARNINGS, ReceivedSignals
from trainmedic.supervise.stall_watcher import StallWatcher

LATE_SIGNAL_S = 0.5  # Slurm signals children before their parents
FATAL_WARNING_S = 60.0  # a job that ends later than this after a warning has lived through it
SECOND_CTRL_C_S = 0.2  # one that comes sooner is the same key press, by another route


@dataclass
class SignalHandler:
    """Records interruptions in the evidence, and in `received` what they ask of trainmedic."""

    job: Job
    received: ReceivedSignals
    watcher: StallWatcher
    coordinator: Coordinator
    finalizer: AttemptFinalizer
    is_ending: Callable[[], bool]
    stop: Callable[[str], None]
    save_early: Callable[[bool], None]  # it gets whether to save a report too

    async def handle(self, number: int) -> None:
        """Act on a signal and, whatever happens, pass it on to the job."""
        try:
            if number == signal.SIGWINCH:
                self.job.output.follow_window_size()
            elif number in group_signals.ENDING or gridengine.announces_kill(number):
                await self._handle_interruption(number)
            elif number in TIME_LIMIT_WARNINGS:
                self.received.time_limit_warning = number
                self.received.time_limit_warned_at = time.monotonic()
                # The next attempt would never get it.
                self.received.is_restart_called_off |= self.is_ending()
        finally:
            if number == signal.SIGINT:
                self.job.output.resume()
            await self.received.pass_on(number)

    async def note_fatal_signal(self, status: int) -> None:
        """Record the signal from outside that the command has died of, if there is one."""
        if status == 128 + signal.SIGTERM:
            await until(lambda: self.job.evidence.interruption is not None, LATE_SIGNAL_S)
            return
        if status - 128 in TIME_LIMIT_WARNINGS:
            await until(lambda: self.received.time_limit_warning is not None, LATE_SIGNAL_S)
        self._note_fatal_warning(status)

    def _note_fatal_warning(self, status: int) -> None:
        evidence = self.job.evidence
        number, time_s = self.received.time_limit_warning, self.received.time_limit_warned_at
        if not (status and number) or time.monotonic() - time_s > FATAL_WARNING_S:
            return
        statuses = [process.status for process in evidence.processes.values()]
        has_died_of_it = status == 128 + number or -number in statuses
        if (has_died_of_it or gridengine.asks_for_requeue(status)) and not evidence.interruption:
            noted = self.watcher.note_interruption(number)
            evidence.interruption = Interruption(time_s, number, bool(noted and noted.during_hang))

    async def _handle_interruption(self, number: int) -> None:
        earlier = self.job.evidence.interruption
        is_ctrl_c = number == signal.SIGINT
        if self.is_ending():
            self.received.is_restart_called_off = True
            self.received.is_in_a_hurry |= is_ctrl_c or not self.job.tree.live
            self.job.is_out_of_time |= is_ctrl_c
        elif earlier is None:
            await self._handle_first_interruption(number)
        elif is_ctrl_c and _is_earlier_ctrl_c_in_hang(earlier):
            self.job.is_out_of_time = True
            self.stop("Ctrl-C was pressed again")

    async def _handle_first_interruption(self, number: int) -> None:
        """Show and save what is known before the job gets the signal, as SIGKILL may follow."""
        interruption = self.watcher.note_interruption(number)
        if interruption is None:
            return
        if interruption.during_hang:
            if self.coordinator.leader_judges_stalls():
                return  # of a hang on several nodes, only the leader knows enough
            self.job.console.show_verdict(await self.finalizer.judge(self.job.evidence))
            await until(lambda: self.job.output.has_written_messages, 1.0)
        is_kill_due = number == signal.SIGTERM or gridengine.announces_kill(number)
        self.save_early(is_kill_due and self.job.options.placement.is_first)


def _is_earlier_ctrl_c_in_hang(interruption: Interruption) -> bool:
    is_earlier = time.monotonic() - interruption.time > SECOND_CTRL_C_S
    return interruption.signal == signal.SIGINT and interruption.during_hang and is_earlier
