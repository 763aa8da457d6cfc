"""Which run owns the top of a run folder, and where the files of the others go.

The run that started last has the top. Any other has earlier-N, also if it is still going, so nobody
needs to know whether it is. Runs agree on this through empty marker files, with no locks and no
file times. All of this may block.

    .trainmedic/
        3          number 3 is taken; made exclusively
        3.TOKEN    by the run whose supervisors hold this token
        3.top      it has cleared the top, so the files there are its own, unless a higher
                   number has too
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trainmedic.storage import layout, sharing
from trainmedic.storage.run_folder import RunFolder

MARKERS = ".trainmedic"
TOP = "top"


class _Marker(NamedTuple):
    number: int
    suffix: str  # empty, a run's token, or TOP


class Claim:
    """One run's claim on a run folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.token = ""  # the same for all supervisors of a job
        self.place = folder  # where the run's files were when it was last checked
        # Called with an attempt's number, in the one supervisor of a folder that makes way for it.
        self.on_way_made: Callable[[int], None] = lambda _: None

    def new_token(self) -> None:
        self.token = os.urandom(8).hex()

    def start_attempt(self, attempt: int) -> None:
        """Claim the folder for an attempt of a run that has only one supervisor.

        For the first attempt, another process with our token may have done so already.
        """
        if attempt > 1 or not self._own_number(self._read_markers()):
            self.make_way(attempt)

    def make_way(self, attempt: int) -> None:
        """Move the files of the previous attempt, or of an earlier run, into their own folder."""
        place = self.acquire()
        if attempt > 1:
            _move(
                _files_of_attempt(place),
                place,
                f"attempt-{attempt - 1}",
                lambda: self.locate() == place,
            )
        self.on_way_made(attempt)

    def locate(self) -> Path:
        """Return where the run's files are now or, if that cannot be read, where they were last."""
        try:
            markers = self._read_markers()
        except OSError:
            return self.place
        number = self._own_number(markers)
        self.place = self.folder
        if 0 < number < _highest_number(markers):
            self.place = layout.subfolder(self.folder, f"earlier-{number}")
        return self.place

    def acquire(self) -> Path:
        """Return the folder to write to, claiming it anew if the job has deleted our markers."""
        if not self.token:
            self.new_token()
        markers = self._read_markers()
        number = self._own_number(markers) or self._take_number()
        if _Marker(number, TOP) not in markers:
            self._clear_top(number)
        sharing.make_folder(self.locate())
        if sharing.current():
            RunFolder(self.place).invite_requests()
        return self.place

    def _own_number(self, markers: set[_Marker]) -> int:
        return _highest_with(markers, self.token) if self.token else 0

    def _take_number(self) -> int:
        sharing.make_folder(self.folder, parents=True)
        sharing.make_folder(self._marker_folder)
        has_files = next(files_of_run(self.folder), None) is not None
        markers = self._read_markers()
        free_numbers = (
            number
            for number in itertools.count(_highest_number(markers) + 1)
            if not os.path.lexists(self.folder / f"earlier-{number}")
        )
        # Files with no owner were copied here, or their markers were deleted. They get a number.
        if has_files and not _highest_with(markers, TOP):
            self._create_marker(f"{next(free_numbers)}.{TOP}")
        number = next(number for number in free_numbers if self._create_marker(str(number)))
        self._create_marker(f"{number}.{self.token}")
        return number

    def _clear_top(self, number: int) -> None:
        """Move the earlier run's files away. If a later run comes meanwhile, it does the rest."""

        def is_latest() -> bool:
            return _highest_number(self._read_markers()) == number

        earlier = _highest_with(self._read_markers(), TOP)
        if 0 < earlier < number and is_latest():
            _move(files_of_run(self.folder), self.folder, f"earlier-{earlier}", is_latest)
        if is_latest():
            self._create_marker(f"{number}.{TOP}")

    def _create_marker(self, name: str) -> bool:
        """Return False if another run has created it first."""
        try:
            os.close(sharing.create_file(self._marker_folder / name))
        except FileExistsError:
            return False
        return True

    @property
    def _marker_folder(self) -> Path:
        return layout.subfolder(self.folder, MARKERS)

    def _read_markers(self) -> set[_Marker]:
        try:
            names = [name.partition(".") for name in os.listdir(self._marker_folder)]
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {
            _Marker(int(number), suffix)
            for number, _, suffix in names
            if number.isascii() and number.isdigit()
        }


@functools.cache
def claim_on(folder: Path) -> Claim:
    """Return this supervisor's claim, which all its parts share from one attempt to the next."""
    return Claim(folder)


def _highest_number(markers: set[_Marker]) -> int:
    return max((marker.number for marker in markers), default=0)


def _highest_with(markers: set[_Marker], suffix: str) -> int:
    return max((marker.number for marker in markers if marker.suffix == suffix), default=0)


def _files_of_attempt(place: Path) -> Iterator[Path]:
    for name in layout.RECORDS:
        yield from layout.own_files(place, name)
    for name in layout.SUPERVISOR_FOLDERS:
        candidates = RunFolder(place).supervisor_files(name)
        yield from (file for file in candidates if layout.is_ours(file, name))


def files_of_run(place: Path) -> Iterator[Path]:
    """Yield our files of a run's last attempt and of its earlier ones, and none of the job's."""
    for folder in (place, *layout.attempts(place).values()):
        yield from _files_of_attempt(folder)
    yield from layout.own_files(place, layout.EVENTS)


def _move(files: Iterator[Path], source: Path, target: str, may_go_on: Callable[[], bool]) -> None:
    """Move files from `source` to the same places in its subfolder `target`, overwriting none."""
    emptied: set[Path] = set()
    for file in list(files):
        relative = file.relative_to(source)
        *folders, name = map(layout.usual_name, (target, *relative.parts))
        # Only these could be a later run's: the other files bear their supervisor's name.
        if name in (*layout.RECORDS, layout.EVENTS) and not may_go_on():
            return
        place = source
        for folder in folders:
            place = layout.subfolder(place, folder)
            sharing.make_folder(place)
        with contextlib.suppress(FileNotFoundError):  # another run was first
            file.rename(layout.free_name(place, name))
        emptied.update(relative.parents[:-1])
    for relative in sorted(emptied, reverse=True):
        with contextlib.suppress(OSError):  # the job has files of its own in it
            (source / relative).rmdir()
