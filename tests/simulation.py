"""A cluster of any size, simulated: made-up ranks, in NCCL's shape, that go through the real exchange and diagnosis."""

import random

import msgspec
from scenes import TORCH, c10d, user

from trainmedic.cluster import node_reports
from trainmedic.cluster.folder_transport import FolderTransport
from trainmedic.cluster.node_reports import ClusterState
from trainmedic.cluster.placement import Placement
from trainmedic.cluster.transport import LeaderMessage, NodeId, NodeReport
from trainmedic.diagnose.finding import Case
from trainmedic.diagnose.hangs import stalls
from trainmedic.evidence import (
    Collectives,
    Counters,
    Ending,
    Evidence,
    Frame,
    Group,
    Membership,
    Operation,
    Process,
    Raised,
    Sample,
    Snapshot,
    Thread,
    packing,
)
from trainmedic.evidence.decisions import Leftovers, ProgressStatus
from trainmedic.evidence.environment import Environment, Gpu
from trainmedic.logs import catalogue
from trainmedic.probe.operations import HISTORY
from trainmedic.report import verdicts
from trainmedic.report.verdicts import make_report

PER_NODE, WORKERS, ISSUED = 8, 2, 5000
FAULTS = {"mismatch": "collective-mismatch", "stuck": "rank-stuck", "exception": "python-exception"}
# hybrid: a group for each node, and one across nodes for each local rank.
# 3d: that one is cut into pipelines of STAGES nodes, and a group for each stage. No two ranks have the same groups.
# 3d-messages: the same, where the stages of a pipeline send to each other.
# 3d-queued: the same as 3d, where each rank has run ahead and has a collective open in each of its groups.
LAYOUTS, STAGES = ("data-parallel", "hybrid", "3d", "3d-messages", "3d-queued"), 8
COUNTERS = Counters(steps=1000, forwards=1001, backwards=1001, batches=1001)
MONITOR = (Frame("/venv/lib/python3.11/site-packages/tqdm/_monitor.py", 60, "run"),)
SITES = ((), c10d("all_reduce", 40), c10d("all_gather", 70))
LOST_PEER = "NCCL error: remote process exited or there was a network error"


def _with_messages(rank, pipeline, operations):
    """Return a pipeline's group and a rank's operations, with messages in place of that group's collectives."""
    neighbours = [peer for peer in pipeline.members if abs(peer - rank) == PER_NODE]
    channels = [(kind, peer) for kind in ("recv", "send") for peer in neighbours]

    def message(operation):
        kind, peer = channels[operation.number % len(channels)]
        return msgspec.structs.replace(operation, kind=kind, peer=peer)

    posted = {f"nccl {kind} {peer} 0": ISSUED for kind, peer in channels}
    group = Group(pipeline.name, pipeline.members, {"nccl": 0}, posted)
    return group, [message(operation) if operation.group == group.name else operation for operation in operations]


def _queued(groups, thread):
    """Return a collective in each group, each behind the rank's operation before it."""
    return [
        Operation(group.name, "nccl", "all_reduce", ISSUED, False, 1, size=2**20, thread=thread, after=(1,))
        for group in groups
    ]


