"""benchmarks/drills.py gives the rivals credit for what they print, and keeps the cores for one job at a time."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from drilling import contenders, scoring, tables, trials, turns

FACTS = {"nproc": 3, "healthy": False, "provable": True, "culprit": "DRILL_RANK", "line_on_stack": True}
FREED = trials.Outcome(1, faulted=True, freed_s=21, survivors=0, load=1, alone=True, cap_s=60, ranks_ended_s=20)
WAITING, AT_FAULT = '  File "/src/job.py", line 1 in main\n', '  File "/src/job.py", line 2 in main\n'


@pytest.fixture
def drill(tmp_path):
    (tmp_path / "job.py").write_text("wait()\nblock()  # <- fault\n")
    return trials.Drill("job", tmp_path, FACTS, rank=1, step=5, pause_s=0)


def judge(drill, files, outcome=FREED):
    for name, text in files.items():
        (drill.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (drill.folder / name).write_text(text)
    return scoring.judge(drill, contenders.CONTENDERS["ft_launcher-20s"], drill.folder, outcome)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("output.txt", "\t [{}] finished collective #8, but didn't join collective #9"),
        ("output.txt", "RuntimeError: [Rank 0]: Ranks {} failed to pass monitoredBarrier in 20000 ms"),
        ("logs/launcher.log", "[workload:?({}) infra:?(?)] [Cycle 0] Section 'step' has been open for 20.01 seconds."),
        ("torchfrtrace.txt", "collective: nccl:all_reduce\nmissing ranks: {{{}}}\n"),
        ("torchfrtrace.txt", "error msg: Culprit rank {}; Error type: COLLECTIVE_TYPE_MISMATCH"),
        ("fr_attribution.txt", "0      | default_pg | nccl:all_reduce | 676    | Float | {}\n"),
    ],
)
@pytest.mark.parametrize("rank", [1, 2])
def test_a_hint_counts_if_it_names_the_culprit(drill, file, text, rank):
    assert judge(drill, {file: text.format(rank)}).right_rank == (rank == 1)


@pytest.mark.parametrize(("stack", "right"), [(AT_FAULT, True), (WAITING, False)])
def test_a_rank_whose_stack_differs_is_named(drill, stack, right):
    score = judge(drill, {"stacks0.txt": WAITING, "stacks1.txt": stack, "stacks2.txt": WAITING})

    assert (score.right_rank, score.right_line) == (right, right)


def test_a_dump_of_ft_launcher_gives_the_line(drill):
    dump = "=== BEGIN host=a global_rank=1 tool=pyspy ===\n    main (job.py:2)\n=== END status=success ===\n"

    assert judge(drill, {"diags/cycle0/a_pyspy.txt": dump}).right_line


def test_an_analyser_is_also_scored_by_itself(drill):
    files = {"torchfrtrace.txt": "missing ranks: {2}\nmain at /src/job.py:2\n"}

    assert judge(drill, files).analyses == {"torchfrtrace": (False, True, True), "fr_attribution": (False,) * 3}


def test_a_run_that_did_not_come_to_its_fault_counts_against_no_one(drill):
    void = trials.Outcome(1, faulted=False, freed_s=None, survivors=0, load=1, alone=True, cap_s=60, ranks_ended_s=None)

    assert "| ft_launcher-20s | 1 of 1 | 21.0 s | 20.0 s |" in tables.summary(
        [judge(drill, {}), judge(drill, {}, void)]
    )


def test_a_job_that_may_share_the_cores_waits_for_one_that_may_not():
    cores = turns.Cores()
    first = cores.take(1)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(cores.take, 2)
        while not second.running():
            pass
        was_alone = not cores.held_by_others(first)
        first.end()

    assert was_alone
    assert cores.held_by_others(cores.take(2))


class Shell:
    def __init__(self, script):
        self.command = lambda *_: ["sh", "-c", script]


def test_a_whole_run_is_timed_and_saved(drill):
    job = Shell("LOCAL_RANK=0 sh -c 'touch fault_time; sleep 0.1'")

    outcome = trials.run(drill, job, drill.folder / "run")

    assert 0 < outcome.ranks_ended_s <= outcome.freed_s
    assert trials.saved_outcome(drill.folder / "run") == outcome


def test_a_stopped_run_leaves_no_outcome(drill):
    cores = turns.Cores()
    cores.stopped.set()

    assert trials.run(drill, Shell("sleep 600"), drill.folder / "run", cores.take(1)) is None
    assert trials.saved_outcome(drill.folder / "run") is None
