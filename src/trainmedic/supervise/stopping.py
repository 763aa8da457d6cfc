"""Ends the job's processes, or only some ranks, and completes the evidence with their output.

`process.termination` sends the signals. This module says what it may signal, and what counts as
saving a checkpoint.
"""

import asyncio
import signal
import time
from collections.abc import Collection, Iterable

from msgspec import Struct

from trainmedic import debug
from trainmedic.collect import checkpoints, secrets, stacks
from trainmedic.collect.deadline import FOR_EVER, until, within
from trainmedic.diagnose import diagnosis, saving
from trainmedic.evidence import Process, Report, Snapshot
from trainmedic.evidence.decisions import Leftovers
from trainmedic.logs import catalogue, tracebacks
from trainmedic.process import procfs, termination
from trainmedic.process.procfs import Stat
from trainmedic.report import verdicts, words
from trainmedic.supervise import group_signals, roles
from trainmedic.supervise.environment_check import EnvironmentCheck
from trainmedic.supervise.job import OUTPUT_DEADLINE_S, Job, not_ended
from trainmedic.supervise.keeper_link import Keeper
from trainmedic.supervise.signals import ReceivedSignals

KEPT_OUTPUT_CHARS, KEPT_TRACEBACKS = 16_000, 32
LAST_PROCESSES_S = 1.0  # multiprocessing's resource tracker ends just after its parent
TIME_LIMIT_WARNING_S = 600.0  # an end this soon after a scheduler's warning is the answer to it

RECENT_PROGRESS_S = 3.0
START_TIME_SLACK_S = 0.1  # /proc gives a process's start only to a clock tick


class StopOutcome(Struct, frozen=True):
    """How many processes a stop has ended, and those that outlasted SIGKILL."""

    stopped: int
    survivors: list[Stat]


class AttemptCleanup(Struct):
    """The clean-up after the job has ended, or is to be stopped."""

    job: Job
    keeper: Keeper
    signals: ReceivedSignals
    environment_check: EnvironmentCheck

    async def run(self, stuck: list[Process]) -> Leftovers:
        """Clean up, and return what was done. `stuck` is the rank that the job was stopped for."""
        job = self.job
        if job.crashes.in_progress:
            await asyncio.wait(job.crashes.in_progress)
        job.warm_up.cancel()
        await job.catch_up()
        await self.environment_check.take_last_look()
        for process in stuck:
            await add_native_stack(job, process)
        outcome = await self._end_processes()
        await self.environment_check.finish()
        await job.rescues.finish()
        job.close_links()
        await self.finish_output()
        await self._read_output()
        await job.installed_files.look_up(job.evidence.processes, job.evidence.printed)
        await checkpoints.find_damage(job.evidence)
        self.keeper.send("leave")
        if outcome is None:
            return Leftovers(left_running=len(job.tree.live))
        job.console.name_survivors(outcome.survivors)
        left_running = len(job.tree.live) - len(outcome.survivors)
        return Leftovers(outcome.stopped, left_running, self._obstacle_to_restart(outcome))

    async def finish_output(self) -> None:
        """Wait until the job's output has been passed on."""
        self.job.output.finish()
        await until(lambda: self.job.output.is_finished or self.signals.is_in_a_hurry, FOR_EVER)

    async def _end_processes(self) -> StopOutcome | None:
        """Stop all that is left. Return None if the command ended well, and needs no such stop."""
        job, evidence = self.job, self.job.evidence
        has_hidden_failure = evidence.exit_status == 0 and self._has_failed()
        may_restart = has_hidden_failure and job.options.restarts
        if evidence.exit_status != 0 or evidence.interruption or may_restart:
            signalled = None if evidence.stop else await self.signals.broadcast()
            self.keeper.send("stopping")
            return await stop(job, signalled)
        # What a script leaves running on purpose stays. What a failed rank leaves does not.
        if has_hidden_failure:
            await end_ranks(job, job.rank_map().mains)
        await until(job.is_empty, LAST_PROCESSES_S)
        return None

    def _has_failed(self) -> bool:
        return diagnosis.has_failed(self.job.evidence, catalogue.load())

    def _judge(self) -> Report:
        return verdicts.judge(self.job.evidence, catalogue.load())

    async def _read_output(self) -> None:
        """Add the output's end to the evidence, and the errors in it if they are the job's."""
        job, evidence = self.job, self.job.evidence
        tail = await job.output.tail(OUTPUT_DEADLINE_S, job.writer.note_gap)
        evidence.output = secrets.scrub_end(tail, KEPT_OUTPUT_CHARS)
        if job.options.placement.is_alone and job.output.has_other_writers(self._written_by_job()):
            if evidence.exit_status:
                job.writer.note_gap(
                    "errors in the job's output: another program writes to the same file"
                )
            return
        first_rank = min(job.rank_map().ranks_of(evidence.processes.values()), default=0)
        evidence.printed = tracebacks.find_tracebacks(tail, first_rank)[-KEPT_TRACEBACKS:]
        if not evidence.exit_status:
            return
        report = self._judge()
        # A line that the probe saw beats any in the output.
        if report.cause == "unknown" and not report.locations:
            from trainmedic.logs import reader  # slow to import, and seldom needed

            signatures = catalogue.read()
            evidence.transcript = reader.read_text(evidence.output, "the output's end", signatures)

    def _written_by_job(self) -> int | None:
        """Return the bytes that its processes have written anywhere, if the kernel counts them."""
        read, written = procfs.io(self.keeper.pid)  # with all that the keeper has reaped
        if not read:
            return None
        return written + sum(procfs.io(pid).written_bytes for pid in self.job.tree.live)

    def _obstacle_to_restart(self, outcome: StopOutcome) -> str | None:
        evidence = self.job.evidence
        if outcome.survivors:
            pid = outcome.survivors[0].pid
            return f"pid {pid} on {evidence.host} will not die, and may hold a GPU"
        if self.signals.is_restart_called_off:
            return "the job was ended from outside"
        was_warned = time.monotonic() - self.signals.time_limit_warned_at < TIME_LIMIT_WARNING_S
        if was_warned and not evidence.stop:
            return "it ended after a signal such as schedulers send before a time limit"
        return None


