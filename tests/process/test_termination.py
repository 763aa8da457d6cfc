"""The routine that ends processes: by itself, and under each command that uses it."""

import asyncio
import signal
import subprocess
import time

import pytest
from harness import torchrun, wait_for
from inspecting import Unwatched, inspect

from trainmedic.process import procfs, termination

# It says a last word on SIGTERM. With --tee, that goes to a file, which torchrun copies.
RANK = """
    import os, signal, threading
    def say_goodbye(*_):
        print("last words of rank", os.environ["RANK"], flush=True)
        os._exit(0)
    signal.signal(signal.SIGTERM, say_goodbye)
    with open("new" + os.environ["RANK"], "w") as file:
        file.write(str(os.getpid()))
    os.rename(file.name, "rank" + os.environ["RANK"])
    threading.Event().wait()
"""


class Shells(termination.ProcessSet):
    """Children that ignore SIGTERM, with a record of the signals that they are sent."""

    def __init__(self, lab, *names):
        self.signals = []
        self.answers = iter(())
        self.stats = {}
        for name in names:
            script = f"trap '' TERM; touch {name}; exec sleep 600"
            child = subprocess.Popen(["sh", "-c", script], cwd=lab.folder, env=lab.environment)
            self.stats[name] = procfs.stat(child.pid)
        lab.wait_for_files(*names)

    async def find_members(self):
        return self.alive(self.stats.values())

    async def watch_saving(self, processes):
        return self

    def start_interval(self):
        pass

    async def is_saving(self):
        return next(self.answers, False)

    def send(self, processes, number):
        names = {stat.pid: name for name, stat in self.stats.items()}
        for process in processes:
            self.signals.append(f"{names[process.pid]} {signal.Signals(number).name}")
            super().send([process], number)


@pytest.fixture
def short_graces(monkeypatch):
    monkeypatch.setattr(termination, "SHORT_GRACE_S", 0.05)
    monkeypatch.setattr(termination, "LONG_WAIT_S", 0.0)


@pytest.mark.parametrize(
    ("options", "launcher_gets"),
    [((), ["SIGKILL"]), (("--tee", "3"), ["SIGTERM", "SIGCONT"]), (("-t3",), ["SIGTERM", "SIGCONT"])],
)
def test_ranks_go_first_while_their_launcher_is_paused(lab, short_graces, options, launcher_gets):
    job = Shells(lab, "launcher", "rank", "worker")
    launcher, rank = job.stats["launcher"], job.stats["rank"]

    asyncio.run(termination.Terminator(job, 60).terminate([rank], [launcher], [(launcher, ("torchrun", *options))]))

    assert job.signals[:4] == ["launcher SIGSTOP", "rank SIGTERM", "rank SIGCONT", "rank SIGKILL"]
    assert sorted(job.signals[4:]) == sorted(
        ["worker SIGTERM", "worker SIGCONT", *(f"launcher {name}" for name in launcher_gets)]
    )
    asyncio.run(termination.kill_all(job))
    assert not lab.survivors()


def test_the_grace_lasts_while_a_process_saves_and_is_announced_once(lab, short_graces):
    job, notices = Shells(lab, "rank"), []
    job.answers = iter([True, True, True, False, "never asked"])

    asyncio.run(termination.Terminator(job, 600, lambda: notices.append("wait")).ask_to_end([job.stats["rank"]]))

    assert (list(job.answers), notices) == (["never asked"], ["wait"])


@pytest.mark.parametrize(("grace_s", "is_out_of_time"), [(0.2, False), (600, True)])
def test_saving_for_ever_does_not_extend_the_grace_for_ever(lab, short_graces, grace_s, is_out_of_time):
    job, began = Shells(lab, "rank"), time.monotonic()
    terminator = termination.Terminator(job, grace_s, is_out_of_time=lambda: is_out_of_time)

    asyncio.run(terminator.wait_while_saving([job.stats["rank"]], termination.SavingCheck()))

    assert time.monotonic() - began < 60
    assert job.alive(job.stats.values())


def test_a_process_that_has_taken_a_members_pid_is_not_signalled(lab):
    job = Shells(lab, "stranger")
    stranger = job.stats["stranger"]
    earlier = stranger._replace(start_ticks=stranger.start_ticks - 1)

    job.send([earlier], signal.SIGKILL)

    time.sleep(0.1)
    assert (job.alive([earlier]), len(job.alive([stranger]))) == ([], 1)


def test_inspect_lets_torchrun_copy_the_last_output_of_its_ranks(lab):
    job = Unwatched(lab, torchrun(lab.write("rank.py", RANK), 2, "--tee", "3", "--log-dir", "logs"))
    ranks = [job.pid_in(f"rank{rank}") for rank in range(2)]

    inspect(lab, ranks[0], "--kill")

    wait_for(lambda: job.process.poll() is not None)
    output = (lab.folder / "job.log").read_text()
    assert all(f"last words of rank {rank}" in output for rank in range(2))
    lab.wait_until_empty()


def test_only_a_process_that_sigterm_has_hit_counts_as_dying(lab):
    job = Shells(lab, "paused", "deaf")
    job.send([job.stats["paused"]], signal.SIGSTOP)
    job.send(job.stats.values(), signal.SIGTERM)
    with subprocess.Popen(["sleep", "600"]) as hit:
        hit.terminate()
        wait_for(lambda: procfs.stat(hit.pid).is_dying_of_sigterm)
        dying = procfs.stat(hit.pid)

    assert [process.is_dying_of_sigterm for process in job.alive(job.stats.values())] == [False, False]
    assert not dying._replace(state="t").is_dying_of_sigterm


def test_nobody_waits_for_a_dying_process_to_save(lab, short_graces):
    job = Shells(lab, "rank")
    job.answers = iter(["never asked"])
    job.alive = lambda processes: [process._replace(wait_status=signal.SIGTERM) for process in processes]

    asyncio.run(termination.Terminator(job, 600).ask_to_end([job.stats["rank"]]))

    assert list(job.answers) == ["never asked"]
