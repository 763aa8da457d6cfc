"""Finds the run that the user means, when they name none or a folder of several."""

import os
from pathlib import Path

from trainmedic import debug
from trainmedic.iterables import group_by
from trainmedic.storage import DEFAULT_PARENT
from trainmedic.storage.files import StorageError
from trainmedic.storage.layout import NODES, is_run
from trainmedic.storage.run_folder import RunFolder

MAX_UNFINISHED_RUNS = 3


def find(folder: str | None) -> list[Path]:
    """Return the runs that may be meant, those that may be running first. Raise StorageError."""
    path = Path(os.path.expanduser(folder or DEFAULT_PARENT))
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):
        raise StorageError(
            f"{path} may not be read; a run folder is open only to the user who started the job, "
            "and to the group that --share-group names"
        )
    if is_run(path):
        return [path]
    if runs := recent(path) or recent(path / DEFAULT_PARENT):
        return runs
    if folder:
        raise StorageError(
            f"{path} is not a run folder; "
            "name the job's --dir, or the folder that it was started in"
        )
    raise StorageError(
        f"there is no run in {path}; "
        "go to the folder that the job was started in, or name its --dir"
    )


def latest(folder: str | None) -> Path:
    """Return the run that last began, warned or ended. Raise StorageError."""
    return max(find(folder), key=_last_written)


def recent(parent: Path) -> list[Path]:
    """Return the latest few runs in `parent` that may be running, and the latest that ended."""
    with debug.ignoring(OSError):
        runs = sorted(filter(is_run, parent.iterdir()), key=_last_written, reverse=True)
        by_end = group_by(runs, lambda run: RunFolder(run).has_report())
        return by_end.get(False, [])[:MAX_UNFINISHED_RUNS] + by_end.get(True, [])[:1]
    return []


def _last_written(run: Path) -> tuple[float, Path]:
    """Sort by when the run itself last wrote. The folder's own time is changed by viewers too."""
    written = filter(Path.exists, (RunFolder(run).evidence_file, run / NODES))
    return max((path.stat().st_mtime for path in written), default=0), run
