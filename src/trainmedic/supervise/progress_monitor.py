"""Follows a job that trains: for its timeline, for `top`, and to warn of stragglers and leaks."""

import asyncio
import functools
import itertools
import math
import os
import random
import time
from collections.abc import Callable

from trainmedic import launchers
from trainmedic.cluster.coordinator import FileRelay
from trainmedic.diagnose import call_stacks, checkpoints
from trainmedic.diagnose.hangs.rank_state import RankState
from trainmedic.diagnose.hangs.wait_graph import WaitGraph
from trainmedic.diagnose.rank_map import RankMap
from trainmedic.diagnose.trends import leaks, stragglers
from trainmedic.evidence import Incident, Process
from trainmedic.evidence.panel import Activity, Panel, PanelRow
from trainmedic.evidence.phases import PhaseReading
from trainmedic.evidence.stack_dump import StackDump
from trainmedic.report import notices
from trainmedic.report.wording import hangs
from trainmedic.storage.run_folder import PANEL_FORMAT
from trainmedic.supervise import phase_clock
from trainmedic.supervise.job import Job
from trainmedic.supervise.rank_sampler import RankSampler
from trainmedic.supervise.stall_watcher import StallWatcher
from trainmedic.supervise.status_publisher import StatusPublisher

SAMPLE_EVERY_S = 1.0
COMPARE_EVERY_SAMPLES = 4
# Several supervisors share their ranks' waits, ever less often as the job goes on.
SHARE_EVERY_S, RAREST_SHARE_S = 10.0, 300.0
SHARES_PER_S = 10  # at most, for all supervisors together
MAX_STRAGGLER_WARNINGS = 3
LAST_MEMORY_WARNING = 0.9  # the share of the limit
STALL_SHOWN_AFTER_S = 2.0


