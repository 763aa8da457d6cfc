"""One attempt at the job, from the moment its first process exists to trainmedic's last line."""

import asyncio
import functools
import os
import signal
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from trainmedic import debug, launchers
from trainmedic.cluster.coordinator import Coordinator, LocalNode, NodeResult
from trainmedic.collect import identity
from trainmedic.collect.deadline import FOR_EVER, until
from trainmedic.evidence import Evidence, Report, Stop
from trainmedic.evidence.decisions import AttemptResult, Leftovers, ProgressStatus, RestartDecision
from trainmedic.evidence.panel import Panel
from trainmedic.logs import catalogue
from trainmedic.process import procfs
from trainmedic.supervise import (
    background,
    phase_clock,
    retry_statuses,
    roles,
    signals,
    termination_log,
    upload,
)
from trainmedic.supervise.anomaly_watcher import AnomalyWatcher
from trainmedic.supervise.coverage import describe_misplacement
from trainmedic.supervise.environment_check import EnvironmentCheck
from trainmedic.supervise.finalizer import AttemptFinalizer
from trainmedic.supervise.front import FrontMessage, shell_status
from trainmedic.supervise.job import Job
from trainmedic.supervise.keeper_link import Keeper
from trainmedic.supervise.options import STOPPED, Options
from trainmedic.supervise.progress_monitor import ProgressMonitor
from trainmedic.supervise.run_state import RunState
from trainmedic.supervise.sequel import Sequel
from trainmedic.supervise.signal_handler import SignalHandler
from trainmedic.supervise.stall_watcher import StallWatcher
from trainmedic.supervise.stopping import AttemptCleanup

UPDATE_KEEPER_EVERY_S = 0.5


