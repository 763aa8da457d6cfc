"""Typed records of what was observed and what was concluded.

Start at `job.Evidence`, which holds all that is known of one attempt, and at `verdict.Report`.
`causes` and `collectives` are the tables that every front end shares.

Times are seconds on the host's monotonic clock. The names of the fields are stored in run folders:
rename one only with `field(name="old")`.
"""

from trainmedic.evidence.code import (
    Counters,
    Frame,
    NativeFrame,
    NativeThread,
    Raised,
    Skip,
    Stack,
    Thread,
)
from trainmedic.evidence.job import (
    Dismissal,
    Evidence,
    Incident,
    Interruption,
    Node,
    PartialStop,
    Printed,
    Stop,
)
from trainmedic.evidence.processes import (
    Crash,
    Ending,
    ExitCall,
    Farewell,
    Membership,
    MemoryFacts,
    Process,
)
from trainmedic.evidence.snapshots import Collectives, Group, Operation, Sample, Snapshot, Unread
from trainmedic.evidence.verdict import (
    Cause,
    Certainty,
    Culprit,
    Detail,
    Location,
    Native,
    Quote,
    Report,
    Signature,
    Trace,
)

__all__ = [
    "Cause",
    "Certainty",
    "Collectives",
    "Counters",
    "Crash",
    "Culprit",
    "Detail",
    "Dismissal",
    "Ending",
    "Evidence",
    "ExitCall",
    "Farewell",
    "Frame",
    "Group",
    "Incident",
    "Interruption",
    "Location",
    "Membership",
    "MemoryFacts",
    "Native",
    "NativeFrame",
    "NativeThread",
    "Node",
    "Operation",
    "PartialStop",
    "Printed",
    "Process",
    "Quote",
    "Raised",
    "Report",
    "Sample",
    "Signature",
    "Skip",
    "Snapshot",
    "Stack",
    "Stop",
    "Thread",
    "Trace",
    "Unread",
]
