"""Reads /proc, and signals processes by pidfd.

A process can vanish at any moment, so what is missing is None or empty, and never an error.
"""

import contextlib
import errno
import fcntl
import os
import signal
import struct
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from trainmedic import debug
from trainmedic.iterables import group_by
from trainmedic.signal_names import signal_name

PIDFD_GET_INFO = 0xC040FF0B
PIDFD_INFO_EXIT = 1 << 3
PF_FORKNOEXEC = 0x40


class Image(NamedTuple):
    """Where a process's arguments and variables lie. Each exec changes it, even of one program."""

    has_only_forked: bool
    arguments_start: int
    arguments_end: int
    environment_start: int
    environment_end: int


class Stat(NamedTuple):
    """A process as /proc/PID/stat shows it at one time."""

    pid: int
    name: str
    state: str
    parent: int
    threads: int
    start_ticks: int
    resident_bytes: int
    caught: int  # a mask of signals
    wait_status: int
    session: int
    ignored: int  # a mask of signals
    cpu_s: float
    image: Image
    is_in_background: bool  # another process group has its terminal

    @property
    def identity(self) -> tuple[int, int]:
        """What tells this process from a later one with the same pid."""
        return self.pid, self.start_ticks

    @property
    def is_dead(self) -> bool:
        """Whether all threads have ended. A zombie with others still holds its sockets and GPU."""
        return self.state in "ZX" and self.threads <= 1

    @property
    def is_dying_of_sigterm(self) -> bool:
        """Whether it will run no more, though the kernel may take long to free what it holds."""
        # Under a debugger, the status is a signal that may never be delivered.
        return self.wait_status == signal.SIGTERM and self.state != "t"

    @property
    def started(self) -> float:
        """Its start on the monotonic clock. Equal for one clock tick, where pids give the order."""
        # The two clocks are read one after the other, and we can lose the CPU in between.
        suspended_s = max(
            time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() for _ in range(3)
        )
        return self.start_ticks / os.sysconf("SC_CLK_TCK") - round(suspended_s, 3)

    def catches(self, number: int) -> bool:
        """Return whether it has a handler for this signal."""
        return bool(self.caught >> (number - 1) & 1)

    def ignores(self, number: int) -> bool:
        """Return whether it ignores this signal."""
        return bool(self.ignored >> (number - 1) & 1)


class Task(NamedTuple):
    """A thread as the scheduler sees it."""

    own_tid: int  # as its process knows it, inside a PID namespace
    state: str
    switches: int
    wchan: str


class IoCounts(NamedTuple):
    """The bytes that have passed through read and write calls, to files, pipes or sockets."""

    read_bytes: int
    written_bytes: int


def read(path: str) -> bytes:
    """Return a file's content. It uses no file object, which would double the system calls."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 2**16), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""


def text(raw: bytes) -> str:
    """Decode a name or path, which need not be UTF-8."""
    return raw.decode(errors="replace")


def link(path: str) -> str:
    """Return the target of a symbolic link."""
    try:
        return text(os.readlink(path.encode()))
    except OSError:
        return ""


def fields(path: str, separator: bytes | None = b":") -> dict[str, str]:
    """Return the `name: value` lines of a file such as /proc/PID/status."""
    pairs = (line.split(separator, 1) for line in read(path).splitlines())
    return {text(pair[0]): text(pair[1]).strip() for pair in pairs if len(pair) == 2}


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder)]
    except OSError:
        return []


def pids() -> set[int]:
    """Return the pid of every process that we can see."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def stat(pid: int) -> Stat | None:
    """Return the state of whichever process has this pid now."""
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(b") ")
    values = tail.split()  # from field 3 of proc_pid_stat(5) on
    if len(values) < 50:
        return None
    own_group, terminals_group = values[2], values[5]
    return Stat(
        pid=pid,
        name=text(head.partition(b"(")[2]),
        state=text(values[0]),
        parent=int(values[1]),
        threads=int(values[17]),
        start_ticks=int(values[19]),
        resident_bytes=int(values[21]) * os.sysconf("SC_PAGE_SIZE"),
        caught=int(values[31]),
        wait_status=int(values[49]),
        session=int(values[3]),
        ignored=int(values[30]),
        cpu_s=(int(values[11]) + int(values[12])) / os.sysconf("SC_CLK_TCK"),
        image=Image(bool(int(values[6]) & PF_FORKNOEXEC), *map(int, values[45:49])),
        is_in_background=terminals_group not in (own_group, b"-1"),
    )


def refresh(process: Stat) -> Stat | None:
    """Return the present state of that very process, or None if it has ended."""
    now = stat(process.pid)
    return now if now and now.identity == process.identity and not now.is_dead else None


def descendants(ancestors: Collection[int], among: Collection[int]) -> Iterator[Stat]:
    """Yield those of `among` that descend from `ancestors`, parents first."""
    children = group_by(filter(None, map(stat, among)), lambda process: process.parent)
    parents = list(ancestors)
    while parents:
        for child in children.pop(parents.pop(), ()):
            yield child
            parents.append(child.pid)


