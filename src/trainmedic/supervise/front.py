"""The front: the process that the user started.

It hands signals to the supervisor, and exits with the job's status. It does nothing else, so that
no failure of the supervisor can end the run early or change its status.
"""

import contextlib
import os
import select
import signal
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from trainmedic import debug
from trainmedic.errors import Error
from trainmedic.process import procfs
from trainmedic.signal_names import signal_name
from trainmedic.supervise import forking, group_signals, libc
from trainmedic.supervise.group_signals import GROUP_WAIT_S, GroupSignalDetector
from trainmedic.supervise.options import CANNOT_START
from trainmedic.supervise.output import stream

SUPERVISOR_NAME = b"job-supervisor"
MAX_TEXT_BYTES = 2**13
NOTICE_DEADLINE_S = 1.0
POLL_S = 0.005
_HEADER = struct.Struct("ii")  # a FrontMessage and its number; a text may follow


class StartError(Error):
    """The job cannot be started. After any other error it may be running, and is waited for."""


class FrontMessage(IntEnum):
    """What the supervisor and the keeper tell the front. Each comes with a number."""

    STARTED = 1  # the command's pid
    ENDED = 2  # the command's status, -N for signal N
    DECIDED = 3  # a status to exit with in place of that
    DONE = 4  # the supervisor's last message: the status to exit with
    REFUSED = 5  # the same, with the reason why the job could not start
    FAILED = 6  # no number, but the error that ends the supervisor


class Front(NamedTuple):
    """The front as the supervisor and the keeper see it."""

    link: socket.socket
    signal_mask: set[int]  # the user's own, which the job is to get

    def send(self, message: FrontMessage, number: int = 0, text: str = "") -> None:
        """Send a message, if the front is still there."""
        encoded = text.encode(errors="backslashreplace")[:MAX_TEXT_BYTES]
        with debug.ignoring(OSError):
            self.link.send(_HEADER.pack(message, number) + encoded, socket.MSG_NOSIGNAL)

    def next_signal(self) -> int:
        """Return a signal that the front got, or 0 if it has gone. `link` must be readable."""
        return int.from_bytes(self.link.recv(1), "little")

    def is_gone(self, wait_s: float = 0.0) -> bool:
        """Return whether the front has ended, or does so within `wait_s`."""
        return stream.has_event(self.link, wait_s=wait_s)


def shell_status(status: int) -> int:
    """Return the status as a shell shows it: 128+N for signal N."""
    return status if status >= 0 else 128 - status


def run(supervise: Callable[[Front], int]) -> int:
    """Run `supervise` in a child, and return the status to exit with, or -N to die of signal N.

    Raises StartError.
    """
    _prepare_descriptors()
    caught = [*group_signals.to_catch(), signal.SIGCHLD]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
    users_mask = set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, caught)))
    libc.become_subreaper()
    link, supervisors_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    front_pid = os.getpid()

    def become_supervisor() -> None:
        link.close()
        libc.die_with_parent()
        if os.getppid() == front_pid:  # or else it died before the line above
            _supervise(supervise, Front(supervisors_end, users_mask))

    supervisor = forking.fork(become_supervisor)
    supervisors_end.close()
    return _FrontLoop(supervisor, link, libc.signalfd(caught)).run()


def _supervise(supervise: Callable[[Front], int], front: Front) -> None:
    forking.rename(SUPERVISOR_NAME)
    try:
        front.send(FrontMessage.DONE, supervise(front))
    except StartError as error:
        front.send(FrontMessage.REFUSED, error.status, _scrub(str(error)))
    except Exception as error:
        debug.log_traceback(error)
        front.send(FrontMessage.FAILED, text=_scrub(ascii(error)))


def _scrub(text: str) -> str:
    from trainmedic.collect import secrets

    return secrets.scrub(text)


def _prepare_descriptors() -> None:
    """Make stdin, stdout and stderr safe to share with the job."""
    # If one is closed, the next file that we open would take its place.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    # After `>log 2>log` each has an offset of its own, and our messages would overwrite the job's.
    if stat.S_ISREG(os.fstat(1).st_mode) and os.path.sameopenfile(1, 2):
        os.dup2(1, 2)


