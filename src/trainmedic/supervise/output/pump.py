"""An output that is a pipe, a socket or a terminal. A process of its own copies the job's bytes.

That process lasts as long as anything can write, whatever becomes of the rest of trainmedic. When
the reader goes away it ends, and so the job's next write fails as it would have.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import signal
import socket
import termios
import time

from trainmedic import debug
from trainmedic.supervise import forking, group_signals
from trainmedic.supervise.output.pseudoterminal import Pseudoterminal
from trainmedic.supervise.output.stream import TAIL_BYTES, Stream, has_event, write_all

NAME = b"job-output"
CHUNK_BYTES = 2**20
HELD_UP_AFTER_S = 0.5
HOLD_LIMIT_S, HOLD_POLL_S = 3.0, 0.005  # while output waits for the diagnosis after Ctrl-C


class _CopyState(ctypes.Structure):
    """How the copying is going, in memory that the copying process and the supervisor both map."""

    byte_count: int
    has_lost_output: bool
    _fields_ = (
        ("byte_count", ctypes.c_uint64),
        ("writing_since", ctypes.c_double),  # 0 between writes
        ("ends_mid_line", ctypes.c_bool),
        ("has_lost_output", ctypes.c_bool),
        ("ring", ctypes.c_ubyte * TAIL_BYTES),  # the latest bytes
    )

    def add(self, chunk: bytes) -> None:
        """Count a chunk of output, and keep its end."""
        ring = memoryview(self.ring).cast("B")
        kept = memoryview(chunk)[-TAIL_BYTES:]
        total = self.byte_count + len(chunk)
        start = (total - len(kept)) % TAIL_BYTES
        first, wrapped = kept[: TAIL_BYTES - start], kept[TAIL_BYTES - start :]
        ring[start : start + len(first)] = first
        ring[: len(wrapped)] = wrapped
        self.byte_count = total

    def tail(self) -> bytes:
        """Return the ring's bytes in the order in which they were written."""
        total = self.byte_count
        ring = bytes(self.ring)
        end = total % TAIL_BYTES
        return ring[:end] if total < TAIL_BYTES else ring[end:] + ring[:end]


class Pump(Stream):
    """The supervisor's handle on a copying process. Make it before any thread, as it forks."""

    def __init__(self, target: int) -> None:
        super().__init__(target)
        self.state = _CopyState.from_buffer(mmap.mmap(-1, ctypes.sizeof(_CopyState)))
        self._terminal = _open_terminal(target)
        if self._terminal:
            source, self.job_end = self._terminal.master, self._terminal.slave
        else:
            source, self.job_end = _open_pipe(target)
        self._control, copiers_end = socket.socketpair()
        copier = _Copier(source, target, self._terminal, copiers_end, self.state)
        self._pid = forking.fork(copier.run)
        copiers_end.close()
        os.close(source)

    @property
    def is_held_up(self) -> bool:
        since = self.state.writing_since
        return bool(since and time.monotonic() - since > HELD_UP_AFTER_S)

    @property
    def is_finished(self) -> bool:
        return has_event(self._control, select.POLLIN)  # the copier has answered, or ended

    def tail(self) -> bytes:
        return self.state.tail()

    def write_message(self, message: bytes) -> None:
        write_all(self.target, b"\n" + message if self.state.ends_mid_line else message)
        self.state.ends_mid_line = False

    def follow_window_size(self) -> bool:
        """Copy the size of the user's terminal, and return whether it has changed."""
        return self._terminal is not None and self._terminal.follow_window_size()

    def start(self) -> None:
        """Note that the job has got `job_end`."""
        os.close(self.job_end)

    def finish(self) -> None:
        """Note that the job is over, though processes that it leaves running may still write."""
        with contextlib.suppress(OSError):  # the copier has ended already
            self._control.send(b".", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._control.close()
        os.waitpid(self._pid, os.WNOHANG)


def _open_terminal(target: int) -> Pseudoterminal | None:
    if os.isatty(target):
        with debug.ignoring(OSError, termios.error):  # a sandbox may have no /dev/ptmx
            return Pseudoterminal(target)
    return None


def _open_pipe(target: int) -> tuple[int, int]:
    """Return both ends of a new pipe, as large as the target if that is a pipe too."""
    source, job_end = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, fcntl.fcntl(target, fcntl.F_GETPIPE_SZ))
    return source, job_end


