"""Supervises a job that `launch` has started.

Most of trainmedic is imported from here, which happens while the job itself is starting.
"""

import asyncio
import functools
import socket
from collections.abc import Sequence

from trainmedic.cluster.coordinator import Coordinator, LocalNode
from trainmedic.evidence.decisions import RestartDecision
from trainmedic.supervise import attempt_files
from trainmedic.supervise.attempt import Attempt
from trainmedic.supervise.job import Job
from trainmedic.supervise.job_output import JobOutput
from trainmedic.supervise.keeper import StartedKeeper
from trainmedic.supervise.keeper_link import Keeper
from trainmedic.supervise.run_state import AttemptStart, RunState


def supervise(
    state: RunState,
    start: AttemptStart,
    started: StartedKeeper,
    listeners: Sequence[socket.socket],
    output: JobOutput,
) -> int | None:
    """Return the attempt's status, or None if the job is to start again."""
    keeper = Keeper(started)
    writer = attempt_files.open_writer(state, start)
    writer.evidence.root = keeper.root

    async def run() -> tuple[int, RestartDecision | None]:
        job = Job(state.options, keeper.pid, listeners, writer, output, state.rescue_place)
        return await Attempt(state, job, keeper, functools.partial(_make_coordinator, state)).run()

    status, restart = asyncio.run(run())
    if restart is None:
        return status
    keeper.close()
    output.close()
    state.restarts.append(restart)
    return None


def _make_coordinator(state: RunState, node: LocalNode) -> Coordinator:
    """Return the current attempt's coordinator. One node is spared the cluster's imports."""
    options = state.options
    if options.placement.is_alone:
        return Coordinator(node)
    from trainmedic.cluster.member import Member

    member = Member(options.folder, options.placement, options.meeting, state.token, state.attempt)
    return member.make_coordinator(node, max(options.limits.seconds, default=0.0))
