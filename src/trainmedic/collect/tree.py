"""Follows the job's processes from outside: which there are, and how each one ended."""

import asyncio
import os
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from trainmedic.collect import identity, memory
from trainmedic.collect.deadline import within
from trainmedic.debug import ignoring
from trainmedic.evidence import Ending, Evidence, Process
from trainmedic.iterables import group_by
from trainmedic.process import procfs

KEPT_ENDED = 128  # of each: ranks, failed processes, and the rest
IDENTITY_DEADLINE_S = 2.0
MEMORY_EVERY_S = 2.0
KEPT_SIZES = 8
STATUS_DEADLINE_S = 1.0  # for the parent of an ended process to reap it


@dataclass
class LiveProcess:
    """A running process of the job: its record, and what is needed to follow it."""

    process: Process
    stat: procfs.Stat
    pidfd: int | None
    cgroup: str | None
    identified_as: tuple[str, tuple[int, ...]] | None = None
    is_being_ended: bool = False  # we have sent it SIGTERM or SIGKILL
    is_detached: bool = False  # by the job, on purpose; it is never signalled
    resident_bytes: deque[int] = field(default_factory=lambda: deque(maxlen=KEPT_SIZES))

    @property
    def program(self) -> tuple[str, tuple[int, ...]]:
        """A value that changes with each exec.

        The name alone does not: a shell's fork that runs `RANK=1 sh train.sh` keeps it.
        """
        return self.stat.name, self.stat.image

    def close_pidfd(self) -> None:
        if self.pidfd is not None:
            asyncio.get_running_loop().remove_reader(self.pidfd)
            os.close(self.pidfd)
            self.pidfd = None


