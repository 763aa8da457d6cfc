"""Warns of faults that a job trains on with. It cannot stop a job, even by an error."""

import asyncio
import functools
import math
import time
from collections.abc import Callable

import msgspec

from trainmedic import debug
from trainmedic.cluster.coordinator import Coordinator
from trainmedic.collect import secrets, sources
from trainmedic.collect.deadline import within
from trainmedic.diagnose.anomalies import arguments, crossings, drift, members, nonfinite
from trainmedic.diagnose.anomalies.call_order import SourceFile
from trainmedic.diagnose.finding import Case, Fact
from trainmedic.evidence import Process
from trainmedic.evidence.anomalies import Crossing
from trainmedic.evidence.readings import Readings
from trainmedic.report.wording import anomalies
from trainmedic.supervise.job import Job, not_ended

CHECK_EVERY_S = 1.0
COMPARISON_SHARE, RAREST_COMPARISON_S = 0.0003, 4.0  # the share is of one core
# Several supervisors share their readings, ever less often as the job goes on.
RAREST_SHARE_S, SHARES_PER_JOB_SO_FAR = 16.0, 30
SHARES_PER_S = 10  # at most, for all supervisors together
NODES_THAT_ALL_READ = 16  # at the end, up to this many read each other's last readings
KEPT_AFTER_END_S = 60.0
SOURCE_DEADLINE_S = LAST_SHARE_DEADLINE_S = 2.0
MAX_NONFINITE_WARNINGS = 3


