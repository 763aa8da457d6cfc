"""Gets ready for a verdict while the job is still ending, or a proof awaits its second snapshot.

A first verdict takes a quarter of a second for imports, patterns and the masking of secrets. A
healthy job is spared that, and a failed one need not wait for it.
"""

import asyncio
import importlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from trainmedic import debug
from trainmedic.collect import secrets
from trainmedic.collect.deadline import until
from trainmedic.diagnose.finding import compile_pattern
from trainmedic.evidence import Evidence, Process, Stop
from trainmedic.logs import catalogue
from trainmedic.report import conclusions
from trainmedic.supervise.evidence_writer import EvidenceWriter

RANKS_END_S = 2.0


def has_failed(process: Process) -> bool:
    """Return whether a process shows that its job is likely to fail."""
    return bool(process.status or any(error.uncaught for error in process.raised))


class WarmUp:
    """Does each kind of preparation once, in the background. It changes no evidence."""

    def __init__(self, writer: EvidenceWriter) -> None:
        self._writer = writer
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def expect_failure(self, ranks: Sequence[Process]) -> None:
        """Get ready for the verdict on these ranks, one of which has failed."""
        if "failure" not in self._tasks:
            self._tasks["failure"] = asyncio.create_task(self._prepare_for_failure(ranks))

    def expect_stop(self) -> None:
        """Get ready for the verdict on the present stall."""
        if "stop" not in self._tasks:
            stopped = replace(self._writer.evidence, stop=Stop(time.monotonic(), ""))
            self._tasks["stop"] = asyncio.create_task(self._rehearse(stopped))

    def cancel(self) -> None:
        """Give way to the real verdict."""
        for task in self._tasks.values():
            task.cancel()

    async def _prepare_for_failure(self, ranks: Sequence[Process]) -> None:
        importlib.import_module("trainmedic.logs.parsing")
        for signature in catalogue.load():
            await asyncio.sleep(0)
            compile_pattern(signature.pattern)
        # Until then their errors are yet to come. A launcher takes a while longer to exit.
        await until(lambda: all(rank.ending for rank in ranks), RANKS_END_S)
        await self._rehearse(replace(self._writer.evidence, exit_status=1))

    async def _rehearse(self, copy: Evidence) -> None:
        """Judge and mask a copy of the evidence, for what that leaves in caches."""
        with debug.ignoring(Exception):  # the real verdict will tell of it
            await self._writer.with_sources(conclusions.conclude(copy, catalogue.load()), copy)
            secrets.masked_evidence(copy)
