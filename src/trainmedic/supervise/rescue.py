"""The supervisor's part in `guard.steps`. The ranks do the rest: see `guard.rescue`.

It names the place for rescued state, asks the ranks to save before it ends them, and holds each
rank's journal, which it writes out if the rank dies. A job without `guard.steps` never connects.
"""

import asyncio
import functools
import os
import shutil
import signal
import socket
import time
import zlib
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trainmedic import debug
from trainmedic.collect import probes
from trainmedic.collect.deadline import FOR_EVER, until, within
from trainmedic.evidence import Evidence, Report
from trainmedic.evidence.checkpoints import Checkpoints, Resumption
from trainmedic.process import procfs
from trainmedic.storage import files

FIRST_ANSWER_S = 3.0  # a rank that holds the GIL never answers
SILENCE_S = 60.0  # a rank that is saving reports each second, unless the disk or its GPU hangs
DISK_DEADLINE_S = 30.0
MESSAGE_BYTES = 2**16


class _Following(msgspec.Struct, tag="following"):
    """A loop has begun. The journal's descriptor comes with this."""

    rank: int
    marks: str  # the journal's file
    faulty: str  # the file that is to exist if the rank's GPU is found faulty
    resumption: Resumption | None = None  # if it has taken up a rescued state

    @property
    def generation(self) -> Path:
        """The folder that all ranks of the loop share."""
        return Path(self.marks).parent


class _Saving(msgspec.Struct, tag="saving"):
    """A rescue has begun, or is getting on."""


class _Saved(msgspec.Struct, tag="saved"):
    """A rescue is over."""

    step: int | None
    reason: str | None  # why the rank's weights were not saved


class _Finished(msgspec.Struct, tag="finished"):
    """The loop has ended well."""


_DECODER = msgspec.json.Decoder(_Following | _Saving | _Saved | _Finished)


@dataclass
class _Loop:
    """One rank's loop of `guard.steps`."""

    socket: socket.socket
    pid: int
    names: _Following | None = None
    journal: int | None = None
    is_open: bool = True
    deadline: float = 0.0  # until when it is waited for


