#!/usr/bin/env python3
"""A SIMULATION: times the rounds of made-up supervisors at a real hub, over TLS on loopback.

hub.py [NODES]    with 8 ranks each; default 2048

Each node has its own connection. It polls at a supervisor's pace and answers a round with a report
that was made beforehand. A round lasts from the leader's call until it has read and decoded all reports.
"""

import itertools
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import msgspec
from harness import free_port
from simulation import Cluster

from trainmedic.cluster import connection, leader
from trainmedic.cluster.meeting import Meeting
from trainmedic.cluster.node_reports import ClusterState
from trainmedic.cluster.tcp.hubs import Hubs
from trainmedic.cluster.tcp.transport import TcpTransport
from trainmedic.cluster.transport import LeaderMessage, NodeId
from trainmedic.process import procfs

ROUNDS, PROCESSES = 5, 2


def join(cluster, hubs, node):
    transport = TcpTransport(hubs, cluster.folder / str(node))
    return transport.join(cluster.placement._replace(index=node), NodeId(f"node{node}", "token"), attempt=1)


def run_nodes(cluster, meeting, nodes, ready):
    """Poll for each node in turn, spread evenly over the time between two polls."""
    hubs = Hubs(meeting, linger_s=None)
    reports = {join(cluster, hubs, node): cluster.report(node, "") for node in nodes}
    gap_s = max(connection.BUSY_POLL_S, cluster.nodes / connection.BUSY_POLLS_PER_S) / len(nodes)
    ready.wait()
    began = time.monotonic()
    for turn, channel in enumerate(itertools.cycle(reports)):
        time.sleep(max(began + turn * gap_s - time.monotonic(), 0))
        message = channel.poll().message
        if message and (name := f"1-{message.round}") != reports[channel].round:
            reports[channel] = msgspec.structs.replace(reports[channel], serial=message.round, round=name)
            channel.publish(str(message.round), msgspec.json.encode(reports[channel]))


def hold_round(channel, state, number):
    began = time.monotonic()
    state.begin_round(f"1-{number}", began)
    channel.announce(1, LeaderMessage(round=number))
    while True:
        state.add_reports(channel.poll_reports(state.report_names()), time.monotonic())
        if all(map(state.has_answered, state.nodes.values())):
            return time.monotonic() - began
        time.sleep(leader.LONGEST_READ_GAP_S)


def cpu_s(pid):
    return int(procfs.read(f"/proc/{pid}/schedstat").split()[0]) / 1e9


def main(folder):
    count = int(sys.argv[1]) if sys.argv[1:] else 2048
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cluster = Cluster(folder, count, "mismatch")
    meeting = Meeting("127.0.0.1", free_port(), "simulated", random.randbytes(16))
    hubs = Hubs(meeting, linger_s=0.0)
    channel = join(cluster, hubs, 0)
    ready = multiprocessing.Barrier(PROCESSES + 1)
    for first in range(PROCESSES):
        arguments = cluster, meeting, range(first, count, PROCESSES), ready
        multiprocessing.Process(target=run_nodes, args=arguments, daemon=True).start()
    ready.wait()

    state = ClusterState(cluster.placement, wall_offset_s=1e9)
    state.add_nodes(channel.poll_nodes(set()))
    channel.elect(1, LeaderMessage(round=1))
    hold_round(channel, state, 1)  # in which some nodes copy the journal
    hub = hubs._process.pid
    hub_began_s, leader_began_s = cpu_s(hub), time.process_time()
    rounds = [hold_round(channel, state, number) for number in range(2, ROUNDS + 2)]
    print(f"SIMULATION. {len(state.nodes)} nodes")
    print(f"a round: median {statistics.median(rounds):.2f} s, longest {max(rounds):.2f} s")
    print(f"its CPU time: the hub {(cpu_s(hub) - hub_began_s) / ROUNDS:.2f} s", end=", ")
    print(f"the leader {(time.process_time() - leader_began_s) / ROUNDS:.2f} s")
    print(f"the hub's memory: {procfs.stat(hub).resident_bytes / 2**20:.0f} MB")
    for process in multiprocessing.active_children():
        process.kill()
    hubs.dismiss()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
