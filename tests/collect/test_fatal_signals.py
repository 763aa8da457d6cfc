"""A process dies of its first fatal signal, whatever its other threads do while the crash is held."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import pythons
from harness import TRAINMEDIC, marked_lines
from no_ptrace import compile_denier
from nodes import with_set_up
from test_crashes import compile_cpp

from trainmedic.collect import stacks

NATIVE = """
    #include <csignal>
    #include <cstdlib>
    #include <thread>
    #include <unistd.h>
    static void fail(int number) { number == SIGABRT ? abort() : (void)raise(number); }
    static bool is_caught(int number) { struct sigaction now; sigaction(number, nullptr, &now); return now.sa_handler; }
    // It returns once faulthandler has met the signal.
    extern "C" void crash_in_thread(int number) {
        std::thread(fail, number).detach();
        while (is_caught(number)) usleep(100);
        usleep(20000);
    }
"""
HEAD = """\
import ctypes, faulthandler, os, sys, threading, time
crash = ctypes.CDLL({library!r}).crash_in_thread
def dive(depth):
    return dive(depth - 1) if depth else 0
def churn():
    while True:
        dive(900)
"""
CHURNS = """\
for _ in range(2):
    threading.Thread(target=churn, daemon=True).start()
crash({number}); churn()  # <- fault
"""
# The readers share the CPU with those threads, and on a busy host they would be given up on.
PATIENT_READERS = "from trainmedic.collect import stacks; stacks.NATIVE_DEADLINE_S = stacks.PYTHON_DEADLINE_S = 120"


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    library = compile_cpp(NATIVE, tmp_path_factory.mktemp("native") / "libwatchdog.so", "-shared", "-fPIC")
    return HEAD.format(library=str(library))


def crash_of(run):
    (crash,) = [process["crash"] for process in run.evidence["processes"].values() if "crash" in process]
    return crash


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGBUS])
def test_threads_that_run_on_do_not_change_the_signal(lab, head, number):
    command = lab.python(head + "faulthandler.enable()\n" + CHURNS.format(number=int(number)))

    run = lab.run(command, prefix=with_set_up(PATIENT_READERS))

    assert (run.status, run.report["cause"]) == (128 + number, "native-crash")
    assert (run.report["native"]["signal"], run.report["native"]["library"]) == (number.name, "libwatchdog.so")
    (main,) = [thread for thread in crash_of(run)["threads"] if thread.get("main")]
    assert main["stack"][-1][1] == marked_lines(command[1])[0][1]
    assert (run.stderr.count("Fatal Python error"), run.stderr.count("\nThread 0x")) == (1, 3)


def test_the_signal_stays_where_ptrace_is_denied(lab, head):
    deny = compile_denier(lab.folder)

    run = lab.run(lab.python(head + CHURNS.format(number=6)), prefix=(deny, TRAINMEDIC))

    assert (run.status, run.report["native"]["signal"]) == (134, "SIGABRT")


@pytest.mark.parametrize("then", ["pass", "os._exit(0)", "ctypes.string_at(0)"])
def test_the_main_thread_cannot_end_the_process_first(lab, head, then):
    run = lab.run(lab.python(f"{head}crash(6)\n{then}"))

    assert (run.status, run.report["cause"]) == (134, "native-crash")
    assert (run.report["native"]["signal"], run.report["native"]["library"]) == ("SIGABRT", "libwatchdog.so")


@pytest.mark.parametrize("version", [None, *pythons.VERSIONS])
def test_a_crash_while_python_shuts_down_is_not_lost(lab, head, version):
    python = pythons.find(version) if version else sys.executable
    if python is None:
        pytest.skip(f"no Python {version}")
    source = "class Pool:\n    def __del__(self, crash=crash):\n        crash(6)\npool = Pool()"

    run = lab.run(lab.python(head + source, python))

    assert (run.status, run.report["native"]["signal"]) == (134, "SIGABRT")


def test_a_python_thread_that_crashes_is_told_from_the_others(lab):
    command = lab.python("""
        import faulthandler, os, threading
        def work():
            os.abort()  # <- fault
        faulthandler.enable()
        thread = threading.Thread(target=work); thread.start(); thread.join()
    """)

    run = lab.run(command)

    run.assert_verdict("native-crash", script=command[1])
    assert [thread.get("main", False) for thread in crash_of(run)["threads"]] == [False, True]
    assert (run.stderr.count("\nCurrent thread 0x"), run.stderr.count("\nThread 0x")) == (1, 1)


def test_ranks_that_abort_together_do_not_die_of_their_launchers_sigterm(lab, head):
    rank = lab.write("rank.py", f"{head}print(flush=True)\nsys.stdin.read()\ncrash(6)\ntime.sleep(600)")
    launcher = lab.python(f"""
        import os, subprocess, sys, time
        ranks = [subprocess.Popen([sys.executable, "{rank}"], stdin=-1, stdout=-1) for _ in range(3)]
        for rank in ranks:
            rank.stdout.readline()
        for rank in ranks:
            rank.stdin.close()
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        time.sleep(0.1)  # torchrun looks this often
        for rank in ranks:
            rank.terminate()
        print([rank.wait() for rank in ranks])
    """)

    assert lab.run(launcher).stdout == b"[-6, -6, -6]\n"


def test_an_error_that_follows_a_crash_is_kept_as_the_later_of_the_two(lab, head):
    run = lab.run(lab.python(f"{head}crash(6)\n1 / 0"))

    (process,) = run.evidence["processes"].values()
    (error,) = process["raised"]
    assert (run.status, run.report["cause"], error["name"]) == (134, "native-crash", "ZeroDivisionError")
    assert process["crash"]["time"] < error["time"]


PREFIXES_AS_TORCH_DOES = """\
import io
def hook(*args, old=sys.excepthook):
    stderr, sys.stderr = sys.stderr, io.StringIO()
    old(*args)
    text, sys.stderr = sys.stderr.getvalue(), stderr
    print("[rank0]:", text, file=stderr, flush=True)
