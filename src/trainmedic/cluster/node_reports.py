"""The nodes' reports: how a node makes one, and how the leader merges them.

A report is a node's evidence, cut down so that ranks which do the same look the same.
"""

import gc
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from trainmedic import debug
from trainmedic.cluster import settled_groups
from trainmedic.cluster.placement import Placement
from trainmedic.cluster.transport import NodeId, NodePhase, NodeReport
from trainmedic.collect import secrets
from trainmedic.diagnose import call_stacks, training_threads
from trainmedic.diagnose.failures import first_failure
from trainmedic.diagnose.failures.nodes import LOST_AFTER_S
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.rank_map import NEVER
from trainmedic.evidence import (
    Collectives,
    Evidence,
    Node,
    Process,
    Sample,
    Snapshot,
    Thread,
    merging,
    packing,
)
from trainmedic.evidence.decisions import Leftovers, ProgressStatus
from trainmedic.evidence.phases import UNKNOWN_PHASE
from trainmedic.logs import catalogue

OBJECTS_PER_NODE = 2000
GONE_ON_S = 3.0  # an elastic job that outlasts a failed node by this long has gone on without it

_decode_report = msgspec.json.Decoder(NodeReport).decode

# Finished operations show a rank's routine. In a large job its peers show it too, and the leader
# has to read them all, so the ranks share a budget.
HISTORY_OF_ALL_RANKS, LEAST_HISTORY = 2**16, 8
# Beyond this many ranks, a node with no failure of its own leaves out its output and libraries.
LARGE_JOB_RANKS = 256


@dataclass
class NodeState:
    """What the leader knows of one node."""

    host: str
    report: NodeReport | None = None  # the latest
    report_name: str = ""
    evidence: Evidence | None = None
    silent_s: float = 0.0
    was_heard: bool = False  # since the round began
    # Bounds on what must be added to its times to get the leader's. It heard of a round after the
    # leader began it, and sent its report before the leader read it.
    least_offset_s: float = -math.inf
    most_offset_s: float = math.inf

    @property
    def phase(self) -> NodePhase:
        return self.report.phase if self.report else "running"

    @property
    def status(self) -> ProgressStatus:
        return self.report.status if self.report else ProgressStatus()

    @property
    def is_over(self) -> bool:
        return self.phase == "over"

    @property
    def is_at_work(self) -> bool:
        """Whether it answers, and its part of the job still runs."""
        return self.phase == "running" and not self.silent_s

    @property
    def has_failed(self) -> bool:
        return self.is_over and self.evidence is not None and self.evidence.exit_status != 0

    def presumed_status(self) -> ProgressStatus:
        """Return its status. A silent node has stalled at most since it was last known to move."""
        if self.was_heard:
            return self.status
        stalled_s = (self.status.stalled_s or 0.0) + self.silent_s
        return replace(
            self.status, stalled_s=stalled_s, is_held=False, is_writing=False, phase=UNKNOWN_PHASE
        )


