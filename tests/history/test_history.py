"""Fingerprints, the index and `trainmedic history`, on real runs and on saved ones moved to other places."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
from harness import ROOT, TRAINMEDIC

from trainmedic import history, report
from trainmedic.evidence import Culprit, Detail, Evidence, Location, Native, Process, Report, merging
from trainmedic.evidence.environment import Environment, Gpu
from trainmedic.evidence.verdict import Conclusion
from trainmedic.history import folders, index, listing
from trainmedic.history.cases import make_case
from trainmedic.history.fingerprints import Variant
from trainmedic.history.series import FailureSeries
from trainmedic.logs import catalogue
from trainmedic.report import conclusions, terminal, verdicts
from trainmedic.report.terminal import Style
from trainmedic.storage.run_folder import RunFolder

SAVED = ROOT / "tests/saved_runs/format-1"
RELEASED_RUNS = list(map(json.loads, (ROOT / "tests/released/3d35984/runs.jsonl").read_text().splitlines()))
LINE = Location("/job/train.py", 27, "main", "loss = model(x)")


@pytest.fixture(autouse=True)
def home(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.folder))
    monkeypatch.chdir(lab.folder)  # the checkout may hold runs, such as that of `make demo`
    for name in ("XDG_STATE_HOME", "TRAINMEDIC_HISTORY"):
        monkeypatch.delenv(name, raising=False)


def failure(text, cause="python-exception", line=LINE, host="node01", native=None):
    culprits = [Culprit(1, host, 7)]
    return Report(cause=cause, certainty="proven", summary=text, culprits=culprits, locations=[line], native=native)


def raised(text, **named):
    """A report as a run without a saved conclusion left it."""
    return failure(f"Rank 1 raised {text}.", **named)


def crash(library, symbol, line=LINE):
    return failure("Rank 1 died.", "native-crash", line, native=Native("SIGSEGV", library, symbol))


def run_on(day, host="node01"):
    return Evidence(host=host, started_at=f"2026-03-{day:02}T10:00:00+00:00")


def save(path, verdict, evidence):
    path.mkdir(parents=True)
    (path / "report.json").write_bytes(report.to_json(verdict))
    (path / "evidence.json").write_bytes(msgspec.json.encode(evidence))
    return path


def saved(name, **changes):
    evidence = msgspec.json.decode((SAVED / name / "evidence.json").read_bytes(), type=Evidence)
    evidence = msgspec.structs.replace(evidence, **changes)
    return verdicts.judge(evidence, catalogue.load()), evidence


def ask(lab, *arguments):
    result = lab.plain([TRAINMEDIC, "history", "--json", *map(str, arguments)], text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


ELSEWHERE = Location("/opt/venv/site-packages/train.py", 31, "main", "loss  =  model(x)  # moved")
OTHER_LINE = Location("/job/train.py", 27, "main", "loss = head(x)")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            raised("IndexError: Target 7 is out"),
            failure("Ranks 0-3 raised IndexError: Target -12 is out.", line=ELSEWHERE),
        ),
        (raised("OSError: bad <File at 0x7f3a> pid=12"), raised("OSError: bad <File at 0xdeadbeef> pid=99871")),
        (raised("OSError: [Errno 2] No file: '/a/b.tar'"), raised("OSError: [Errno 2] No file: 'my data/größe.tar'")),
        (raised("ValueError: s3://a/b is empty"), raised("ValueError: ../c is empty")),
        (raised("OSError: alpha refused", host="alpha.example.org"), raised("OSError: beta refused", host="beta")),
        (raised("ValueError: shape [1, 2]"), raised("ValueError: shape [4, 5, 6]")),
        (raised("OutOfMemoryError: a", cause="gpu-oom"), raised("RuntimeError: b", cause="gpu-oom", line=OTHER_LINE)),
        (raised("E: bad", cause="cuda-kernel-fault"), raised("E: bad", cause="cuda-kernel-fault", line=OTHER_LINE)),
        (crash("libcufft.so.10", "cufftXtMakePlanMany"), crash("libcufft.so.11", "cufftXtMakePlanMany", OTHER_LINE)),
        (crash("libgomp-a34b3233.so.1", "f<int>(int)"), crash("libgomp.so.1.0.0", "f<long>(long) [clone .cold]")),
        (crash("_k2.cpython-38-x86_64-linux-gnu.so", None), crash("_k2.cpython-311-aarch64-linux-gnu.so", None)),
        (crash("libpython3.8.so.1.0", "os_kill"), crash("libpython3.11.so", "os_kill")),
    ],
)
def test_these_are_the_same_failure(first, second):
    assert history.fingerprint(first, Evidence()) == history.fingerprint(second, Evidence())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (raised("IndexError: bad"), raised("KeyError: bad")),
        (raised("KeyError: 'labels'"), raised("KeyError: 'audio'")),
        (raised("IndexError: bad"), raised("IndexError: bad", line=OTHER_LINE)),
        (raised("ImportError: /a/libcudnn.so.8: missing"), raised("ImportError: /a/libnccl.so.2: missing")),
        (raised("E: Xid 79", cause="gpu-hardware"), raised("E: Xid 48", cause="gpu-hardware")),
        (failure("Stuck.", "rank-stuck"), failure("Stuck.", "rank-stuck", OTHER_LINE)),
        (failure("Killed by SIGKILL.", "killed"), failure("Killed by SIGTERM.", "killed")),
        (crash("libcufft.so.10", "cufftXtMakePlanMany"), crash("libcufft.so.10", "cufftExecR2C")),
        (crash("libk2.so", None), crash("libk2.so", None, OTHER_LINE)),
        (crash("_ctypes.so", "string_at"), crash("_ctypes.so", "string_at", OTHER_LINE)),
    ],
)
def test_these_are_not(first, second):
    assert history.fingerprint(first, Evidence()) != history.fingerprint(second, Evidence())


def reworded(verdict):
    return msgspec.structs.replace(verdict, summary="Something else raised SIGEYEBROWS this time.")


@pytest.mark.parametrize("run", [run for run in RELEASED_RUNS if "fingerprint" in run], ids=lambda run: run["name"])
def test_a_new_run_has_the_released_fingerprint_however_its_summary_is_worded(run):
    if "saved_run" in run:
        evidence = RunFolder(SAVED.parent / run["saved_run"]).read_evidence()
    else:
        evidence = msgspec.json.decode(json.dumps(run["evidence"]), type=Evidence)

    verdict = conclusions.conclude(evidence, catalogue.load())

    assert history.fingerprint(reworded(verdict), evidence) == run["fingerprint"]


@pytest.mark.parametrize(
    "fault",
    [
        "raise ValueError('bad ' + '/long' * 99 + ' batch in libfoo.so.1')",
        "sys.exit('bad ' + '/long' * 99 + ' batch')",
        "os.kill(os.getpid(), signal.SIGKILL)",
        "os.kill(os.getpid(), signal.SIGRTMIN + 2)",
        "sys.exit(3)",
    ],
)
def test_a_saved_run_keeps_its_fingerprint_if_it_is_reworded_or_would_be_judged_differently(lab, fault):
    folder = RunFolder(lab.run(lab.python(f"import os, signal, sys\n{fault}")).folder)
    verdict, evidence = folder.read_report(), folder.read_evidence()
    (indexed,) = index.read()
    save(lab.folder / "reworded", reworded(verdict), evidence)
    save(lab.folder / "rejudged", verdict, msgspec.structs.replace(evidence, processes={}))
    save(lab.folder / "released", verdict, msgspec.structs.replace(evidence, conclusion=None))

    cases = folders.scan(lab.folder / name for name in ("reworded", "rejudged", "released")).failed

    assert [case.key for case in cases] == [indexed.key] * 3


def test_a_crash_is_known_again_in_another_image(lab):
    verdict, evidence = saved("segv_helper_eof", host="gpu-a", started_at="2026-03-01T10:00:00+01:00")
    first = save(lab.folder / "spring/run", verdict, evidence)
    assert history.recall(verdict, evidence, first) == []
    shutil.rmtree(lab.folder / "spring")
    text = msgspec.json.encode(evidence).decode().replace("/job/", "/app/").replace("gpu-a", "gpu-b")
    text = re.sub(r'"torch":"[^"]*"', '"torch":"9.0"', text.replace("2026-03-01", "2026-11-05"))
    again = msgspec.json.decode(text, type=Evidence)

    seen, shared, differing = history.recall(verdicts.judge(again, catalogue.load()), again, lab.folder / "autumn/run")

    assert seen == f"The same failure was seen once before, on 2026-03-01 10:00 ({first})."
    assert shared.startswith("Both cases share rank 1, step 5")
    assert "host (gpu-a, gpu-b)" in differing
    assert re.search(r"torch \(2\.13.*, 9\.0\): changing those versions did not cure it", differing)


def test_real_runs_are_grouped_whatever_their_folders_pids_and_numbers(lab):
    message = "f'{os.getcwd() * 9} of {object()} in {os.getpid()} is bad'"
    for name, filler, error in (("a", "", "ValueError"), ("deep/er", "\n\n", "ValueError"), ("c", "", "OSError")):
        (lab.folder / name).mkdir(parents=True)
        lab.write(f"{name}/train.py", f"import os\n{filler}def main():\n    raise {error}({message})\nmain()")
        lab.run(["env", "-C", name, sys.executable, "train.py"])
    lab.run(["true"])

    answer = ask(lab, ".", "run0")

    groups = {tuple(os.path.basename(case["folder"]) for case in group["cases"]) for group in answer["failures"]}
    assert groups == {("run0", "run1"), ("run2",)}
    assert (answer["healthy"], answer["not_read"]) == (1, [])
    assert ask(lab)["failures"] == answer["failures"]  # now from the index
    assert lab._runs[0].report["seen_before"] == lab._runs[2].report["seen_before"] == []
    assert "seen once before" in lab._runs[1].report["seen_before"][0]
    assert "seen once before" in lab._runs[1].stderr


def test_attempts_and_earlier_runs_count_once_each_and_nodes_not_at_all(lab, monkeypatch):
    monkeypatch.setenv("TRAINMEDIC_HISTORY", "off")
    verdict = raised("ValueError: bad")
    for day, name in enumerate(("run", "run/attempt-1", "run/earlier-1", "run/earlier-1/attempt-1", "next"), 1):
        save(lab.folder / name, verdict, run_on(day))
    save(lab.folder / "run/nodes/node01", verdict, run_on(9))
    shutil.copytree(lab.folder / "next", lab.folder / "copy")
    (lab.folder / "run/loop").symlink_to(lab.folder)

    (found,) = ask(lab, ".")["failures"]
    sentences = history.recall(verdict, run_on(1), lab.folder / "run")

    assert (found["count"], found["first_seen"][:10], found["last_seen"][:10]) == (5, "2026-03-01", "2026-03-05")
    assert (found["shared"], found["differing"]) == ({"host": ["node01"], "rank": ["1"]}, {})
    assert "seen 4 times before" in sentences[0]
    assert not (lab.folder / ".local").exists()


def test_what_one_case_lacks_is_neither_shared_nor_different(lab):
    verdict = raised("ValueError: bad")
    save(lab.folder / "a", verdict, run_on(1))
    save(lab.folder / "b", msgspec.structs.replace(verdict, step=5), run_on(2))

    (found,) = ask(lab, ".")["failures"]

    assert "step" not in found["shared"] | found["differing"]


def test_cases_are_compared_by_the_culprits_gpu_and_by_library_versions(lab):
    verdict = crash("libcufft.so.10", "cufftXtMakePlanMany")
    gpus = [Gpu(0, "A100", "GPU-aaa"), Gpu(1, "A100", "GPU-bbb")]
    for day, (soname, version) in enumerate((("libcufft.so.10", "10.9.0.58"), ("libcufft.so.11", "11.0.2.54")), 1):
        evidence = run_on(day)
        evidence.processes[7] = Process(7, 1, 0.0)
        versions = {"libcublas.so.11": "unknown", soname: version}
        evidence.environment = Environment(driver="550.54", gpus=gpus, gpus_of={7: [1], 8: [0]}, versions=versions)
        sentences = history.recall(verdict, evidence, lab.folder / "run")

    assert sentences[1:] == [
        "Both cases share host node01, GPU GPU-bbb, rank 1, driver 550.54 and GPU model A100.",
        "The cases differ in libcufft (10.9.0.58, 11.0.2.54): changing those versions did not cure it.",
    ]


def test_a_run_on_several_nodes_is_one_case_in_its_folder_and_in_the_index(lab):
    run = shutil.copytree(SAVED.parent / "format-2/nan_skip", lab.folder / "trainmedic-runs/run")
    evidence = RunFolder(run).read_evidence()
    verdict = verdicts.judge(evidence, catalogue.load())
    (run / "report.json").write_bytes(report.to_json(verdict))

    assert history.recall(verdict, evidence, run) == []
    ((case,),) = (found["cases"] for found in ask(lab)["failures"])
    assert case["facts"]["torch"][0].startswith("2.13")


def test_the_gpu_and_driver_are_those_of_the_culprits_node(lab):
    parts = []
    for node in range(2):
        evidence = run_on(1, f"node{node}")
        evidence.processes[7] = Process(7, 1, 0.0)
        evidence.environment = Environment(driver=f"55{node}", gpus=[Gpu(0, "A100", f"GPU-{node}")], gpus_of={7: [0]})
        parts.append(merging.place(evidence, node, 0.0))

    history.recall(failure("Stuck.", "rank-stuck", host="node1"), merging.merge(parts), lab.folder / "run")

    (case,) = index.read()
    assert (case.facts["gpu"], case.facts["driver"]) == (["GPU-1"], ["551"])


def test_other_packages_than_frameworks_and_cuda_matter_only_where_they_differ():
    telling = {name: ["1"] for name in ("torch", "jax", "libnccl", "nvidia-cudnn-cu12")}
    facts = telling | {name: ["1"] for name in ("apprise", "build", "librosa", "torchmetrics")}

    series = FailureSeries([SimpleNamespace(facts=facts | {"numpy": [version]}) for version in "12"])

    assert (series.shared, series.differing) == (telling, {"numpy": {"1": 1, "2": 1}})


def test_healthy_runs_and_ctrl_c_bring_up_no_past(lab):
    healthy = Report(cause="none", certainty="proven", summary="Fine.")
    cancelled = Report(cause="killed", certainty="proven", summary="Ended by SIGINT.", stopped_by="signal")

    sentences = [
        history.recall(verdict, run_on(day), lab.folder / "run") for verdict in (healthy, cancelled) for day in (1, 2)
    ]

    assert sentences == [[]] * 4
    assert [case.key.cause for case in index.read()] == ["killed"] * 2


def test_a_crash_loop_does_not_push_a_rare_failure_out_of_the_index(lab, monkeypatch):
    monkeypatch.setattr(index, "KEPT_PER_CAUSE", 8)
    monkeypatch.setattr(index, "PRUNED_AT_ONCE", 2)
    history.recall(raised("KeyError: rare"), run_on(1), lab.folder / "run")

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(lambda day: history.recall(raised("E: loop"), run_on(day), lab.folder / "run"), range(2, 30)))
    history.recall(raised("E: loop"), run_on(30), lab.folder / "run")

    days = sorted(case.started_at.day for case in index.read())
    assert len(days) <= 8
    assert (days[0], days[-1]) == (1, 30)


def test_the_index_of_the_first_release_stays_readable(lab):
    folder = lab.folder / ".local/state/trainmedic/history/native-crash"
    folder.mkdir(parents=True)
    entry = {
        "format": 1,
        "id": "1",
        "marks": {"cause": "native-crash", "error": "SIGSEGV libcufft cufftXtMakePlanMany"},
        "started_at": "2026-01-01T10:00:00Z",
        "folder": "/gone",
        "summary": "Rank 0 died.",
        "facts": {"host": ["node01"]},
        "added-by-a-later-release": True,
    }
    (folder / "1.json").write_text(json.dumps(entry))
    (folder / "2.json").write_text(json.dumps(entry | {"format": 2, "id": "2"}))
    (folder / "3.json").write_text('{"format": 1, "id"')
    os.mkfifo(folder / "4.json")

    sentences = history.recall(crash("libcufft.so.11", "cufftXtMakePlanMany"), run_on(1), lab.folder / "run")

    assert "seen once before, on 2026-01-01" in sentences[0]
    assert ask(lab)["failures"][0]["fingerprint"] == "69872b2c46db"


def test_the_index_is_private_can_be_moved_and_may_be_unwritable(lab, monkeypatch):
    verdict = raised("ValueError: token=hunter is bad")
    monkeypatch.setenv("TRAINMEDIC_HISTORY", str(lab.write("file", "") / "index"))
    assert history.recall(verdict, run_on(1), lab.folder / "run") == []

    monkeypatch.setenv("TRAINMEDIC_HISTORY", "~/moved")
    history.recall(verdict, run_on(1), lab.folder / "run")

    (entry,) = (lab.folder / "moved").glob("*/*.json")
    assert [path.stat().st_mode & 0o777 for path in (entry, *entry.parents[:2])] == [0o600, 0o700, 0o700]
    assert "hunter" not in entry.read_text()


def test_bad_runs_are_named_and_the_rest_is_shown_as_text(lab):
    awkward = raised("ValueError: \x1b[31mred")
    (save(lab.folder / "no-evidence", awkward, run_on(1)) / "evidence.json").unlink()
    (save(lab.folder / "running", awkward, run_on(2)) / "report.json").unlink()
    (save(lab.folder / "cut", awkward, run_on(3)) / "report.json").write_text('{"cause"')
    resaved = save(lab.folder / os.fsdecode(b"caf\xe9"), awkward, run_on(4)) / "report.json"
    resaved.write_text(resaved.read_text(), encoding="utf-16")

    result = lab.plain([TRAINMEDIC, "history", "."], text=True)

    assert result.returncode == 0
    assert result.stdout.endswith("2 failed runs, of 1 kind; 1 with no report yet.\n")
    assert "ValueError: \\x1b[31mred" in result.stdout
    assert re.fullmatch(r"trainmedic: left out: cut/report.json is damaged.*\n", result.stderr)


@pytest.mark.parametrize(
    ("name", "words"), [("nowhere", "not exist"), ("file", "not a folder"), (".", "no run folder")]
)
def test_a_bad_folder_gets_one_clear_line(lab, name, words):
    lab.write("file", "")

    result = lab.plain([TRAINMEDIC, "history", name], text=True, stdin=subprocess.DEVNULL)

    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert words in result.stderr


def test_wide_characters_are_wrapped_to_the_screen_and_markup_stays_text(lab):
    save(lab.folder / "run", raised("ValueError: [red]x[/red] [/b] :tada: " + "訓練データ" * 30), run_on(1))

    text = listing.render(*listing.find_failures([lab.folder / "run"]), Style(60, directory=str(lab.folder)))

    assert "[red]x[/red] [/b] :tada:" in " ".join(text.split())
    assert "訓練データ" * 30 in "".join(text.split())
    assert max(len(line) + len(re.findall("[訓練データ]", line)) for line in text.splitlines()) <= 60


def test_a_new_user_has_an_empty_history(lab):
    assert lab.plain([TRAINMEDIC, "history"], text=True).stdout == "No failed runs.\n"


def deadlock(elsewhere, *pattern):
    """One rank waits in the backward pass, and the other stands on the line `elsewhere`."""
    backward = Location("/job/train.py", 30, "main", "loss.backward()")
    verdict = failure("Ranks differ.", "collective-mismatch", backward)
    verdict.details = [Detail("rank 1", "waits", Location("/job/train.py", 40, "main", elsewhere))]
    return verdict, Conclusion(pattern=pattern)


def test_two_deadlocks_that_wait_on_one_line_are_the_same_only_if_all_else_is(lab):
    hangs = [
        deadlock("dist.barrier()", "all_reduce", "barrier"),
        deadlock("save(model)", "all_reduce", "barrier"),
        deadlock("dist.barrier()", "all_reduce", "barrier", "skip-together"),
        deadlock("dist.barrier()  # again", "all_reduce", "barrier"),
    ]

    sentences = [
        history.recall(verdict, msgspec.structs.replace(run_on(day), conclusion=conclusion), lab.folder / f"run{day}")
        for day, (verdict, conclusion) in enumerate(hangs, 1)
    ]

    assert sentences[:3] == [[], [], []]
    assert sentences[3][0] == f"The same failure was seen once before, on 2026-03-01 10:00 ({lab.folder}/run1)."
    assert [len(series.cases) for series in listing.find_failures([])[0]] == [2, 1, 1]


def test_a_deadlock_matches_one_that_was_stored_without_a_variant(lab):
    verdict, _ = deadlock("dist.barrier()")
    index.add(msgspec.structs.replace(make_case(verdict, run_on(1), lab.folder / "old"), variant=Variant()))

    assert history.recall(verdict, run_on(2), lab.folder / "run")[0].startswith("The same failure was seen once")


def test_failures_that_share_only_their_cause_are_not_called_the_same(lab):
    for day in (1, 2):
        sentences = history.recall(failure("Out of memory.", "gpu-oom"), run_on(day), lab.folder / "run")

    assert sentences[0].startswith("A failure of this kind was seen once before")


@pytest.mark.parametrize("width", [60, 120])
def test_history_takes_two_lines_of_a_verdict(width):
    verdict = raised("ValueError: bad")
    without = terminal.render(verdict, Style(width))
    verdict.seen_before = [f"It was seen once before ({'/long' * 50}).", "Both share " + "a, " * 99, "They differ."]

    first, second = terminal.render(verdict, Style(width)).removeprefix(without).splitlines()

    assert first.split() == ["History", "It", "was", "seen", "once", "before", "..."]
    assert second.lstrip().startswith("Both share a, a,")
    assert len(second) <= width
