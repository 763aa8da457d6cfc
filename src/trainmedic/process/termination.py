"""The one way in which trainmedic ends processes.

`Terminator.terminate` sends SIGTERM and gives a grace that a checkpoint extends. `kill_all` then
sends SIGKILL and checks that nothing is left. Each caller says in a `ProcessSet` which processes
may be signalled, and in a `SavingCheck` how to tell that they are still saving.
"""

import abc
import asyncio
import signal
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, repeat

from trainmedic import debug
from trainmedic.process import procfs
from trainmedic.process.procfs import Stat

SHORT_GRACE_S = 1.0  # every process gets this, and gets it again for as long as it is saving
LONG_WAIT_S = 2.5
KILL_DEADLINE_S = 10.0  # freeing a GPU's memory takes seconds
FIRST_POLL_S, POLL_S = 0.005, 0.02
SEARCH_EVERY_S = 0.1  # while killed processes are ending


class SavingCheck:
    """Tells whether signalled processes are saving. This base cannot, and so assumes it."""

    def start_interval(self) -> None:
        """Note what `is_saving` compares with after the next short grace."""

    async def is_saving(self) -> bool:
        """Return whether the processes deserve another short grace."""
        return True


class ProcessSet(abc.ABC):
    """The processes of one job. Only `find_members` has no default."""

    @abc.abstractmethod
    async def find_members(self) -> list[Stat]:
        """Search afresh, and return every process that is to be ended."""

    async def find_members_to_kill(self) -> list[Stat]:
        """Return the members, which are about to get SIGKILL."""
        return await self.find_members()

    async def watch_saving(self, processes: Collection[Stat]) -> SavingCheck:
        """Return the check for these processes, which are about to get SIGTERM."""
        return SavingCheck()

    def alive(self, processes: Iterable[Stat]) -> list[Stat]:
        """Return those of these processes that have not ended, as they are now."""
        return list(filter(None, map(procfs.refresh, processes)))

    async def pause(self, seconds: float) -> None:
        """Wait before the next look at the processes. It may be cut short when one ends."""
        await asyncio.sleep(seconds)

    def send(self, processes: Iterable[Stat], number: int) -> None:
        """Signal these processes, and never another that has taken the pid of one."""
        for process in processes:
            procfs.send_signal(process, number)


class Terminator:
    """Asks processes to end, and gives each group of them up to `grace_s` to save.

    `on_long_wait` is called once, when saving has gone on long enough to need an explanation.
    Once `is_out_of_time` returns true, no further grace is given.
    """

    def __init__(
        self,
        job: ProcessSet,
        grace_s: float,
        on_long_wait: Callable[[], None] | None = None,
        is_out_of_time: Callable[[], bool] = lambda: False,
    ) -> None:
        self._job = job
        self._grace_s = grace_s
        self._on_long_wait = on_long_wait
        self._is_out_of_time = is_out_of_time

    async def terminate(
        self,
        mains: Collection[Stat],
        launchers: Iterable[Stat],
        kill_outright: Iterable[tuple[Stat, Sequence[str]]] = (),
    ) -> None:
        """End the ranks (`mains`), and then ask all other members to end. Call `kill_all` next.

        `kill_outright` has launchers, each with its command, that would answer SIGTERM only with
        a long traceback or with new ranks. They get SIGKILL in its place, unless they still have
        the ranks' output to copy.
        """
        # A paused launcher cannot start new ranks, send them a second SIGTERM, or cut their grace
        # short.
        self._job.send(launchers, signal.SIGSTOP)
        # Data workers come later: their rank would fail in mid-checkpoint on seeing them die.
        await self.ask_to_end(mains)
        killed = [*mains]
        killed += (launcher for launcher, command in kill_outright if not _tees_output(command))
        self._job.send(killed, signal.SIGKILL)
        identities = {process.identity for process in killed}
        members = await self._job.find_members()
        await self.ask_to_end([member for member in members if member.identity not in identities])

    async def ask_to_end(self, processes: Collection[Stat]) -> None:
        """Send SIGTERM, also to processes that are paused, and wait while they save."""
        check = await self._job.watch_saving(processes)
        alive = self._job.alive(processes)
        for process in alive:
            is_defunct = process.state == "Z"  # without its main thread, no handler will run
            self._job.send([process], signal.SIGKILL if is_defunct else signal.SIGTERM)
        self._job.send(alive, signal.SIGCONT)
        await self.wait_while_saving(alive, check)

    async def wait_while_saving(self, processes: Collection[Stat], check: SavingCheck) -> None:
        """Wait until signalled processes run no more, do not save, or have used up the grace."""
        began = time.monotonic()
        deadline = began + self._grace_s
        while (left_s := deadline - time.monotonic()) > 0 and not self._is_out_of_time():
            check.start_interval()
            if await self._wait_while_running(processes, min(SHORT_GRACE_S, left_s)):
                return
            if not await check.is_saving():
                debug.log("the grace ends, as nothing is being saved")
                return
            if self._on_long_wait and time.monotonic() - began > LONG_WAIT_S:
                self._on_long_wait()
                self._on_long_wait = None
        debug.log("the grace is over after %.1f s", time.monotonic() - began)

    async def _wait_while_running(self, processes: Collection[Stat], seconds: float) -> bool:
        """Return whether they all cease to run in that time. Their memory may yet be in use."""

        def have_ceased() -> bool:
            return all(process.is_dying_of_sigterm for process in self._job.alive(processes))

        return await _wait_until(self._job, have_ceased, seconds)


async def kill_all(job: ProcessSet, deadline_s: float = KILL_DEADLINE_S) -> None:
    """Send SIGKILL until no member is left, or until the deadline."""
    deadline = time.monotonic() + deadline_s
    while time.monotonic() < deadline:
        # One search can miss a process whose parent is just ending.
        members = await job.find_members_to_kill() or await job.find_members_to_kill()
        if not members:
            debug.log("no process is left")
            return
        job.send(members, signal.SIGKILL)
        await wait_for_end(job, members, SEARCH_EVERY_S)
    debug.log("some processes have outlasted SIGKILL for %g s", deadline_s)


async def wait_for_end(job: ProcessSet, processes: Collection[Stat], seconds: float) -> None:
    """Wait until these processes have ended, but for no longer than this."""
    await _wait_until(job, lambda: not job.alive(processes), seconds)


async def _wait_until(job: ProcessSet, condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pauses_s = chain(repeat(FIRST_POLL_S, 10), repeat(POLL_S))  # most processes end at once
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await job.pause(next(pauses_s))
    return True


def _tees_output(command: Sequence[str]) -> bool:
    """Return whether a launcher copies its ranks' output from their log files, as torchrun can."""
    return any(word.startswith(("--tee", "-t")) for word in command)