class Attempt:
    """Wires up the parts that supervise a started job, and runs them to the attempt's end."""

    def __init__(
        self,
        state: RunState,
        job: Job,
        keeper: Keeper,
        make_coordinator: Callable[[LocalNode], Coordinator],
    ) -> None:
        self._state = state
        self._job = job
        self._evidence = job.evidence
        self._keeper = keeper
        self._console = job.console
        self._signals = signals.ReceivedSignals(procfs.stat(keeper.root), state.group_signals)

        self._watcher = _watcher_class(job.options)(job, self._stop)
        self._environment_check = EnvironmentCheck(job)
        self._finalizer = AttemptFinalizer(job, state.notifier, state.restarts)
        node = LocalNode(job.evidence, self._watcher, self._finalizer, job.console.tell)
        self._coordinator = make_coordinator(node)
        self._sequel = Sequel(
            job, node, self._coordinator, self._finalizer, self._signals, state.token
        )
        self._anomalies = AnomalyWatcher(job, self._coordinator, lambda: self._watcher.tracker.case)
        relay = self._coordinator.file_relay
        self._monitor = ProgressMonitor(job, self._watcher, state.token, relay)
        self._cleanup = AttemptCleanup(job, keeper, self._signals, self._environment_check)
        self._signal_handler = SignalHandler(
            job,
            self._signals,
            self._watcher,
            self._coordinator,
            self._finalizer,
            is_ending=lambda: self._is_ending,
            stop=self._stop,
            save_early=self._save_early,
        )
        job.on_crash += [self._environment_check.note_libraries, self._coordinator.on_crash]
        job.on_warning.append(self._on_warning)

        self._loop = asyncio.get_running_loop()
        self._root_status: asyncio.Future[int] = self._loop.create_future()
        self._stop_reason: asyncio.Future[str] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._watching: list[asyncio.Task[None]] = []  # those that end when the job does
        self._following: asyncio.Task[None] | None = None  # for the metrics
        self._has_given_up = self._is_ending = False
        self._status = 0  # to exit with
        self._ending: NodeResult | None = None

    async def run(self) -> tuple[int, RestartDecision | None]:
        """Return the status to exit with, and the decision to start the job again, if any."""
        self._start()
        self._status = await self._watch()
        self._state.front.send(FrontMessage.DECIDED, self._status)
        try:
            restart = await self._conclude()
            await self._coordinator.close(restart is not None, self._is_in_a_hurry)
        except Exception as error:
            restart = None
            await self._end_without_verdict(error)
        if self._status == 0 and self._job.output.has_lost_output:
            self._console.tell("the reader of the job's output went away before it had all of it")
            self._status = 128 + signal.SIGPIPE
        self._environment_check.close()
        self._monitor.close()
        if restart is None:
            self._choose_retry_status()
            await self._state.events.add_end(self._job.writer, self._status, self._sequel.bad)
            await self._upload()
            await self._state.notifier.finish(self._console.tell, in_a_hurry=self._is_in_a_hurry)
            await self._finish_metrics()
            await self._flush_messages()
            await self._sequel.finish()
        await self._flush_messages()
        self._loop.remove_reader(self._state.front.link)
        self._job.tree.close()
        return self._status, None if self._signals.is_restart_called_off else restart

    # While the job runs

    def _start(self) -> None:
        self._loop.set_exception_handler(lambda _, context: self._give_up(context.get("exception")))
        self._loop.add_reader(self._state.front.link, self._on_signal)
        self._keeper.listen(self._on_reaped)
        self._admit_root()
        if self._job.options.placement.speaks_for_all:
            self._console.begin()
            misplacement = describe_misplacement(self._job.options.command)
            for text in filter(None, (*catalogue.problems(), misplacement)):
                self._console.tell(text.removesuffix("."))
            if self._state.attempt == 1 and self._job.options.share_group != "off":
                from trainmedic.supervise import group_access

                self._spawn(group_access.check(self._job.options, self._console.tell))
        self._monitor.start(self._coordinator.compares_all_ranks)
        if metrics := self._state.metrics:
            follow = functools.partial(metrics.follow, self._look, self._console.tell)
            self._following = self._spawn(self._job.writer.run_contained("metrics", follow))
        self._spawn(self._coordinator.run())
        self._save(self._evidence)

    def _look(self) -> tuple[Panel, ProgressStatus, bool]:
        return self._monitor.make_panel(), self._watcher.progress_status(), self._is_ending

    def _admit_root(self) -> None:
        """Record the command's process, which we know even if it ends before we can read it."""
        tree, keeper = self._job.tree, self._keeper
        started = self._evidence.started
        if root := tree.admit(keeper.root) or tree.admit_ended(keeper.root, keeper.pid, started):
            root.command = self._evidence.command
            root.environment = identity.kept_variables(os.environ)

    async def _watch(self) -> int:
        """Watch the job until it ends or is to be stopped, and return the status to exit with."""
        self._watching = [
            self._spawn(self._watcher.run(self._coordinator.leader_judges_stalls)),
            self._spawn(self._environment_check.follow(lambda: self._monitor.is_viewed)),
            self._spawn(self._keep_keeper_informed()),
            self._spawn(self._job.follow_log()),
            self._spawn(self._anomalies.run()),
        ]
        ended = self._spawn(self._wait_for_end())
        outcomes: list[asyncio.Future[Any]] = [ended, self._stop_reason]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        for task in (*self._watching, ended):
            task.cancel()
        self._is_ending = True
        self._coordinator.begin_cleanup()
        if not self._stop_reason.done():
            self._evidence.exit_status = await self._root_status
            return self._evidence.exit_status
        self._evidence.stop = Stop(time.monotonic(), f"{self._stop_reason.result()}.")
        interruption = self._evidence.interruption
        return 128 + interruption.signal if interruption else STOPPED

    async def _keep_keeper_informed(self) -> None:
        """Tell the keeper which processes are the ranks, in case it has to clean up without us."""
        last_sent = None
        while True:
            current = (
                [rank.pid for rank in self._watcher.tracker.case.rank_map.mains],
                [entry.identified_as for entry in self._job.tree.live.values()],
            )
            if current != last_sent:
                self._keeper.send(roles.find_roles(self._job))
                last_sent = current
            await asyncio.sleep(UPDATE_KEEPER_EVERY_S)

    def _stop(self, reason: str) -> None:
        if not self._stop_reason.done() and not self._is_ending:
            debug.log("stopping the job: %s", reason)
            self._stop_reason.set_result(reason)

    def _on_reaped(self, pid: int, wait_status: int) -> None:
        if pid == self._keeper.root:
            self._set_root_status(os.waitstatus_to_exitcode(wait_status))
        self._job.tree.learn_status(pid, wait_status)

    def _set_root_status(self, status: int) -> None:
        if not self._root_status.done():
            self._root_status.set_result(shell_status(status))

    async def _wait_for_end(self) -> None:
        """Wait for the command and, if it ends well, for ranks that it left in the background."""
        while not self._root_status.done():
            await asyncio.wait([self._root_status], timeout=1.0)
            # The keeper reports the command's end, unless it has been killed.
            root = self._evidence.processes.get(self._keeper.root)
            if root and root.status is not None:
                self._set_root_status(root.status)
        if self._root_status.result() == 0 and not self._has_given_up:
            await background.wait_for_ranks(self._job)
        else:
            await self._signal_handler.note_fatal_signal(self._root_status.result())

    # After the job

    async def _conclude(self) -> RestartDecision | None:
        """Clean up and give the verdict. Return the decision to restart, once it is time to."""
        self._job.probes.drain()
        phase_clock.note_phases_seen(self._job, self._job.rank_map())
        self._watcher.coverage.finish(self._job.rank_map())
        leftovers = await self._cleanup.run(self._watcher.stuck)
        await self._anomalies.finish()
        self._ending = await self._coordinator.conclude(leftovers, self._is_in_a_hurry)
        result, is_own = self._ending
        if is_own or not self._job.options.placement.shares_output:
            self._console.end(result)
        await self._job.rescues.conclude(result.report, result.will_restart, self._console.tell)
        is_affected = self._evidence.partial_stop or not self._coordinator.is_done_alone()
        if self._status == 0 and result.report.stopped_by == "trainmedic" and is_affected:
            self._status = STOPPED  # a rank may answer our SIGTERM with status 0

        if result.will_restart:
            await self._monitor.finish(will_restart=True)
        await self._announce(result, is_own)
        if restart := await self._sequel.prepare(self._ending, self._environment_check.launch):
            return restart
        await termination_log.write(result.report, self._job.options.termination_log)
        await self._monitor.finish(will_restart=False)
        return None

    async def _announce(self, result: AttemptResult, is_own: bool) -> None:
        """Put an attempt's result into the metrics and the events."""
        if self._state.metrics:
            self._state.metrics.note_result(result)
        is_saved = self._finalizer.saved is not None
        await self._state.events.add_verdict(self._job.writer, result, is_own, is_saved)

    async def _finish_metrics(self) -> None:
        if metrics := self._state.metrics:
            is_requeue_due = bool(self._job.options.requeue and self._sequel.bad)
            await metrics.finish(
                self._console.tell, lambda: is_requeue_due or self._is_in_a_hurry()
            )

    def _choose_retry_status(self) -> None:
        options = self._job.options
        if not (options.retry_statuses and self._ending):
            return
        is_apart = options.placement.is_elastic or self._coordinator.is_done_alone()
        result = self._ending.result
        if self._sequel.bad:
            result = replace(result, retry="elsewhere")
        self._status = retry_statuses.choose(self._status, result, self._evidence, is_apart)

    async def _upload(self) -> None:
        """Copy the run folder, unless another node has judged the job and so has all evidence."""
        job, url = self._job, self._job.options.upload
        if not url or (self._ending and not self._ending.is_own):
            return
        outcome = await upload.copy(job.writer.path, url, job.evidence, lambda: job.is_out_of_time)
        self._console.tell(outcome)
        await until(lambda: job.output.has_written_messages, 1.0)  # even in a hurry

    async def _flush_messages(self) -> None:
        await until(
            lambda: self._job.output.has_written_messages or self._is_in_a_hurry(), FOR_EVER
        )

    def _is_in_a_hurry(self) -> bool:
        return self._signals.is_in_a_hurry

    # Our own errors

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Start a task whose error makes us give up the watch."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                self._give_up(task.exception())

        task = self._loop.create_task(work)
        self._tasks.add(task)  # the loop holds only a weak reference
        task.add_done_callback(on_done)
        return task

    def _give_up(self, error: BaseException | None) -> None:
        """End the watch after a bug of ours. The job goes on, with its output and its signals."""
        if error is None or self._has_given_up:
            return
        self._has_given_up = True
        for task in self._watching:
            task.cancel()
        self._stop_metrics()
        self._monitor.close()
        self._coordinator.withdraw()
        self._job.close_links()
        trace = "".join(traceback.format_exception(error))
        self._job.writer.note_gap(f"anything after an error in trainmedic: {trace}")
        self._console.tell(
            f"an error of its own ({error!r}) ends the watch; the job is not affected. "
            "Please report it"
        )

    def _stop_metrics(self) -> None:
        """Let them grow stale, as nothing is known of the job any more."""
        if self._following:
            self._following.cancel()

    async def _end_without_verdict(self, error: Exception) -> None:
        """Leave the clean-up to the keeper, after a bug of ours in the conclusion."""
        self._give_up(error)
        self._keeper.send("clean up" if self._status else "leave")
        await until(lambda: self._keeper.has_ended or self._is_in_a_hurry(), FOR_EVER)
        await self._cleanup.finish_output()
        summary = "trainmedic itself failed, and could not judge the job."
        report = Report(
            cause="unknown", certainty="unknown", summary=summary, job_exit_status=self._status
        )
        await self._job.writer.save(self._evidence, report)
        await self._announce(AttemptResult(report, Leftovers()), is_own=True)

    # Warnings

    def _on_warning(self, text: str, report: Report | None, evidence: Evidence) -> None:
        folder = self._job.options.folder
        self._state.notifier.send("warning", report, text, folder, self._console.tell)
        self._spawn(self._monitor.save_timeline())
        self._save(evidence)
        self._spawn(self._state.events.add_warning(self._job.writer, text, report))
        if self._state.metrics:
            self._state.metrics.note_warning()

    def _save(self, evidence: Evidence) -> None:
        if self._coordinator.may_save(evidence):
            self._spawn(self._job.writer.save(evidence))

    # Signals from outside

    def _on_signal(self) -> None:
        if number := self._state.front.next_signal():
            self._spawn(self._signal_handler.handle(number))

    def _save_early(self, with_report: bool) -> None:
        self._spawn(self._monitor.save_timeline())
        if with_report:
            self._spawn(
                self._finalizer.save_early_report(self._evidence, lambda: not self._is_ending)
            )


def _watcher_class(options: Options) -> type[StallWatcher]:
    if not launchers.serves_jobs(options.command):
        return StallWatcher
    from trainmedic.supervise.server_watcher import ServerWatcher  # it imports the leader's code

    return ServerWatcher
