"""Verdicts from the logs of NCCL jobs that torch's watchdog ended, as samples/record_nccl.py recorded them."""

import json
import re
from pathlib import Path

import pytest
from harness import marked_lines
from test_explain import DRILLS, LOGS, explain, explain_text, outcome

from trainmedic.evidence import Native

OLD, NEW = "2.14.1", "2.16.0"
SCRIPTS = [*(DRILLS / "nccl").glob("*.py"), *(LOGS / "nccl/jobs").glob("*.py")]
on_both = pytest.mark.parametrize("version", [OLD, NEW])


def recorded(name, version):
    return (LOGS / f"nccl/{name}-{version}.log").read_text()


def without(pattern, text):
    return "".join(line for line in text.splitlines(keepends=True) if not re.search(pattern, line))


def with_lines_after_the_release(rank, lines, text):
    """The watchdog's abort ends the rank's wait, so that it finishes step 5."""
    step = re.search(rf"rank {rank} step 5: .*\n", text)
    return text[: step.end()] + lines + text[step.end() :]


def is_at_the_fault(location):
    (script,) = [script for script in SCRIPTS if script.name == Path(location.file).name]
    return (script.name, location.line) in marked_lines(script)


def full_text(report):
    return " ".join([report.summary, *report.evidence, *report.advice])


@on_both
@pytest.mark.parametrize(("name", "culprit"), [("stuck_0_of_2", 0), ("stuck_1_of_3", 1), ("stuck_3_of_4", 3)])
def test_the_rank_that_never_timed_out_is_the_culprit_and_gets_no_victims_line(name, culprit, version):
    report = explain_text(recorded(name, version))

    assert outcome(report) == ("collective-timeout", [culprit])
    assert report.locations == []


def test_the_victims_row_has_the_line_of_their_collective():
    row = explain_text(recorded("stuck_1_of_3", OLD)).details[0]

    assert (row.label, row.location.line) == ("ranks 0, 2", 19)
    assert row.text.startswith("waited in allreduce number 6 of group 1")


def test_the_counts_of_the_default_group_are_not_compared_with_another_groups():
    assert "never issued" not in full_text(explain_text(recorded("stuck_1_of_3", OLD)))


def test_in_a_subgroup_the_rank_that_is_behind_is_the_culprit():
    report = explain_text(recorded("subgroup", OLD))

    assert report.summary == "Ranks 1-2 timed out waiting for rank 3."


def test_nobody_is_blamed_where_the_log_does_not_tell_who_is_in_the_subgroup():
    report = explain_text(recorded("subgroup", NEW))

    assert report.summary == "Ranks 1-2 timed out waiting for the others."
    assert outcome(report) == ("collective-timeout", [])


def timeouts(*members):
    """nccl2's line for each pair of a global rank and its rank within group 5, in a job of 8."""
    lines = (
        f"[rank{rank}]:[E1229 16:38:25.1 WorkNCCL.cpp:379] [TC][rank={member}][name=5] Operation timed out after 9 ms\n"
        for rank, member in members
    )
    return "world_size=8\n" + "".join(lines)


@pytest.mark.parametrize(
    ("members", "culprits"),
    [
        ([(4, 0), (5, 1), (7, 3)], [6]),
        ([(1, 1), (2, 2), (3, 3)], [0]),
        ([(0, 0), (4, 2), (6, 3)], []),  # member 1 is any of ranks 1 to 3
        ([(rank, rank - 1) for rank in range(1, 8)], []),  # rank 0 is silent, and is no member
        ([(1, 1)], []),
    ],
)
def test_a_groups_own_numbers_show_which_member_is_missing(members, culprits):
    assert outcome(explain_text(timeouts(*members))) == ("collective-timeout", culprits)


@on_both
def test_a_rank_within_a_group_is_never_taken_for_a_global_one(version):
    report = explain_text(re.sub(r"\[rank\d\]:", "", recorded("subgroup", version)))

    assert report.cause == "collective-timeout"
    assert outcome(report)[1] in ([], [3])
    assert not re.search(r"ranks? 0[^.]* timed out", report.summary, re.IGNORECASE)


