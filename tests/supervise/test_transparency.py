"""A watched job behaves as it would unwatched."""

import fcntl
import os
import select
import signal
import struct
import sys
import termios

import pytest
from harness import TRAINMEDIC, wait_for
from nodes import with_set_up

COUNTS_SIGNALS = """
    import os, pathlib, signal
    wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGRTMIN}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    pathlib.Path("ready").touch()
    while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
        print(number.name, flush=True)
"""


class Terminal:
    """A pseudo-terminal that is the run's controlling terminal."""

    def __init__(self, lab, command, *options):
        self.fd, slave = os.openpty()
        self.resize(31, 97)
        self.screen = b""

        def take_terminal():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        self.run = lab.start(command, *options, stdin=slave, stdout=slave, stderr=slave, preexec_fn=take_terminal)
        os.close(slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text):
        def has_appeared():
            if text not in self.screen and select.select([self.fd], [], [], 0)[0]:
                self.screen += os.read(self.fd, 2**16)
            return text in self.screen

        wait_for(has_appeared, text)

    def type(self, keys):
        os.write(self.fd, keys)


@pytest.mark.parametrize("through", ["files", "pipes"])
def test_output_is_the_same_bytes_on_the_same_streams(lab, through):
    command = lab.python("""
        import os, random
        noise = random.Random(0).randbytes(3_000_000)
        os.fdopen(1, "wb").write(noise)
        os.write(2, b"50%\\r100%\\r\\n\\xff\\x00\\x1b[31m\\n")
    """)

    pipes = ("bash", "-c", '{ "$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat', "bash") if through == "pipes" else ()
    run, plain = lab.run(command, prefix=(*pipes, TRAINMEDIC)), lab.plain(command)

    run.assert_healthy()
    assert (run.stdout, run.job_stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("redirection", ["2>&1", "2>&1 | cat"])
def test_streams_that_go_to_one_place_keep_their_order(lab, redirection):
    command = lab.python("import os\nfor n in range(3000): os.write(1 + n % 2, b'%d\\n' % n)")

    run = lab.run(command, prefix=("sh", "-c", f'"$@" {redirection}', "sh", TRAINMEDIC))

    assert [line for line in run.stdout.split(b"\n") if line.isdigit()] == [b"%d" % n for n in range(3000)]


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -TERM $$", 143), ("kill -9 $$", 137)]
)
def test_the_exit_status_is_the_jobs(lab, ending, status):
    run = lab.run(["sh", "-c", ending])

    assert run.status == run.report["job_exit_status"] == status
    assert run.report["stopped_by"] is None


def test_stdin_and_inherited_descriptors_reach_the_job(lab):
    with open(lab.write("in", "typed\n")) as stdin, open(lab.write("extra", "passed\n")) as extra:
        run = lab.run(["bash", "-c", f"cat; cat <&{extra.fileno()}"], stdin=stdin, pass_fds=[extra.fileno()])

    assert run.stdout == b"typed\npassed\n"


def test_the_job_inherits_no_descriptors_and_no_signal_settings_of_ours(lab):
    command = ["sh", "-c", "ls /proc/self/fd; grep -E 'SigBlk|SigIgn' /proc/self/status; ulimit -n"]

    assert lab.run(command).stdout == lab.plain(command).stdout


def test_the_environment_gains_only_what_lets_the_probe_in(lab):
    env = {"LANG": "C", "LC_ALL": "", "PYTHONPATH": "/mine"}

    watched, plain = (
        set(output.split(b"\0"))
        for output in (lab.run(["env", "-0"], env=env).stdout, lab.plain(["env", "-0"], env).stdout)
    )

    added = {entry.partition(b"=")[0] for entry in watched ^ plain}
    for_containers = {name for name in added if name.startswith((b"APPTAINERENV_", b"SINGULARITYENV_"))}
    assert added - for_containers - {b"TRAINMEDIC_YAMA"} == {
        b"PYTHONPATH",
        b"PYTHONPYCACHEPREFIX",
        b"TRAINMEDIC_BOOT",
        b"TRAINMEDIC_LINK",
        b"TRAINMEDIC_RESCUE_LINK",
    }


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGRTMIN])
def test_a_signal_arrives_exactly_once(lab, send, number):
    run = lab.start(lab.python(COUNTS_SIGNALS))
    lab.wait_for_files("ready")

    send(run.process.pid, number)
    wait_for(lambda: run.stdout)
    os.kill(run.process.pid, signal.SIGUSR2)  # passed on in order, so a second copy would come before it

    assert run.finish().stdout.split() == [number.name.encode()]
    assert run.status == 0


