"""Leaves a failed job's verdict where `kubectl describe pod` shows it once the pod has ended."""

import asyncio
import os
from pathlib import Path

from trainmedic import debug
from trainmedic.collect import secrets
from trainmedic.collect.deadline import within
from trainmedic.evidence import Report
from trainmedic.report import terminal

KUBERNETES_DEFAULT = Path("/dev/termination-log")
MAX_BYTES = 3000  # Kubernetes keeps the last 4096, and the job may have written there too
DEADLINE_S = 1.0


async def write(report: Report, chosen: Path | None) -> None:
    """Append the verdict to the file that the user has chosen, or else to a pod's, if any."""
    if report.cause != "none":
        await _append(terminal.render(report, terminal.Style()), chosen)


def write_refusal(reason: str, chosen: Path | None) -> None:
    """Append the reason why the job could not be started."""
    asyncio.run(_append(f"trainmedic: {terminal.plain(secrets.scrub(reason))}\n", chosen))


async def _append(message: str, chosen: Path | None) -> None:
    text = message.encode(errors="replace")[:MAX_BYTES].decode(errors="ignore")

    def append() -> None:
        # The default is never created: outside a pod, nobody would read it.
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT if chosen else 0)
        with open(os.open(chosen or KUBERNETES_DEFAULT, flags, 0o600), "wb") as file:
            file.write(text.encode())

    with debug.ignoring(OSError):
        await within(DEADLINE_S, append)