class Cluster:
    def __init__(self, folder, nodes, fault, layout="data-parallel", seed=0):
        self.folder, self.nodes, self.fault, self.layout = folder, nodes, fault, layout
        self.placement = Placement("simulated", nodes, is_unique=True)
        self.size = nodes * PER_NODE
        self._draw = random.Random(seed)
        self.culprit = self._draw.randrange(self.size)

    def join(self, node):
        placement = Placement("simulated", self.nodes, node, is_unique=True)
        return FolderTransport(self.folder).join(placement, NodeId(f"node{node}", "token"), attempt=1)

    def answer(self, nodes=None):
        """Do what every supervisor does in a round, or only these. Node 0 must come first."""
        for node in nodes or range(self.nodes):
            channel = self.join(node)
            if node == 0:
                channel.elect(1, LeaderMessage(round=2))
            inbox = channel.poll()
            report = self.report(node, f"{inbox.term}-{inbox.message.round}")
            channel.publish("1", msgspec.json.encode(report))

    def report(self, node, round_name):
        uptime = self._draw.uniform(1e3, 1e7)  # no two monotonic clocks agree
        evidence = self._evidence(node, uptime)
        phase = "running" if evidence.exit_status is None else "over"
        times = uptime + 100, uptime + 100.1, 1e9 - uptime
        return NodeReport(
            1, round_name, phase, ProgressStatus(5.0), Leftovers(), *times, node_reports.condense(evidence)
        )

    def read_reports(self):
        channel, state = self.join(0), ClusterState(self.placement, wall_offset_s=1e9)
        state.add_nodes(channel.poll_nodes(set()))
        state.begin_round("1-2", 99.9)
        state.add_reports(channel.poll_reports(state.report_names()), 101.0)
        return state

    def judge(self):
        """Do what the leader does, from the files to the report."""
        state = self.read_reports()
        whole = state.merge(state.nodes)
        if whole.exit_status:
            return verdicts.judge(whole, catalogue.load()), whole
        case = Case(whole, catalogue.load())
        return make_report(case, stalls.explain(case, whole.stall).finding), whole

    def _evidence(self, node, uptime):
        root = self._draw.randrange(1000, 4_000_000)
        evidence = Evidence(host=f"node{node}", command=("torchrun", "train.py"), started=uptime, root=root)
        evidence.processes[root] = Process(root, root - 1, uptime, evidence.command, python="3.11", torch="2.13")
        evidence.stall = [Snapshot(uptime + 98 + number, {}, 5.0, f"1-{number}") for number in (1, 2)]
        evidence.is_stalled = True
        gpus = [
            Gpu(index, "H100", f"GPU-{node}-{index}", "sm_90", 2**36, 2**35, 100, 120, 700, 0) for index in range(8)
        ]
        evidence.environment = Environment(
            "550.54.15", "12.4", gpus, paths=[f"/venv/lib{number}.so" for number in range(300)]
        )
        for local in range(PER_NODE):
            rank, pid = node * PER_NODE + local, root + 1 + local * (WORKERS + 1)
            variables = {"RANK": str(rank), "LOCAL_RANK": str(local), "WORLD_SIZE": str(self.size)}
            process = Process(pid, root, uptime + 1, ("python", "train.py"), "/job", variables, "3.11", "2.13")
            process.membership = Membership("joined", "29500", rank, self.size, uptime + 5, user(12))
            process.counters, process.progressed = COUNTERS, uptime + 94
            evidence.processes[pid] = process
            for worker in range(pid + 1, pid + 1 + WORKERS):
                evidence.processes[worker] = Process(worker, pid, uptime + 9, environment=variables, data_worker=True)
            if self.fault == "exception":
                self._fail(process, uptime)
                evidence.stall, evidence.is_stalled, evidence.exit_status = [], False, 1
            ident = self._draw.getrandbits(46)
            for snapshot in evidence.stall:
                snapshot.samples[pid] = self._sample(rank, pid, ident)
        return evidence

    def _fail(self, process, uptime):
        if process.membership.rank == self.culprit:
            error = Raised("ValueError", "bad sample", user(27), uptime + 95, COUNTERS, uncaught=True)
        else:
            message = f"[Rank {process.membership.rank}] {LOST_PEER}, pid {process.pid}"
            error = Raised("DistBackendError", message, SITES[1], uptime + 96, COUNTERS, uncaught=True)
        process.raised, process.ending = [error], Ending(error.time + 0.5, 1)

    def _spans(self, rank):
        """By the name of each of a rank's groups, the start, stop and step of its members."""
        node, local = divmod(rank, PER_NODE)
        spans = {"0": (0, self.size, 1)}
        if self.layout != "data-parallel":
            spans[f"n{node}"] = node * PER_NODE, (node + 1) * PER_NODE, 1
        if self.layout == "hybrid":
            spans[f"l{local}"] = local, self.size + local, PER_NODE
        if self.layout.startswith("3d"):
            width = STAGES * PER_NODE
            first = rank - rank % width + local
            spans[f"p{first}"] = first, first + width, PER_NODE
            spans[f"d{rank % width}"] = rank % width, self.size + rank % width, width
        return spans

    def _sample(self, rank, pid, ident):
        is_culprit = rank == self.culprit
        last = ISSUED - (is_culprit and self.fault == "stuck")
        groups = [
            Group(name, packing.from_spans((span,)), {"nccl": last if name == "0" else ISSUED}, {})
            for name, span in self._spans(rank).items()
        ]
        operations = [
            Operation(group.name, "nccl", "all_reduce", number, True, number % 2, size=2**20, thread=ident + number % 2)
            for number in range(ISSUED - HISTORY // len(groups), ISSUED)
            for group in groups
        ]
        if self.layout == "3d-messages":
            groups[2], operations = _with_messages(rank, groups[2], operations)
        main = Thread(
            user(31), True, "MainThread", ident + 1, pid, "item", state="R", switches=self._draw.getrandbits(20)
        )
        if not is_culprit:
            operations.append(Operation("0", "nccl", "all_reduce", ISSUED, False, 0, size=2**20, thread=ident))
        elif self.fault == "mismatch":
            operations.append(Operation("0", "nccl", "all_gather", ISSUED, False, 2, thread=ident + 1))
            main.stack = (Frame(f"{TORCH}/cuda/__init__.py", 1, "synchronize"), *user(71))
        else:
            main.stack, main.calling, main.state, main.wchan = user(27), None, "S", "hrtimer_nanosleep"
        if self.layout == "3d-queued" and not is_culprit:
            operations += _queued(groups[1:], ident + 1)
        elif self.layout == "3d-queued":
            groups[1:] = [msgspec.structs.replace(group, issued={"nccl": ISSUED - 1}) for group in groups[1:]]
        monitor = Thread(
            MONITOR, False, "Thread-1", ident + 2, pid + 50, state="S", switches=self._draw.getrandbits(20)
        )
        recorded = Collectives(tuple(groups), tuple(operations), SITES)
        return Sample(main.state, ident % 2**30, threads=(main, monitor), counters=COUNTERS, collectives=recorded)
