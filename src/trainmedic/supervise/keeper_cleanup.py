"""How the keeper ends the job without the supervisor."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterable

import msgspec

from trainmedic.collect.deadline import until
from trainmedic.process import procfs, termination
from trainmedic.process.procfs import Stat
from trainmedic.supervise import roles
from trainmedic.supervise.keeper import Origin
from trainmedic.supervise.roles import Roles

KILL_DEADLINE_S = 30.0
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


def end_job(origin: Origin, encoded_roles: bytes, grace_s: float, reap: Callable[[], None]) -> None:
    """End the keeper's descendants, by the roles that the supervisor has sent, if any."""
    known = msgspec.msgpack.decode(encoded_roles, type=Roles) if encoded_roles else Roles(*origin)
    asyncio.run(_Descendants(known, reap).end_all(grace_s))


class _Descendants(termination.ProcessSet):
    """The job as the keeper sees it. It cannot tell who is saving, so all get the whole grace.

    `reap` collects the children that have ended.
    """

    def __init__(self, known_roles: Roles, reap: Callable[[], None]) -> None:
        self._roles = known_roles
        self._reap = reap
        self._detached: set[int] = set()
        self._asked_to_end: set[tuple[int, int]] = set()  # too late for these to detach

    async def end_all(self, grace_s: float) -> None:
        """End all descendants but those that the job has detached."""
        self._add_new_ranks()
        await until(self._has_settled, roles.SETTLE_S, termination.POLL_S)
        # A shell runs its trap only once its command has ended, so the two are signalled together.
        mains = [main for main in self._roles.mains if main.name not in SHELLS]
        await termination.Terminator(self, grace_s).terminate(mains, self._roles.launchers)
        await termination.kill_all(self, KILL_DEADLINE_S)

    async def find_members(self) -> list[Stat]:
        descendants = self._descendants()
        self._detached = roles.find_detached(descendants, self._roles, self._detached)
        return [
            process
            for process in descendants
            if process.pid not in self._detached or process.identity in self._asked_to_end
        ]

    def alive(self, processes: Iterable[Stat]) -> list[Stat]:
        self._reap()
        return super().alive(processes)

    def send(self, processes: Iterable[Stat], number: int) -> None:
        for process in processes:
            if number == signal.SIGTERM:
                self._asked_to_end.add(process.identity)
            procfs.send_signal(process, number)

    def _has_settled(self) -> bool:
        return not any(map(roles.is_starting, self._descendants()))

    def _descendants(self) -> list[Stat]:
        self._reap()
        descendants = procfs.descendants([os.getpid()], procfs.pids())
        return [process for process in descendants if not process.is_dead]

    def _add_new_ranks(self) -> None:
        """Add the ranks that the supervisor never saw, and take their parents for launchers."""
        old = self._roles
        processes = {process.pid: process for process in self._descendants()}
        variables = {pid: _rank_variables(pid) for pid in processes}
        known = {process.pid for process in (*old.mains, *old.launchers)} | old.helpers

        def is_new_rank(process: Stat) -> bool:
            if process.pid in known or not roles.has_own_rank(variables[process.pid]):
                return False
            if process.parent in processes:  # a helper has the same variables as its parent
                return variables[process.pid] != variables[process.parent]
            return not roles.has_let_go_of_output(process.pid, old.outputs)

        ranks = list(filter(is_new_rank, processes.values()))
        parents = {
            rank.parent: processes[rank.parent] for rank in ranks if rank.parent in processes
        }
        mains = [main for main in old.mains if main.pid not in parents]
        self._roles = msgspec.structs.replace(
            old, mains=(*mains, *ranks), launchers=(*old.launchers, *parents.values())
        )


def _rank_variables(pid: int) -> dict[str, str]:
    variables = procfs.environ(pid)
    return {name: variables[name] for name in roles.RANK_VARIABLES if name in variables}
