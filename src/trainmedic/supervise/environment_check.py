"""The doctor's part in a run: the check at the start, the libraries that ranks map, the GPUs."""

import asyncio
import functools
import os
import re
import time
from collections.abc import Callable

from trainmedic import debug
from trainmedic.collect import libraries
from trainmedic.collect.deadline import within
from trainmedic.diagnose import diagnosis
from trainmedic.diagnose.failures import gpus
from trainmedic.diagnose.finding import Finding
from trainmedic.doctor import nvidia
from trainmedic.doctor.monitoring import DoctorRequest, GpuMonitor, MappedLibraries
from trainmedic.evidence import Process, causes
from trainmedic.evidence.environment import Driver, Examination, GpuEvent
from trainmedic.logs import catalogue
from trainmedic.report import words
from trainmedic.report.wording.environment import describe_gpu_event
from trainmedic.supervise import environment
from trainmedic.supervise.job import Job, not_ended

FIRST_INTERVAL_S, LONGEST_INTERVAL_S = 0.5, 5.0  # between looks at the processes
LONGEST_PAUSE_S = 600.0  # between examinations
SETTLED_S = 1.0  # a process of this age is no longer taken for a short-lived wrapper
LAUNCH_DEADLINE_S = 2.0
BACKGROUND_DEADLINE_S = 600.0
# The most that each of these adds to the end of a run.
AFTER_FAILURE_DEADLINE_S = 8.0
AFTER_SUCCESS_DEADLINE_S = 1.0
LAST_SAMPLE_DEADLINE_S = 2.0
MAX_WARNINGS, MAX_ENVIRONMENT_CHECKS = 3, 4

_UNKNOWN_LAUNCH = libraries.PythonLaunch(python=None, program="", directory="", variables={})


