"""The answer of `trainmedic history`, as text and as JSON. The JSON is public."""

import os
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from trainmedic import report
from trainmedic.collect import secrets
from trainmedic.history import cases, folders, index, suspects
from trainmedic.history.cases import PastFailure
from trainmedic.history.filters import EVERYTHING, Filter
from trainmedic.history.folders import FolderScan
from trainmedic.history.series import FailureSeries, format_start, group, with_counts
from trainmedic.history.suspects import SuspectHardware
from trainmedic.iterables import distinct
from trainmedic.report import rich_text, words
from trainmedic.report.terminal import BOLD, Style, plain
from trainmedic.storage import DEFAULT_PARENT

LATEST_SHOWN = 3
SUSPECTS_SHOWN = 10
LABEL_WIDTH = 11
_PUBLIC_CASE_FIELDS = ("started_at", "ended_at", "attempt", "user", "folder", "summary", "facts")


def find_failures(
    roots: list[Path], wanted: Filter = EVERYTHING
) -> tuple[list[FailureSeries], FolderScan]:
    """Return the failures at or below some folders, and what else was found there.

    With no folders, return those in the index and in the default folder of runs.
    """
    result = folders.scan(roots or filter(os.path.isdir, [DEFAULT_PARENT]))
    indexed = secrets.masked(result.indexed if roots else index.read(), secrets.at_hand())
    found = cases.distinct([*indexed, *result.failed])
    admitted = list(filter(wanted.admits, found))
    if wanted != EVERYTHING:
        healthy = {name: case for name, case in result.healthy.items() if wanted.admits(case)}
        result.filtered = len(found) - len(admitted) + len(result.healthy) - len(healthy)
        result.filtered += result.unfinished
        result.healthy, result.unfinished = healthy, 0
    return group(admitted), result


def to_json(failures: list[FailureSeries], scan: FolderScan) -> bytes:
    """Return the failures and the counts of the other runs as JSON."""
    return report.to_json(
        {
            "format": 1,
            "failures": list(map(_series_as_dict, failures)),
            "suspects": list(map(_suspect_as_dict, _find_suspects(failures))),
            "healthy": len(scan.healthy),
            "unfinished": scan.unfinished,
            "filtered": scan.filtered,
            "not_read": list(map(plain, scan.problems)),
        }
    )


def render(failures: list[FailureSeries], scan: FolderScan, style: Style) -> str:
    """Return a block of text for each failure, and a line with the totals."""
    totals = "No failed runs"
    if failures:
        runs = words.counted(sum(len(series.cases) for series in failures), "failed run")
        totals = f"{runs}, of {words.counted(len(failures), 'kind')}"
    if scan.healthy:
        totals += f"; {len(scan.healthy)} healthy"
    if scan.unfinished:
        totals += f"; {scan.unfinished} with no report yet"
    if scan.filtered:
        totals += f"; the filters leave out {words.counted(scan.filtered, 'run')}"
    shows_users = len({case.user for series in failures for case in series.cases} - {""}) > 1
    blocks = [_render_series(series, style, shows_users) for series in failures]
    if found := _find_suspects(failures):
        blocks.append(_render_suspects(found, style))
    return "\n\n".join([*blocks, f"{totals}.\n"])


def _find_suspects(failures: list[FailureSeries]) -> list[SuspectHardware]:
    return suspects.find(cases.distinct(case for series in failures for case in series.cases))


def _suspect_as_dict(suspect: SuspectHardware) -> dict[str, Any]:
    last = suspect.cases[-1]
    return {
        "kind": suspect.kind,
        "name": suspect.name,
        "hosts": suspect.hosts,
        "jobs": suspect.jobs,
        "causes": suspect.causes,
        "last_seen": last.started_at,
        "folders": distinct(case.folder for case in suspect.cases),
    }


def _render_suspects(found: list[SuspectHardware], style: Style) -> str:
    title = "Hosts and GPUs that fail across jobs (a lead, as they may just run the most)"
    lines = [style.paint(title, BOLD), *map(_describe_suspect, found[:SUSPECTS_SHOWN])]
    if len(found) > SUSPECTS_SHOWN:
        lines.append(f"  ({len(found) - SUSPECTS_SHOWN} more with --json)")
    return "\n".join(lines)


def _describe_suspect(suspect: SuspectHardware) -> str:
    name = suspect.name
    if suspect.kind == "gpu" and suspect.hosts:
        name += f" on {', '.join(suspect.hosts)}"
    causes = ", ".join(with_counts(suspect.causes))
    last = format_start(suspect.cases[-1])
    return plain(f"  {name}: {suspect.jobs} jobs, with {causes}; last on {last}")


def _series_as_dict(series: FailureSeries) -> dict[str, Any]:
    last = series.cases[-1]
    return {
        "fingerprint": last.key.fingerprint,
        "cause": last.key.cause,
        "summary": last.summary,
        "location": last.location,
        "count": len(series.cases),
        "first_seen": series.cases[0].started_at,
        "last_seen": last.started_at,
        "shared": series.shared,
        "differing": series.differing,
        "cases": [
            {name: getattr(case, name) for name in _PUBLIC_CASE_FIELDS} for case in series.cases
        ],
    }


def _render_series(series: FailureSeries, style: Style, shows_users: bool) -> str:
    last = series.cases[-1]
    title = f"{last.key.fingerprint}  {last.key.cause}, {words.counted(len(series.cases), 'run')}"
    table = Table.grid(Column(width=LABEL_WIDTH), Column(overflow="fold"))
    table.add_row("  Last", plain(last.summary))
    if last.location:
        table.add_row(
            "  Line", plain(f"{style.place(last.location)}  {last.location.source or ''}")
        )
    if series.shared:
        table.add_row("  Shared", plain(series.describe_shared()))
    if series.differing:
        table.add_row("  Differs", plain(series.describe_differing()))

    # The runs stand below the table, which would break a long path that is meant to be pasted.
    runs = [_describe_run(case, style, shows_users) for case in series.cases]
    hidden = len(runs) - LATEST_SHOWN - 1
    if hidden > 1:
        runs[1:-LATEST_SHOWN] = [f"({hidden} more with --json)"]
    listed_runs = "  Runs".ljust(LABEL_WIDTH) + ("\n" + " " * LABEL_WIDTH).join(runs)
    return "\n".join(
        [style.paint(plain(title), BOLD), *rich_text.lay_out(table, style.width), listed_runs]
    )


def _describe_run(case: PastFailure, style: Style, shows_user: bool) -> str:
    attempt = f" (attempt {case.attempt})" if case.attempt > 1 else ""
    user = f"{case.user}  " if shows_user and case.user else ""
    return plain(f"{format_start(case)}  {user}{style.relative(case.folder)}{attempt}")
