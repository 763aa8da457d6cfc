"""One process of the job, over its whole life."""

from typing import Literal

from msgspec import Struct

from trainmedic.evidence.anomalies import Nonfinite
from trainmedic.evidence.checkpoints import Checkpoints
from trainmedic.evidence.code import Counters, NativeFrame, Raised, Skip, Stack, Thread
from trainmedic.evidence.snapshots import Group
from trainmedic.evidence.trail import Calls, Feed, LeanPass

PID_BITS = 22  # the most that Linux uses


class Membership(Struct, frozen=True):
    """A process's place in torch's default process group, and where it last changed."""

    state: Literal["joining", "joined", "left"]
    address: str
    rank: int | None
    size: int | None
    time: float
    stack: Stack = ()
    recovers: bool = False  # a framework is loaded that replaces failed ranks
    timeout_s: float | None = None  # if the job set one

    @property
    def world(self) -> str:
        """A name that is the same for all ranks of the group, on any node."""
        return f"{self.address}/{self.size}"


class Farewell(Struct, frozen=True):
    """What a rank had issued when it left its group or finished."""

    time: float
    groups: tuple[Group, ...] | None = None
    open_forward: Skip | None = None
    feeds: tuple[Feed, ...] = ()
    calls: Calls | None = None
    lean_passes: tuple[LeanPass, ...] = ()


class ExitCall(Struct, frozen=True):
    """A call of `sys.exit` or `os._exit`."""

    time: float
    stack: Stack
    is_failure: bool
    message: str = ""


class Crash(Struct, omit_defaults=True):
    """A fatal signal was being handled. Only the process's ending says whether it died of it."""

    time: float
    signal: int | None = None
    threads: tuple[Thread, ...] = ()  # the crashing thread first, if it is Python's
    in_python_thread: bool = False
    native: tuple[NativeFrame, ...] = ()
    last_output: str = ""


class MemoryFacts(Struct, frozen=True, omit_defaults=True):
    """Memory at the time of a SIGKILL. None is "could not be read"."""

    kernel_log: str | None = None  # the kernel's line on killing it; empty if there is none
    cgroup_kills: int | None = None  # since shortly before
    host_kills: int | None = None
    limit_bytes: int | None = None
    used_bytes: int | None = None  # of that limit, at the last reading
    resident_bytes: tuple[int, ...] = ()  # of this process, oldest first


class Ending(Struct, omit_defaults=True):
    """When and how a process ended."""

    time: float
    status: int | None = None  # -N for signal N; None if nobody could learn it
    memory: MemoryFacts | None = None
    by_trainmedic: bool = False


class GroupAlias(Struct, frozen=True, array_like=True, gc=False):
    """The true identity of a group that has an alias in a process's samples."""

    alias: str
    name: str
    spans: tuple[tuple[int, int, int], ...]  # its members, as ranges
    place: int  # the process's, among them


class Process(Struct, omit_defaults=True):
    pid: int  # where several nodes' evidence is merged, the node's number stands above PID_BITS
    parent: int  # the one that started it, even after that one has died
    started: float
    command: tuple[str, ...] = ()
    directory: str = ""
    environment: dict[str, str] = {}
    python: str | None = None  # known only if the probe got in
    torch: str | None = None
    other_framework: bool = False
    uses_ray: bool = False  # it has connected to a Ray cluster
    data_worker: bool = False
    handles_ctrl_c: bool = False  # with a handler of its own
    membership: Membership | None = None
    counters: Counters = Counters()
    progressed: float | None = None
    imported: float | None = None  # when its main thread last got on with its imports
    checkpoints: Checkpoints | None = None
    rescued_step: int | None = None  # the first that is not in the weights that `guard.steps` saved
    skips: list[Skip] = []
    nonfinite: Nonfinite | None = None
    raised: list[Raised] = []
    exit_call: ExitCall | None = None
    farewell: Farewell | None = None
    crash: Crash | None = None
    ending: Ending | None = None
    aliases: tuple[GroupAlias, ...] = ()  # only in the report of a node of a large job
    settled_groups: tuple[str, ...] = ()  # in a large job: the names that its samples leave out

    @property
    def node(self) -> int:
        return self.pid >> PID_BITS

    @property
    def local_pid(self) -> int:
        return self.pid % (1 << PID_BITS)

    @property
    def is_python(self) -> bool:
        """Whether it runs Python, also if the probe did not reach it."""
        program = self.command[0].rpartition("/")[2] if self.command else ""
        return bool(self.python) or "python" in program.lower()

    @property
    def is_resource_tracker(self) -> bool:
        """Whether it is the process that cleans up after multiprocessing, and only waits."""
        return "resource_tracker" in " ".join(self.command)

    @property
    def joined_rank(self) -> int | None:
        """Its rank in the default process group, whatever its variables say."""
        return self.membership.rank if self.membership else None

    @property
    def has_recovering_framework(self) -> bool:
        """Whether it has loaded a framework that replaces failed ranks."""
        return self.membership is not None and self.membership.recovers

    @property
    def last_progress(self) -> float:
        """When it last made progress, or 0."""
        return self.progressed or 0.0

    @property
    def last_groups(self) -> tuple[Group, ...]:
        """Its groups as they were when it left or finished."""
        return (self.farewell and self.farewell.groups) or ()

    @property
    def status(self) -> int | None:
        """Its exit status, if it has ended and that is known: -N for signal N."""
        return self.ending.status if self.ending else None

    @property
    def own_status(self) -> int | None:
        """Its exit status, unless trainmedic ended it."""
        return None if self.ending and self.ending.by_trainmedic else self.status

    def is_fatal(self, error: Raised) -> bool:
        """Return whether it did not catch this error, or caught it only to exit."""
        return error.uncaught or self.exited_on(error)

    def exited_on(self, error: Raised) -> bool:
        """Return whether it asked for a failing exit status right after this error."""
        call = self.exit_call
        return call is not None and call.is_failure and 0 <= call.time - error.time < 1