def test_a_signal_to_the_group_from_before_the_job_existed_is_passed_on(lab):
    too_early = "import os, signal; from trainmedic.supervise import launch; output = launch.JobOutput"
    too_early += "; launch.JobOutput = lambda: os.killpg(0, signal.SIGTERM) or output()"

    run = lab.run(["sleep", "20"], prefix=with_set_up(too_early))

    assert run.status == 128 + signal.SIGTERM


@pytest.mark.parametrize("env", [{}, {"SLURM_JOB_ID": "7"}])
def test_a_job_starts_in_a_working_folder_that_has_been_deleted(lab, env):
    leave = "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')"

    run = lab.run(["echo", "alive"], env=env, prefix=with_set_up(leave))

    assert (run.status, run.stdout) == (0, b"alive\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_group_just_before_the_fork_of_the_job_is_not_lost(lab, number):
    too_early = "import os; from trainmedic.supervise import keeper; spawn = keeper._spawn"
    too_early += f"; keeper._spawn = lambda job: os.killpg(0, {number:d}) or spawn(job)"

    run = lab.run(["sleep", "20"], prefix=with_set_up(too_early))

    assert run.status in (128 + number, -number)


def test_a_signal_that_reaches_the_group_twice_gets_no_further_copy(lab):
    """As Grid Engine sends it. Real-time signals are queued, so each copy shows."""
    run = lab.start(lab.python(COUNTS_SIGNALS))
    lab.wait_for_files("ready")

    os.killpg(run.process.pid, signal.SIGRTMIN)
    os.killpg(run.process.pid, signal.SIGRTMIN)
    wait_for(lambda: len(run.stdout.split()) >= 2)
    os.kill(run.process.pid, signal.SIGUSR2)

    assert run.finish().stdout.split() == [b"SIGRTMIN"] * 2


def test_a_signal_that_the_user_ignores_stays_ignored(lab):
    command = ["sh", "-c", "kill -HUP 0; echo alive"]

    run = lab.run(command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))

    assert run.stdout == b"alive\n"
    run.assert_healthy()


def test_on_a_terminal_the_job_has_one_and_draws_its_progress_bar(lab):
    terminal = Terminal(
        lab,
        lab.python("""
        import os, tqdm
        print("size", *os.get_terminal_size(1), all(map(os.isatty, (0, 1, 2))))
        for _ in tqdm.trange(5, disable=None): pass
        print("typed", input())
        while os.get_terminal_size(1).columns != 60: pass
        """),
    )

    terminal.expect(b"size 97 31 True\r\n")
    terminal.expect(b"5/5")
    terminal.type(b"hello\n")
    terminal.expect(b"typed hello\r\n")
    terminal.resize(20, 60)

    assert terminal.run.finish().status == 0


def test_time_at_a_breakpoint_does_not_count(lab):
    command = lab.python(
        "import torch\ntorch.ones(1, requires_grad=True).sum().backward()\nx = 6\nbreakpoint()\nprint('went on')"
    )
    terminal = Terminal(lab, command, "--stall-timeout", "8")
    terminal.expect(b"(Pdb)")
    terminal.type(b"import time; time.sleep(12); x * 7\n")
    terminal.expect(b"42")
    terminal.type(b"continue\n")
    terminal.expect(b"went on")

    assert terminal.run.finish().report["cause"] == "none"


