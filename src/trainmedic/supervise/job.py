"""The live job: the collectors that follow it, wired to one body of evidence.

Every part of an attempt is given the `Job`, and finds there what all of them share.
"""

import asyncio
import importlib
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

from trainmedic import debug
from trainmedic.collect import libraries, secrets, snapshots, stacks, system, thread_dump
from trainmedic.collect.crashes import CrashListener, HeldCrash, open_echo
from trainmedic.collect.deadline import FOR_EVER, until, within
from trainmedic.collect.installed import InstalledFiles
from trainmedic.collect.probes import Probes
from trainmedic.collect.tree import ProcessTree
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.evidence import Evidence, Process, Report, Snapshot, Thread
from trainmedic.evidence.environment import Environment
from trainmedic.logs import catalogue, tracebacks
from trainmedic.process import procfs
from trainmedic.supervise.console import Console
from trainmedic.supervise.evidence_writer import EvidenceWriter
from trainmedic.supervise.job_output import JobOutput
from trainmedic.supervise.options import Options
from trainmedic.supervise.rescue import Place, Rescues
from trainmedic.supervise.warm_up import WarmUp

LAST_OUTPUT_CHARS = 16_000  # an abort's message can come with a long C++ backtrace
LOG_EVERY_S = 0.5
SAME_FAILURE_S = 10.0
UNWIND_QUEUE_S = 2.0  # when all ranks crash at once, the first native stacks are enough
OTHER_CRASHES_S, OUTPUT_DEADLINE_S = 10.0, 5.0


