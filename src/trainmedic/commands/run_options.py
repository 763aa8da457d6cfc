"""The options of `trainmedic run`. Each is a flag, a variable and a key in a file of settings."""

import argparse
import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from trainmedic.cluster import meeting, placement
from trainmedic.commands.parsing import Option, seconds, switch
from trainmedic.storage.sharing import UnixGroup
from trainmedic.supervise.options import GRACE_S, PROBE_PARTS, REQUEUE_LIMIT, MetricsPort

MAX_SECRET_BYTES = 4096
MAX_GID = 2**32 - 1
LOOPBACK = "127.0.0.1"
_METRICS_PORT = (
    r"(?:(?:([\w-]{1,63}(?:\.[\w-]{1,63})*)|\[([0-9a-fA-F:]+)\]):)?(\d{1,5})(?:-(\d{1,5}))?"
)


def _stall_timeout(text: str) -> float | str:
    if text in ("auto", "off"):
        return text
    if (limit := seconds(text)) <= 0:
        raise argparse.ArgumentTypeError("0 would stop every job; use `off` for no limit")
    return limit


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the folder's name is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        home = Path(text).parts[0]
        raise argparse.ArgumentTypeError(
            f"no home is known for {home!r}; give the full path"
        ) from None


def _upload_url(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the URL is empty; use `off` for no copy")
    return "" if text.strip() == "off" else text.strip()


def _count_from(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        most = placement.MAX_SUPERVISORS
        if text.isascii() and text.isdigit() and least <= int(text[:9]) <= most:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return read


def _endpoint(text: str) -> meeting.Endpoint:
    if endpoint := meeting.parse_endpoint(text):
        return endpoint
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST or HOST:PORT")


def _secret_in(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:  # the path is not shown, as it may be the secret itself
        raise argparse.ArgumentTypeError(f"cannot read the file ({error.strerror})") from None
    secret = meeting.trim_secret(content)
    if len(content) > MAX_SECRET_BYTES or not secret:
        raise argparse.ArgumentTypeError(f"the file must hold 1 to {MAX_SECRET_BYTES} bytes")
    return secret


def _group(text: str) -> UnixGroup | str:
    import grp

    if text == "off":
        return text
    with contextlib.suppress(KeyError, ValueError):
        return UnixGroup(text, grp.getgrnam(text).gr_gid)
    if text.isascii() and text.isdigit() and int(text[:11]) < MAX_GID:
        return UnixGroup(text, int(text))
    raise argparse.ArgumentTypeError(
        f"this host has no group {text!r}; give a name or number that `id` shows, or `off`"
    )


def _metrics_port(text: str) -> MetricsPort | str:
    if text == "off":
        return text
    if match := re.fullmatch(_METRICS_PORT, text, re.ASCII):
        name, ipv6, first, last = match.groups()
        ports = range(int(first), int(last or first) + 1)
        if 0 < ports.start < ports.stop <= 2**16:
            return MetricsPort(name or ipv6 or LOOPBACK, ports)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a port as in 9464, 9464-9471 or 0.0.0.0:9464, nor `off`"
    )


def _metrics_file(text: str) -> Path | str:
    return text if text == "off" else _folder(text)


def _probe_parts(text: str) -> tuple[str, ...]:
    parts = tuple(text.replace(",", " ").split())
    if unknown := set(parts) - set(PROBE_PARTS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of {', '.join(PROBE_PARTS)}")
    return parts


def _phase_timeout(phase: str, when: str) -> Option:
    return Option(
        f"{phase}-timeout",
        "T",
        _stall_timeout,
        field=f"{phase}_timeout_s",
        help=f"the limit {when} (default: --stall-timeout)",
        is_sensitive=False,
    )


OPTIONS = (
    Option(
        "dir",
        "DIR",
        _folder,
        field="folder",
        help="where to keep the evidence (default: a new folder in ./trainmedic-runs)",
    ),
    Option(
        "stall-timeout",
        "T",
        _stall_timeout,
        field="stall_timeout_s",
        help="stop after T without progress; `off` stops on proof only",
        is_sensitive=False,
    ),
    _phase_timeout("startup", "until the first steps have finished"),
    _phase_timeout("step", "in a training step"),
    _phase_timeout("eval", "in evaluation"),
    _phase_timeout("checkpoint", "while a checkpoint is saved"),
    Option(
        "report-only",
        None,
        switch,
        field="report_only",
        help="diagnose, but never stop the job",
        is_sensitive=False,
    ),
    Option(
        "restarts",
        "N",
        _count_from(0),
        field="restarts",
        help="start the job again up to N times, after failures that may pass",
        is_sensitive=False,
    ),
    Option(
        "requeue",
        None,
        switch,
        field="requeue",
        help="under Slurm, requeue the job without a node that is lost or bad",
        is_sensitive=False,
    ),
    Option(
        "requeue-limit",
        "N",
        _count_from(1),
        field="requeue_limit",
        help=f"not once Slurm has restarted the job N times (default: {REQUEUE_LIMIT})",
        is_sensitive=False,
    ),
    Option(
        "launch-blocking",
        None,
        switch,
        field="launch_blocking",
        help="after a late CUDA error, restart with CUDA_LAUNCH_BLOCKING=1",
        is_sensitive=False,
    ),
    Option(
        "notify",
        "URL",
        lambda url: [url],
        field="notify",
        help="send warnings and verdicts to this Apprise URL, or `off`; repeatable",
        is_secret=True,
        separator=" ",
    ),
    Option(
        "on-verdict",
        "COMMAND",
        str,
        field="on_verdict",
        help="run this on each warning and verdict, with the report on its stdin",
    ),
    Option(
        "job-name",
        "NAME",
        str,
        field="job_name",
        help="what notifications, events and metrics call the job (default: as its scheduler does)",
        is_sensitive=False,
    ),
    Option(
        "metrics-port",
        "[ADDRESS:]PORT",
        _metrics_port,
        field="metrics_port",
        help=f"serve Prometheus metrics here, or on the first free port of a range (on {LOOPBACK})",
    ),
    Option(
        "metrics-file",
        "PATH",
        _metrics_file,
        field="metrics_file",
        help="write Prometheus metrics to this .prom file, or to one in this folder",
    ),
    Option(
        "share-group",
        "GROUP",
        _group,
        field="share_group",
        help="let this Unix group read the run folder and the history, and use top and stacks",
    ),
    Option(
        "termination-log",
        "FILE",
        Path,
        field="termination_log",
        help="append a failure's verdict to this (default: /dev/termination-log, if it exists)",
    ),
    Option(
        "retry-statuses",
        None,
        switch,
        field="retry_statuses",
        help="after a failure, exit with 200 (retry), 201 (retry elsewhere) or 123 (do not retry)",
        is_sensitive=False,
    ),
    Option(
        "upload",
        "URL",
        _upload_url,
        field="upload",
        help="at the end, copy the run folder to an fsspec URL, as s3://bucket/runs, or `off`",
        is_secret=True,
    ),
    Option(
        "nodes",
        "N",
        _count_from(1),
        field="nodes",
        help="how many supervisors the job has, where the launcher does not tell",
        is_sensitive=False,
    ),
    Option(
        "secret-file",
        "FILE",
        _secret_in,
        field="secret",
        help="meet the other nodes over TCP, with this secret in place of TRAINMEDIC_SECRET",
        is_secret=True,
    ),
    Option(
        "meet",
        "HOST[:PORT]",
        _endpoint,
        field="meet",
        help="with a secret: node 0's address, where the launcher does not tell",
    ),
    Option(
        "grace",
        "T",
        seconds,
        field="grace_s",
        help=f"most time to save a checkpoint on SIGTERM (default: {GRACE_S:g}s)",
        is_sensitive=False,
    ),
    Option(
        "probe-off",
        "PARTS",
        _probe_parts,
        field="probe_off",
        help=f"hooks to leave out of the job: {', '.join(PROBE_PARTS)}",
        is_sensitive=False,
        separator=",",
    ),
)
