"""Corrects snapshots in which operations that have ended still read as unfinished.

Torch learns of an operation's end late: up to a second with nccl2, and never once its watchdog has
seen a connection break. A proof does not depend on that. But the explanation would take a rank's
oldest unfinished operation for the one that it waits in.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from trainmedic.diagnose.hangs.rank_state import Operations
from trainmedic.evidence import Sample, Snapshot


def finish(snapshot: Snapshot, operations_by_pid: Mapping[int, Operations]) -> Snapshot:
    """Return a copy of the snapshot in which these operations are done."""
    samples = dict(snapshot.samples)
    copies: dict[tuple[int, int], Sample] = {}  # so that ranks which share a sample still do
    for pid, operations in operations_by_pid.items():
        key = id(samples[pid]), id(operations)
        if key not in copies:
            copies[key] = _finish_in(samples[pid], operations)
        samples[pid] = copies[key]
    return replace(snapshot, samples=samples)


def _finish_in(sample: Sample, ended: Operations) -> Sample:
    assert sample.collectives
    identities = {operation.identity for operation in ended}
    operations = tuple(
        replace(operation, done=operation.done or operation.identity in identities)
        for operation in sample.collectives.operations
    )
    return replace(sample, collectives=replace(sample.collectives, operations=operations))
