"""A probe says when Python shuts down, so that no snapshot waits for its answer."""

import asyncio
import contextlib
import os
import socket
from types import SimpleNamespace

import msgspec
from nodes import with_set_up

from trainmedic.collect import messages
from trainmedic.collect.probes import Probes
from trainmedic.evidence import Counters, Process

WAIT_FOR_EVER = "from trainmedic.collect import snapshots; snapshots.ANSWER_DEADLINE_S = 3600"


def test_a_rank_that_is_stuck_in_its_exit_does_not_hold_up_the_snapshots(lab):
    command = lab.python("""
        import subprocess, sys, time, torch, torch.distributed as dist
        rank = len(sys.argv) - 1
        if rank == 0:
            subprocess.Popen([sys.executable, __file__, "peer"])
        dist.init_process_group("gloo", store=dist.FileStore("store"), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1))
        class Stuck:
            group = dist.group.WORLD
            def __del__(self, sleep=time.sleep):
                sleep(3600)
        if rank == 0:
            dist.barrier()
        stuck = Stuck()
    """)

    run = lab.run(command, "--stall-timeout", "5", prefix=with_set_up(WAIT_FOR_EVER))

    run.assert_verdict("rank-exited-early", {1})
    assert not any("did not answer" in gap for gap in run.report["not_collected"])


def test_an_answer_that_comes_after_the_shutdown_does_not_make_the_probe_listen_again():
    async def is_listening_after(*sent):
        tree = SimpleNamespace(admit=lambda pid: Process(pid, 1, 0.0))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
            listener.bind("")
            listener.listen()
            probes = Probes(listener, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), tree)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe, contextlib.closing(probes):
                probe.connect(listener.getsockname())
                for message in sent:
                    probe.send(messages.WHOLE + msgspec.json.encode(message))
                probes.drain()
                return probes.is_listening(os.getpid())

    listening = messages.Listening(time=1.0)
    answer = messages.Answer(time=1.0, number=1, counters=Counters(), handles_ctrl_c=False)

    assert asyncio.run(is_listening_after(listening, answer))
    assert not asyncio.run(is_listening_after(listening, messages.ShuttingDown(time=1.0), answer))