def test_time_at_a_breakpoint_does_not_count_without_torch_either(lab):
    terminal = Terminal(lab, lab.python("breakpoint()\nprint('went on')"), "--stall-timeout", "4")
    terminal.type(b"import time; time.sleep(7)\ncontinue\n")
    terminal.expect(b"went on")

    assert terminal.run.finish().report["cause"] == "none"


def test_ctrl_c_at_the_terminal_ends_the_job_and_what_it_left(lab):
    terminal = Terminal(lab, lab.python("""
        import subprocess, time
        subprocess.Popen(["sh", "-c", "trap '' INT; sleep 600"])
        print("ready")
        while True: time.sleep(0.1); print(".")
    """))  # fmt: skip
    terminal.expect(b"ready")

    terminal.type(b"\x03")

    terminal.expect(b"KeyboardInterrupt")
    run = terminal.run.finish()
    assert (run.status, run.report["stopped_by"]) == (-signal.SIGINT, "signal")
    run.assert_verdict("killed", set())


def test_suspension_does_not_count(lab):
    source = """
        import os, signal, subprocess
        for target in (os.getpid(), -os.getpgid(0)):  # the job alone, then trainmedic with it, as by Ctrl-Z
            subprocess.Popen(["bash", "-c", f"sleep 8; kill -CONT -- {target}"], start_new_session=True)
            os.kill(target, signal.SIGSTOP)
            print("resumed", flush=True)
    """

    lab.run(lab.python(source), "--stall-timeout", "6").assert_healthy()


def test_closed_standard_streams_are_no_obstacle(lab):
    run = lab.run([sys.executable, "-c", "print(1)"], preexec_fn=lambda: os.closerange(0, 3))

    assert (run.status, run.report["cause"]) == (0, "none")


@pytest.mark.parametrize(
    "victim",
    [
        "supervise.progress_tracker:ProgressTracker.tick",
        "collect.probes:Probes._handle_message",
        "report.verdicts:judge",
        "collect.tree:ProcessTree.scan",
    ],
)
def test_a_bug_in_trainmedic_does_not_harm_the_job(lab, victim):
    module, name = victim.split(":")
    sabotage = f"import trainmedic.{module} as m; assert m.{name}; m.{name} = lambda *_, **__: 1 / 0"
    sabotage += "; import trainmedic.__main__"
    command = lab.python("import time\nfor n in range(3): print(n, flush=True); time.sleep(0.4)\nraise SystemExit(7)")

    run = lab.run(command, prefix=(sys.executable, "-c", sabotage))

    assert (run.status, run.stdout, run.report["job_exit_status"]) == (7, b"0\n1\n2\n", 7)
    assert "ZeroDivisionError" in run.stderr
    assert "Traceback" not in run.stderr.partition("Not seen")[0]


def test_a_bug_while_trainmedic_starts_up_does_not_harm_the_job(lab):
    sabotage = "import trainmedic.collect.memory as m; m.MemoryWatch = None; import trainmedic.__main__"

    run = lab.run(["sh", "-c", "sleep 1; echo alive; exit 7"], prefix=(sys.executable, "-c", sabotage))

    assert (run.status, run.stdout) == (7, b"alive\n")
    assert "unwatched" in run.stderr


def test_a_sigterm_that_ends_the_job_before_it_reaches_us_is_an_interruption(lab):
    """Slurm signals children before their parents."""
    patient = "import trainmedic.supervise.signal_handler as m; m.LATE_SIGNAL_S *= 100; import trainmedic.__main__"
    command = lab.python(
        "import os, time\nopen('new', 'w').write(str(os.getpid()))\nos.rename('new', 'pid')\ntime.sleep(600)"
    )
    run = lab.start(command, prefix=(sys.executable, "-c", patient))
    lab.wait_for_files("pid")
    pid = int((lab.folder / "pid").read_text())

    os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"), "the job to end")
    run.process.terminate()

    report = run.finish().report
    assert (report["cause"], report["stopped_by"], report["culprits"]) == ("killed", "signal", [])
