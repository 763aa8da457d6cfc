"""The job outlives a supervisor that crashes, and can save its work when trainmedic is killed."""

import json
import os
import signal
import subprocess

import pytest
from harness import wait_for
from nodes import with_set_up

AWAIT_GO = "touch ready; until [ -e go ]; do sleep 0.05; done"
LAUNCHER = """
    import multiprocessing, os, pathlib, signal, subprocess, sys, time
    def save(*_):
        time.sleep(1.5)
        print("saved with", len(multiprocessing.active_children()), "worker", flush=True)
        os._exit(0)
    if "RANK" not in os.environ:
        subprocess.run([sys.executable, __file__], env={**os.environ, "RANK": "0"}, start_new_session=True)
    else:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
        signal.signal(signal.SIGTERM, save)
        pathlib.Path("ready").touch()
        time.sleep(600)
"""


def crash_supervisor(run, number=signal.SIGSEGV):
    run.lab.wait_for_files("ready")
    os.kill(run.supervisor, number)
    run.wait_for_stderr("leaves the job unwatched")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGSEGV, 0), (signal.SIGABRT, 7), (signal.SIGKILL, 0)])
def test_the_job_keeps_its_output_and_status_when_the_supervisor_dies(lab, number, status):
    run = lab.start(["sh", "-c", f"{AWAIT_GO}; seq 50000; echo more >&2; exit {status}"], stdout=subprocess.PIPE)
    crash_supervisor(run, number)

    (lab.folder / "go").touch()

    assert run.process.communicate()[0].split() == [b"%d" % line for line in range(1, 50001)]
    assert (run.status, run.report["job_exit_status"], run.job_stderr) == (status, status, b"more\n")
    lab.wait_until_empty()


@pytest.mark.drills
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_still_arrives_once(lab, send):
    script = f"trap 'echo warned' USR1; trap 'exit 5' TERM; {AWAIT_GO}"
    run = lab.start(["sh", "-c", script])
    crash_supervisor(run)

    send(run.process.pid, signal.SIGUSR1)
    wait_for(lambda: run.stdout)
    run.process.terminate()

    assert (run.finish().status, run.stdout) == (5, b"warned\n")


@pytest.mark.drills
def test_ranks_are_still_cleaned_up_and_an_upload_is_still_spared(lab):
    script = f"{AWAIT_GO}; RANK=1 setsid sleep 600 & setsid sleep 601 & echo $! >upload; exit 3"
    run = lab.start(["sh", "-c", script])
    crash_supervisor(run)

    (lab.folder / "go").touch()

    assert run.finish().status == 3
    wait_for(lambda: lab.survivors() == {int((lab.folder / "upload").read_text())})


@pytest.mark.drills
def test_a_crash_in_the_middle_of_a_stop_leaves_nothing_paused(lab):
    sabotage = "import os; from trainmedic.supervise import stopping"
    sabotage += "; stopping.SupervisedProcesses.watch_saving = lambda *_: os.abort()"

    run = lab.run(["sh", "-c", "RANK=0 sleep 600; :"], "--stall-timeout", "1", prefix=with_set_up(sabotage))

    assert run.status == 124
    lab.wait_until_empty()


@pytest.mark.parametrize("has_claimed", [False, True])
def test_a_supervisor_that_dies_as_it_loads_leaves_a_clean_up_and_a_report(lab, has_claimed):
    sabotage = "import os, sys; from trainmedic.supervise import supervision; supervision.Job = lambda *_: os.abort()"
    if not has_claimed:
        sabotage = "import sys; sys.modules['trainmedic.supervise.supervision'] = None"

    run = lab.run(["sh", "-c", "RANK=1 sleep 600 & exit 3"], prefix=with_set_up(sabotage))

    lab.wait_until_empty()
    assert (run.status, run.report["job_exit_status"]) == (3, 3)
    events = (run.folder / "events.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in events] == ["start", "verdict", "end"]


@pytest.mark.drills
def test_a_crash_before_the_job_starts_is_no_success(lab):
    sabotage = "from trainmedic.supervise import launch; launch.JobOutput = None"

    run = lab.run(["true"], prefix=with_set_up(sabotage))

    assert run.status == 125
    assert "the job has not started" in run.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_after_sigkill_a_rank_saves_with_its_worker_and_its_output(lab, send):
    run = lab.start(lab.python(LAUNCHER), stdout=subprocess.PIPE)
    lab.wait_for_files("ready")

    send(run.process.pid, signal.SIGKILL)

    assert run.process.communicate()[0] == b"saved with 1 worker\n"
    run.assert_verdict("killed")


@pytest.mark.drills
def test_after_sigkill_a_job_that_its_shell_waits_for_gets_sigterm_too(lab):
    job = lab.write("job.sh", f"trap 'echo saved; exit' TERM; {AWAIT_GO}")
    run = lab.start(["sh", "-c", f"trap 'echo trapped' TERM; sh {job}; :"], "--grace", "1h")
    lab.wait_for_files("ready")

    run.process.kill()

    lab.wait_until_empty()
    assert b"saved" in run.stdout.split()
