"""The supervisor's end of the links to the probes: it records their messages and asks questions."""

import asyncio
import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec

from trainmedic.collect import checkpoints, identity, messages, secrets
from trainmedic.collect.phase_signs import SignStore
from trainmedic.collect.progress import ProgressTimes
from trainmedic.collect.readings import ReadingStore
from trainmedic.collect.tree import ProcessTree
from trainmedic.debug import log
from trainmedic.evidence import Farewell, Process
from trainmedic.process import procfs

KEPT_EXCEPTIONS = 3
KEPT_SKIPS = 16
MAX_ANSWER_BYTES = 32 * 2**20
PACKETS_PER_TURN = 64
DRAIN_TURNS = 16

PendingAnswer = asyncio.Future[messages.Answer | None]  # None if the link is lost first

_decode = msgspec.json.Decoder(messages.AnyMessage).decode


def accept(listener: socket.socket) -> Iterator[tuple[socket.socket, int, bool]]:
    """Yield each waiting connection, its peer's pid, and whether the peer runs as our user."""
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        yield connection, pid, uid == os.geteuid()


@dataclass
class _Link:
    """The connection to one process's probe."""

    socket: socket.socket
    pid: int
    process: Process | None  # None while it is not known to belong to the job
    listening: bool = False  # it answers questions
    is_shutting_down: bool = False  # a last answer may still be on its way
    own_read_bytes: int = 0
    parts: bytearray = field(default_factory=bytearray)  # of a message in several packets
    last_question: int = 0
    pending: dict[int, PendingAnswer] = field(default_factory=dict)  # by question number

    @property
    def may_train(self) -> bool:
        process = self.process
        has_framework = process and (process.torch or process.other_framework)
        return bool(process and has_framework and not process.data_worker)

    def send(self, question: str) -> PendingAnswer:
        self.last_question += 1
        answer = self.pending[self.last_question] = asyncio.get_running_loop().create_future()
        with contextlib.suppress(OSError):  # then the link is about to be dropped
            self.socket.send(f"{question} {self.last_question}".encode())
        return answer

    def drop_questions(self) -> None:
        for answer in self.pending.values():
            answer.set_result(None)
        self.pending.clear()


