"""Reads the native stack of a crashing process while its probe holds it still, then lets it die.

The probe points faulthandler at a socket that is nearly full of padding, so the dump blocks until
this end reads it: see probe/crashes.py.
"""

import asyncio
import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import dropwhile

from trainmedic.collect import probes, stacks
from trainmedic.collect.deadline import until, within
from trainmedic.collect.tree import ProcessTree
from trainmedic.debug import ignoring
from trainmedic.evidence import Crash, NativeFrame, Process, Thread
from trainmedic.process import procfs

MAX_DUMP_BYTES = 2**18
DUMP_DEADLINE_S, THREADS_DEADLINE_S = 2.0, 1.0
USUAL_ANSWER_S = 0.03
_TRAMPOLINES = ("__restore_rt", "__kernel_rt_sigreturn")
_TITLE = b"Fatal Python error: "
_DESCRIPTIONS: dict[int, bytes] = {
    signal.SIGABRT: b"Aborted",
    signal.SIGBUS: b"Bus error",
    signal.SIGFPE: b"Floating",  # "Floating point exception", with a hyphen in newer Pythons
    signal.SIGILL: b"Illegal instruction",
    signal.SIGSEGV: b"Segmentation fault",
}


@dataclass
class HeldCrash:
    """A process that has had a fatal signal, and is blocked in writing faulthandler's dump."""

    process: Process
    crash: Crash
    connection: socket.socket
    tid: int | None = None  # of the thread that crashed, where the kernel tells
    own_tid: int | None = None  # the same, as the process knows it

    async def find_thread(self) -> None:
        """Set `tid` and `own_tid`, once the crashed thread has blocked."""
        await until(lambda: _writer_of_dump(self.process.pid), 0.5)
        self.tid = _writer_of_dump(self.process.pid)
        self.own_tid = self.tid and procfs.namespace_tid(self.process.pid, self.tid)

    async def ask_for_threads(self, links: probes.Probes) -> tuple[Thread, ...]:
        """Return the Python threads from the probe, or from py-spy if the crash holds the GIL.

        Return none if neither can tell. Only a read that pauses the process is left then.
        """
        pid = self.process.pid
        asking = asyncio.create_task(links.ask(pid, "threads", THREADS_DEADLINE_S))
        await asyncio.wait([asking], timeout=USUAL_ANSWER_S)
        if not asking.done() and (threads := await self._threads_if_gil_is_held()):
            links.stop_waiting_for(pid)
            return threads
        answer = await asking
        return answer.threads if answer else ()

    async def _threads_if_gil_is_held(self) -> tuple[Thread, ...]:
        """Return the Python threads if the crashed one has the GIL, so that none of them runs."""
        with contextlib.suppress(stacks.StackError):
            threads, holder = await stacks.dump(self.process.pid, THREADS_DEADLINE_S)
            if holder and self.own_tid and holder.tid == self.own_tid:
                return threads
        return ()

    async def read_native(self) -> None:
        """Store the native stack that the signal interrupted. Raises StackError."""
        by_thread = await stacks.native_stacks(self.process.pid)
        crashed_first = [by_thread.get(self.tid or 0, ()), *by_thread.values()]
        interrupted = next(filter(None, map(_below_handler, crashed_first)), None)
        if interrupted is None:
            raise stacks.StackError("the crashing thread could not be unwound")
        self.crash.native = interrupted

    async def release(self) -> str:
        """Let faulthandler finish, and return its dump. The process dies right after."""
        await self._forestall_second_crash()
        dump = bytearray()
        with ignoring(OSError, asyncio.TimeoutError):
            while len(dump) < MAX_DUMP_BYTES:
                receiving = asyncio.get_running_loop().sock_recv(self.connection, 2**16)
                chunk = await asyncio.wait_for(receiving, DUMP_DEADLINE_S)
                if not chunk:
                    break
                dump += chunk
        return procfs.text(bytes(dump).lstrip(b"\0"))

    async def _forestall_second_crash(self) -> None:
        """End the process with its first signal, if another thread has crashed during the hold.

        Otherwise it could die of the second one.
        """
        stat = procfs.stat(self.process.pid)
        if stat is None or self.process.ending:
            return
        # faulthandler gives a signal its default action back as soon as it receives it.
        received = [number for number in _DESCRIPTIONS if not stat.catches(number)]
        description = _peek_at_dump(self.connection).removeprefix(_TITLE)
        first = [number for number in received if description.startswith(_DESCRIPTIONS[number])]
        if first and len(received) > 1:
            procfs.send_signal(stat, first[0])
            await until(lambda: self.process.ending, DUMP_DEADLINE_S)