async def add_native_stack(job: Job, process: Process) -> None:
    """Read the native stack of a stuck process that spins: its Python line does not say where."""
    sample = job.evidence.stall[-1].samples.get(process.pid) if job.evidence.stall else None
    if sample and sample.state == "R" and sample.stack and not process.ending:
        with debug.ignoring(stacks.StackError):
            sample.native = (await stacks.native_stacks(process.pid)).get(process.pid, ())


async def stop(job: Job, signalled: int | None) -> StopOutcome:
    """End all of the job but what it has detached.

    `signalled` is a signal that its processes have had from outside, and may be acting on.
    """
    if await _has_ended(job) and await _has_ended(job):  # one scan can miss a process
        return StopOutcome(0, [])
    processes = SupervisedProcesses(job)
    terminator = termination.Terminator(
        processes,
        job.options.grace_s,
        on_long_wait=lambda: job.console.tell(
            f"giving the job up to {words.duration(job.options.grace_s)} to finish what it does on "
            "the signal; Ctrl-C cuts that short"
        ),
        is_out_of_time=lambda: job.is_out_of_time,
    )
    await processes.spare_detached()
    attached = job.tree.attached
    rank_map = job.rank_map()
    mains = processes.stats(main for main in rank_map.mains if main.pid in attached)
    if job.rescues.is_following(attached):
        processes.send(processes.stats(rank_map.launchers()), signal.SIGSTOP)  # it would kill them
        await job.rescues.ask(attached, lambda: job.is_out_of_time)
    if signalled:
        main_pids = {main.pid for main in mains}
        reached = [
            entry.stat
            for pid, entry in attached.items()
            if pid in main_pids or group_signals.is_in_our_group(pid)
        ]
        # It is too late to see where they stood before the signal, so any stack counts as moved.
        no_stacks = Snapshot(time.monotonic(), {})
        check = _CheckpointCheck(job, processes.records(reached), signalled, no_stacks)
        await terminator.wait_while_saving(reached, check)
    launchers = processes.stats(rank_map.launchers())
    torchruns = [
        (job.tree.live[launcher.pid].stat, launcher.command)
        for launcher in processes.records(launchers)
        if roles.is_torchrun(launcher)
    ]
    await terminator.terminate(mains, launchers, kill_outright=torchruns)
    await termination.kill_all(processes)
    stopped = (attached.keys() | processes.killed_last) - job.tree.live.keys()
    return StopOutcome(len(stopped), [entry.stat for entry in job.tree.attached.values()])


async def _has_ended(job: Job) -> bool:
    if not job.tree.live:
        await job.catch_up()
    return not job.tree.live


async def end_ranks(job: Job, ranks: Collection[Process]) -> None:
    """End these ranks and their helpers, and nothing else."""
    rank_map = job.rank_map()
    processes = SupervisedProcesses(job)
    terminator = termination.Terminator(
        processes, job.options.grace_s, is_out_of_time=lambda: job.is_out_of_time
    )
    await processes.spare_detached(settle_s=0)  # what was spared earlier may be a rank by now
    await job.rescues.ask([rank.pid for rank in ranks], lambda: job.is_out_of_time)
    await terminator.ask_to_end(processes.stats(ranks))
    dying = [rank for rank in processes.stats(ranks) if rank.is_dying_of_sigterm]
    await termination.wait_for_end(processes, dying, termination.SHORT_GRACE_S)
    await processes.spare_detached()
    for rank in ranks:
        processes.send(processes.stats([rank, *rank_map.helpers(rank)]), signal.SIGKILL)


