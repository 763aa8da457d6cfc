"""The run folder: the paths of its files, their size limits and their formats."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from trainmedic import debug
from trainmedic.evidence import Evidence, Report, merging, packing
from trainmedic.evidence.packing import PACKED_FORMAT
from trainmedic.evidence.panel import Panel
from trainmedic.evidence.stack_dump import StackDump
from trainmedic.evidence.timeline import Timeline
from trainmedic.storage import files, layout, sharing
from trainmedic.storage.files import StorageError
from trainmedic.storage.layout import EVIDENCE, NODES, PANELS, REPORT, STACKS, TIMELINES

REPORT_FORMAT = 1
PANEL_FORMAT = 1
STACKS_FORMAT = 1
EVENTS_FORMAT = 1
MAX_TIMELINE_BYTES = 16 * 2**20
MAX_PANEL_BYTES = 4 * 2**20
MAX_STACKS_BYTES = 64 * 2**20

_OWN_NAMES = {*layout.RECORDS, *layout.FOLDERS, *layout.PAGES, layout.EVENTS}
_NO_REQUEST = "0" * 16  # in a request file that stays, as a group may write to it
_PREDECESSOR = re.compile(r"(?:attempt|earlier)-\d+")

T = TypeVar("T")


class _Version(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class RunFolder:
    """The files of one attempt at a job. Every method may block, as on a dead mount.

    The folder may be the job's own, so `layout` chooses names that overwrite nothing of the job's.
    """

    path: Path

    @classmethod
    def containing(cls, path: Path) -> RunFolder | None:
        """Return the run folder of which `path` is the report, evidence, page or a subfolder."""
        parent = cls(path.parent)
        if layout.usual_name(path.name) in _OWN_NAMES and os.path.exists(parent.evidence_file):
            return parent
        return None

    @property
    def evidence_file(self) -> Path:
        return layout.find(self.path, EVIDENCE)

    @property
    def report_file(self) -> Path:
        return layout.find(self.path, REPORT)

    @property
    def nodes_folder(self) -> Path:
        """Where the supervisors of a job on several nodes exchange their records."""
        return layout.subfolder(self.path, NODES)

    @property
    def is_predecessor(self) -> bool:
        """Whether its name is that of an earlier attempt or run within another run folder."""
        return _PREDECESSOR.match(self.path.name) is not None

    def has_evidence(self) -> bool:
        """Return whether our evidence is here, whole or damaged."""
        return layout.holds(self.path, EVIDENCE)

    def has_report(self) -> bool:
        """Return whether our report is here, whole or damaged."""
        return layout.holds(self.path, REPORT)

    def earlier_attempts(self) -> dict[int, RunFolder]:
        """Return the folders of earlier attempts by number, oldest first. Some may be empty."""
        return {number: RunFolder(path) for number, path in layout.attempts(self.path).items()}

    def read_evidence(self) -> Evidence:
        """Return the evidence in any released format, or raise StorageError."""
        file = self.evidence_file
        if _is_missing(file):
            raise StorageError(
                f"{self.path} is not a run folder; name the one that `trainmedic run` printed"
            )
        content = files.read_bytes(file, layout.MAX_FILE_BYTES)
        try:
            version = files.decode_json(content, _Version).format
            if version > PACKED_FORMAT:
                raise StorageError(
                    f"{self.path} has format {version} and this trainmedic reads up to "
                    f"{PACKED_FORMAT}; upgrade it"
                )
            if version == PACKED_FORMAT:
                return packing.unpack(files.decode_json(content, packing.Packed), {})
            return files.decode_json(content, Evidence)
        except (*files.DECODE_ERRORS, IndexError) as error:
            raise StorageError(
                f"{file} is damaged ({error}); {REPORT} beside it may still hold the verdict"
            ) from None

    def read_report(self) -> Report:
        """Return the report as the run wrote it, or raise StorageError."""
        file = self.report_file
        report = files.read_json(file, Report, layout.MAX_FILE_BYTES)
        if report.format > REPORT_FORMAT:
            raise StorageError(f"{file} has format {report.format}; upgrade trainmedic to read it")
        return report

    def report_or_none(self) -> Report | None:
        """Return the report, or None if there is none yet or it cannot be read."""
        try:
            return self.read_report()
        except StorageError:
            return None

    def supervisor_files(self, subfolder: str) -> list[Path]:
        """Return the files in a subfolder, one for each supervisor, damaged ones too."""
        return sorted(layout.subfolder(self.path, subfolder).glob("[!.]*.json"))

    def read_timelines(self) -> list[Timeline]:
        """Return each supervisor's timeline, leaving out those that are damaged."""
        return list(self._read_each(TIMELINES, Timeline, MAX_TIMELINE_BYTES).values())

    def read_panels(self) -> dict[str, Panel]:
        """Return the panels by supervisor, leaving out those that are damaged."""
        return self._read_each(PANELS, Panel, MAX_PANEL_BYTES)

    def read_stack_dumps(self, except_of: Container[str]) -> dict[str, StackDump]:
        """Return the latest stacks by supervisor, leaving out those that are damaged."""
        return self._read_each(STACKS, StackDump, MAX_STACKS_BYTES, except_of)

    def _read_each(
        self, subfolder: str, kind: type[T], max_bytes: int, except_of: Container[str] = ()
    ) -> dict[str, T]:
        records = {}
        for file in self.supervisor_files(subfolder):
            if file.stem in except_of:
                continue
            with debug.ignoring(StorageError):
                records[file.stem] = files.read_json(file, kind, max_bytes)
        return records

    def write(
        self, name: str, content: bytes, is_still_due: Callable[[], bool] = lambda: True
    ) -> Path:
        """Write one of `layout`'s files, under a spare name if the job has taken its usual one.

        The name is chosen, and `is_still_due` is asked, only once the slow write is done.
        Return the file.
        """
        with files.staged(self.path / name, content) as temporary:
            file = layout.file_to_write(self.path, name)
            if is_still_due():
                temporary.replace(file)
        return file

    def append_event(self, line: bytes, max_bytes: int | None) -> None:
        """Add a line to the events, unless they have `max_bytes` already."""
        file = layout.file_to_write(self.path, layout.EVENTS)
        if not os.path.lexists(file):
            self.write(layout.EVENTS, line)
        elif max_bytes is None or file.stat().st_size < max_bytes:
            files.append(file, line)

    def write_supervisor_file(self, subfolder: str, supervisor: str, content: bytes) -> None:
        """Write one supervisor's file in one of SUPERVISOR_FOLDERS."""
        target = layout.subfolder(self.path, subfolder)
        for folder in (self.path, target):  # the job may have cleared its output folder
            sharing.make_folder(folder, parents=True)
        files.write_atomically(target / f"{supervisor}.json", content)

    def request(self, name: str, token: str = "") -> None:
        """Put a viewer's token, by default a new one, into one of the request files.

        Supervisors write their panels while that file keeps changing, and stacks once for a token.
        """
        token = token or os.urandom(8).hex()
        if file := self._groups_request_file(name):
            files.overwrite(file, token.encode())
        else:
            self.write(name, token.encode())

    def withdraw_request(self, name: str) -> None:
        with debug.ignoring(OSError):
            if self._groups_request_file(name):
                self.request(name, _NO_REQUEST)
                return
            for file in layout.own_files(self.path, name):
                file.unlink()

    def invite_requests(self) -> None:
        """Make request files that the group may write to, as it cannot make any in the folder."""
        for name in layout.REQUESTS:
            if not self._groups_request_file(name):
                with files.staged(self.path / name, _NO_REQUEST.encode()) as temporary:
                    sharing.open_to_group(temporary, may_write=True)
                    temporary.replace(layout.file_to_write(self.path, name))

    def _groups_request_file(self, name: str) -> Path | None:
        with contextlib.suppress(FileNotFoundError):
            for file in layout.own_files(self.path, name):
                if file.stat().st_mode & stat.S_IWGRP:
                    return file
        return None

    def read_request(self, name: str) -> str:
        """Return the token in a request file, or nothing if no viewer asks."""
        with contextlib.suppress(OSError):
            # On NFS, opening the folder refreshes what is cached of it, such as a file's absence.
            os.close(os.open(self.path, os.O_RDONLY))
            descriptor = os.open(layout.find(self.path, name), os.O_RDONLY | os.O_NONBLOCK)
            with open(descriptor, "rb", buffering=0) as reader:
                token = (reader.read(64) or b"").decode(errors="replace")
            return token if layout.TOKEN.match(token) and token != _NO_REQUEST else ""
        return ""


def encode_evidence(evidence: Evidence) -> bytes:
    """Return the content of the evidence file, which is packed for a job on several nodes."""
    return msgspec.json.encode(packing.pack(evidence) if evidence.nodes else evidence)


def read_merged_evidence(paths: Sequence[Path]) -> Evidence:
    """Return the evidence of one job from the folders of supervisors that could not share one."""
    distinct = {path.resolve(): path for path in paths}
    runs = [RunFolder(path).read_evidence() for path in distinct.values()]
    if len(runs) == 1:
        return runs[0]
    try:
        return merging.merge_apart(runs)
    except ValueError as error:
        raise StorageError(
            f"these run folders cannot be merged ({error}); explain them one by one"
        ) from None


def _is_missing(file: Path) -> bool:
    """Return whether the file is absent, as opposed to out of reach."""
    try:
        file.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