class ProcessTree:
    """The descendants of `anchor`, which must be a subreaper. Only they are ever signalled."""

    def __init__(self, anchor: int, evidence: Evidence) -> None:
        self.live: dict[int, LiveProcess] = {}
        self._anchor = anchor
        self._evidence = evidence
        self._scanned_pids: set[int] = set()
        self._ended: dict[int, LiveProcess] = {}  # each keeps its pidfd while its status may come
        self.memory = memory.MemoryWatch()
        self.memory.sample([memory.find_cgroup(anchor)])
        self._memory_time = 0.0
        self._identifying = asyncio.Lock()
        self._next_end: asyncio.Future[None] | None = None

    @property
    def attached(self) -> dict[int, LiveProcess]:
        """The live processes, without those that the job has detached."""
        return {pid: entry for pid, entry in self.live.items() if not entry.is_detached}

    def last_stat(self, pid: int) -> procfs.Stat | None:
        """Return what the kernel last showed of a process, even of one that has ended."""
        entry = self.live.get(pid) or self._ended.get(pid)
        return entry.stat if entry else None

    def scan(self, thorough: bool = False) -> None:
        """Find new processes and ended ones.

        Unless it is `thorough`, it trusts that no pid was reused since the last scan.
        """
        for pid in list(self.live):
            self._refresh(pid)
        for entry in self._ended.values():
            self._fetch_status(entry)
        if self.live or not procfs.is_childless(self._anchor):  # or else no process can be ours
            self._add_new(thorough)
        if time.monotonic() - self._memory_time >= MEMORY_EVERY_S:
            self._memory_time = time.monotonic()
            self.memory.sample(entry.cgroup for entry in self.live.values())
            for entry in self.live.values():
                entry.resident_bytes.append(entry.stat.resident_bytes)
        self._forget_old()

    def admit(self, pid: int) -> Process | None:
        """Return the record of `pid`, which may be new, if it verifiably belongs to the job."""
        unknown = []  # the process and its ancestors, up to one that is known
        ancestor = pid
        while ancestor != self._anchor and not self._refresh(ancestor):
            stat = procfs.stat(ancestor)
            if stat is None or stat.parent == 0:
                return None
            unknown.append(stat)
            ancestor = stat.parent
        for stat in reversed(unknown):
            self._add(stat)
        return self._evidence.processes.get(pid)

    def admit_ended(self, pid: int, parent: int, started: float) -> Process | None:
        """Return a record for a process that ended unseen, if its parent belongs to the job."""
        processes = self._evidence.processes
        if pid in processes:
            return processes[pid]
        if parent == self._anchor or parent in processes or self.admit(parent):
            processes[pid] = Process(pid, parent, started, ending=Ending(time.monotonic()))
        return processes.get(pid)

    def learn_status(self, pid: int, wait_status: int) -> None:
        """Record the status with which its parent has reaped `pid`."""
        self._refresh(pid)
        process = self._evidence.processes.get(pid)
        if process and process.ending and process.ending.status is None:
            self._record_status(process, wait_status)

    def signal(self, pid: int, number: int) -> None:
        """Signal a live process, unless the job has detached it."""
        entry = self.live.get(pid)
        if entry is None or entry.is_detached:
            return
        if number in (signal.SIGTERM, signal.SIGKILL):
            entry.is_being_ended = True
            self._evidence.signalled.setdefault(pid, time.monotonic())
        procfs.send_signal(entry.stat, number)

    async def wait_for_an_end(self, seconds: float) -> None:
        """Sleep until a process ends, but for no longer than this."""
        self._next_end = self._next_end or asyncio.get_running_loop().create_future()
        await asyncio.wait([self._next_end], timeout=seconds)

    def close(self) -> None:
        for entry in (*self.live.values(), *self._ended.values()):
            entry.close_pidfd()
        self.live = {}
        self.memory.close()

    async def identify(self) -> None:
        """Read the command and variables of each process that is new or runs a new program."""
        async with self._identifying:  # a second caller needs what the first is still reading
            unknown = [
                entry for entry in self.live.values() if entry.identified_as != entry.program
            ]
            await asyncio.gather(*map(self._identify, unknown))

    async def _identify(self, entry: LiveProcess) -> None:
        process = entry.process
        program = entry.program  # it may run yet another while this one is read
        with ignoring(OSError):
            command, directory, environment = await within(
                IDENTITY_DEADLINE_S, lambda: identity.read(process.pid)
            )
            if command:
                process.command = command
                process.directory = directory
                from_probe = process.environment if process.python else {}
                process.environment = environment | from_probe
                entry.cgroup = memory.find_cgroup(process.pid) or entry.cgroup
        entry.identified_as = program

    def _add_new(self, thorough: bool) -> None:
        present = procfs.pids()
        new = present - (set(self.live) if thorough else self._scanned_pids)
        self._scanned_pids = present
        for stat in procfs.descendants([self._anchor, *self.live], new):
            self._add(stat)

    def _add(self, stat: procfs.Stat) -> None:
        if stat.pid in self.live or (stat.is_dead and stat.pid in self._evidence.processes):
            return
        try:
            pidfd = procfs.open_pidfd(stat.pid, stat.start_ticks)
        except ProcessLookupError:
            return
        process = Process(stat.pid, stat.parent, stat.started, command=(stat.name,))
        self._evidence.processes[stat.pid] = process
        self._evidence.signalled.pop(stat.pid, None)  # an earlier process had this pid
        self.live[stat.pid] = LiveProcess(process, stat, pidfd, memory.find_cgroup(stat.pid))
        if pidfd is not None:
            asyncio.get_running_loop().add_reader(pidfd, self._refresh, stat.pid)
        self._refresh(stat.pid)

    def _refresh(self, pid: int) -> bool:
        """Read the state of a known process again, and return whether it lives."""
        entry = self.live.get(pid)
        if entry is None:
            return False
        stat = procfs.stat(pid)
        if stat and stat.identity == entry.stat.identity:
            entry.stat = stat
            if not stat.is_dead:
                return True
        self._record_end(entry)
        return False

    def _record_end(self, entry: LiveProcess) -> None:
        pid = entry.process.pid
        if earlier := self._ended.get(pid):  # the pid has been reused
            earlier.close_pidfd()
        self._ended[pid] = self.live.pop(pid)
        if entry.pidfd is not None:
            asyncio.get_running_loop().remove_reader(entry.pidfd)
        entry.process.ending = Ending(time.monotonic(), by_trainmedic=entry.is_being_ended)
        if entry.stat.is_dead:  # a zombie shows its status
            self._record_status(entry.process, entry.stat.wait_status)
        self._fetch_status(entry)
        if self._next_end:
            self._next_end.set_result(None)
            self._next_end = None

    def _fetch_status(self, entry: LiveProcess) -> None:
        """Try to learn an ended process's status, and close its pidfd once that is done with."""
        ending = entry.process.ending
        if entry.pidfd is None or ending is None:
            return
        if ending.status is None and (status := procfs.reaped_status(entry.pidfd)) is not None:
            self._record_status(entry.process, status)
        if ending.status is not None or time.monotonic() - ending.time > STATUS_DEADLINE_S:
            entry.close_pidfd()

    def _record_status(self, process: Process, wait_status: int) -> None:
        assert process.ending is not None
        process.ending.status = os.waitstatus_to_exitcode(wait_status)
        if process.ending.status == -signal.SIGKILL and not process.ending.by_trainmedic:
            entry = self._ended.get(process.pid)
            cgroup, trend = (entry.cgroup, entry.resident_bytes) if entry else (None, ())
            process.ending.memory = self.memory.facts(process.pid, cgroup, trend)

    def _forget_old(self) -> None:
        """Keep the evidence bounded, however many workers a month of epochs starts."""
        processes = self._evidence.processes
        if len(processes) - len(self.live) <= KEPT_ENDED:
            return
        ended = [
            process
            for process in processes.values()
            if process.ending and process.pid != self._evidence.root
        ]
        ended.sort(key=attrgetter("ending.time", "pid"))
        for of_one_kind in group_by(ended, _kind_of_ended).values():
            for gone in of_one_kind[:-KEPT_ENDED]:
                del processes[gone.pid]
                if entry := self._ended.pop(gone.pid, None):
                    entry.close_pidfd()
                for child in processes.values():
                    if child.parent == gone.pid:
                        child.parent = gone.parent


def _kind_of_ended(process: Process) -> str:
    """Return the process's quota of records, so that workers do not crowd out what matters."""
    if process.membership:
        return "rank"
    return "failed" if process.status else "other"
