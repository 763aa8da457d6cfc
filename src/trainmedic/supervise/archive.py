"""Keeps the run folder up to date. A disk that is full, read-only or not answering costs the files and nothing more."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from trainmedic import diagnose, report
from trainmedic.collect import secrets, sources
from trainmedic.collect.deadline import within
from trainmedic.diagnose.dossier import stacks
from trainmedic.diagnose.reports import locate
from trainmedic.evidence import Evidence, Incident, Report, folder
from trainmedic.logs import catalogue

DISK_DEADLINE_S, SOURCE_DEADLINE_S = 10.0, 1.0
KEPT_INCIDENTS, KEPT_NOTES, KEPT_SOURCES = 32, 16, 256


class Archive:
    def __init__(self, path: Path, evidence: Evidence) -> None:
        self.path = path
        self.evidence = evidence
        self.problem: str | None = None
        self._saving = asyncio.Lock()

    def note_incident(self, text: str) -> None:
        """The first and the latest are kept."""
        incidents = self.evidence.incidents
        incidents.append(Incident(time.monotonic(), text))
        del incidents[KEPT_INCIDENTS // 2 : -KEPT_INCIDENTS // 2]

    def note_gap(self, text: str) -> None:
        self.evidence.not_collected = [*self.evidence.not_collected, text][-KEPT_NOTES:]

    async def contained(self, what: str, work: Callable[[], Awaitable[None]]) -> None:
        """For work that matters less than the watch: its errors only leave a note that `what` is missing."""
        try:
            await work()
        except Exception as error:
            self.note_gap(f"{what}: {error if isinstance(error, OSError) else repr(error)}")

    async def with_sources(self, verdict: Report, evidence: Evidence) -> Report:
        """The report with the source lines that it points to, which go into the evidence with those of the stacks."""
        directories = list(dict.fromkeys(process.directory for process in evidence.processes.values()))
        named = [*verdict.locations, *(one.location for one in verdict.details if one.location)]
        places = [*named, *(() if verdict.cause == "none" else stacks.frames(evidence))][:KEPT_SOURCES]
        found: dict[str, str] = {}  # filled on the way, so that the deadline costs only the later files
        lines = sources.lines([(one.file, one.line) for one in places], directories or [""])
        with contextlib.suppress(OSError):
            await within(SOURCE_DEADLINE_S, lambda: found.update(lines))
        fresh = found.copy()  # an abandoned reader may still add to it
        older = [pair for pair in evidence.sources.items() if pair[0] not in fresh]
        evidence.sources = dict([*older, *fresh.items()][-KEPT_SOURCES:])
        details = [replace(one, location=one.location and locate(evidence, one.location)) for one in verdict.details]
        return replace(verdict, locations=[locate(evidence, one) for one in verdict.locations], details=details)

    async def save(self, evidence: Evidence, verdict: Report | None = None) -> None:
        async with self._saving:
            files = _encode(evidence, verdict)
            try:
                await within(DISK_DEADLINE_S, lambda: self._write(files))
                self.problem = None
            except OSError as error:
                self.problem = error.strerror or str(error)

    def save_unattended(self, evidence: Evidence) -> None:
        """Blocks. For a run that no session sees to its end, unless it has a report already."""
        with contextlib.suppress(OSError):
            if not (self.path / folder.REPORT).exists():
                self._write(_encode(evidence, diagnose.judge(evidence, catalogue.load())))

    def _write(self, files: dict[str, bytes]) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # the job may have cleared its output folder
        for name, content in files.items():
            folder.write(self.path / name, content)


def _encode(evidence: Evidence, verdict: Report | None) -> dict[str, bytes]:
    """The report first: on a nearly full disk it is the one to have."""
    files = {folder.REPORT: report.to_json(verdict)} if verdict else {}
    files[folder.EVIDENCE] = folder.encode(evidence)
    # An error may quote a secret with nothing around it to say what it is.
    for secret in secrets.handed_to(sys.argv, os.environ):
        files = {name: content.replace(secret.encode(), secrets.MASK.encode()) for name, content in files.items()}
    return files