class SupervisedProcesses(termination.ProcessSet):
    """The job's process tree, which records each signal and sends none to a detached process."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tree = job.tree
        self.killed_last: set[int] = set()  # the pids that were left for `kill_all`

    def stats(self, processes: Iterable[Process]) -> list[Stat]:
        """Return the kernel's view of those of these processes that live."""
        live = self._tree.live
        return [live[process.pid].stat for process in processes if process.pid in live]

    def records(self, processes: Iterable[Stat]) -> list[Process]:
        """Return the evidence's records of those of these processes that live."""
        live = self._tree.live
        return [
            live[process.pid].process
            for process in processes
            if process.pid in live and live[process.pid].stat.identity == process.identity
        ]

    async def find_members(self) -> list[Stat]:
        await self.spare_detached()
        return self._not_yet_signalled()

    async def find_members_to_kill(self) -> list[Stat]:
        self._tree.scan(thorough=True)
        if self._not_yet_signalled():
            await self.spare_detached(settle_s=0)
        self.killed_last.update(self._tree.attached)
        return [entry.stat for entry in self._tree.attached.values()]

    async def watch_saving(self, processes: Collection[Stat]) -> termination.SavingCheck:
        records = self.records(processes)
        handling = _catching(self._job, records, signal.SIGTERM)
        before = await self._job.snapshot(handling) if handling else None
        return _CheckpointCheck(self._job, records, signal.SIGTERM, before)

    def alive(self, processes: Iterable[Stat]) -> list[Stat]:
        self._tree.scan()
        return self.stats(self.records(processes))

    async def pause(self, seconds: float) -> None:
        await self._tree.wait_for_an_end(seconds)

    def send(self, processes: Iterable[Stat], number: int) -> None:
        for process in self.records(processes):
            self._tree.signal(process.pid, number)

    async def spare_detached(self, settle_s: float = roles.SETTLE_S) -> None:
        """Mark what the job has detached on purpose. A handler for our SIGTERM may detach more."""
        job, tree = self._job, self._tree
        await until(self._has_settled, settle_s)
        await job.catch_up()
        known_roles = roles.find_roles(job)
        examined = {pid: entry.stat for pid, entry in tree.live.items()}
        earlier = tree.live.keys() - tree.attached.keys()
        spared = await within(
            FOR_EVER, lambda: roles.find_detached(list(examined.values()), known_roles, earlier)
        )
        for pid, entry in tree.live.items():  # parents come first
            if pid not in examined and entry.stat.parent in spared:
                spared.add(pid)
            entry.is_detached = pid in spared and not entry.is_being_ended

    def _has_settled(self) -> bool:
        self._tree.scan(thorough=True)
        return not any(map(roles.is_starting, self._not_yet_signalled()))

    def _not_yet_signalled(self) -> list[Stat]:
        return [entry.stat for entry in self._tree.attached.values() if not entry.is_being_ended]


class _CheckpointCheck(termination.SavingCheck):
    """Watches processes that got signal `number`. A stack that differs from `before` has moved."""

    def __init__(
        self, job: Job, processes: list[Process], number: int, before: Snapshot | None
    ) -> None:
        self._job = job
        self._processes = processes
        self._number = number
        self._before = before
        self._signalled_at = time.monotonic()
        self._written: dict[int, int] = {}

    def start_interval(self) -> None:
        rank_map = self._job.rank_map()
        self._written = {
            writer.pid: procfs.io(writer.pid).written_bytes
            for process in self._alive()
            for writer in (process, *rank_map.helpers(process))
        }
        self._job.probes.ask_for_progress()

    async def is_saving(self) -> bool:
        alive = self._alive()
        rank_map = self._job.rank_map()
        handling = _catching(self._job, alive, self._number)
        helpers = [helper for process in handling for helper in rank_map.helpers(process)]
        savers = list(filter(saving.may_save, helpers))
        if any(map(self._has_written, (*alive, *savers))):
            return True
        if any(map(self._has_progressed, handling)):  # it ends its step, or gathers shards
            return True
        children = (child for process in handling for child in rank_map.descendants(process))
        if any(map(self._may_be_from_trap, children)):
            return True
        readable = [process for process in handling if process.python or process in rank_map.mains]
        if not (self._before and readable):
            return False
        now = await self._job.snapshot(readable)
        return saving.may_be_saving(self._before, now, readable, savers)

    def _alive(self) -> list[Process]:
        self._job.tree.scan()
        return not_ended(self._processes)

    def _has_written(self, process: Process) -> bool:
        if process.pid not in self._written:
            return False
        added = procfs.io(process.pid).written_bytes - self._written[process.pid]
        return added > saving.SAVING_BYTES

    def _has_progressed(self, process: Process) -> bool:
        recently = max(self._signalled_at, time.monotonic() - RECENT_PROGRESS_S)
        return process.last_progress > recently

    def _may_be_from_trap(self, child: Process) -> bool:
        """Return whether it has started since the signal, as the commands of a shell's trap do."""
        return not child.ending and child.started > self._signalled_at - START_TIME_SLACK_S


def _catching(job: Job, alive: Iterable[Process], number: int) -> list[Process]:
    """Return those of these live processes that have a handler for the signal."""
    return [process for process in alive if job.tree.live[process.pid].stat.catches(number)]
