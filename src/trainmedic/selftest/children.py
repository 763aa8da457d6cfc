"""Runs one command at a time and ends all that it started, also if the selftest is interrupted."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from trainmedic.errors import Error
from trainmedic.process import procfs, termination
from trainmedic.supervise import libc
from trainmedic.supervise.group_signals import ENDING

POLL_S = 0.05


class ChildProcesses(termination.ProcessSet):
    """All processes that the selftest has started, directly or not.

    It takes over this process's orphans and ending signals. Make it once, in the main thread.
    """

    _child: subprocess.Popen[bytes]  # the latest command

    def __init__(self) -> None:
        self._signal_number: int | None = None
        # A shell can hand its own children down to us, such as the `tee` of `> >(tee log)`.
        inherited = procfs.descendants([os.getpid()], procfs.pids())
        self._inherited = {process.pid for process in inherited}
        libc.become_subreaper()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every exit status reads 0
        for number in ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        # Raising here could break off a clean-up.
        self._signal_number = number

    def raise_if_interrupted(self) -> None:
        """Raise Error if a signal has asked the selftest to end."""
        if self._signal_number is not None:
            raise Error(
                "The selftest was interrupted. Its jobs are ended and their files removed.",
                status=128 + self._signal_number,
            )

    @contextlib.contextmanager
    def running(
        self, command: Sequence[str], variables: Mapping[str, str], output: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Start a command in the folder of `output`. On leaving, kill it and all it has started."""
        with output.open("wb") as file:
            self._child = subprocess.Popen(
                command,
                env=variables,
                cwd=output.parent,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=_prepare_child,
            )
        try:
            yield self._child
        finally:
            asyncio.run(termination.kill_all(self))

    def wait_until(self, condition: Callable[[], bool], limit_s: float) -> bool:
        """Return whether the condition came true in time. Raise Error on a signal."""
        # Counting turns, not the clock, leaves out the time for which we were suspended or starved.
        for _ in range(int(limit_s / POLL_S)):
            self.raise_if_interrupted()
            if condition():
                return True
            time.sleep(POLL_S)
        return condition()

    def wait_for_exit(self, limit_s: float) -> bool:
        """Return whether the running command has ended in time."""
        return self.wait_until(lambda: self._child.poll() is not None, limit_s)

    def count_alive(self) -> int:
        """Return how many of the processes are still alive."""
        return sum(not process.is_dead for process in self._descendants())

    async def find_members(self) -> list[procfs.Stat]:
        """Reap the processes that have ended, and return the rest."""
        self._child.poll()
        for orphan in {process.pid for process in self._descendants()} - {self._child.pid}:
            with contextlib.suppress(ChildProcessError):  # its parent is still alive
                os.waitpid(orphan, os.WNOHANG)
        return self._descendants()

    def _descendants(self) -> list[procfs.Stat]:
        descendants = procfs.descendants([os.getpid()], procfs.pids() - self._inherited)
        return [process for process in descendants if process.session != os.getsid(0)]


def _prepare_child() -> None:
    """Have a child take signals as in a terminal, and end its job if the selftest is killed."""
    for number in ENDING:
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # a sandbox may refuse it
        libc.die_with_parent(signal.SIGTERM)