class Job:
    """One attempt's processes, probes and output, and the crashes that are being read."""

    def __init__(
        self,
        options: Options,
        keeper: int,
        listeners: Sequence[socket.socket],
        writer: EvidenceWriter,
        output: JobOutput,
        rescue_place: Place,
    ) -> None:
        events, crashes, bell, rescues = listeners
        self.options = options
        self.writer = writer
        self.evidence = writer.evidence
        self.environment = self.evidence.environment = Environment(
            system=system.describe(), variables=libraries.relevant_variables(os.environ)
        )
        self.output = output
        self.console = Console(output, writer)
        self.tree = ProcessTree(keeper, self.evidence)
        self.probes = Probes(events, bell, self.tree)
        self.crashes = CrashListener(crashes, self.tree, self._read_crash)
        self.rescues = Rescues(rescues, rescue_place, self.evidence)
        self.installed_files = InstalledFiles(self.evidence)
        self.warm_up = WarmUp(writer)
        self.is_out_of_time = False  # the user will not wait for a checkpoint
        self.on_crash: list[Callable[[Process], Awaitable[None]]] = []  # while the process is held
        self.on_warning: list[Callable[[str, Report | None, Evidence], None]] = []
        self._are_links_closed = False
        self._unwinding = asyncio.Lock()
        self._being_read: set[int] = set()  # the pids of crashes that are not ready to be released

    def case(self) -> Case:
        """Return the evidence as it is now, prepared for diagnosis."""
        return Case(self.evidence, catalogue.load())

    def rank_map(self) -> RankMap:
        """Return the ranks by the evidence as it is now."""
        return self.case().rank_map

    def warn(
        self,
        text: str,
        report: Report | None = None,
        evidence: Evidence | None = None,
        is_incident: bool = True,
    ) -> None:
        """Print a warning and pass it on. A leader gives the whole job's `evidence` to save."""
        if is_incident:
            self.writer.note_incident(f"{text}. {report.summary}" if report else f"{text}.")
        self.console.warn(text, report)
        for hook in self.on_warning:
            hook(text, report, evidence or self.evidence)

    def is_empty(self) -> bool:
        """Return whether all of the job's processes have ended."""
        self.tree.scan()
        return not self.tree.live

    async def catch_up(self) -> None:
        """Learn all that can be known of the processes by now, as a final decision needs."""
        self.tree.scan(thorough=True)
        await self.tree.identify()
        self.probes.drain()

    async def follow_log(self) -> None:
        """Keep the count of bytes in the job's log file up to date, until cancelled.

        Output stands in for steps that are not seen. The kernel's count of each process's writes
        shows it, so the file is read only if that is hidden, as in a sandbox or for another user.
        """
        checked: set[int] = set()
        is_hidden = not procfs.io(os.getpid()).read_bytes
        while True:
            await asyncio.sleep(LOG_EVERY_S)
            is_hidden |= any(map(_hides_io_counts, self.tree.live.keys() - checked))
            checked = set(self.tree.live)
            if is_hidden:
                await self.output.tail(FOR_EVER, lambda _: None)

    def close_links(self) -> None:
        """Close the links. The probes then do nothing, and the job runs as it would alone."""
        if not self._are_links_closed:
            self._are_links_closed = True
            self.probes.close()
            self.crashes.close()

    async def snapshot(
        self, read_silent: Collection[Process] = (), only: Collection[int] | None = None
    ) -> Snapshot:
        """Sample every process, or `only` these pids.

        Those in `read_silent` are read from outside if need be.
        """
        self.probes.drain()
        mains = {process.pid for process in self.rank_map().mains}
        silent = [process.pid for process in read_silent]
        snapshot = await snapshots.take(self.tree, self.probes, mains, silent, only)
        await self.installed_files.look_up(snapshot, self.evidence.processes)
        return snapshot

    async def snapshot_failure(self) -> None:
        """Record what the ranks had issued when the first of them failed."""
        earlier = self.evidence.at_failure
        if earlier is None or time.monotonic() - earlier.time > SAME_FAILURE_S:
            self.evidence.at_failure = Snapshot(time.monotonic(), {})  # keeps a second caller out
            self.evidence.at_failure = await self.snapshot()

    async def _read_crash(self, held: HeldCrash) -> None:
        """Read a process that is held in its crash, release it, and pass on its dump."""
        pid, crash = held.process.pid, held.crash
        debug.log("holding pid %d, which has crashed", pid)
        self.probes.drain()
        echo_fd = self.probes.echo_fds.get(pid)  # where the job's own faulthandler would write
        echo = None if echo_fd is None else await open_echo(pid, echo_fd)
        self._being_read.add(pid)
        try:
            await held.find_thread()
            threads = await self._read_held(held)
        finally:
            self._being_read.discard(pid)
        # Once the process is released, its dump races with whatever the job prints next.
        importlib.import_module("trainmedic.logs.parsers.dumps")
        output = await self.output.tail(OUTPUT_DEADLINE_S, self.writer.note_gap)
        # When one rank dies its launcher sends SIGTERM to the others, and one that is still held
        # would die of that.
        await until(lambda: not self._being_read, OTHER_CRASHES_S)
        debug.log("releasing pid %d", pid)
        own_dump = tracebacks.without_probe(await held.release())
        dump = thread_dump.add_threads(own_dump, threads, held.own_tid)
        tracebacks.read_dump(dump, crash)
        if crash.signal == signal.SIGABRT:
            crash.last_output = secrets.scrub_end(output, LAST_OUTPUT_CHARS)
        if echo is not None:
            with debug.ignoring(OSError):
                await within(OUTPUT_DEADLINE_S, lambda: self._echo(echo, dump))
        elif echo_fd is not None:
            self.output.write_message(dump)

    def _echo(self, fd: int, dump: str) -> None:
        try:
            self.output.write_for_job(fd, dump.encode(errors="replace"))
        finally:
            os.close(fd)

    async def _read_held(self, held: HeldCrash) -> tuple[Thread, ...]:
        """Read all that ends with the process, and return its Python threads if it has several."""
        pid = held.process.pid
        asking = asyncio.create_task(held.ask_for_threads(self.probes))
        hooks = [hook(held.process) for hook in self.on_crash]
        await asyncio.gather(asking, self._read_native_stacks(held), *hooks)
        if threads := asking.result():
            return threads
        if len(procfs.thread_ids(pid)) <= 1:
            return ()
        try:
            return await stacks.paused_python_stacks(pid)
        except stacks.StackError as error:
            missing = f"the Python stacks of the threads of pid {pid} that did not crash"
            self.writer.note_gap(f"{missing}: {error}")
            return ()

    async def _read_native_stacks(self, held: HeldCrash) -> None:
        async with self._unwinding:
            if time.monotonic() - held.crash.time >= UNWIND_QUEUE_S:
                debug.log("no time is left for the native stack of pid %d", held.process.pid)
                return
            if held.process.membership:
                await self.snapshot_failure()
            self.warm_up.expect_failure(self.rank_map().mains)  # the unwinding keeps us waiting
            try:
                await held.read_native()
            except stacks.StackError as error:
                self.writer.note_gap(f"the native stack of pid {held.process.pid}: {error}")


def not_ended(processes: Iterable[Process]) -> list[Process]:
    """Return those that were alive at the last scan."""
    return [process for process in processes if not process.ending]


def _hides_io_counts(pid: int) -> bool:
    return not procfs.read(f"/proc/{pid}/io") and procfs.stat(pid) is not None