class AnomalyWatcher:
    """Compares the ranks' readings, and puts what it finds into the evidence.

    A world that spans several nodes is compared by one of them, from what all have shared.
    """

    def __init__(self, job: Job, coordinator: Coordinator, case: Callable[[], Case]) -> None:
        self._job = job
        self._coordinator = coordinator
        self._case = case
        self._contained = functools.partial(job.writer.run_contained, "the comparison of the ranks")
        self._files: dict[str, SourceFile] = {}
        self._last_shared = b""
        self._blowups_told: set[str] = set()
        self._nonfinite_warnings = 0

    async def run(self) -> None:
        """Check until this is cancelled."""
        await asyncio.gather(
            self._contained(self._check_own_worlds), self._contained(self._check_shared_worlds)
        )

    async def finish(self) -> None:
        """Check the last readings. What they show is left to the verdict to tell."""
        await self._contained(self._check_last_readings)

    async def _check_last_readings(self) -> None:
        self._job.probes.drain()
        own, shared = self._read_ranks()
        await self._compare(own)
        if not shared:
            return
        await self._compare(shared)
        with debug.ignoring(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._share(shared), LAST_SHARE_DEADLINE_S)
            is_small = self._job.options.placement.count <= NODES_THAT_ALL_READ
            if is_small or self._coordinator.compares_all_ranks():
                await self._compare(await asyncio.wait_for(self._read_all(), LAST_SHARE_DEADLINE_S))

    async def _check_own_worlds(self) -> None:
        worlds: set[str] = set()
        compare_at = 0.0
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            readings, _ = self._read_ranks()
            if time.monotonic() >= compare_at:
                began = time.thread_time()
                await self._check_differences(readings)
                affordable_s = (time.thread_time() - began) / COMPARISON_SHARE
                compare_at = time.monotonic() + min(affordable_s, RAREST_COMPARISON_S)
            worlds = self._check_nonfinite(readings, worlds)

    async def _check_shared_worlds(self) -> None:
        worlds: set[str] = set()
        while not self._job.options.placement.is_alone:
            # All nodes share at the same moments, so that their latest readings overlap.
            period_s = self._sharing_period_s()
            await asyncio.sleep(period_s - time.time() % period_s)
            with debug.ignoring(OSError):
                if shared := self._read_ranks()[1]:
                    await self._share(shared)
                if self._coordinator.compares_all_ranks():
                    await asyncio.sleep(period_s / 2)
                    readings = await self._read_all()
                    await self._check_differences(readings)
                    worlds = self._check_nonfinite(readings, worlds)

    # Gathering

    def _read_ranks(self) -> tuple[Readings, Readings]:
        """Return the readings that this node judges, and those that it shares."""
        cutoff = time.monotonic() - KEPT_AFTER_END_S
        processes = [
            process
            for process in self._job.evidence.processes.values()
            if process.torch and not (process.ending and process.ending.time < cutoff)
        ]
        self._job.probes.readings.keep_only(processes)
        shared: set[int] = set()
        if self._coordinator.leader_judges_stalls():
            partial = (world for world in self._case().rank_map.worlds if world.is_partial)
            shared = {pid for world in partial for pid in world.pids}
        return (
            self._read([process for process in processes if process.pid not in shared]),
            self._read([process for process in processes if process.pid in shared]),
        )

    def _read(self, processes: list[Process]) -> Readings:
        readings = self._job.probes.readings.of(processes)
        readings.nonfinite = nonfinite.of_processes(processes)
        return readings

    def _sharing_period_s(self) -> float:
        elapsed_s = time.monotonic() - self._job.evidence.started
        by_age_s = min(elapsed_s / SHARES_PER_JOB_SO_FAR, RAREST_SHARE_S)
        least_s = max(CHECK_EVERY_S, by_age_s, self._job.options.placement.count / SHARES_PER_S)
        return 2.0 ** math.ceil(math.log2(least_s))

    async def _share(self, readings: Readings) -> None:
        content = msgspec.json.encode(secrets.masked(readings))
        if content != self._last_shared:
            await self._coordinator.share_readings(content)
            self._last_shared = content

    async def _read_all(self) -> Readings:
        parts = []
        for content in await self._coordinator.read_shared_readings():
            with debug.ignoring(msgspec.DecodeError):
                parts.append(msgspec.json.decode(content, type=Readings))
        return members.merge(parts)

    # Judging

    async def _check_differences(self, readings: Readings) -> None:
        """Warn of ranks whose collectives or weights newly differ."""
        for anomaly in await self._compare(readings):
            self._warn(anomaly)

    def _check_nonfinite(self, readings: Readings, earlier: set[str]) -> set[str]:
        """Warn of NaN and the like. Return the worlds that have it now, as `earlier` did before."""
        blowups = {blowup.world: blowup for blowup in nonfinite.find(readings.nonfinite)}
        # Only at the second check have all ranks told when theirs began.
        for world in sorted((blowups.keys() & earlier) - self._blowups_told):
            if self._nonfinite_warnings < MAX_NONFINITE_WARNINGS:
                self._nonfinite_warnings += 1
                self._blowups_told.add(world)
                self._warn(blowups[world])
        for world in (earlier - blowups.keys()) & self._blowups_told:
            self._blowups_told.remove(world)
            if self._is_training(world):
                self._job.warn(anomalies.FINITE_AGAIN)
        return set(blowups)

    def _is_training(self, world: str) -> bool:
        """Return whether a world has a live process here."""
        processes = self._job.evidence.processes.values()
        return world in map(nonfinite.world_of, not_ended(processes))

    async def _compare(self, readings: Readings) -> list[Fact]:
        """Add the first crossing and the first drift to the evidence. Return those that are new."""
        evidence = self._job.evidence
        found: list[Fact] = []
        if not evidence.crossing and (crossing := await self._find_crossing(readings)):
            evidence.crossing = crossing
            found.append(crossing)
        if not evidence.drift and (drifted := drift.find(readings)):
            evidence.drift = drifted
            found.append(drifted)
        return found

    async def _find_crossing(self, readings: Readings) -> Crossing | None:
        if crossing := arguments.find(readings):
            return crossing
        suspects = crossings.find_suspects(readings)
        if not suspects:
            return None
        directories = {process.directory for process in self._job.evidence.processes.values()}

        def search() -> Crossing | None:
            for name in crossings.files_to_read(suspects, readings.sites):
                if name not in self._files:
                    self._files[name] = SourceFile(sources.read(name, sorted(directories)))
            found = (
                crossings.confirm(suspect, readings.sites, self._files) for suspect in suspects
            )
            return next(filter(None, found), None)

        with debug.ignoring(OSError):
            return await within(SOURCE_DEADLINE_S, search)
        return None

    def _warn(self, anomaly: Fact) -> None:
        self._job.warn(anomalies.describe_warning(anomaly, self._case()))