class _FrontLoop:
    """Takes messages, signals and the statuses of children until the run is over."""

    def __init__(self, supervisor: int, link: socket.socket, signal_fd: int) -> None:
        self._supervisor: int | None = supervisor
        self._link = link
        self._signal_fd = signal_fd
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        self._poller.register(signal_fd, select.POLLIN)
        self._is_linked = True  # the supervisor or a keeper has the other end
        self._root: procfs.Stat | None = None  # the command, while it runs
        self._numbers: dict[FrontMessage, int] = {}  # of this attempt's messages
        self._problem = ""  # why the job was refused, or the supervisor failed
        self._has_late_ctrl_c = False
        self._detector: GroupSignalDetector | None = None  # once the supervisor has failed

    def run(self) -> int:
        """Return the status to exit with, or -N to die of signal N."""
        while self._supervisor:
            self._take_events()
        if FrontMessage.REFUSED in self._numbers:
            raise StartError(self._problem, self._numbers[FrontMessage.REFUSED])
        if FrontMessage.DONE not in self._numbers:
            self._wait_unwatched()
        by_priority = (FrontMessage.DONE, FrontMessage.DECIDED, FrontMessage.ENDED)
        statuses = (self._numbers[message] for message in by_priority if message in self._numbers)
        status = shell_status(next(statuses, CANNOT_START))
        # A shell ends its loop or script on Ctrl-C only if the command dies of it.
        is_own_exit = self._numbers.get(FrontMessage.ENDED) == status
        is_interrupted = status == 128 + signal.SIGINT and not is_own_exit
        return -signal.SIGINT if is_interrupted or self._has_late_ctrl_c else status

    def _wait_unwatched(self) -> None:
        """Wait for the keeper, which closes the link when the job and its output have ended."""
        self._detector = GroupSignalDetector()
        has_started = self._is_linked or FrontMessage.STARTED in self._numbers
        result = "leaves the job unwatched" if has_started else "means that the job has not started"
        notice = f"trainmedic: an error of its own ({self._problem}) {result}. Please report it.\n"
        writer = threading.Thread(target=_write_notice, args=(notice,), daemon=True)  # it may block
        writer.start()
        while self._is_linked or self._root:
            self._take_events()
        self._detector.close()
        writer.join(NOTICE_DEADLINE_S)

    def _take_events(self) -> None:
        self._poller.poll()
        self._read_messages()
        while received := libc.read_signal(self._signal_fd):
            if received.number == signal.SIGCHLD:
                self._reap()
            else:
                self._take_signal(received)

    def _read_messages(self) -> None:
        while self._is_linked:
            try:
                packet = self._link.recv(_HEADER.size + MAX_TEXT_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:  # the other end left a signal unread; its messages follow
                continue
            if packet:
                kind, number = _HEADER.unpack_from(packet)
                self._take_message(FrontMessage(kind), number)
                self._problem = procfs.text(packet[_HEADER.size :]) or self._problem
            else:
                self._is_linked = False
                self._poller.unregister(self._link)

    def _take_message(self, message: FrontMessage, number: int) -> None:
        if message == FrontMessage.STARTED:
            self._numbers = {}
            self._root = procfs.stat(number)
            self._has_late_ctrl_c = False
        elif message == FrontMessage.ENDED:
            self._root = None
        self._numbers[message] = number

    def _reap(self) -> None:
        for pid, wait_status in forking.reap():
            self._read_messages()
            status = os.waitstatus_to_exitcode(wait_status)
            if pid == self._supervisor:
                debug.log("the supervisor has ended with status %d", status)
                self._supervisor = None
                description = signal.strsignal(-status) if status < 0 else None
                self._problem = self._problem or description or f"status {status}"
            elif self._root and pid == self._root.pid:  # the keeper was killed too
                self._take_message(FrontMessage.ENDED, status)

    def _take_signal(self, received: libc.SignalInfo) -> None:
        number, sender = received
        debug.log("received %s from pid %d", signal_name(number), sender)
        # Without us, a Ctrl-C after the job's end would have reached the shell or its next command.
        if number == signal.SIGINT and not sender and FrontMessage.ENDED in self._numbers:
            self._has_late_ctrl_c = True
        if self._detector:
            group_signals.pass_on(number, self._root, _was_broadcast(number, self._detector))
            return
        with debug.ignoring(OSError):
            self._link.send(bytes([number]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _was_broadcast(number: int, detector: GroupSignalDetector) -> bool:
    deadline = time.monotonic() + GROUP_WAIT_S
    while not detector.also_got(number):
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_S)
    return True


def _write_notice(text: str) -> None:
    with contextlib.suppress(OSError):
        stream.append(stream.STDERR, text.encode())