class Probes:
    """The links to all probes of the job. What they report goes into the `Process` records.

    A probe sends a datagram to `wakeup` after a message that must be read at once.
    """

    def __init__(self, listener: socket.socket, wakeup: socket.socket, tree: ProcessTree) -> None:
        self.progress = ProgressTimes()
        self.readings = ReadingStore()
        self.signs = SignStore()
        self.echo_fds: dict[int, int | None] = {}  # by pid, where it wants faulthandler's dump
        self.on_libraries: Callable[[Process, list[str]], None] = lambda *_: None
        self._listener = listener
        self._wakeup = wakeup
        self._tree = tree
        self._links: dict[int, _Link] = {}  # by pid
        self._by_descriptor: dict[int, _Link] = {}
        self._poller = select.epoll()  # of all links, so that one call pauses or resumes them all
        self._open_questions = 0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(listener, self._accept)
        self._loop.add_reader(wakeup, self._wake)
        self._resume_reading()

    async def sleep(self, seconds: float) -> None:
        """Sleep without reading routine messages, and then read those that have come.

        Waking for each routine report of each rank would double our use of the CPU.
        """
        if not (self._open_questions or self._poller.closed):
            self._loop.remove_reader(self._poller)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._resume_reading()

    def drain(self) -> None:
        """Read all that has been sent so far."""
        self._accept()
        for _ in range(DRAIN_TURNS):
            if not (self._links and self._poller.poll(0, 1)):
                return
            self._read_ready()

    def close(self) -> None:
        for link in list(self._links.values()):
            self._drop(link)
        for source in (self._listener, self._wakeup, self._poller):
            self._loop.remove_reader(source)
            source.close()

    def is_listening(self, pid: int) -> bool:
        """Return whether the process has a probe that answers questions."""
        return pid in self._links and self._links[pid].listening

    def stop_waiting_for(self, pid: int) -> None:
        """End the open questions to a probe, and ask it no more unless it answers after all."""
        if link := self._links.get(pid):
            link.listening = False
            link.drop_questions()

    def io(self, pid: int) -> tuple[int, int]:
        """Return the bytes that a process has read and written, without its probe's reads."""
        read, written = procfs.io(pid)
        if pid in self._links:
            read -= self._links[pid].own_read_bytes
        return read, written

    def ask_for_progress(self, quiet_s: float = 0.0) -> None:
        """Ask the ranks that have not trained for `quiet_s` whether their collectives have moved.

        The answers count as progress when they come.
        """
        cutoff = time.monotonic() - quiet_s
        for link in self._links.values():
            is_quiet = self.progress.trained.get(link.pid, 0.0) <= cutoff
            if is_quiet and link.may_train and link.listening and not link.pending:
                link.send("pulse")

    def ask_for_activity(self, pid: int) -> PendingAnswer | None:
        """Ask what the main thread is doing, unless the probe owes more than one answer."""
        if not self.is_listening(pid) or len(self._links[pid].pending) > 1:
            return None
        return self._links[pid].send("glance")

    async def ask(self, pid: int, question: str, deadline_s: float) -> messages.Answer | None:
        """Return the probe's answer, or None if there is no probe or it does not answer in time."""
        self._open_questions += 1
        try:
            self._resume_reading()
            if not self.is_listening(pid):
                return None
            return await self._ask(self._links[pid], question, deadline_s)
        finally:
            self._open_questions -= 1

    async def _ask(self, link: _Link, question: str, deadline_s: float) -> messages.Answer | None:
        # A thread that holds the GIL silences the probe. Do not pile up work for when it lets go.
        end = time.monotonic() + deadline_s
        while link.pending and time.monotonic() < end:
            await asyncio.wait(link.pending.values(), timeout=end - time.monotonic())
        if link.listening and not link.pending and self._links.get(link.pid) is link:
            answer = link.send(question)
            await asyncio.wait([answer], timeout=deadline_s)
            if answer.done():
                return answer.result()
        log("the probe of pid %d did not answer %r in %g s", link.pid, question, deadline_s)
        return None

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # there are no more datagrams
            for _ in range(PACKETS_PER_TURN):
                self._wakeup.recv(1)
        self._resume_reading()

    def _resume_reading(self) -> None:
        if not self._poller.closed:
            self._loop.add_reader(self._poller, self._read_ready)
            self._read_ready()

    def _accept(self) -> None:
        for connection, pid, is_our_user in accept(self._listener):
            process = self._tree.admit(pid)
            # A process of ours that is gone already may yet prove to be the job's, by its Hello.
            if process is None and (not is_our_user or os.path.exists(f"/proc/{pid}")):
                connection.close()
                continue
            if earlier := self._links.get(pid):  # the process has run another program
                self._read(earlier)
                self._drop(earlier)
            link = _Link(connection, pid, process)
            self._links[pid] = self._by_descriptor[connection.fileno()] = link
            self._poller.register(connection, select.EPOLLIN)
            self._read(link)

    def _drop(self, link: _Link) -> None:
        if self._links.get(link.pid) is not link:
            return
        del self._links[link.pid], self._by_descriptor[link.socket.fileno()]
        self.progress.forget(link.pid)
        self.signs.forget(link.pid)
        self.echo_fds.pop(link.pid, None)
        self._poller.unregister(link.socket)
        link.socket.close()
        link.drop_questions()

    def _read_ready(self) -> None:
        for fd, _ in self._poller.poll(0, max(len(self._links), 1)):
            if link := self._by_descriptor.get(fd):
                self._read(link)

    def _read(self, link: _Link) -> None:
        for _ in range(PACKETS_PER_TURN):
            try:
                packet = link.socket.recv(2**16)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # it died with a question unread; what it had sent is still there
            except OSError:
                packet = b""
            if not packet or len(link.parts) > MAX_ANSWER_BYTES:
                self._drop(link)
                return
            self._handle_packet(link, mark=packet[:1], body=packet[1:])

    def _handle_packet(self, link: _Link, mark: bytes, body: bytes) -> None:
        if mark == messages.PART:
            link.parts += body
            return
        if mark != messages.WHOLE:
            body = bytes(link.parts) + body
            link.parts.clear()
        try:
            self._handle_message(link, _decode(body))
        except msgspec.DecodeError as error:
            log("a message from the probe of pid %d is unreadable: %s", link.pid, error)
            if mark == messages.LAST_PART and link.pending:  # it was the answer to the oldest
                link.pending.pop(min(link.pending)).set_result(None)

    def _handle_message(self, link: _Link, message: messages.Message) -> None:
        process = link.process
        self.signs.record(link.pid, message)
        match message:
            case messages.Hello():
                self._handle_hello(link, message)
            case messages.PossibleSecrets():
                secrets.learn(message.arguments, message.variables)
            case _ if process is None:
                pass
            case messages.Listening():
                link.listening = not link.is_shutting_down
            case messages.ShuttingDown():
                link.is_shutting_down = True
                self.stop_waiting_for(link.pid)
            case messages.Echo():
                self.echo_fds[link.pid] = message.fd
            case messages.Answer():
                link.listening = not link.is_shutting_down
                self._handle_answer(link, process, message)
            case messages.Reading():
                self.readings.add(process, message)
            case messages.Importing():
                process.imported = message.time
            case messages.CheckpointMessage():
                checkpoints.record(process, message)
            case messages.Libraries():
                self.on_libraries(process, message.paths)
            case messages.Reaped():
                # In a PID namespace the child has another number, which may be a stranger's here.
                if procfs.namespace_tid(process.pid, process.pid) == process.pid:
                    self._tree.learn_status(message.pid, message.status)
            case _:
                _update_process(process, message, self.progress)

    def _handle_hello(self, link: _Link, hello: messages.Hello) -> None:
        if hello.protocol != messages.PROTOCOL:  # trainmedic was upgraded under a running job
            link.process = None
            return
        link.process = link.process or self._tree.admit_ended(link.pid, hello.parent, hello.time)
        if link.process:
            link.process.python = hello.python
            link.process.torch = link.process.farewell = None
            link.process.environment = identity.kept_variables(hello.environment)

    def _handle_answer(self, link: _Link, process: Process, answer: messages.Answer) -> None:
        process.handles_ctrl_c = answer.handles_ctrl_c
        self.progress.record_answer(process, answer)
        link.own_read_bytes = max(link.own_read_bytes, answer.own_read_bytes)
        if pending := link.pending.pop(answer.number, None):
            pending.set_result(answer)