sys.excepthook = hook
"""


@pytest.mark.parametrize(
    "fails",
    [
        pytest.param("1 / 0", id="main thread"),
        pytest.param(PREFIXES_AS_TORCH_DOES + "1 / 0", id="behind another hook"),
        pytest.param("threading.Thread(target=lambda: 1 / 0).start(); time.sleep(600)", id="other thread"),
        pytest.param("try: [][0]\nexcept IndexError: traceback.format_exc(); 1 / 0", id="second error"),
    ],
)
def test_an_uncaught_error_is_printed_while_a_crash_is_held(lab, head, fails):
    run = lab.run(lab.python(f"{head}import atexit, traceback\natexit.register(print, 'exits')\ncrash(6)\n{fails}"))

    assert (run.status, run.report["cause"], run.stdout) == (134, "native-crash", b"")
    assert "\nZeroDivisionError: division by zero\n" in run.stderr


def test_threads_that_never_rest_are_read_every_time_and_the_parent_sees_no_stop(lab, head, monkeypatch):
    monkeypatch.setattr(stacks, "PYTHON_DEADLINE_S", 120)
    source = head + CHURNS.replace("crash({number})", "print(flush=True)")
    with subprocess.Popen(lab.python(source), stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            counts = [len(asyncio.run(stacks.paused_python_stacks(job.pid))) for _ in range(20)]
            change = os.waitpid(job.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            status = Path(f"/proc/{job.pid}/status").read_text()
        finally:
            job.kill()

    assert (counts, change) == ([3] * 20, (0, 0))
    assert "TracerPid:\t0\n" in status


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons do not record a thread's id")
def test_a_rank_that_crashes_with_the_gil_is_not_held_for_its_probe(lab):
    command = lab.python("""
        import ctypes, threading, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        ctypes.string_at(8)  # <- fault
    """)
    wait_for_ever = (
        "from trainmedic.collect import crashes, snapshots; "
        "crashes.THREADS_DEADLINE_S = snapshots.ANSWER_DEADLINE_S = 3600"
    )

    run = lab.run(command, prefix=with_set_up(wait_for_ever))

    run.assert_verdict("native-crash", script=command[1])
    assert sorted(thread.get("main", False) for thread in crash_of(run)["threads"]) == [False, True]