def test_a_mismatch_gives_the_odd_rank_and_its_line():
    report = explain_text(recorded("mismatch", OLD))

    assert (*outcome(report), report.certainty) == ("collective-mismatch", [2], "proven")
    assert is_at_the_fault(report.locations[0])


def test_a_mismatch_gives_no_line_if_only_the_victims_printed_theirs():
    text = recorded("mismatch", OLD)
    report = explain_text(re.sub(r"\[rank2\].*Stack trace of the failed collective.*\n(#.*\n)+", "", text))

    assert (*outcome(report), report.locations) == ("collective-mismatch", [2], [])


def explain_with_dumps(folder, text, backend, sizes):
    """`sizes` gives, for each rank with a dump, the size of the all_reduce that it waits in."""
    (folder / "job.log").write_text(text)
    for rank, size in sizes.items():
        entry = {"profiling_name": f"{backend}:all_reduce", "process_group": ["1", ""], "collective_seq_id": 6}
        entry |= {"state": "scheduled", "input_sizes": [[size]]}
        (folder / f"trace_{rank}").write_text(json.dumps({"entries": [entry]}))
    return explain(*folder.iterdir())


@pytest.mark.parametrize(("version", "backend"), [(OLD, "nccl"), (NEW, "nccl2")])
def test_a_log_and_its_dumps_together_show_a_mismatch(tmp_path, version, backend):
    report = explain_with_dumps(tmp_path, recorded("mismatch", version), backend, {0: 64, 1: 64, 2: 96})

    assert outcome(report) == ("collective-mismatch", [2])


def test_a_dumps_name_for_a_collective_does_not_differ_from_the_watchdogs(tmp_path):
    text = without(r"Rank 0\]", recorded("stuck_1_of_3", OLD))

    assert outcome(explain_with_dumps(tmp_path, text, "nccl", {0: 1})) == ("collective-timeout", [1])


def test_nccl2_does_not_say_what_timed_out_so_neither_a_rank_nor_the_network_is_blamed():
    report = explain_text(recorded("mismatch", NEW))

    assert outcome(report) == ("collective-timeout", [])
    assert "network" not in full_text(report)


@on_both
def test_the_stack_that_the_last_live_rank_prints_on_sigterm_is_the_culprits(version):
    report = explain_text(recorded("dumping", version))

    assert outcome(report) == ("rank-stuck", [2])
    assert is_at_the_fault(report.locations[0])


@on_both
def test_a_stack_that_may_be_a_victims_is_not_given_to_the_culprit(version):
    text = recorded("dumping", version)
    victim = re.search(r"rank +: 1 .*\n +exitcode +: -6 \(pid: (\d+)", text)
    text = text.replace(victim[0], victim[0].replace("-6", "-15"))
    text = text.replace("Current thread", f"Sending process {victim[1]} closing signal SIGTERM\nCurrent thread")

    report = explain_text(text)

    assert (*outcome(report), report.locations) == ("collective-timeout", [2], [])


def test_a_victim_whose_stack_was_dumped_is_not_stuck():
    dump = '[rank0]: Thread 0x7f (most recent call first):\n[rank0]:   File "train.py", line 20 in <module>\n'

    report = explain_text(with_lines_after_the_release(0, dump, recorded("stuck_1_of_3", NEW)))

    assert (*outcome(report), report.locations) == ("collective-timeout", [1], [])


@on_both
@pytest.mark.parametrize(
    "error", ["ValueError: the loss is NaN", "RuntimeError: CUDA error: device-side assert triggered"]
)
@pytest.mark.parametrize(("name", "cause"), [("stuck_1_of_3", "collective-timeout"), ("dead_peer", "native-crash")])
def test_what_a_victim_raises_once_the_watchdog_has_let_it_run_on_is_no_cause(name, cause, error, version):
    raised = (
        f'[rank2]: Traceback (most recent call last):\n[rank2]:   File "a.py", line 9, in <module>\n[rank2]: {error}\n'
    )

    report = explain_text(with_lines_after_the_release(2, raised, recorded(name, version)))

    assert outcome(report) == (cause, [1])


