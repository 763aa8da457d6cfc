"""Keeps the run folder up to date. A disk that is full, read-only or dead costs only the files.

A writer may be made before the job starts, so the rules are imported only where they are used.
"""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from trainmedic import debug
from trainmedic.collect import secrets, sources
from trainmedic.collect.deadline import within
from trainmedic.evidence import Evidence, Frame, Incident, Location, Report
from trainmedic.report import to_json
from trainmedic.storage import claims, layout
from trainmedic.storage.run_folder import RunFolder, encode_evidence

DISK_DEADLINE_S, SOURCE_DEADLINE_S, SMALL_WRITE_DEADLINE_S = 10.0, 1.0, 2.0
KEPT_INCIDENTS, KEPT_GAPS, KEPT_SOURCES = 32, 16, 256


class EvidenceWriter:
    """Holds an attempt's evidence, and writes it and the report."""

    def __init__(self, path: Path, evidence: Evidence) -> None:
        self.evidence = evidence
        self.problem: str | None = None  # why the last write failed
        self.report_name = layout.REPORT  # another if that is taken by a file that is not ours
        self._claim = claims.claim_on(path)
        self._saving = asyncio.Lock()

    @property
    def path(self) -> Path:
        """The run folder, or its earlier-N once another run has started in it."""
        return self._claim.place

    def note_incident(self, text: str) -> None:
        """Record an event in the job's course. Of many, the first and the latest are kept."""
        incidents = self.evidence.incidents
        incidents.append(Incident(time.monotonic(), text))
        del incidents[KEPT_INCIDENTS // 2 : -KEPT_INCIDENTS // 2]

    def note_gap(self, text: str) -> None:
        """Record what could not be collected, and why."""
        debug.log("not collected: %s", text)
        self.evidence.not_collected = [*self.evidence.not_collected, text][-KEPT_GAPS:]

    async def run_contained(self, what: str, work: Callable[[], Awaitable[None]]) -> None:
        """Run work that matters less than the watch. An error only notes that `what` is missing."""
        try:
            await work()
        except Exception as error:
            self.note_gap(f"{what}: {error if isinstance(error, OSError) else repr(error)}")

    async def with_sources(self, report: Report, evidence: Evidence) -> Report:
        """Return the report fit to be shown: with its source lines, and without secrets.

        Those lines go into the evidence, with those of the stacks.
        """
        from trainmedic.report import verdicts

        await _read_sources(report, evidence)
        locate = functools.partial(verdicts.locate, evidence)
        details = [
            replace(detail, location=detail.location and locate(detail.location))
            for detail in report.details
        ]
        locations = list(map(locate, report.locations))
        secrets.learn_from(evidence)
        return secrets.masked(replace(report, locations=locations, details=details))

    async def save(self, evidence: Evidence, report: Report | None = None) -> None:
        """Write the files, or set `problem`."""
        async with self._saving:
            files = _encode(evidence, report)
            try:
                await within(DISK_DEADLINE_S, lambda: self._write(files))
                self.problem = None
            except OSError as error:
                debug.log("cannot write %s: %r", self.path, error)
                self.problem = error.strerror or str(error)

    async def in_turn(self, write: Callable[[], None]) -> None:
        """Do a small write after those that are under way, unless the last has failed."""
        async with self._saving:
            if not self.problem:
                with debug.ignoring(OSError):
                    await within(SMALL_WRITE_DEADLINE_S, write)

    def load(self) -> Evidence:
        """Return the evidence that this run has saved. This blocks, and raises StorageError."""
        return RunFolder(self._claim.locate()).read_evidence()

    def save_unattended(self, evidence: Evidence) -> Report | None:
        """Judge and write an attempt with no supervisor, unless it has a report. This blocks.

        Return the report that it has written.
        """
        from trainmedic.logs import catalogue
        from trainmedic.report import conclusions

        with debug.ignoring(OSError):
            if not layout.own_files(self._claim.acquire(), layout.REPORT):
                report = conclusions.conclude(evidence, catalogue.load())
                self._write(_encode(evidence, report))
                return report
        return None

    def _write(self, files: dict[str, bytes]) -> None:
        # If a later run takes the top of the folder meanwhile, it may miss these files when it
        # moves ours away. They are then written again, in the new place.
        written = None
        while (place := self._claim.acquire()) != written:
            written = place
            for name, content in files.items():
                file = RunFolder(place).write(name, content, functools.partial(self._is_at, place))
                if name == layout.REPORT:
                    self.report_name = file.name

    def _is_at(self, place: Path) -> bool:
        return self._claim.locate() == place


async def _read_sources(report: Report, evidence: Evidence) -> None:
    """Add to the evidence the source lines that the report and the stacks point to."""
    from trainmedic.report import conclusions

    named = [*report.locations, *(detail.location for detail in report.details if detail.location)]
    frames = [] if report.cause == "none" else conclusions.frames_to_save(evidence)
    wanted: list[Location | Frame] = [*named, *frames]
    places = [(place.file, place.line) for place in wanted[:KEPT_SOURCES]]
    directories = dict.fromkeys(process.directory for process in evidence.processes.values())
    reader = sources.lines(places, list(directories) or [""])
    # The reader fills this as it goes, so that the deadline costs only the later files.
    lines: dict[str, str] = {}
    with debug.ignoring(OSError):
        await within(SOURCE_DEADLINE_S, lambda: lines.update(reader))
    fresh = lines.copy()  # an abandoned reader may still add to it
    older = [(place, line) for place, line in evidence.sources.items() if place not in fresh]
    evidence.sources = dict([*older, *fresh.items()][-KEPT_SOURCES:])


def _encode(evidence: Evidence, report: Report | None) -> dict[str, bytes]:
    """Return the files by name. The report is first, as a nearly full disk may take only one."""
    masked = secrets.masked_evidence(evidence)
    files = {layout.REPORT: to_json(secrets.masked(report))} if report else {}
    files[layout.EVIDENCE] = encode_evidence(masked)
    return files
