"""Everything that is known of one run: enough to judge it."""

import math
from typing import Literal

from msgspec import Struct

from trainmedic.evidence.anomalies import Crossing, Drift
from trainmedic.evidence.code import Raised
from trainmedic.evidence.environment import Environment
from trainmedic.evidence.phases import Limit, Phase
from trainmedic.evidence.processes import Process
from trainmedic.evidence.snapshots import Snapshot
from trainmedic.evidence.transcript import Transcript
from trainmedic.evidence.verdict import Conclusion, Report
from trainmedic.signal_names import Signal

REQUEUE_STATUS = 99  # Grid Engine runs a job again that exits with it


class Interruption(Struct, frozen=True):
    """A signal that asks the job to end."""

    time: float
    signal: int
    during_hang: bool = False


class Stop(Struct, frozen=True):
    """trainmedic ended the whole job."""

    time: float
    reason: str


class PartialStop(Struct, frozen=True):
    """Hung ranks were ended, and the rest of the job was left to go on."""

    time: float
    verdict: Report
    may_recover: bool  # their launcher may replace them


class Incident(Struct, frozen=True):
    """A warning that was printed during the run."""

    time: float
    text: str


class Printed(Struct, frozen=True):
    """A traceback in the job's output, for processes that the probe did not reach."""

    error: Raised
    rank: int | None = None


class Node(Struct, frozen=True, omit_defaults=True):
    """One of a job's several supervisors: one for each host, or for each task."""

    host: str
    root: int | None = None
    # For how long it has not answered, while the shared folder worked for the one who asked.
    silent_s: float = 0.0


class Dismissal(Struct, frozen=True):
    """Why the scheduler says that it ends the job."""

    job: str
    reason: Literal["time-limit", "cancelled", "requeued", "preempted", "node-failure"]
    detail: str = ""  # the limit, or the node


class AttemptTimes(Struct, frozen=True):
    """The stages of one attempt, which follow each other, and the steps that it made."""

    started_at: float  # by the wall clock of the node that judged it
    startup_s: float  # until its first step had finished
    training_s: float
    hung_s: float
    first_step: int | None  # the job's own step at which it began, if that is known
    steps: int

    @property
    def lasted_s(self) -> float:
        return self.startup_s + self.training_s + self.hung_s


class Evidence(Struct, kw_only=True):
    """Everything that is known of one attempt. The verdict is a function of this alone."""

    format: int = 1
    trainmedic: str = ""
    host: str = ""
    command: tuple[str, ...] = ()
    started: float = 0.0
    started_at: str = ""  # ISO 8601
    start_error: str | None = None
    root: int | None = None
    processes: dict[int, Process] = {}
    stall: list[Snapshot] = []  # the last two of the latest stall
    is_stalled: bool = False  # whether that stall lasts
    before_failure: list[Snapshot] = []  # what `stall` was when a rank failed
    at_failure: Snapshot | None = None
    interruption: Interruption | None = None
    stop: Stop | None = None
    partial_stop: PartialStop | None = None  # the latest
    limit: Limit | None = None  # the limit by phase that it was stopped for
    first_step_s: float | None = None  # from the start until a step had finished
    times: list[AttemptTimes] = []  # of each attempt, once this one has ended
    pauses_s: dict[Phase, float] = {}  # the longest in each phase; for start-up, all of it
    signalled: dict[int, float] = {}  # when trainmedic first told a process to end, by pid
    exit_status: int | None = None  # the job's own: 128+N for signal N
    incidents: list[Incident] = []
    crossing: Crossing | None = None  # the first
    drift: Drift | None = None
    output: str = ""  # the end of it
    printed: list[Printed] = []
    sources: dict[str, str] = {}  # by "file:line"
    installed_files: list[str] = []  # of libraries on the stacks that are not in site-packages
    not_collected: list[str] = []
    environment: Environment | None = None
    transcript: Transcript | None = None
    attempt: int = 1
    launch_blocking: bool = False  # the job was started with CUDA_LAUNCH_BLOCKING=1
    nodes: dict[int, Node] = {}  # empty if one supervisor has the whole job
    absent_nodes: int = 0  # supervisors that never came to the run folder
    dismissal: Dismissal | None = None
    gridengine_job: int | None = None  # its number, if Grid Engine runs it
    sequel: str = ""  # whether it was started again, and why
    conclusion: Conclusion | None = None  # of the report that is saved with it

    @property
    def roots(self) -> list[int]:
        """The pid of the job's command on each node."""
        return list(filter(None, (self.root, *(node.root for node in self.nodes.values()))))

    @property
    def snapshots(self) -> list[Snapshot]:
        return [*self.stall, *self.before_failure, *filter(None, [self.at_failure])]

    @property
    def was_ended_in_hang(self) -> bool:
        return bool(self.stop or (self.interruption and self.interruption.during_hang))

    @property
    def is_from_the_start(self) -> bool:
        """Whether it is still what was saved when the job began, as after a SIGKILL."""
        was_killed = self.interruption is None or self.interruption.signal == Signal.SIGKILL
        return was_killed and self.exit_status is None and not (self.stop or self.snapshots)

    @property
    def stop_time(self) -> float:
        """When trainmedic ended the whole job, or infinity."""
        return self.stop.time if self.stop else math.inf

    @property
    def hosts(self) -> list[str]:
        """The host of each node."""
        return [node.host for node in self.nodes.values()] or [self.host]

    def host_of(self, process: Process) -> str:
        return self.nodes[process.node].host if self.nodes else self.host