def test_steps_between_the_watchdogs_word_and_its_abort_do_not_make_a_crash_of_it():
    steps = "".join(f"rank 0 step {step}: 0.0\n" for step in range(5, 15))

    report = explain_text(with_lines_after_the_release(0, steps, recorded("stuck_1_of_3", NEW)))

    assert outcome(report) == ("collective-timeout", [1])


@on_both
def test_a_dead_peer_is_the_culprit_and_not_the_ranks_that_aborted_over_it(version):
    report = explain_text(recorded("dead_peer", version))

    assert (*outcome(report), report.native) == ("native-crash", [1], Native("SIGSEGV", None, None))
    assert (report.locations, report.stacks) == ([], [])


@on_both
def test_a_peer_that_died_out_of_sight_is_neither_a_timeout_nor_a_crash(version):
    text = recorded("dead_peer", version).partition("ChildFailedError: ")[0]

    report = explain_text(text)

    assert outcome(report) == ("unknown", [])
    assert "lost contact" in report.summary


@on_both
def test_a_sticky_cuda_error_keeps_the_main_threads_line(version):
    text = recorded("device_assert", version)
    file, line = re.findall(r'\[rank1\]:   File "(/home/user/job/.*)", line (\d+)', text)[-1]

    report = explain_text(text)

    assert outcome(report) == ("cuda-device-assert", [1])
    assert (report.locations[0].file, report.locations[0].line) == (file, int(line))
    assert "SIGABRT" not in report.summary


@on_both
@pytest.mark.parametrize(
    ("name", "cause", "culprit"),
    [
        ("watched_stuck", "rank-stuck", 1),
        ("watched_mismatch", "collective-mismatch", 2),
        ("watched_dead_peer", "native-crash", 1),
        ("watched_device_assert", "cuda-device-assert", 1),
    ],
)
def test_the_log_of_a_watched_job_gives_the_culprit_and_its_line(name, cause, culprit, version):
    report = explain_text(recorded(name, version))

    assert outcome(report) == (cause, [culprit])
    assert is_at_the_fault(report.locations[0])
    assert "Start the job with" not in full_text(report)


@on_both
def test_the_log_of_a_watched_crash_gives_its_native_stack(version):
    report = explain_text(recorded("watched_dead_peer", version))

    assert (report.native.signal, report.native.library.partition(".")[0]) == ("SIGSEGV", "_ctypes")
    assert report.stacks[0].frames[1].startswith("string_at")


@on_both
def test_a_sticky_cuda_error_is_found_if_the_watchdog_aborts_first(version):
    text = without(r"^\[rank1\]: |Assertion", recorded("device_assert", version))

    assert outcome(explain_text(text)) == ("cuda-device-assert", [1])


# Logs of the drills on an H100, from `benchmarks/drills.py --nccl`

ON_GPU = {
    "debug_check": ("collective-mismatch", [0]),
    "mismatch": ("collective-mismatch", [2]),
    "device_assert": ("cuda-device-assert", [2]),
    "stuck": ("collective-timeout", [2]),
    "segfault": ("native-crash", [0]),
    "section_timeout": ("rank-stuck", []),  # ft_launcher's SIGTERM only ended the hang
}


@pytest.mark.parametrize("name", ON_GPU)
def test_a_log_from_a_real_gpu(name):
    assert outcome(explain(LOGS / f"gpu/{name}.log")) == ON_GPU[name]


def test_the_debug_checks_odd_rank_gets_its_own_line():
    assert is_at_the_fault(explain(LOGS / "gpu/debug_check.log").locations[0])


@pytest.mark.parametrize("prefix", ["", r"^\d: "])
def test_a_victims_native_stack_is_not_taken_for_the_crashs(prefix):
    text = re.sub(prefix, "", (LOGS / "gpu/segfault.log").read_text(), flags=re.MULTILINE)

    assert explain_text(text).native == Native("SIGSEGV", None, None)
