"""Tells the user of warnings and verdicts, through Apprise and through a command of theirs.

Each delivery is a worker process that minds its own time limit. Nothing here waits for one before
`finish`, starts a thread or depends on an event loop, so a notifier can outlive a job's attempts.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from trainmedic import debug
from trainmedic.collect import secrets
from trainmedic.collect.deadline import until
from trainmedic.evidence import Report
from trainmedic.report import terminal, to_json
from trainmedic.storage import claims
from trainmedic.supervise import environment, workers
from trainmedic.supervise.front import StartError
from trainmedic.supervise.job_label import JobLabel
from trainmedic.supervise.options import CANNOT_START
from trainmedic.supervise.workers import Worker

Kind = Literal["warning", "verdict"]
Tell = Callable[[str], None]  # prints a sentence, which comes without its full stop

WORKER_SCRIPT = Path(__file__).with_name("notify_worker.py")
CHECK_DEADLINE_S, DELIVERY_DEADLINE_S, FINISH_DEADLINE_S = 20, 60, 15.0
MAX_UNDER_WAY = 8  # beyond it warnings are dropped; verdicts never are
VARIABLE_CHARS = 2000

_NEXT_URL = re.compile(r"[\s,]+(?=[a-z0-9+.-]+://)", re.IGNORECASE)
# Chat services act on these even in plain text. A zero-width space disarms them.
_MENTION = re.compile(
    r"(?<=<)(?=[@!])|(?<=@)(?=(?:everyone|here|channel|all|room)\b)", re.IGNORECASE
)


def check(urls: Sequence[str]) -> None:
    """Raise StartError now, and not hours into the job, for URLs that could never be notified.

    It sends nothing, and its message quotes only a URL's scheme.
    """
    request = {"task": "check", "urls": _split(urls), "deadline_s": CHECK_DEADLINE_S}
    with workers.start(WORKER_SCRIPT, request, subprocess.PIPE) as worker:
        problem = worker.communicate()[0].decode(errors="replace").strip()
    if problem == "missing":
        install = f"{shlex.quote(sys.executable)} -m pip install apprise"
        raise StartError(f"--notify needs Apprise; install it with `{install}`", CANNOT_START)
    if problem:
        manual = "https://github.com/caronc/apprise/wiki"
        raise StartError(f"--notify: {problem}; see {manual} for each service's form", CANNOT_START)


class Notifier:
    """Sends a run's warnings and verdicts to the URLs of --notify and the command of --on-verdict.

    Each method's `tell` is told of deliveries that are given up here.
    """

    def __init__(self, urls: Sequence[str], command: str | None, label: JobLabel) -> None:
        self._urls = _split(urls)
        self._command = command
        self._label = label
        self._workers: dict[Worker, str] = {}  # with the option that each one serves
        self._has_sent_bad_news = False

    def send(self, kind: Kind, report: Report | None, text: str, folder: Path, tell: Tell) -> None:
        """Start the deliveries, and return at once. `text` is what was printed beside the report.

        That the job ended well is sent only after bad news, and only to the URLs.
        """
        is_good_news = report is not None and report.cause == "none"
        if is_good_news and not self._has_sent_bad_news:
            return
        self._has_sent_bad_news = True
        if kind == "warning" and len(self._under_way()) >= MAX_UNDER_WAY:
            tell("this warning was not passed on, as earlier notifications are still under way")
            return
        report = secrets.masked(report)
        text = secrets.scrub(text)
        label = secrets.masked(self._label)  # the job may have given away more secrets by now
        folder = claims.claim_on(folder).place
        with debug.ignoring(OSError):  # the job may have removed the working directory
            folder = folder.absolute()
        if self._urls:
            content = _make_message(kind, report, text, folder, label)
            self._deliver("--notify", {"task": "apprise", "urls": self._urls, **content}, tell)
        if self._command and not is_good_news:
            report = report or Report(cause="unknown", certainty="unknown", summary=f"{text}.")
            request = {
                "task": "command",
                "command": self._command,
                "input": to_json(report).decode(),
                "environment": environment.users_variables()
                | _make_variables(kind, report, text, folder, label),
            }
            self._deliver("--on-verdict", request, tell)

    async def finish(
        self,
        tell: Tell,
        deadline_s: float = FINISH_DEADLINE_S,
        in_a_hurry: Callable[[], bool] = lambda: False,
    ) -> None:
        """Wait for the deliveries, and end those that take too long."""
        await until(lambda: not self._under_way() or in_a_hurry(), deadline_s, poll_s=0.05)
        late = self._under_way()
        for worker, option in late.items():
            debug.log("sending SIGKILL to pid %d, which is late with %s", worker.pid, option)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
        for option in sorted(set(late.values())):
            tell(f"gave up waiting for {option}")
        await until(lambda: not self._under_way(), 1.0)

    def _under_way(self) -> dict[Worker, str]:
        """Reap the workers that have ended, and return the others."""
        self._workers = {
            worker: option for worker, option in self._workers.items() if worker.poll() is None
        }
        return self._workers

    def _deliver(self, option: str, request: dict[str, Any], tell: Tell) -> None:
        debug.log("starting a delivery for %s", option)
        try:
            request |= {"option": option, "deadline_s": DELIVERY_DEADLINE_S}
            self._workers[workers.start(WORKER_SCRIPT, request, stdout=2)] = option
        except OSError as error:
            tell(f"could not start {option}: {error.strerror}")


def _split(urls: Sequence[str]) -> list[str]:
    """Return the URLs one by one, as a variable may hold several."""
    return [url for text in urls for url in _NEXT_URL.split(text.strip())]


def _make_message(
    kind: Kind, report: Report | None, text: str, folder: Path, label: JobLabel
) -> dict[str, str]:
    """Return the level, title and body for Apprise."""
    from trainmedic.report import message  # the job's start would wait for it

    level, headline = _classify(kind, report)
    parts = []
    if text:
        parts.append(terminal.plain(f"{text}."))
    if report and report.cause == "none":
        parts.append(report.summary)
    elif report:
        parts += message.render(report)
    about = {"Job": label.name, "User": label.user, "Command": label.command, "Evidence": folder}
    heading = [terminal.plain(f"{name}: {value}") for name, value in about.items()]
    return {
        "level": level,
        # It holds none of the job's text: services put titles into markup unescaped.
        "title": f"trainmedic on {socket.gethostname()}: {headline}",
        "body": _MENTION.sub("\u200b", "\n".join([*heading, "", *parts])),
    }


def _classify(kind: Kind, report: Report | None) -> tuple[str, str]:
    """Return Apprise's level for an event, and a few words for its title."""
    if report is None:  # only a warning comes without one
        return "warning", "warning"
    if (report.cause, report.certainty) == ("none", "unknown"):
        return "warning", "the job ended, and may not be healthy"
    if report.cause == "none":
        return "success", "the job ended well"
    if kind == "warning":
        return "warning", f"warning of {report.cause}"
    return "failure", report.cause


def _make_variables(
    kind: Kind, report: Report, text: str, folder: Path, label: JobLabel
) -> dict[str, str]:
    """Return the variables that describe the event to the command of --on-verdict."""
    ranks = sorted({culprit.rank for culprit in report.culprits if culprit.rank is not None})
    values = {
        "TRAINMEDIC_EVENT": kind,
        "TRAINMEDIC_CAUSE": report.cause,
        "TRAINMEDIC_CERTAINTY": report.certainty,
        "TRAINMEDIC_SUMMARY": report.summary,
        "TRAINMEDIC_MESSAGE": text and f"{text}.",
        "TRAINMEDIC_RANKS": ",".join(map(str, ranks)),
        "TRAINMEDIC_JOB": label.name,
        "TRAINMEDIC_USER": label.user,
        "TRAINMEDIC_COMMAND": label.command,
    }
    variables = {name: terminal.plain(value[:VARIABLE_CHARS]) for name, value in values.items()}
    return variables | {"TRAINMEDIC_RUN_DIR": str(folder)}
