"""The signals that are passed on to the job, and how to tell whether it has had one already."""

import math
import os
import signal
import subprocess
import time

from trainmedic import debug
from trainmedic.process import procfs
from trainmedic.signal_names import signal_name

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_OTHERS = ("USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "PWR", "IO", "URG", "WINCH")
_PASSED_ON = (
    *ENDING,
    *(signal.Signals[f"SIG{name}"] for name in _OTHERS),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)
GROUP_WAIT_S = 0.15  # a scheduler signals the processes of a step one by one
REMEMBERED_S = 1.0


def to_catch() -> list[int]:
    """Return the signals to pass on. One that we ignore, as under nohup, the job ignores too."""
    return [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]


def pending_at(pid: int) -> list[int]:
    """Return those of the signals that we pass on that are pending for a process."""
    mask = int(procfs.fields(f"/proc/{pid}/status").get("ShdPnd", "0"), 16)
    return [number for number in _PASSED_ON if mask >> (number - 1) & 1]


def is_in_our_group(pid: int) -> bool:
    """Return whether a signal to our process group, as from the terminal, reaches this process."""
    try:
        return os.getpgid(pid) == os.getpgid(0)
    except ProcessLookupError:
        return False


def pass_on(number: int, root: procfs.Stat | None, was_broadcast: bool) -> None:
    """Send a signal to the user's command, unless it has had it already."""
    if root is None:
        return
    if was_broadcast and is_in_our_group(root.pid):
        debug.log("not passing on %s, as the job got it too", signal_name(number))
    else:
        procfs.send_signal(root, number)


class GroupSignalDetector:
    """An idle process beside the job that keeps its signals pending, where we can see them.

    Nothing in a signal says whether it was sent to us alone, or to a whole process group, terminal
    or cgroup that the job is in as well. If the idle process got it, so did the job.
    """

    def __init__(self) -> None:
        self._arrivals: dict[int, float] = {}  # by signal
        self._matched: dict[int, float] = {}  # when an arrival was last matched with one of ours
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        """Start a process that inherits our blocked signals, and ends when we do."""
        null = subprocess.DEVNULL
        with debug.ignoring(OSError):
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=null, stderr=null, env={}
            )
        return None

    def also_got(self, number: int) -> bool:
        """Return whether the signal that we have just got reached the idle process too.

        It may be yet to come, so ask again for GROUP_WAIT_S.
        """
        # Grid Engine signals the process group, and then each process. The idle one holds only one.
        if time.monotonic() - self._matched.get(number, -math.inf) < GROUP_WAIT_S:
            return True
        if self._collect().pop(number, None) is None:
            return False
        self._matched[number] = time.monotonic()
        return True

    def repeat_pending(self) -> None:
        """Send this process the signals that the idle one holds.

        A new child of the group calls this with them blocked. It then has each of them pending,
        whether it was sent before the fork or after.
        """
        for number in pending_at(self._process.pid) if self._process else ():
            os.kill(os.getpid(), number)

    def forget(self) -> None:
        """Forget the signals so far. A job that starts now has had none of them."""
        self._collect().clear()
        self._matched.clear()

    def _collect(self) -> dict[int, float]:
        """Return the recent signals. Only a new process is rid of those that are pending."""
        now = time.monotonic()
        self._arrivals = {
            number: when for number, when in self._arrivals.items() if now - when < REMEMBERED_S
        }
        if self._process:
            pending = pending_at(self._process.pid)
            if pending or self._process.poll() is not None:
                self._arrivals.update(dict.fromkeys(pending, now))
                self.close()
                self._process = self._start()
        return self._arrivals

    def close(self) -> None:
        """End the idle process."""
        if self._process:
            with self._process:
                self._process.kill()