class ClusterState:
    """The nodes' latest reports. Times given to it and taken from it are on the leader's clock."""

    def __init__(self, placement: Placement, wall_offset_s: float) -> None:
        """`wall_offset_s` is the leader's wall clock less its monotonic one."""
        self.nodes: dict[int, NodeState] = {}
        self.round = ""  # "TERM-ROUND"
        self._placement = placement
        self._wall_offset_s = wall_offset_s
        self._round_began = 0.0
        self._samples: dict[bytes, Sample] = {}  # shared by the ranks that are alike in a round

    @property
    def absent_count(self) -> int:
        """The number of nodes that have not joined."""
        return self._placement.count - len(self.nodes)

    @property
    def unfinished(self) -> list[NodeState]:
        """The nodes whose part of the job is not over."""
        return [node for node in self.nodes.values() if not node.is_over]

    def report_names(self) -> set[str]:
        """Return the names of the reports that are known already."""
        return {node.report_name for node in self.nodes.values()}

    def add_nodes(self, node_ids: Mapping[int, NodeId]) -> None:
        for number, node_id in node_ids.items():
            self.nodes.setdefault(number, NodeState(node_id.host))
        # With thousands of nodes, Python's collector would take longer than the work.
        gc.set_threshold(max(gc.get_threshold()[0], OBJECTS_PER_NODE * len(self.nodes)))

    def begin_round(self, name: str, now: float) -> None:
        self.round = name
        self._round_began = now
        self._samples = {}
        for node in self.nodes.values():
            node.was_heard = False

    def add_reports(self, reports: Mapping[str, bytes], now: float) -> None:
        """Take in reports by name, leaving out those that are damaged."""
        for name, content in reports.items():
            with debug.ignoring(ValueError, IndexError, msgspec.DecodeError):
                self._add_report(name, _decode_report(content), now)

    def _add_report(self, name: str, report: NodeReport, now: float) -> None:
        evidence = packing.unpack(report.packed, self._samples)
        node = self.nodes.setdefault(int(name.partition(".")[0]), NodeState(evidence.host))
        if node.report and node.report.serial > report.serial:
            return
        node.report = report
        node.report_name = name
        node.evidence = evidence
        # A report that is left from an earlier leader's term is no sign of life.
        if node.is_over or _term(report.round) == _term(self.round):
            node.silent_s = 0.0
            node.was_heard = True
        if report.round == self.round:
            node.least_offset_s = max(node.least_offset_s, self._round_began - report.heard)
        node.most_offset_s = min(node.most_offset_s, now - report.sent)

    def has_answered(self, node: NodeState) -> bool:
        """Return whether the node's report is of the current round."""
        return node.report is not None and node.report.round == self.round

    def count_silence(self, elapsed_s: float) -> None:
        """Add a round's time to the silence of the nodes that should have been heard in it."""
        for node in self.unfinished:
            if not node.was_heard:
                node.silent_s += elapsed_s

    def current_nodes(self) -> dict[int, NodeState]:
        """Return the nodes, except for those that an elastic job has gone on without."""
        if not self._placement.is_elastic:
            return self.nodes
        live = {number: node for number, node in self.nodes.items() if node.silent_s < LOST_AFTER_S}
        ends = (self._end_time(node) for node in live.values() if not node.has_failed)
        last_end = max(ends, default=-math.inf)
        return {
            number: node
            for number, node in live.items()
            if not node.has_failed or self._end_time(node) > last_end - GONE_ON_S
        }

    def has_failure(self) -> bool:
        return any(node.has_failed for node in self.current_nodes().values())

    def merge(self, nodes: Mapping[int, NodeState]) -> Evidence:
        """Return the evidence of these nodes as that of one job."""
        parts = [
            merging.place(node.evidence, number, self._offset_s(node))
            for number, node in sorted(nodes.items())
            if node.evidence
        ]
        evidence = settled_groups.resolve_aliases(merging.merge(parts))
        for number, node in nodes.items():
            record = evidence.nodes.get(number) or Node(node.host)
            evidence.nodes[number] = replace(record, silent_s=node.silent_s)
        return evidence

    def final_evidence(self, is_cut_short: bool) -> Evidence:
        """Return the evidence to close on. `is_cut_short`: some nodes had not finished."""
        current = self.current_nodes()
        has_ended = any(node.is_over for node in current.values())
        if has_ended and not (is_cut_short or self.has_failure()):
            # The job has ended well, whatever a silent node reported last.
            evidence = replace(self.merge(current), exit_status=0, is_stalled=False)
        else:
            evidence = self.merge(self.nodes)
        evidence.absent_nodes = 0 if self._placement.is_elastic else self.absent_count
        return evidence

    def _end_time(self, node: NodeState) -> float:
        """Return when the node's last process ended, or infinity if it is not over."""
        if not (node.is_over and node.evidence):
            return math.inf
        processes = node.evidence.processes.values()
        ends = (process.ending.time for process in processes if process.ending)
        return max(ends, default=node.evidence.started) + self._offset_s(node)

    def _offset_s(self, node: NodeState) -> float:
        """Return the offset by the wall clocks, as far as cause and effect allow it."""
        assert node.report
        by_wall_clocks = node.report.wall_offset_s - self._wall_offset_s
        return min(max(by_wall_clocks, node.least_offset_s), node.most_offset_s)


def _term(round_name: str) -> str:
    return round_name.partition("-")[0]


def encode(
    evidence: Evidence,
    *,
    serial: int,
    round_name: str,
    heard: float,
    phase: NodePhase,
    status: ProgressStatus,
    leftovers: Leftovers,
) -> bytes:
    """Return a `NodeReport` that is sent now."""
    now = time.monotonic()
    wall_offset_s = time.time() - now
    report = NodeReport(
        serial, round_name, phase, status, leftovers, heard, now, wall_offset_s, condense(evidence)
    )
    return msgspec.json.encode(report)