class _Copier:
    """The copying process. It answers on `control` once it has delivered what the job wrote."""

    def __init__(
        self,
        source: int,
        target: int,
        terminal: Pseudoterminal | None,
        control: socket.socket,
        state: _CopyState,
    ) -> None:
        self.source = source
        self.target = target
        self.terminal = terminal
        self.control = control
        self.state = state
        self.supervisor = os.getpid()
        self.next_ctrl_c_check = 0.0

    def run(self) -> None:
        """Copy until every writer, or the reader, has gone."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setsid()  # to outlive `kill -9 %1`
        forking.rename(NAME)
        needed = (self.source, self.target, self.control.fileno(), *debug.keep_stderr())
        forking.drop_descriptors(keep=needed)
        os.chdir("/")
        if self.terminal:
            self.terminal.start_passing_keys()
        debug.log("copying the job's output to descriptor %d", self.target)
        try:
            self._copy_until_closed()
        except OSError as error:
            debug.log("cannot copy to descriptor %d any more: %r", self.target, error)
            is_job_over = has_event(self.source) or has_event(self.control, select.POLLIN)
            self.state.has_lost_output = is_job_over
        self.state.writing_since = 0.0

    def _copy_until_closed(self) -> None:
        poller = select.poll()
        poller.register(self.source, select.POLLIN)
        poller.register(self.control, select.POLLIN)
        poller.register(self.target, 0)
        while True:
            ready = dict(poller.poll())
            if self.control.fileno() in ready:
                self._drain()
                debug.release_stderr()  # we may stay for as long as a daemon of the job does
                poller.unregister(self.control)
                self.control.shutdown(socket.SHUT_WR)
            elif self.source not in ready or self._copy() is None:
                return

    def _drain(self) -> None:
        """Copy what has been written by now. A process that is left running may never stop."""
        copied = 0
        while copied <= CHUNK_BYTES and has_event(self.source, select.POLLIN):
            if (count := self._copy()) is None:
                return
            copied += count

    def _read(self) -> bytes | None:
        if self.terminal:
            return self.terminal.read(CHUNK_BYTES)
        return os.read(self.source, CHUNK_BYTES) or None

    def _copy(self) -> int | None:
        """Copy one chunk and return its size, or None once every writer has closed."""
        chunk = self._read()
        if chunk is None:
            return None
        if chunk:
            self.state.add(chunk)
            self._let_diagnosis_go_first()
            self.state.writing_since = time.monotonic()
            write_all(self.target, chunk)
            self.state.writing_since = 0.0
            self.state.ends_mid_line = not chunk.endswith(b"\n")
        return len(chunk)

    def _let_diagnosis_go_first(self) -> None:
        """Wait while the supervisor has a Ctrl-C pending.

        Ctrl-C reaches the job and the supervisor at once. The supervisor leaves it pending until
        it has printed its diagnosis, which so comes before the job's tracebacks.
        """
        began = time.monotonic()
        if began < self.next_ctrl_c_check:
            return
        while self._is_ctrl_c_pending():
            if time.monotonic() - began > HOLD_LIMIT_S:
                debug.log("the supervisor has not taken its Ctrl-C in %g s", HOLD_LIMIT_S)
                self.next_ctrl_c_check = float("inf")
                return
            time.sleep(HOLD_POLL_S)
        self.next_ctrl_c_check = time.monotonic() + HOLD_POLL_S

    def _is_ctrl_c_pending(self) -> bool:
        is_supervisor_alive = os.getppid() == self.supervisor
        return is_supervisor_alive and signal.SIGINT in group_signals.pending_at(self.supervisor)
