"""The processes on this host: what kind of program each is, their tree, and their connections."""

from __future__ import annotations

import asyncio
import os
import re
import signal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from trainmedic import launchers
from trainmedic.collect import sockets
from trainmedic.collect.deadline import within
from trainmedic.debug import ignoring
from trainmedic.evidence.observation import GROUP_THREADS
from trainmedic.process import procfs

DEADLINE_S = 1.5

_PYTHON = re.compile(r"(?:lib)?python(\d[\d.]*\d|\d|)")
_SHELLS = frozenset(
    ("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "nu", "tcsh", "xonsh", "zsh")
)
# They start whatever they are asked to, and outlive it.
_SERVERS = re.compile(
    r"(tmux|screen|zellij|sshd|dropbear|mosh-server|login|systemd|init|tini|dumb-init|crond?|atd"
    r"|slurmd|slurmstepd|sge_\w+|pbs_mom|containerd-shim|conmon|raylet|job-keeper)\b",
    re.IGNORECASE,
)
_TERMINALS = ("/dev/pts/", "/dev/tty")
_FRAMEWORK_LIBRARIES = re.compile(rb"/libtorch_python\.so|/libtensorflow_framework\.|/jaxlib/")
_MAPPED_IPV4 = "0000000000000000FFFF0000"  # how an IPv4 address begins in /proc/net/tcp6

by_age = attrgetter("stat.start_ticks", "pid")  # a sort key that puts the oldest process first


@dataclass(eq=False)
class ProcessInfo:
    """One process. What the kernel would not tell, or not in time, stays empty."""

    stat: procfs.Stat
    live_tid: int  # /proc shows no memory or files through a main thread that is defunct
    command: tuple[str, ...]  # only its name, if no more can be read
    environment: dict[str, str] = field(default_factory=dict)
    directory: str = ""
    network: str = ""  # its namespace
    python: str | None = None  # the version, or "?"
    has_framework: bool = False  # torch, TensorFlow or JAX is loaded
    has_joined: bool = False  # a process group of torch's
    files: dict[int, str] = field(default_factory=dict)  # by descriptor
    parent: ProcessInfo | None = field(default=None, repr=False)
    children: list[ProcessInfo] = field(default_factory=list, repr=False)  # oldest first
    # For each TCP connection, the processes that hold its other end: none if that is another host.
    peers: list[list[ProcessInfo]] = field(default_factory=list, repr=False)

    @property
    def pid(self) -> int:
        return self.stat.pid

    @property
    def program(self) -> str:
        """Its name without a folder. For Python, that of the script or module."""
        name = _python_target(self.command) if self.python else self.command[0]
        return name.rpartition("/")[2].lstrip("-")  # a login shell's name begins with a hyphen

    @property
    def is_shell(self) -> bool:
        return self.program in _SHELLS

    @property
    def is_launcher(self) -> bool:
        return self.stat.name == "pt_elastic" or launchers.is_launcher(
            self.program, launchers.Trait.PARENT_OF_RANKS
        )

    @property
    def is_data_worker(self) -> bool:
        return self.stat.name == "pt_data_worker"

    @property
    def is_session(self) -> bool:
        """Whether it is a user's shell or a server, so that what runs under it is no single job."""
        if self.is_shell:
            # An editor's terminal passes options that look like a script, but job control shows.
            is_on_terminal = self.files.get(0, "").startswith(_TERMINALS)
            has_job_control = is_on_terminal and self.stat.ignores(signal.SIGTTOU)
            return has_job_control or "-i" in self.command or self._has_no_script
        if self.python:
            is_server = self.program.startswith(("jupyter", "supervisord"))
            return is_server or self.stat.name == "job-keeper"
        return bool(_SERVERS.match(self.stat.name))

    @property
    def is_notebook(self) -> bool:
        """Whether it is a notebook's kernel or an interactive Python."""
        is_ipython = self.program.startswith(("ipykernel", "ipython"))
        return bool(self.python) and (is_ipython or self._has_no_script)

    @property
    def is_spawned(self) -> bool:
        """Whether multiprocessing has started it as a new program."""
        return any(
            word.startswith(("from multiprocessing.", "--multiprocessing-fork"))
            for word in self.command
        )

    @property
    def _has_no_script(self) -> bool:
        return all(word.startswith("-") for word in self.command[1:])

    def is_fork_of(self, process: ProcessInfo) -> bool:
        """Return whether it is a Python with the very command and variables of `process`."""
        is_copy = self.command == process.command and self.environment == process.environment
        return bool(self.python) and is_copy

    @property
    def multiprocessing_parent(self) -> ProcessInfo | None:
        """Its parent, if that is a Python which has spawned or forked it."""
        if self.parent and self.parent.python and (self.is_spawned or self.is_fork_of(self.parent)):
            return self.parent
        return None

    def ancestors(self) -> Iterator[ProcessInfo]:
        """Yield its parent, that one's parent, and so on."""
        process = self
        while process.parent:
            process = process.parent
            yield process

    def descendants(self) -> list[ProcessInfo]:
        """Return its children, their children, and so on."""
        descendants = [*self.children]
        for process in descendants:
            descendants += process.children
        return descendants

    def subtree(self) -> list[ProcessInfo]:
        return [self, *self.descendants()]

    def current_stat(self) -> procfs.Stat | None:
        """Read its state again. Return None once it has ended."""
        return procfs.refresh(self.stat)

    async def read_details(self) -> None:
        """Fill in the fields that are empty, as far as that can be done in time."""
        with ignoring(TimeoutError):
            await within(DEADLINE_S, self._read_details)

    def _read_details(self) -> None:
        folder = f"/proc/{self.live_tid}"
        thread_names = (
            procfs.text(procfs.read(f"/proc/{self.pid}/task/{tid}/comm")).strip()
            for tid in procfs.thread_ids(self.pid)
        )
        self.has_joined = not set(GROUP_THREADS).isdisjoint(thread_names)
        self.directory = procfs.link(f"{folder}/cwd")
        self.network = procfs.link(f"{folder}/ns/net")
        self.files = procfs.files(self.live_tid)
        executable = procfs.link(f"{folder}/exe")
        if match := _PYTHON.match(os.path.basename(executable)):
            self.python = match[1] or "?"

        # The rest needs the memory lock, which a process in uninterruptible sleep may never free.
        if command := procfs.command(self.live_tid):
            self.command = tuple(command)
            if not executable and _PYTHON.match(os.path.basename(command[0])):  # another user's
                self.python = "?"
        self.environment = procfs.environ(self.live_tid)
        if self.python:
            self.has_framework = bool(_FRAMEWORK_LIBRARIES.search(procfs.read(f"{folder}/maps")))


def _python_target(command: tuple[str, ...]) -> str:
    """Return the script or module that a Python command runs, or else the interpreter."""
    for previous, word in pairwise(command):
        if word == "-c":
            break
        if not word.startswith("-") and previous not in ("-W", "-X"):
            return word
    return command[0]


ProcessTable = dict[int, ProcessInfo]  # by pid, oldest first


def user_of(pid: int) -> int | None:
    """Return the real user id of a process."""
    ids = procfs.fields(f"/proc/{pid}/status").get("Uid")
    return int(ids.split()[0]) if ids else None


async def read_table(pid: int) -> ProcessTable:
    """Return every process but ours, with details for the users of `pid` and its descendants."""
    stats = filter(None, map(procfs.stat, procfs.pids() - {os.getpid()}))
    processes = [ProcessInfo(stat, procfs.readable_id(stat.pid), (stat.name,)) for stat in stats]
    table = {process.pid: process for process in sorted(processes, key=by_age)}
    for process in table.values():
        parent = table.get(process.stat.parent)
        if parent and parent.stat.start_ticks <= process.stat.start_ticks:  # or its pid was reused
            process.parent = parent
            parent.children.append(process)
    if pid not in table:
        return table
    users = {user_of(process.pid) for process in table[pid].subtree()}
    # Kernel threads and zombies have no memory. Nor, it seems, has one with a defunct main thread.
    programs = [
        process
        for process in processes
        if process.stat.resident_bytes or process.live_tid != process.pid
    ]
    await asyncio.gather(
        *(process.read_details() for process in programs if user_of(process.pid) in users)
    )
    _add_peers([process for process in table.values() if process.network])
    return table


def _add_peers(processes: list[ProcessInfo]) -> None:
    """Fill in which processes are connected to each other over TCP."""
    connections = {}  # by the name that /proc/PID/fd gives the socket
    for network, process in {process.network: process for process in processes}.items():
        for entry in sockets.table(process.live_tid):
            if entry.state == sockets.ESTABLISHED:
                own, peer = (end.removeprefix(_MAPPED_IPV4) for end in (entry.own, entry.peer))
                connections[entry.file] = network, own, peer
    holders = defaultdict[tuple[str, str, str], list[ProcessInfo]](list)
    for process in processes:
        for network, own, peer in filter(None, map(connections.get, process.files.values())):
            holders[network, own, peer].append(process)
            process.peers.append(holders[network, peer, own])  # which later processes may join