def condense(evidence: Evidence) -> packing.Packed:
    """Return what the leader needs of a node's evidence, without secrets."""
    processes = {
        pid: process
        for pid, process in evidence.processes.items()
        if not _is_uneventful_worker(evidence, process)
    }
    sizes = (process.membership.size or 1 for process in processes.values() if process.membership)
    world_size = max(sizes, default=1)
    history = max(HISTORY_OF_ALL_RANKS // world_size, LEAST_HISTORY)
    normalizers = {pid: _SampleNormalizer(history) for pid in processes}

    def normalize(snapshot: Snapshot) -> Snapshot:
        samples = {
            pid: normalizers[pid].normalize(sample)
            for pid, sample in snapshot.samples.items()
            if pid in processes
        }
        return replace(snapshot, samples=samples)

    brief = packing.with_snapshots(replace(evidence, processes=processes), normalize)
    if world_size > LARGE_JOB_RANKS:
        brief = settled_groups.give_aliases(brief)
    if world_size > LARGE_JOB_RANKS and not _has_own_failure(evidence):
        gpus_only = evidence.environment and replace(
            evidence.environment, paths=[], mapped={}, at_start=None, of_mapped=None
        )
        brief = replace(brief, output="", printed=[], environment=gpus_only)
    return packing.pack(secrets.masked_evidence(brief))


def _may_have_failed(process: Process) -> bool:
    return bool(process.raised or process.crash or process.status)


def _has_own_failure(evidence: Evidence) -> bool:
    """Return whether a process of this node has failed, other than by losing a peer."""
    if not any(map(_may_have_failed, evidence.processes.values())):
        return False
    failures = first_failure.job_failures(Case(evidence, catalogue.load()), NEVER)
    return not all(failure.is_secondary for failure in failures)


def _is_uneventful_worker(evidence: Evidence, process: Process) -> bool:
    """Return whether this is a rank's data worker that the leader can do without.

    Workers outnumber ranks, and matter only when one has failed or its rank waits for it.
    """
    if not process.data_worker or _may_have_failed(process):
        return False
    rank = evidence.processes.get(process.parent)
    if not (rank and rank.membership) or rank.raised:
        return False
    samples = filter(
        None, (snapshot.samples.get(process.parent) for snapshot in evidence.snapshots)
    )
    stacks = map(training_threads.stack_of, samples)
    if any(not stack or call_stacks.is_waiting_for_batch(stack) for stack in stacks):
        return False
    return all(child.parent != process.pid for child in evidence.processes.values())


class _SampleNormalizer:
    """Replaces one process's thread ids and kernel counters by small numbers.

    The diagnosis only asks whether two of them are equal.
    """

    def __init__(self, history: int) -> None:
        self._history = history  # how many finished operations to keep
        self._labels: dict[object, dict[int, int]] = {}  # by kind of value

    def normalize(self, sample: Sample) -> Sample:
        return replace(
            sample,
            threads=tuple(map(self._normalize_thread, sample.threads)),
            collectives=sample.collectives and self._normalize_collectives(sample.collectives),
            io_bytes=self._label("io", sample.io_bytes),
            written_bytes=0,
            shared_bytes=0,
        )

    def _normalize_collectives(self, recorded: Collectives) -> Collectives:
        unfinished = (at for at, operation in enumerate(recorded.operations) if not operation.done)
        first_unfinished = next(unfinished, len(recorded.operations))
        new_sites: dict[int, int] = {}  # by the old index
        operations = tuple(
            replace(
                operation,
                thread=self._label("ident", operation.thread),
                waiter=self._label("ident", operation.waiter),
                site=new_sites.setdefault(operation.site, len(new_sites)),
            )
            for operation in recorded.operations[max(first_unfinished - self._history, 0) :]
        )
        sites = tuple(recorded.sites[site] for site in new_sites)
        return replace(recorded, operations=operations, sites=sites)

    def _normalize_thread(self, thread: Thread) -> Thread:
        switches = None  # they only matter for a thread that may be blocked
        if thread.switches and thread.state == "S" and not call_stacks.is_service(thread):
            switches = self._label(thread.ident, thread.switches)
        return replace(
            thread,
            ident=self._label("ident", thread.ident),
            tid=None,
            switches=switches,
            turns=thread.turns and self._label("turns", thread.turns),
        )

    def _label(self, kind: object, value: int) -> int:
        labels = self._labels.setdefault(kind, {0: 0})
        return labels.setdefault(value, len(labels))
