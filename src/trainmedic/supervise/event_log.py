"""Keeps events.jsonl, which is public. docs/reference/monitoring.md describes each field.

Of the supervisors that share a folder, the one that made way for an attempt writes its start, and
each writes the warnings that it gives. An event that cannot be written is dropped.
"""

import functools
import socket
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal

import msgspec

from trainmedic import debug
from trainmedic.collect import secrets
from trainmedic.evidence import Report
from trainmedic.evidence.decisions import AttemptResult, BadNode
from trainmedic.storage import claims
from trainmedic.storage.run_folder import EVENTS_FORMAT, RunFolder
from trainmedic.supervise.evidence_writer import EvidenceWriter
from trainmedic.supervise.job_label import JobLabel
from trainmedic.supervise.options import Options

Kind = Literal["start", "warning", "verdict", "end"]

MAX_BYTES_FOR_WARNINGS = 4 * 2**20  # a longer file gets only the other kinds
MAX_CULPRITS = 64
_REPORT_FIELDS = ("cause", "certainty", "summary", "locations", "step", "stopped_by")


class EventLog:
    """The events of one run, over all its attempts."""

    def __init__(self, options: Options, label: JobLabel) -> None:
        self._label = label
        self._placement = options.placement
        self._claim = claims.claim_on(options.folder)
        self._started_attempt = 0  # the latest whose start this supervisor has written
        self._has_written_verdict = False  # on the latest attempt that has ended

    async def add_warning(self, writer: EvidenceWriter, text: str, report: Report | None) -> None:
        fields = {"text": f"{text}.", **_describe(report)}
        await writer.in_turn(self._prepare("warning", writer.evidence.attempt, fields))

    async def add_verdict(
        self, writer: EvidenceWriter, result: AttemptResult, is_own: bool, is_saved: bool
    ) -> None:
        """Add a verdict that this supervisor has given, or has saved in a folder that it began."""
        attempt = writer.evidence.attempt
        self._has_written_verdict = is_own or (is_saved and attempt == self._started_attempt)
        if self._has_written_verdict:
            await writer.in_turn(self._prepare("verdict", attempt, _describe_result(result)))

    async def add_end(self, writer: EvidenceWriter, status: int, bad: Iterable[BadNode]) -> None:
        if self._has_written_verdict:
            fields = {"exit_status": status, "bad_nodes": [node.host for node in bad]}
            await writer.in_turn(self._prepare("end", writer.evidence.attempt, fields))

    def write_unattended(self, report: Report) -> None:
        """Write the last events of a job that has no supervisor. This blocks."""
        fields = {"text": "", **_describe(report), "will_restart": False}
        self._prepare("verdict", report.attempts, fields)()
        self._prepare(
            "end", report.attempts, {"exit_status": report.job_exit_status, "bad_nodes": []}
        )()

    def write_start(self, attempt: int) -> None:
        """Write an attempt's first event. This blocks."""
        self._started_attempt = attempt
        self._prepare("start", attempt, {"supervisors": self._placement.count})()

    def _prepare(self, kind: Kind, attempt: int, fields: dict[str, Any]) -> Callable[[], None]:
        """Return a blocking call that writes the event, with the present time."""
        head = {
            "format": EVENTS_FORMAT,
            "event": kind,
            "time": datetime.now().astimezone().isoformat(timespec="milliseconds"),
            "host": socket.gethostname(),
            "attempt": attempt,
        }
        texts = secrets.masked({"job": self._label.name, "user": self._label.user, **fields})
        return functools.partial(self._write, kind, msgspec.json.encode(head | texts) + b"\n")

    def _write(self, kind: Kind, line: bytes) -> None:
        with debug.ignoring(OSError):
            # Among several supervisors, only the one that saves the evidence may claim anew.
            place = self._claim.acquire() if self._placement.is_alone else self._claim.locate()
            limit = MAX_BYTES_FOR_WARNINGS if kind == "warning" else None
            RunFolder(place).append_event(line, limit)


def _describe(report: Report | None) -> dict[str, Any]:
    if report is None:
        return {}
    fields = {name: getattr(report, name) for name in _REPORT_FIELDS}
    return fields | {"culprits": report.culprits[:MAX_CULPRITS]}


def _describe_result(result: AttemptResult) -> dict[str, Any]:
    text = f"{result.restart.why}." if result.restart else ""
    return {"text": text, **_describe(result.report), "will_restart": result.will_restart}