class EnvironmentCheck:
    """Fills in the evidence's Environment, and warns of errors in it while the job goes on."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # Runs a step so that its failure is only a gap in the evidence.
        self._contained = functools.partial(
            job.writer.run_contained, "some facts about libraries and GPUs"
        )
        self._environment = job.environment
        self._mapped = MappedLibraries(self._environment)
        self._gpus = GpuMonitor(self._environment, job.tree.live, self._on_gpu_event)
        # The process whose Python and variables stand for the job's, and how it was started.
        self._launch_process: Process | None = None
        self._launch = _UNKNOWN_LAUNCH
        self._checked_setups: list[object] = []
        self._examined_sets: list[list[str]] = []
        self._warned_of: set[str] = set()
        self._last_examination: asyncio.Task[None] | None = None
        job.probes.on_libraries = lambda process, paths: self._mapped.add(process.pid, paths)

    async def follow(self, is_viewed: Callable[[], bool]) -> None:
        """Run beside the job until it is cancelled.

        The GPUs are sampled less often while the job makes progress and nobody views it.
        """
        follow_gpus = functools.partial(
            self._gpus.run, lambda: is_viewed() or self._job.evidence.is_stalled
        )
        tasks = (follow_gpus, self._follow_processes, self._examine_in_background)
        await asyncio.gather(*map(self._contained, tasks))

    async def note_libraries(self, process: Process) -> None:
        """Record the libraries of a process that is held in its crash."""
        await self._contained(functools.partial(self._mapped.refresh, process.pid))

    async def take_last_look(self) -> None:
        """Collect what the clean-up would take away, and begin to examine it."""
        await self._contained(self._collect_for_verdict)
        self._gpus.close()

    async def finish(self) -> None:
        """Wait for that examination. It reads only files, so the GPUs are freed meanwhile."""
        if self._last_examination:
            await self._last_examination

    def close(self) -> None:
        """Stop sampling the GPUs, and any examination."""
        self._gpus.close()
        if self._last_examination:
            self._last_examination.cancel()

    @property
    def launch(self) -> libraries.PythonLaunch:
        """The Python and the variables of a rank, as far as they are known."""
        return self._launch

    @property
    def _interval_s(self) -> float:
        """Return a pause that grows with the job's age, as most libraries are loaded early."""
        age_s = time.monotonic() - self._job.evidence.started
        return min(FIRST_INTERVAL_S + age_s / 15, LONGEST_INTERVAL_S)

    def _on_gpu_event(self, event: GpuEvent) -> None:
        if gpus.is_hardware(event) and gpus.may_concern_the_job(self._environment, event):
            self._job.warn(describe_gpu_event(event))

    async def _follow_processes(self) -> None:
        """Poll for mapped libraries. The probe reports those that are missed as a process ends."""
        while True:
            await asyncio.sleep(self._interval_s)
            mains = self._job.rank_map().mains
            await self._read_maps(mains)
            now = time.monotonic()
            await self._read_launch(
                [main for main in mains if main.torch or now - main.started > SETTLED_S]
            )

    async def _read_maps(self, mains: list[Process]) -> None:
        await asyncio.gather(*(self._mapped.refresh(main.pid) for main in not_ended(mains)))
        processes = self._job.evidence.processes
        failed = [process for process in processes.values() if process.crash or process.raised]
        self._mapped.trim({process.pid for process in failed + mains}, processes)

    async def _read_launch(self, candidates: list[Process]) -> None:
        """Learn the Python and the variables of the candidate that is most likely a rank."""
        process = max(candidates, key=_likeness_to_a_rank, default=None)
        if process is None or process is self._launch_process:
            return
        if process.pid in self._mapped.in_containers:  # its Python is out of our reach
            return
        self._launch_process = process
        read = functools.partial(
            libraries.read_launch,
            process.pid,
            next(iter(process.command), ""),
            process.directory,
            self._environment.libraries_of(process.pid),
            environment.users_variables(),
        )
        with debug.ignoring(OSError):
            launch = await within(LAUNCH_DEADLINE_S, read)
            environment.remove_probe(launch.variables)  # the doctor's Python is not the job's
            if launch.python or not self._launch.python:
                self._launch = launch

    async def _examine_in_background(self) -> None:
        """Examine what is new, ever more rarely: a job may compile extensions for all its life."""
        pause_s = FIRST_INTERVAL_S
        while True:
            await asyncio.sleep(pause_s)
            if self._gpus.latest is None:
                continue
            if result := await self._examine_installed(BACKGROUND_DEADLINE_S, is_low_priority=True):
                self._warn_of_errors(result)
            if self._uses_cuda():
                result = await self._examine_mapped(BACKGROUND_DEADLINE_S, is_low_priority=True)
                if result:
                    self._warn_of_errors(result)
                    pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            pause_s = max(pause_s, self._interval_s)

    def _uses_cuda(self) -> bool:
        names = map(os.path.basename, self._environment.paths)
        return bool(self._environment.gpus) or any(map(nvidia.is_nvidia_library, names))

    async def _examine_installed(
        self, deadline_s: float, is_low_priority: bool = False
    ) -> Examination | None:
        """Examine all that the job's Python has installed, unless that has been done."""
        launch = self._launch
        if not (launch.python or launch.program):
            return None
        nvml = self._gpus.latest or Driver("silent", "no answer yet")
        loader_settings = list(map(launch.variables.get, ("LD_LIBRARY_PATH", "LD_PRELOAD")))
        setup = launch.python, loader_settings, nvml.state
        if setup in self._checked_setups or len(self._checked_setups) >= MAX_ENVIRONMENT_CHECKS:
            return None
        debug.log("examining the environment of %s", launch.python or launch.program)
        result = None
        try:
            result = await DoctorRequest(launch, nvml).run(deadline_s, is_low_priority)
            self._environment.at_start = result
        except OSError as error:
            self._job.writer.note_gap(f"the check of the job's environment: {error}")
        self._checked_setups.append(setup)
        return result

    async def _examine_mapped(
        self, deadline_s: float, is_low_priority: bool = False
    ) -> Examination | None:
        """Examine the libraries that the job has mapped, unless none of them is new."""
        library_sets = self._mapped.distinct_sets()
        if not library_sets or library_sets == self._examined_sets:
            return None
        request = DoctorRequest(
            launch=self._launch,
            nvml=self._gpus.latest or Driver("silent"),
            mapped=library_sets,
            gpus_in_use=sorted(
                {gpu for used in self._environment.gpus_of.values() for gpu in used}
            ),
        )
        self._environment.of_mapped = result = await request.run(deadline_s, is_low_priority)
        self._examined_sets = library_sets
        by_name = {
            library.soname or os.path.basename(library.path): library
            for library in result.libraries
        }
        self._environment.versions = {
            name: by_name[name].version or "unknown"
            for name in filter(nvidia.is_nvidia_library, by_name)
        }
        return result

    def _warn_of_errors(self, result: Examination) -> None:
        """Print one line, for the new error that is closest to the job.

        An error in a package that the job has not mapped comes last: it may never be imported.
        """
        errors = [
            remark
            for remark in result.findings
            if remark.severity == "error" and remark.summary not in self._warned_of
        ]
        if not errors or len(self._warned_of) >= MAX_WARNINGS:
            return
        mapped = self._environment.paths
        closest = min(errors, key=lambda error: bool(error.package) and error.path not in mapped)
        self._warned_of.add(closest.summary)
        more = f", and {words.counted(len(errors) - 1, 'more error')}" if len(errors) > 1 else ""
        self._job.warn(f"{closest.summary} The job goes on; `trainmedic doctor` has the fix{more}")

    async def _collect_for_verdict(self) -> None:
        """Take a last look. Nothing slow is started unless it can bear on the verdict."""
        evidence = self._job.evidence
        mains = self._job.rank_map().mains
        await self._read_maps(mains)
        if evidence.exit_status != 0 and not evidence.interruption:
            await self._gpus.take_last_sample(LAST_SAMPLE_DEADLINE_S, must_be_fresh=True)
        else:
            await self._gpus.take_last_sample(AFTER_SUCCESS_DEADLINE_S, must_be_fresh=False)

        finding = diagnosis.diagnose(evidence, catalogue.load()).finding
        if _needs_library(finding) and self._launch is _UNKNOWN_LAUNCH:
            await self._read_launch(finding.culprits or mains)
        examine = functools.partial(self._examine_for_verdict, finding)
        self._last_examination = asyncio.create_task(self._contained(examine))

    async def _examine_for_verdict(self, finding: Finding) -> None:
        evidence = self._job.evidence
        if _needs_library(finding):
            await self._examine_after_failure(finding)
        elif finding.cause == "native-crash" and self._uses_cuda():
            await self._examine_mapped(AFTER_FAILURE_DEADLINE_S)
        elif self._uses_cuda() and not self._examined_sets and not evidence.interruption:
            with debug.ignoring(OSError):
                await self._examine_mapped(AFTER_SUCCESS_DEADLINE_S)

    async def _examine_after_failure(self, finding: Finding) -> None:
        """Look for the library behind a failure, among those mapped and those installed."""
        examinations = [self._examine_mapped(AFTER_FAILURE_DEADLINE_S)]
        # A library that has failed to load is not among those mapped.
        if is_about_loading(finding) or not self._environment.paths:
            examinations.append(self._examine_installed(AFTER_FAILURE_DEADLINE_S))
        await asyncio.gather(*examinations)


def _needs_library(finding: Finding) -> bool:
    return is_about_loading(finding) or finding.cause == "cuda-arch-mismatch"


def is_about_loading(finding: Finding) -> bool:
    """Return whether a failure may come from a library that cannot be loaded."""
    if finding.cause == "python-exception" and finding.exception:
        return bool(re.search(r"\.so\b", finding.exception.message))  # it names a library
    return causes.has(finding.cause, causes.CauseTrait.LOADING)


def _likeness_to_a_rank(process: Process) -> tuple[bool, bool]:
    return bool(process.torch or process.other_framework), bool(process.python)
