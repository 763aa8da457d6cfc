"""The keeper: the job's parent, which sees it to its end if the supervisor fails or is killed.

As a subreaper it inherits every orphan, so the job is exactly its descendants, whatever sessions
they start. `keeper_link` is the supervisor's side of it, and `keeper_cleanup` how it ends a job.
"""

import errno
import importlib
import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from trainmedic import debug
from trainmedic.process import procfs
from trainmedic.supervise import forking, libc
from trainmedic.supervise.front import Front, FrontMessage, shell_status
from trainmedic.supervise.group_signals import GroupSignalDetector
from trainmedic.supervise.job_output import JobOutput

NAME = b"job-keeper"
REPORT_DEADLINE_S = 10.0  # the run folder may be on a disk that does not answer
PRELOAD_AFTER_S = 1.0  # until then the job and the supervisor are busy with their own imports
SAME_KILL_S = 0.2  # for the front to die of a SIGKILL that the supervisor has died of
MAX_ORDER_BYTES = 2**18

# The keeper sends first the job's pid or 0, and an errno; then each reaped pid and its status.
PACKET = struct.Struct("ii")

# "stopping" only matters if the supervisor fails. The other two dismiss the keeper.
Order = Literal["stopping", "clean up", "leave"]


class JobCommand(NamedTuple):
    """All that the keeper needs to start the job, and to end it without the supervisor."""

    command: Sequence[str]
    environment: dict[str, str]
    output: JobOutput
    front: Front
    group_signals: GroupSignalDetector
    grace_s: float
    not_for_keeper: Iterable[int]  # descriptors
    # Writes the report in the supervisor's place. It gets the job's status, or None if trainmedic
    # was killed.
    write_report: Callable[[int | None], None]


class StartedKeeper(NamedTuple):
    """A keeper that has started the job."""

    pid: int
    root: int  # the command's pid
    link: socket.socket


class Origin(NamedTuple):
    """What is known of the job from its start: the first fields of `Roles`."""

    session: int
    outputs: frozenset[str]
    root: procfs.Stat | None


def start(job: JobCommand) -> StartedKeeper:
    """Fork the keeper, before any thread exists. Raises OSError if the job cannot be run."""
    link, keepers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def become_keeper() -> None:
        for fd in (link.detach(), *job.not_for_keeper):
            os.close(fd)
        _run_keeper(job, keepers_end)

    pid = forking.fork(become_keeper)
    keepers_end.close()
    packet = link.recv(PACKET.size)
    root, error = PACKET.unpack(packet) if packet else (0, errno.ECHILD)
    if error:
        raise OSError(error, os.strerror(error))
    return StartedKeeper(pid, root, link)


def _run_keeper(job: JobCommand, supervisor: socket.socket) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    libc.become_subreaper()
    sigchld_fd = libc.signalfd([signal.SIGCHLD])
    try:
        root = _spawn(job)
    except OSError as error:
        supervisor.send(PACKET.pack(0, error.errno or errno.EINVAL))
        return
    job.front.send(FrontMessage.STARTED, root.pid)
    origin = Origin(os.getsid(0), job.output.names, procfs.stat(root.pid))
    # The job stays in the user's process group, for the terminal's sake. We leave it, to survive
    # `kill -9 %1`.
    os.setsid()
    forking.rename(NAME)
    debug.keep_stderr()
    for fd in {0, 1, 2, *job.output.job_ends}:
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    with debug.ignoring(OSError):
        supervisor.send(PACKET.pack(root.pid, 0))
    debug.log("started the command as pid %d", root.pid)
    # It is loaded long before it is needed, as by then our files may be replaced or out of reach.
    preload = threading.Timer(PRELOAD_AFTER_S, _load_cleanup)
    preload.daemon = True
    preload.start()
    _KeeperLoop(job, supervisor, sigchld_fd, root.pid, origin).run()


def _load_cleanup() -> None:
    with debug.ignoring(Exception):
        importlib.import_module("trainmedic.supervise.keeper_cleanup")