def _update_process(process: Process, message: messages.Message, progress: ProgressTimes) -> None:
    """Write what a probe reports of its own process into the record of that process."""
    match message:
        case messages.Torch():
            process.torch = message.version
        case messages.UsesRay():
            process.uses_ray = True
        case messages.Worker():
            process.data_worker = True
        case messages.OtherFramework():
            process.other_framework = True
        case messages.Progress():
            process.handles_ctrl_c = message.handles_ctrl_c
            progress.record_counters(process, message.counters)
            progress.record_report(message.time)
        case messages.MembershipChange():
            process.membership = message.membership
            if message.membership.state == "joining":
                process.farewell = None
            progress.record(process)
        case messages.NonfiniteMessage():
            process.nonfinite = message.nonfinite
        case messages.Skipped() if len(process.skips) < KEPT_SKIPS:
            process.skips.append(message.skip)
        # Errors after an uncaught one are only its aftermath.
        case messages.ErrorMessage() if not any(error.uncaught for error in process.raised):
            error = msgspec.structs.replace(message.error, uncaught=message.uncaught)
            process.raised = [*process.raised, error][-KEPT_EXCEPTIONS:]
        # A call with no stack does not replace a call that has one.
        case messages.Exiting() if message.call.stack or not _has_exit_stack(process):
            process.exit_call = message.call
        case messages.FarewellMessage():
            progress.record_counters(process, message.counters)
            if process.farewell is None:
                process.farewell = Farewell(
                    message.time,
                    message.groups,
                    message.open_forward,
                    message.feeds,
                    message.calls,
                    message.lean_passes,
                )


def _has_exit_stack(process: Process) -> bool:
    return process.exit_call is not None and bool(process.exit_call.stack)
