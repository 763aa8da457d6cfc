"""What the tree knows of a real process that it has met before that ran its program."""

import asyncio
import os
import subprocess
import threading
from types import SimpleNamespace

import pytest

from trainmedic.collect import identity
from trainmedic.collect.tree import ProcessTree
from trainmedic.evidence import Evidence
from trainmedic.process import procfs


@pytest.fixture
def shell():
    """After one line of input it becomes another `sh`, which has a rank."""
    script = "echo; read _; RANK=1 exec sh -c 'echo; read _'"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdout.readline()
        yield process


def become_rank(shell):
    shell.stdin.write(b"\n")
    shell.stdout.readline()


def test_the_hosts_processes_are_read_only_once_the_anchor_has_a_child(monkeypatch):
    listings, pids = [], procfs.pids
    monkeypatch.setattr(procfs, "pids", lambda: listings.append(True) or pids())

    async def scan(anchor):
        tree = ProcessTree(anchor.pid, Evidence())
        tree.scan(thorough=True)
        assert not (listings and os.path.exists(f"/proc/{anchor.pid}/task/{anchor.pid}/children"))
        anchor.stdin.write(b"\n")
        child = int(anchor.stdout.readline())
        tree.scan()
        assert list(tree.live) == [child]
        tree.close()

    script = "read _; sh -c 'echo $$; read _'; :"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as anchor:
        asyncio.run(scan(anchor))


def test_a_process_is_read_again_when_it_runs_a_program_of_the_same_name(shell):
    async def read_ranks():
        tree = ProcessTree(os.getpid(), Evidence())
        process = tree.admit(shell.pid)
        await tree.identify()
        before = process.environment.get("RANK")
        become_rank(shell)
        tree.admit(shell.pid)
        await tree.identify()
        tree.close()
        return before, process.environment.get("RANK")

    assert asyncio.run(read_ranks()) == (None, "1")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_read_that_another_caller_has_begun_is_not_taken_for_done(shell, monkeypatch, is_cancelled):
    has_begun, may_end, read = threading.Event(), threading.Event(), identity.read

    def held_read(pid):
        has_begun.set()
        may_end.wait()
        return read(pid)

    async def read_rank():
        tree = ProcessTree(os.getpid(), Evidence())
        process = tree.admit(shell.pid)
        first = asyncio.create_task(tree.identify())
        await asyncio.to_thread(has_begun.wait)
        if is_cancelled:
            first.cancel()
        asyncio.get_running_loop().call_soon(may_end.set)
        await tree.identify()
        tree.close()
        return process.environment.get("RANK")

    monkeypatch.setattr(identity, "read", held_read)
    become_rank(shell)

    assert asyncio.run(read_rank()) == "1"


def test_a_start_time_is_the_same_however_late_the_second_clock_is_read(monkeypatch):
    stat, delays = procfs.stat(os.getpid()), [0.000003, 0.000001, 0.000002, 0.04, 0.000001, 0.000004]
    clocks = SimpleNamespace(CLOCK_BOOTTIME=7, clock_gettime=lambda _: 500.0, monotonic=lambda: 500.0 + delays.pop(0))
    monkeypatch.setattr(procfs, "time", clocks)

    assert stat.started == stat.started