class Place:
    """The folder for the rescued state of all attempts of a run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.jobs: set[Path] = set()  # the subfolders that this run's ranks have used

    def close(self, has_finished: bool, may_come_back: bool) -> list[str]:
        """Remove the state, keep it, or put it where no later run takes it. Return what to say."""
        notices = []
        for job in self.jobs:
            latest = max((file.parent.name for file in job.glob("*/weights-*")), default=None)
            if has_finished:
                shutil.rmtree(job, ignore_errors=True)
            elif latest and may_come_back:
                notices.append(f"The rescued state stays in {job}, for when this job is run again")
            elif latest:
                notices.append(self._set_aside(job, latest))
        if has_finished:
            with debug.ignoring(OSError):
                self.path.rmdir()
        return notices

    def _set_aside(self, job: Path, generation: str) -> str:
        """Rename it, as whoever runs a failed job again by hand has probably changed something."""
        aside = job.with_name(f"unused-{job.name}-{generation}")
        for older in set(self.path.glob(f"unused-{job.name}-*")) - {aside}:
            shutil.rmtree(older, ignore_errors=True)
        with debug.ignoring(FileNotFoundError):  # another node has done it
            job.rename(aside)
        return (
            f"The rescued state is in {aside}; to go on from it, "
            f"rename it to {job.name} and run with the same --dir"
        )


class Rescues:
    """The loops of one attempt on this node."""

    def __init__(self, listener: socket.socket, place: Place, evidence: Evidence) -> None:
        self._listener = listener
        self._place = place
        self._evidence = evidence
        self._loops: list[_Loop] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._event_loop = asyncio.get_running_loop()
        self._event_loop.add_reader(listener, self._accept)

    def is_following(self, pids: Collection[int]) -> bool:
        """Return whether any of these processes is in a loop."""
        return bool(self._open_loops(pids))

    async def ask(self, pids: Collection[int], is_out_of_time: Callable[[], bool]) -> None:
        """Have these processes save their state, and wait for as long as they get on with it."""
        loops = self._open_loops(pids)
        for loop in loops:
            stat = procfs.stat(loop.pid)
            if stat and stat.state not in "Tt":
                loop.deadline = max(loop.deadline, time.monotonic() + FIRST_ANSWER_S)
                _send(loop, b"save")

        def is_over() -> bool:
            return is_out_of_time() or all(loop.deadline < time.monotonic() for loop in loops)

        await until(is_over, FOR_EVER)
        for loop in loops:
            _send(loop, b"go on")  # its own handler for SIGTERM may want to end the step

    async def finish(self) -> None:
        """Write the journals of the ranks that have been ended, and let go of all."""
        self.close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def close(self) -> None:
        """Stop listening."""
        if self._listener.fileno() >= 0:
            self._event_loop.remove_reader(self._listener)
            self._listener.close()
        for loop in self._loops:
            while loop.is_open and self._read(loop):
                pass
            self._close(loop)

    async def conclude(
        self, report: Report, will_restart: bool, tell: Callable[[str], None]
    ) -> None:
        """Bar the weights from a faulty GPU, and tidy up after the last attempt."""
        if not self._place.jobs:
            return
        with debug.ignoring(OSError):
            if report.cause == "gpu-hardware":
                await within(DISK_DEADLINE_S, functools.partial(self._bar_culprits, report))
            if not will_restart:
                close = functools.partial(
                    self._place.close, self._has_finished(report), self._may_come_back(report)
                )
                for notice in await within(DISK_DEADLINE_S, close):
                    tell(notice)

    def _has_finished(self, report: Report) -> bool:
        return report.cause == "none" and not self._evidence.interruption

    def _may_come_back(self, report: Report) -> bool:
        """Return whether a scheduler, or whoever has preempted the job, may run it again."""
        if interruption := self._evidence.interruption:
            return interruption.signal != signal.SIGINT
        is_scheduled = "SLURM_JOB_ID" in os.environ or "KUBERNETES_SERVICE_HOST" in os.environ
        return report.cause == "killed" or (is_scheduled and not os.isatty(0))

    def _bar_culprits(self, report: Report) -> None:
        """If the verdict names no rank, any of them may have had the faulty GPU."""
        culprits = {culprit.rank for culprit in report.culprits} - {None}
        for names in filter(None, (loop.names for loop in self._loops)):
            if names.rank in culprits or not culprits:
                _write(Path(names.faulty), b"")

    def _open_loops(self, pids: Collection[int]) -> list[_Loop]:
        return [loop for loop in self._loops if loop.is_open and loop.names and loop.pid in pids]

    def _accept(self) -> None:
        for connection, pid, is_our_user in probes.accept(self._listener):
            if not is_our_user:
                connection.close()
                continue
            self._loops.append(loop := _Loop(connection, pid))
            self._event_loop.add_reader(connection, self._read, loop)

    def _read(self, loop: _Loop) -> bool:
        """Take one message. Return whether there was one."""
        try:
            content, descriptors, _, _ = socket.recv_fds(loop.socket, MESSAGE_BYTES, 1)
            message = _DECODER.decode(content)
        except BlockingIOError:
            return False
        except (
            ConnectionResetError
        ):  # it has left a request unread; its own messages are yet to come
            return True
        except (OSError, msgspec.DecodeError):  # the empty message of a closed link too
            self._close(loop)
            return False
        match message:
            case _Following() if descriptors:
                loop.names, loop.journal = message, descriptors[0]
                self._on_following(loop.pid, message)
            case _Saving():
                loop.deadline = time.monotonic() + SILENCE_S
            case _Saved():
                debug.log("pid %d has rescued: %s", loop.pid, message)
                loop.deadline = 0.0
                if (process := self._evidence.processes.get(loop.pid)) and not message.reason:
                    process.rescued_step = message.step
            case _Finished():
                loop.names = None
        return True

    def _on_following(self, pid: int, names: _Following) -> None:
        job = names.generation.parent
        self._place.jobs.add(job)
        others = {loop.names.generation for loop in self._loops if loop.is_open and loop.names}
        if any(other.parent == job for other in others - {names.generation}):
            self._spawn(_mark_ambiguous(job))
        if names.resumption and (process := self._evidence.processes.get(pid)):
            process.checkpoints = process.checkpoints or Checkpoints()
            process.checkpoints.resumption = names.resumption

    def _close(self, loop: _Loop) -> None:
        if not loop.is_open:
            return
        loop.is_open, loop.deadline = False, 0.0
        self._event_loop.remove_reader(loop.socket)
        loop.socket.close()
        if loop.journal is not None:
            self._spawn(_save_journal(loop.journal, loop.names))
        if loop.names:  # it has failed, and a launcher may kill its peers with no warning
            peers = [
                peer.pid
                for peer in self._loops
                if peer.names and peer.names.generation == loop.names.generation
            ]
            self._spawn(self.ask(peers, lambda: self._listener.fileno() < 0))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _send(loop: _Loop, message: bytes) -> None:
    with debug.ignoring(OSError):
        loop.socket.send(message)


async def _save_journal(descriptor: int, names: _Following | None) -> None:
    def save() -> None:
        with open(descriptor, "rb") as journal:
            if names and not os.path.exists(names.marks):
                journal.seek(0)
                _write(Path(names.marks), zlib.compress(journal.read(), 1))

    with debug.ignoring(OSError):
        await within(DISK_DEADLINE_S, save)


async def _mark_ambiguous(job: Path) -> None:
    with debug.ignoring(OSError):
        await within(DISK_DEADLINE_S, lambda: _write(job / "ambiguous", b""))


def _write(file: Path, content: bytes) -> None:
    for folder in reversed(file.parents[:3]):  # up to the place, the job and the generation
        folder.mkdir(mode=0o700, exist_ok=True)
    files.write_atomically(file, content)
