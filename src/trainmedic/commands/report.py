"""trainmedic report"""

from __future__ import annotations

import argparse
import gc
import os
import shlex
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from trainmedic.commands import output
from trainmedic.commands.parsing import CommandError, Commands

if TYPE_CHECKING:
    from trainmedic.evidence import Evidence
    from trainmedic.evidence.dossier import Dossier
    from trainmedic.evidence.timeline import Timeline

EPILOG = """\
examples:
  trainmedic report trainmedic-runs/20261225-105852-23899
  trainmedic report --redact -o hang.html DIR
  trainmedic report --redact --format markdown DIR

Without -o the report goes to stdout, except that HTML is never printed to a
terminal: it is saved in DIR. Read a redacted report before you share it."""

_INTERRUPTED = 130
_STDOUT = Path("-")
_FORMATS = {"": "html", ".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".txt": "markdown"}


def add_to(commands: Commands) -> None:
    summary = "write a run as one HTML page, or as Markdown for a bug report"
    parser = commands.add_parser("report", help=summary, description=summary, epilog=EPILOG)
    parser.add_argument("--format", choices=("html", "markdown"), help="default: by the suffix of FILE, or else html")
    parser.add_argument("--redact", action="store_true", help="remove user names, hosts, home paths and secrets")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write it; - is stdout")
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.set_defaults(execute=_execute)


def _execute(parsed: argparse.Namespace) -> int:
    target: Path | None = parsed.output
    form = parsed.format or _FORMATS.get(target.suffix.lower() if target else "")
    if form is None:
        raise CommandError(f"the name {target} does not say which format to write; add --format html or markdown")
    if target:
        _refuse_a_runs_own(target)
    gc.disable()  # a large job has millions of records, which it would walk again and again
    try:
        dossier = read(parsed.folder, parsed.redact)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        gc.enable()
    if form == "html":
        from trainmedic.report.page import render
    else:
        from trainmedic.report.markdown import render
    content = render(dossier).encode()
    if target == _STDOUT or (target is None and (form == "markdown" or not os.isatty(1))):
        output.write(content)
    else:
        _save(content, target, parsed.folder / ("report-redacted.html" if parsed.redact else "report.html"))
    return 0


def read(path: Path, is_redacted: bool) -> Dossier:
    from trainmedic import diagnose
    from trainmedic.collect import identity, secrets
    from trainmedic.diagnose.dossier import assemble
    from trainmedic.evidence import folder
    from trainmedic.logs import catalogue, lines
    from trainmedic.report import redaction

    evidence, timelines = _load(path)
    evidence.output = lines.without_escapes(evidence.output)
    signatures = catalogue.load()
    attempts = {one.name.removeprefix("attempt-"): folder.load_report(one) for one in path.glob("attempt-*")}
    earlier = {int(number): told for number, told in attempts.items() if number.isdecimal() and told}
    try:
        verdict = folder.load_report(path) or diagnose.judge(evidence, signatures)
        dossier = assemble(
            evidence, signatures, verdict, [(_delay_s(evidence, one), one) for one in timelines], earlier
        )
    except LookupError as error:
        raise CommandError(f"the evidence in {path} contradicts itself ({error!r}); see report.json") from None
    if (damaged := len(list(path.glob(f"{folder.TIMELINES}/[!.]*.json"))) - len(timelines)) > 0:
        gap = f"the samples in {damaged} of the files in {folder.TIMELINES}/: unreadable"
        dossier.verdict.not_collected.append(gap)
    if not is_redacted:
        return dossier
    hosts = [evidence.host, *(node.host for node in evidence.nodes.values()), *(one.host for one in timelines)]
    hosts += [evidence.dismissal.detail] if evidence.dismissal and evidence.dismissal.reason == "node-failure" else []
    return redaction.redact(dossier, hosts, identity.accounts(path), secrets.scrub)


def _load(path: Path) -> tuple[Evidence, list[Timeline]]:
    from trainmedic.evidence import Evidence, folder, window
    from trainmedic.viewing import viewer

    if not viewer.is_run(path) and (latest := viewer.latest_run(path)):
        raise CommandError(f"{path} holds run folders; name one, such as the latest: {shlex.quote(str(latest))}")
    is_meeting = viewer.is_run(path) and not os.path.exists(path / folder.EVIDENCE)  # supervisors with no warning yet
    try:
        evidence = Evidence() if is_meeting else folder.load(path)
        is_open = evidence.exit_status is None and not (evidence.stop or os.path.exists(path / folder.REPORT))
        if is_open:
            with viewer.Viewer(path) as asking:  # a running job writes its timeline only when it is asked
                asking.wait_for_answers()
        timelines = folder.load_timelines(path)
        if is_meeting and timelines:
            command = next((panel.command for panel in window.panels(path).values()), ())
            started_at = min(one.started_at for one in timelines)
            return Evidence(host=timelines[0].host, command=command, started_at=started_at), timelines
        return folder.load(path) if is_open or is_meeting else evidence, timelines
    except folder.FolderError as error:
        raise CommandError(str(error)) from None


def _delay_s(evidence: Evidence, timeline: Timeline) -> float:
    """By the hosts' own clocks, which is all that relates them."""
    try:
        return (
            datetime.fromisoformat(timeline.started_at) - datetime.fromisoformat(evidence.started_at)
        ).total_seconds()
    except (ValueError, TypeError):
        return 0.0


def _refuse_a_runs_own(target: Path) -> None:
    from trainmedic.evidence import folder
    from trainmedic.viewing.viewer import is_run

    real = Path(os.path.realpath(target))
    for place in (real, *real.parents):
        names = (folder.EVIDENCE, folder.REPORT) if place is real else (folder.TIMELINES, folder.PANELS, "nodes")
        if place.name in names and is_run(place.parent):
            raise CommandError(f"{target} is among a run's own files; give -o another name")


def _save(content: bytes, target: Path | None, default: Path) -> None:
    from trainmedic.evidence import folder
    from trainmedic.report.terminal import plain

    try:
        if target:
            target.write_bytes(content)
        else:
            folder.write(default, content)  # as private as the run's other files
    except OSError as error:
        raise CommandError(f"cannot write {target or default}: {error.strerror}; name another file with -o") from None
    print(f"trainmedic: Wrote {plain(str(target or default))}", file=sys.stderr)
