"""The messages of a probe. They have the evidence's field names, and decode straight into it."""

from msgspec import Struct

from trainmedic.evidence import (
    Collectives,
    Counters,
    ExitCall,
    Group,
    Membership,
    NativeThread,
    Raised,
    Skip,
    Stack,
    Thread,
)
from trainmedic.evidence.anomalies import Nonfinite
from trainmedic.evidence.phases import Mark, TrainingLoop
from trainmedic.evidence.readings import GroupIdentity, SampledCall, SampledSite, WeightSample
from trainmedic.evidence.trail import Calls, Feed, LeanPass

PROTOCOL = 1
# The first byte of a packet says how much of a message it holds.
WHOLE, PART, LAST_PART = b"!", b"+", b"."


class Message(Struct, tag_field="type", kw_only=True):
    """The base of all messages. The tags are the probe's names for them."""

    time: float


class Hello(Message, tag="hello"):
    """The first message on each link."""

    protocol: int
    python: str
    parent: int
    environment: dict[str, str]


class PossibleSecrets(Message, tag="handed"):
    """Arguments and variables that may be secret. It precedes any message that could quote them."""

    arguments: list[str]
    variables: dict[str, str]


class Torch(Message, tag="torch"):
    """The process has imported torch."""

    version: str


class Listening(Message, tag="listening"):
    """From now on the probe answers questions."""


class ShuttingDown(Message, tag="shutting-down"):
    """Python is shutting down, so the probe answers no more questions."""


class UsesRay(Message, tag="ray"):
    """The process connects to a Ray cluster."""


class Worker(Message, tag="worker"):
    """The process is a DataLoader's worker."""


class OtherFramework(Message, tag="otherframework"):
    """The process has imported JAX or TensorFlow."""


class Progress(Message, tag="progress"):
    """A routine report of the counters."""

    counters: Counters
    handles_ctrl_c: bool
    marks: tuple[Mark, ...] = ()


class Loop(Message, tag="loop"):
    """The process has made a step in this loop, and not in the one that it last named."""

    loop: TrainingLoop


class MembershipChange(Message, tag="membership"):
    """The process is joining, has joined or has left the default process group."""

    membership: Membership


class Skipped(Message, tag="skipped"):
    """A forward pass had no backward pass."""

    skip: Skip


class NonfiniteMessage(Message, tag="nonfinite"):
    """The process's numbers have stayed bad or, with None, are good again."""

    nonfinite: Nonfinite | None


class Reading(Message):
    """The base of the samples by which ranks are compared while they train."""


class NewSite(Reading, tag="site"):
    """The site that later calls mean by this number."""

    number: int
    site: SampledSite


class SampledCalls(Reading, tag="calls"):
    """Some of a group's latest collectives."""

    group: GroupIdentity
    calls: list[SampledCall]


class SampledWeights(Reading, tag="weights"):
    """Checksums of a DDP model's weights."""

    group: GroupIdentity
    sample: WeightSample


class Importing(Message, tag="importing"):
    """The main thread has imported more modules."""


class CheckpointMessage(Message):
    """The base of the messages on a checkpoint."""

    path: str


class Saving(CheckpointMessage, tag="saving"):
    """A save is about to begin, or an exception has ended it."""

    was_interrupted: bool


class LoadFailed(CheckpointMessage, tag="loadfailed"):
    """The load of a file has raised this error."""

    error: str


class Resumed(CheckpointMessage, tag="resumed"):
    """A checkpoint was loaded before the first step, or more is known of it."""

    step: int | None
    is_confirmed: bool
    age_s: float | None


class ErrorMessage(Message, tag="raised"):
    """An exception was raised."""

    error: Raised
    uncaught: bool


class Exiting(Message, tag="exiting"):
    """The process has asked to exit."""

    call: ExitCall


class FarewellMessage(Message, tag="farewell"):
    """What the rank had issued when it left its group or finished."""

    counters: Counters
    groups: tuple[Group, ...] | None = None
    open_forward: Skip | None = None
    feeds: tuple[Feed, ...] = ()
    calls: Calls | None = None
    lean_passes: tuple[LeanPass, ...] = ()


class Libraries(Message, tag="libraries"):
    """Some of the libraries that the process had loaded when it ended."""

    paths: list[str]


class Reaped(Message, tag="reaped"):
    """The process has fetched the wait status of a child."""

    pid: int
    status: int


class Echo(Message, tag="echo"):
    """The job wants faulthandler's dump on this descriptor of its own."""

    fd: int | None


class Answer(Message, tag="answer", kw_only=True):
    """The reply to the question with this number. Which fields are set depends on the question."""

    number: int
    counters: Counters
    handles_ctrl_c: bool
    marks: tuple[Mark, ...] = ()
    is_without_gradients: bool | None = None
    status: str = ""  # changes whenever a collective of the training is issued or finishes
    # The same for the groups of side threads, while those may be doing the job's work.
    side_status: str = ""
    stack: Stack = ()  # of the main thread
    followed: Thread | None = None  # with its stack and id, if the training runs in another thread
    has_returned: bool = False
    stepped: tuple[int, float] | None = None  # how often, and when last
    in_flight: dict[str, bool] = {}  # by backend
    threads: tuple[Thread, ...] = ()
    native_threads: tuple[NativeThread, ...] = ()
    sent_bytes: int = 0
    own_read_bytes: int = 0  # by the probe itself, so far
    open_forward: Skip | None = None
    strict_forward: Stack = ()
    lean_passes: tuple[LeanPass, ...] = ()
    feeds: tuple[Feed, ...] = ()
    calls: Calls | None = None
    collectives: Collectives | None = None
    problem: str | None = None


AnyMessage = (
    Hello
    | PossibleSecrets
    | Torch
    | Listening
    | ShuttingDown
    | UsesRay
    | Worker
    | OtherFramework
    | Progress
    | Loop
    | MembershipChange
    | Skipped
    | NonfiniteMessage
    | NewSite
    | SampledCalls
    | SampledWeights
    | Importing
    | Saving
    | LoadFailed
    | Resumed
    | ErrorMessage
    | Exiting
    | FarewellMessage
    | Libraries
    | Reaped
    | Echo
    | Answer
)