def _spawn(job: JobCommand) -> subprocess.Popen[bytes]:
    """Start the command as a shell would, which also runs a script that has no #! line."""
    stdout, stderr = job.output.job_ends

    def prepare_signals() -> None:
        """Give the child the signals that it has missed, and then the user's signal mask."""
        job.group_signals.repeat_pending()
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would swallow it
        signal.pthread_sigmask(signal.SIG_SETMASK, job.front.signal_mask)

    def run(command: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            env=job.environment,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,  # MPI launchers pass descriptors down; ours are all close-on-exec
            preexec_fn=prepare_signals,
        )

    try:
        return run(job.command)
    except OSError as error:
        is_script = error.errno == errno.ENOEXEC and b"\0" not in procfs.read(job.command[0])[:256]
        if not is_script:
            raise
        return run(["/bin/sh", "-c", '"$@"', "sh", *job.command])


class _KeeperLoop:
    """Reaps the job's processes and takes the supervisor's orders, once the job runs."""

    def __init__(
        self, job: JobCommand, supervisor: socket.socket, sigchld_fd: int, root: int, origin: Origin
    ) -> None:
        self._job = job
        self._supervisor: socket.socket | None = supervisor
        self._sigchld_fd = sigchld_fd
        self._root = root
        self._origin = origin
        self._encoded_roles = b""
        self._order: str | None = None
        self._status: int | None = None
        self._poller = select.poll()
        self._poller.register(supervisor, select.POLLIN)
        self._poller.register(sigchld_fd, select.POLLIN)

    def run(self) -> None:
        """Return when the keeper is dismissed, or has seen the job to its end."""
        while self._supervisor and self._order in (None, "stopping"):
            self._take_events()
        if self._order == "clean up":
            self._clean_up()
        elif self._order != "leave":
            self._go_on_alone()

    def _go_on_alone(self) -> None:
        debug.log("the supervisor is gone")
        front = self._job.front
        self._poller.register(front.link, 0)
        while self._status is None and self._order != "stopping" and not front.is_gone():
            self._take_events()
        if front.is_gone(SAME_KILL_S):
            debug.log("trainmedic was killed")
            reporter = self._start_report(None)
            self._clean_up()
        else:
            if self._status != 0:
                self._clean_up()
            reporter = self._start_report(self._status)
            self._deliver_output()
        reporter.join(REPORT_DEADLINE_S)
        if reporter.is_alive():
            debug.log("the report was not written in %g s", REPORT_DEADLINE_S)

    def _start_report(self, status: int | None) -> threading.Thread:
        _load_cleanup()  # first, so that no two threads import at once
        reporter = threading.Thread(target=self._job.write_report, args=(status,), daemon=True)
        reporter.start()
        return reporter

    def _deliver_output(self) -> None:
        output, front = self._job.output, self._job.front
        output.finish()
        while not (output.is_finished or front.is_gone()):
            time.sleep(0.01)
        if self._status == 0 and output.has_lost_output:
            front.send(FrontMessage.DECIDED, -signal.SIGPIPE)

    def _clean_up(self) -> None:
        from trainmedic.supervise import keeper_cleanup

        keeper_cleanup.end_job(self._origin, self._encoded_roles, self._job.grace_s, self._reap)

    def _take_events(self) -> None:
        ready = dict(self._poller.poll())
        while libc.read_signal(self._sigchld_fd):
            pass
        self._reap()
        if self._supervisor and self._supervisor.fileno() in ready:
            self._take_order(self._supervisor)

    def _take_order(self, supervisor: socket.socket) -> None:
        try:
            packet = supervisor.recv(MAX_ORDER_BYTES)
        except ConnectionResetError:  # it left packets unread; its orders follow
            return
        if not packet:
            self._poller.unregister(supervisor)
            self._supervisor = None
            return
        if (order := procfs.text(packet)) in get_args(Order):
            self._order = order
        else:
            self._encoded_roles = packet

    def _reap(self) -> None:
        for pid, wait_status in forking.reap():
            if pid == self._root and self._status is None:
                status = os.waitstatus_to_exitcode(wait_status)
                self._job.front.send(FrontMessage.ENDED, status)
                self._status = shell_status(status)
                debug.log("the command has ended with status %d", self._status)
            if self._supervisor:
                with debug.ignoring(OSError):
                    self._supervisor.send(PACKET.pack(pid, wait_status))