def _peek_at_dump(connection: socket.socket) -> bytes:
    """Return the start of the dump, if there is one, without unblocking its writer."""
    try:
        return connection.recv(4096, socket.MSG_PEEK).lstrip(b"\0")
    except OSError:
        return b""


def _writer_of_dump(pid: int) -> int | None:
    """Return the thread that crashed first.

    A thread that crashed later finds the socket full, and so blocks in writing the title.
    """
    writers = [
        tid for tid in procfs.thread_ids(pid) if "sock_alloc" in procfs.wchan(f"{pid}/task/{tid}")
    ]
    return min(writers, key=lambda tid: _is_writing_title(pid, tid), default=None)


def _is_writing_title(pid: int, tid: int) -> bool:
    # The file has the call's number, and then write()'s descriptor, address and length.
    syscall = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
    return syscall[3:4] == [hex(len(_TITLE)).encode()]


def _below_handler(stack: tuple[NativeFrame, ...]) -> tuple[NativeFrame, ...]:
    """Return the frames that the signal interrupted, or none if the thread is in no handler."""
    for index, frame in enumerate(stack):
        if frame.symbol in _TRAMPOLINES:
            return stack[index + 1 :]
    # A stripped libc has no name for its trampoline. It comes after write() and Python's handler.
    if not stack or "write" not in (stack[0].symbol or ""):
        return ()
    libc = stack[0].library
    from_handler = tuple(dropwhile(lambda frame: frame.library == libc, stack))
    callers = tuple(dropwhile(lambda frame: frame.library == from_handler[0].library, from_handler))
    if callers and callers[0].library == libc and not callers[0].symbol:
        return callers[1:]
    return ()


async def open_echo(pid: int, fd: int) -> int | None:
    """Open the file that the process has as `fd` for appending. Return None if that fails."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    with ignoring(OSError):
        return await within(1.0, lambda: os.open(f"/proc/{pid}/fd/{fd}", flags))
    return None


class CrashListener:
    """Watches each process's crash socket, and calls `handle` when a dump begins on one."""

    def __init__(
        self,
        listener: socket.socket,
        tree: ProcessTree,
        handle: Callable[[HeldCrash], Awaitable[None]],
    ) -> None:
        self.in_progress: set[asyncio.Task[None]] = set()
        self._listener = listener
        self._tree = tree
        self._handle = handle
        self._connections: dict[int, tuple[socket.socket, Process]] = {}  # by descriptor
        self._poller = select.epoll()  # edge-triggered, as the padding must stay unread
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(listener, self._accept)
        self._loop.add_reader(self._poller, self._poll)

    def close(self) -> None:
        """Stop holding crashes: with nobody at this end, faulthandler's writes fail at once."""
        for source in (self._listener, self._poller):
            self._loop.remove_reader(source)
            source.close()
        for connection, _ in self._connections.values():
            connection.close()

    def _accept(self) -> None:
        for connection, pid, _ in probes.accept(self._listener):
            if process := self._tree.admit(pid):
                self._connections[connection.fileno()] = connection, process
                self._poller.register(
                    connection, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET
                )
            else:
                connection.close()

    def _poll(self) -> None:
        for fd, events in self._poller.poll(0):
            connection, process = self._connections[fd]
            has_dump = bool(_peek_at_dump(connection))
            if not (has_dump or events & (select.EPOLLRDHUP | select.EPOLLHUP)):
                continue
            self._poller.unregister(fd)
            del self._connections[fd]
            if has_dump:
                task = self._loop.create_task(self._hold(connection, process))
                self.in_progress.add(task)
                task.add_done_callback(self.in_progress.discard)
            else:
                connection.close()

    async def _hold(self, connection: socket.socket, process: Process) -> None:
        process.crash = Crash(time.monotonic())
        with connection:
            # This tells the probe that errors from now on are later than the crash.
            with contextlib.suppress(OSError):
                connection.send(b".", socket.MSG_NOSIGNAL)
            await self._handle(HeldCrash(process, process.crash, connection))
