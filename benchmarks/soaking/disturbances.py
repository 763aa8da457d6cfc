"""What is done to a healthy job from outside. Each checks that it took effect, and raises Mishap otherwise."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import harness

from .stage import Mishap, read_threads, state

DUTY_CYCLE_S, DUTY = 0.9, 0.03
BUSY_LOOPS = 2
BUSY_LOOP = "while kill -0 $PPID; do :; done"  # it must not outlive a soak that is killed


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _stop(stage, pids, seconds):
    _signal(pids, signal.SIGSTOP)
    try:
        # A parent in vfork cannot stop before its stopped child has gone on.
        stage.wait_for(lambda: {state(pid) for pid in pids} - set("DZX") == {"T"}, "the stop")
        time.sleep(seconds)
    finally:
        _signal(pids, signal.SIGCONT)


def stop_job(stage, plan):
    _stop(stage, stage.job(), plan.seconds)


def stop_all(stage, plan):
    _stop(stage, stage.everything(), plan.seconds)


def stop_node(stage, plan):
    _stop(stage, stage.node(plan.rank), plan.seconds)


def stop_supervisor(stage, plan):
    _stop(stage, [stage.supervisor(plan.rank)], plan.seconds)


def stop_rank(stage, plan):
    _stop(stage, [stage.rank(plan.rank)], plan.seconds)


def ctrl_z(stage, plan):
    stage.type("\x1a")
    stage.wait_for(lambda: state(stage.supervisor(0)) == "T", "the suspension")
    time.sleep(plan.seconds)
    stage.type("\n")
    stage.wait_for(lambda: state(stage.supervisor(0)) != "T", "fg")


def duty_cycle(stage, plan):
    """As cpulimit does it. The job gets 3% of the time, and its supervisor all of it."""
    end = time.monotonic() + plan.seconds
    while time.monotonic() < end:
        _stop(stage, stage.job(), DUTY_CYCLE_S * (1 - DUTY))
        time.sleep(DUTY_CYCLE_S * DUTY)


def busy_loops(stage, plan):
    """The job and its supervisors, at nice 19, share one core with loops that are not."""
    cores, pids = os.sched_getaffinity(0), stage.everything()
    core = {sorted(cores)[plan.round % len(cores)]}
    loops = [subprocess.Popen(["sh", "-c", BUSY_LOOP]) for _ in range(BUSY_LOOPS)]
    try:
        for loop in loops:
            os.sched_setaffinity(loop.pid, core)
        before_s = _waited_for_cpu_s(pids)
        _schedule(pids, core, nice=19)
        time.sleep(plan.seconds)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
        _schedule(stage.everything(), cores, nice=0)
    # The kernel counts a wait when it ends.
    stage.wait_for(lambda: _waited_for_cpu_s(pids) - before_s > plan.seconds / 2, "the starvation")


def _schedule(pids, cores, nice):
    """Only root can take a nice value back. With autogroups, it counts between sessions only if it is the session's."""
    for pid in pids:
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/autogroup").write_text(str(nice))
        for thread in read_threads(pid, "stat"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cores)
                os.setpriority(os.PRIO_PROCESS, thread, nice)


def _waited_for_cpu_s(pids):
    return sum(int(line.split()[1]) for pid in pids for line in read_threads(pid, "schedstat").values()) / 1e9


def pdb(stage, plan):
    stage.wait_for(lambda: stage.has_printed("(Pdb)"), "the prompt")
    time.sleep(plan.seconds / 2)
    stage.type("where\np 'pdb'.upper(), 6 * 7\n")
    stage.wait_for(lambda: stage.has_printed("('PDB', 42)"), "the debugger's answer")
    time.sleep(plan.seconds / 2)
    stage.type("continue\n")


def gdb(stage, plan):
    """It reads no symbols, which for torch would take a minute."""
    pid, settings = stage.rank(plan.rank), ("auto-solib-add off", "auto-load off", "debuginfod enabled off")
    command = ["gdb", "-nx", "-q", "--readnever", *(f"-iex=set {setting}" for setting in settings), "-p", str(pid)]
    with (
        open(stage.lab.folder / "gdb.txt", "wb") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log),  # it detaches at the end of input
    ):
        stage.wait_for(lambda: state(pid) == "t", "gdb's stop")
        time.sleep(plan.seconds)


def py_spy(stage, plan):
    end, dumps = time.monotonic() + plan.seconds, []
    while time.monotonic() < end:
        command = [harness.BIN / "py-spy", "dump", "--pid", str(stage.rank(plan.rank))]
        dumps.append(subprocess.run(command, capture_output=True).stdout)
        time.sleep(0.3)
    if not any(b"soak_job.py" in dump for dump in dumps):
        raise Mishap("py-spy read no stack")


DISTURBANCES = {
    "stop job": stop_job,
    "stop job and supervisor": stop_all,
    "stop node": stop_node,
    "stop supervisor": stop_supervisor,
    "stop rank": stop_rank,
    "ctrl-z": ctrl_z,
    "duty cycle": duty_cycle,
    "busy loops": busy_loops,
    "pdb": pdb,
    "dist.breakpoint": pdb,
    "gdb": gdb,
    "py-spy": py_spy,
}