def is_childless(pid: int) -> bool:
    """Return whether a process surely has no child. Some kernels do not tell."""
    lists = [f"/proc/{pid}/task/{tid}/children" for tid in thread_ids(pid)]
    try:
        return bool(lists) and not any(Path(children).read_bytes() for children in lists)
    except OSError:
        return False


def thread_ids(pid: int) -> list[int]:
    """Return the ids of a process's threads, in order."""
    return sorted(_numbers_in(f"/proc/{pid}/task"))


def readable_id(pid: int) -> int:
    """Return the id under which /proc shows a process's memory and files.

    That is its pid, or the id of a live thread if the main thread is defunct.
    """
    process = stat(pid)
    if process and process.state == "Z":
        return next((tid for tid in thread_ids(pid) if tid != pid), pid)
    return pid


def command(pid: int) -> list[str]:
    """Return a process's arguments. This takes its memory lock, so give it a deadline."""
    arguments = text(read(f"/proc/{pid}/cmdline")).rstrip("\0")
    return arguments.split("\0") if arguments else []


def environ(pid: int | str) -> dict[str, str]:
    """Return a process's variables. This takes its memory lock, so give it a deadline."""
    pairs = (text(entry).partition("=") for entry in read(f"/proc/{pid}/environ").split(b"\0"))
    return {name: value for name, is_set, value in pairs if name and is_set}


def files(pid: int) -> dict[int, str]:
    """Return a process's open files by descriptor: a path, or a name such as `pipe:[4242]`."""
    return {fd: link(f"/proc/{pid}/fd/{fd}") for fd in _numbers_in(f"/proc/{pid}/fd")}


def namespace_tid(pid: int, tid: int) -> int:
    """Return a thread's id as its process knows it, which differs inside a PID namespace."""
    return _innermost_id(fields(f"/proc/{pid}/task/{tid}/status"), tid)


def _innermost_id(status: dict[str, str], tid: int) -> int:
    return int(status.get("NSpid", str(tid)).split()[-1])


def task(pid: int, tid: int) -> Task | None:
    """Return the state of one thread, or None if it is gone."""
    status = fields(f"/proc/{pid}/task/{tid}/status")
    if "State" not in status:
        return None
    counters = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
    switches = sum(int(status.get(counter, 0)) for counter in counters)
    return Task(
        _innermost_id(status, tid), status["State"][0], switches, wchan(f"{pid}/task/{tid}")
    )


def tasks(pid: int) -> dict[int, Task]:
    """Return a process's threads, by their `own_tid`."""
    return {thread.own_tid: thread for tid in thread_ids(pid) if (thread := task(pid, tid))}


def wchan(task: int | str) -> str:
    """Return the kernel function in which a pid, or `PID/task/TID`, sleeps."""
    return text(read(f"/proc/{task}/wchan"))


def io(pid: int | str) -> IoCounts:
    """Return the bytes read and written by a process, and by the children that it has reaped."""
    counts = fields(f"/proc/{pid}/io")
    return IoCounts(int(counts.get("rchar", 0)), int(counts.get("wchar", 0)))


def dirtied_bytes(pid: int) -> int:
    """Return what a process has written to files on disks, also through a mapping."""
    return int(fields(f"/proc/{pid}/io").get("write_bytes", 0))


def shared_bytes(pid: int) -> int:
    """Return the shared memory that a process has touched, as of a mapped file under /dev/shm."""
    return 1024 * int(fields(f"/proc/{pid}/status").get("RssShmem", "0").split()[0])


def open_pidfd(pid: int, start_ticks: int) -> int | None:
    """Return a descriptor for exactly that process, or None on old kernels.

    Raises ProcessLookupError if the process is gone.
    """
    try:
        fd = os.pidfd_open(pid)
    except (AttributeError, OSError) as error:
        if getattr(error, "errno", None) == errno.ESRCH:
            raise
        fd = None
    now = stat(pid)
    if now is None or now.start_ticks != start_ticks:
        if fd is not None:
            os.close(fd)
        raise ProcessLookupError(pid)
    return fd


def send_signal(process: Stat, number: int) -> None:
    """Signal that very process, and never another that has taken its pid."""
    with contextlib.suppress(ProcessLookupError), debug.ignoring(PermissionError):
        fd = open_pidfd(process.pid, process.start_ticks)
        if fd is None:
            os.kill(process.pid, number)
        else:
            try:
                signal.pidfd_send_signal(fd, number)
            finally:
                os.close(fd)
        debug.log("sent %s to pid %d (%s)", signal_name(number), process.pid, process.name)


def reaped_status(pidfd: int) -> int | None:
    """Return the wait status of a process that its parent has reaped. It needs Linux 6.15."""
    info = bytearray(struct.pack("Q56x", PIDFD_INFO_EXIT))
    try:
        fcntl.ioctl(pidfd, PIDFD_GET_INFO, info)
    except OSError:
        return None
    mask, status = struct.unpack("Q52xi", info)
    return int(status) if mask & PIDFD_INFO_EXIT else None
