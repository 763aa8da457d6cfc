"""Opens an attempt's files, and completes those of an attempt that has no supervisor."""

import asyncio
import functools
import os
import signal
import socket
import time
from datetime import datetime

import trainmedic
from trainmedic import debug
from trainmedic.collect import identity
from trainmedic.collect.deadline import within
from trainmedic.evidence import Evidence, Interruption
from trainmedic.process import procfs
from trainmedic.storage import claims
from trainmedic.storage.files import StorageError
from trainmedic.supervise import gridengine
from trainmedic.supervise.evidence_writer import DISK_DEADLINE_S, EvidenceWriter
from trainmedic.supervise.run_state import AttemptStart, RunState


@functools.lru_cache(maxsize=1)
def open_writer(state: RunState, start: AttemptStart) -> EvidenceWriter:
    """Return the writer of an attempt's evidence. The first call claims the run folder."""
    options = state.options
    writer = EvidenceWriter(options.folder, _first_evidence(state, start))
    writer.problem = start.folder_problem
    if start.probe_obstacle:
        writer.note_gap(f"what the probe would see: it was kept out, as {start.probe_obstacle}")
    claim = claims.claim_on(options.folder)
    claim.on_way_made = state.events.write_start
    if not options.placement.is_alone:  # the first supervisor to arrive claims it
        return writer
    claim.token = state.token
    try:
        if not start.folder_problem:
            claim.start_attempt(state.attempt)
    except OSError as error:
        writer.problem = error.strerror
    return writer


def _first_evidence(state: RunState, start: AttemptStart) -> Evidence:
    started_at = datetime.fromtimestamp(start.wall_time).astimezone()
    return Evidence(
        trainmedic=trainmedic.__version__,
        host=socket.gethostname(),
        command=identity.scrub_command(state.options.command),
        started=start.time,
        started_at=started_at.isoformat(timespec="milliseconds"),
        attempt=state.attempt,
        gridengine_job=gridengine.find_job(),
        launch_blocking=start.launch_blocking,
    )


def save_abandoned(state: RunState, start: AttemptStart, status: int | None) -> None:
    """Write the report from the keeper.

    With the job's `status`, the supervisor has failed. Without, trainmedic has been killed.
    """
    writer = open_writer(state, start)
    evidence = writer.evidence
    if status is not None:  # what the supervisor had saved is long out of date
        evidence.exit_status = status
        writer.note_gap("anything but the job's exit status: trainmedic's supervisor failed")
    else:
        if state.options.placement.is_alone:
            with debug.ignoring(StorageError):
                evidence = writer.load()
        evidence.interruption = Interruption(time.monotonic(), signal.SIGKILL, evidence.is_stalled)
    _save_unattended(state, writer, evidence)


def save_failed_start(state: RunState, start: AttemptStart, reason: str) -> None:
    """Write the report on a command that could not be run."""
    writer = open_writer(state, start)
    writer.evidence.start_error = procfs.text(os.fsencode(reason))
    save = functools.partial(_save_unattended, state, writer, writer.evidence)
    with debug.ignoring(OSError):
        asyncio.run(within(DISK_DEADLINE_S, save))


def _save_unattended(state: RunState, writer: EvidenceWriter, evidence: Evidence) -> None:
    """Write the files of an attempt that has no supervisor, and tell any other nodes. It blocks."""
    options = state.options

    def save() -> None:
        if report := writer.save_unattended(evidence):
            state.events.write_unattended(report)

    if options.placement.is_alone:
        save()
        return
    from trainmedic.cluster.member import Member

    member = Member(options.folder, options.placement, options.meeting, state.token, state.attempt)
    with member.reporting_unattended(evidence):
        save()