class ProgressMonitor:
    """Runs beside the stall watcher. It cannot stop a job, and an error in it ends only itself."""

    def __init__(self, job: Job, watcher: StallWatcher, token: str, relay: FileRelay) -> None:
        self._job = job
        self._watcher = watcher
        self._contained = functools.partial(job.writer.run_contained, "some of the timeline")
        self._sampler = RankSampler(job)
        self._publisher = StatusPublisher(
            job.options, token, self._sampler.timeline, self.make_panel, relay
        )
        self._serials = itertools.count(time.monotonic_ns())  # not those of an earlier attempt
        self._serving: list[asyncio.Task[None]] = []
        self._observing: list[asyncio.Task[None]] = []
        self._has_ended = self._will_restart = False
        self._known_stragglers: set[int] = set()
        self._straggler_warnings: list[Incident] = []
        self._next_memory_warning = 0.0  # the share of the limit

    @property
    def is_viewed(self) -> bool:
        return self._publisher.is_viewed

    def start(self, compares_all_ranks: Callable[[], bool]) -> None:
        """Start its tasks. Of several supervisors, one is to compare the ranks of all."""
        serve_stacks = functools.partial(self._publisher.serve_stacks, self._dump_stacks)
        self._serving = [
            asyncio.create_task(self._contained(self._publisher.serve)),
            asyncio.create_task(
                self._job.writer.run_contained("stacks for a viewer", serve_stacks)
            ),
        ]
        self._observing = [asyncio.create_task(self._contained(self._observe))]
        if not self._job.options.placement.is_alone:
            share = functools.partial(self._share, compares_all_ranks)
            self._observing.append(asyncio.create_task(self._contained(share)))

    async def save_timeline(self) -> None:
        await self._contained(self._publisher.write_timeline)

    async def finish(self, will_restart: bool) -> None:
        """Write the last timeline and panel. Viewers are still served until a restart."""
        self.close(keeps_serving=will_restart)
        self._has_ended = True
        self._will_restart = will_restart
        await self._contained(self._write_last_files)

    def close(self, keeps_serving: bool = False) -> None:
        """Cancel its tasks."""
        for task in self._observing if keeps_serving else (*self._observing, *self._serving):
            task.cancel()

    @property
    def _rank_map(self) -> RankMap:
        return self._watcher.tracker.case.rank_map

    @property
    def _is_running(self) -> bool:
        evidence = self._job.evidence
        return evidence.exit_status is None and not (evidence.stop or evidence.interruption)

    async def _write_last_files(self) -> None:
        self._watcher.tracker.case = self._job.case()
        self._sampler.update_ranks(self._rank_map)
        await asyncio.gather(self._publisher.write_timeline(), self._publisher.write_panel())

    async def _dump_stacks(self, requests: tuple[str, ...]) -> StackDump:
        from trainmedic.supervise import stack_dumper  # few runs are ever asked

        return await stack_dumper.dump(self._job, requests)

    # Stragglers and leaks

    async def _observe(self) -> None:
        sampled = time.monotonic()
        for number in itertools.count(1):
            # At an even pace, it would always find a job with steps of a second at the same place.
            pause_s = SAMPLE_EVERY_S * random.uniform(0.7, 1.3)
            await asyncio.sleep(sampled + pause_s - time.monotonic())
            sampled = time.monotonic()
            await self._sampler.sample(self._rank_map)
            if self._is_running:
                self._check_memory()
                if number % COMPARE_EVERY_SAMPLES == 0:
                    self._check_stragglers(self._make_rows())

    async def _share(self, compares_all_ranks: Callable[[], bool]) -> None:
        """Write the panel now and then, so that a straggler on one node can be told from all."""
        while True:
            every_s = min(max(SHARE_EVERY_S, self._sampler.elapsed_s / 10), RAREST_SHARE_S)
            await asyncio.sleep(max(every_s, self._job.options.placement.count / SHARES_PER_S))
            sample_counts = (len(stats.waits) for stats in self._sampler.stats.values())
            has_samples = any(count >= min(stragglers.WINDOWS) for count in sample_counts)
            if has_samples and self._is_running and self._watcher.progress_status().has_peers:
                await self._publisher.write_panel()
                if compares_all_ranks():
                    await self._compare_all_ranks()

    async def _compare_all_ranks(self) -> None:
        rows = [row for panel in await self._publisher.read_fresh_panels() for row in panel.rows]
        self._known_stragglers.update(
            row.rank for row in rows if row.was_warned_of and row.rank is not None
        )
        self._check_stragglers(rows)

    def _check_stragglers(self, rows: list[PanelRow]) -> None:
        for straggling in stragglers.find(rows, stragglers.TO_WARN):
            is_new = not straggling.ranks <= self._known_stragglers
            if is_new and len(self._straggler_warnings) < MAX_STRAGGLER_WARNINGS:
                self._known_stragglers |= straggling.ranks
                self._job.warn(notices.describe_straggling(straggling))
                self._straggler_warnings.append(self._job.evidence.incidents[-1])

    def _check_memory(self) -> None:
        """Warn of memory that grows toward its limit, and once more when it is close."""
        growth = leaks.find(self._sampler.timeline)
        if growth is None or growth.share < self._next_memory_warning:
            return
        is_alone = self._job.options.placement.is_alone
        local_ranks = (os.environ.get(name, "0") for name in launchers.LOCAL_RANK_VARIABLES)
        is_first_on_host = is_alone or all(number == "0" for number in local_ranks)
        if not (growth.is_of_ranks or is_first_on_host):
            return
        is_close = growth.share >= LAST_MEMORY_WARNING - 0.05
        self._next_memory_warning = math.inf if is_close else LAST_MEMORY_WARNING
        # Among several supervisors, one with a single rank is likely to have neighbours.
        sees_whole_host = is_alone or len(self._sampler.stats) > 1
        self._job.warn(notices.describe_growth(growth, self._job.evidence.host, sees_whole_host))

    # The panel

    def make_panel(self) -> Panel:
        """Return this node's ranks as they are now."""
        evidence, clock = self._job.evidence, self._watcher.tracker.clock
        self._sampler.update_ranks(self._rank_map)
        rows = self._make_rows()
        shown_after_s = max(STALL_SHOWN_AFTER_S, 1.5 * clock.usual_gap_s)
        is_stalled = not self._has_ended and clock.stalled_s >= shown_after_s
        if is_stalled and self._watcher.stall.snapshots:
            self._add_stall(rows)
        memory, limits = self._sampler.timeline.memory, self._job.options.limits
        return Panel(
            format=PANEL_FORMAT,
            serial=next(self._serials),
            host=evidence.host,
            supervisors=self._job.options.placement.count,
            command=evidence.command,
            attempt=evidence.attempt,
            elapsed_s=self._sampler.elapsed_s,
            stalled_s=clock.stalled_s if is_stalled else 0.0,
            phase=None if self._has_ended else self._read_phase(is_stalled),
            limits=limits if limits.by_phase else None,
            has_ended=self._has_ended,
            restarts=self._will_restart,
            memory=memory[-1] if memory else None,
            gpus=self._job.environment.gpus,
            rows=rows,
            warning=self._last_warning(),
        )

    def _read_phase(self, is_stalled: bool) -> PhaseReading:
        stall = self._watcher.stall
        if is_stalled and stall.snapshots:
            return stall.phase
        return phase_clock.read_glances(self._job, self._rank_map)

    def _last_warning(self) -> str:
        """Return the latest incident, unless it is a straggler: a viewer finds those afresh."""
        incidents = self._job.evidence.incidents
        if incidents and incidents[-1] not in self._straggler_warnings:
            return incidents[-1].text
        return ""

    def _make_rows(self) -> list[PanelRow]:
        processes = self._rank_map.processes
        return [self._make_row(processes[pid]) for pid in self._sampler.stats if pid in processes]

    def _make_row(self, process: Process) -> PanelRow:
        stats = self._sampler.stats[process.pid]
        row = PanelRow(
            rank=stats.track.rank,
            pid=process.pid,
            now=stats.activity,
            step_s=stats.step_s,
            runs_ahead=stats.runs_ahead,
            busy=stats.busy,
            gpus=tuple(self._job.environment.gpus_of.get(process.pid, ())),
            was_warned_of=stats.track.rank in self._known_stragglers,
        )
        if stats.last_step or process.counters.steps:
            row.steps = checkpoints.first_step([process]) + self._sampler.steps(process)
        if membership := process.membership:
            row.world = membership.world
            row.waits = stats.waits
        if entry := self._job.tree.live.get(process.pid):
            row.resident_bytes = entry.stat.resident_bytes
        return row

    def _add_stall(self, rows: list[PanelRow]) -> None:
        """Add what the stall's latest snapshot knows to the rows of live ranks."""
        stall = self._watcher.stall
        live_rows = {row.pid: row for row in rows if row.now.doing != "ended"}
        for world in self._rank_map.worlds:
            for rank in WaitGraph(world, stall.snapshots[-1]).states.values():
                if row := live_rows.get(rank.process.pid):
                    row.now = _activity_in_stall(rank, row.now)
                    awaited = stall.culprits if rank.wait else stall.awaited
                    row.is_awaited = any(process is rank.process for process in awaited)


def _activity_in_stall(rank: RankState, sampled: Activity) -> Activity:
    """Return the operation that a rank waits in, or else the line of one whose probe is silent."""
    if rank.wait:
        frame = call_stacks.own_frame(rank.telling_stack)
        return Activity("waiting", hangs.describe_rank(rank), frame)
    frame = sampled.frame or call_stacks.own_frame(rank.stack)
    return Activity(sampled.doing, sampled.text, frame)
