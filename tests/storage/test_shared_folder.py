"""A run folder that the job, or another run, uses too."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, TRAINMEDIC
from nodes import Nodes

from trainmedic import api
from trainmedic.evidence import Report
from trainmedic.report import to_json
from trainmedic.storage import layout
from trainmedic.storage.claims import Claim
from trainmedic.storage.run_folder import RunFolder

SAVED = ROOT / "tests/saved_runs/format-1/zombie_leader"


def put(top, *names):
    """Files that are not ours, each with a content of its own."""
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(json.dumps({"mine": name}))
    return lambda: all(json.loads((top / name).read_text()) == {"mine": name} for name in names)


def statuses(top):
    """By folder, the exit status in each report."""
    files = [file for file in top.rglob("report*.json") if layout.is_ours(file, layout.REPORT)]
    return {str(file.parent.relative_to(top)): json.loads(file.read_text())["job_exit_status"] for file in files}


@pytest.mark.parametrize(
    "names",
    [
        "report.json report.trainmedic.json evidence.json attempt-1/model.pt earlier-1/report.json",
        pytest.param("timelines/run-20301231.json panels attempt-1 .trainmedic", marks=pytest.mark.drills),
    ],
)
def test_files_that_were_there_stay_as_they_are(lab, names):
    are_intact = put(top := lab.folder / "exp", *names.split())

    for status in (3, 4):
        lab.run(["sh", "-c", f"exit {status}"], "--dir", "exp", folder=False)

    assert are_intact() and sorted(statuses(top).values()) == [3, 4]
    assert api.read_run(top).report.job_exit_status == api.explain(top).job_exit_status == 4
    assert (len(RunFolder(top).read_panels()), len(RunFolder(top).read_timelines())) == (1, 1)
    listed = json.loads(lab.plain([TRAINMEDIC, "history", "--json", "exp"]).stdout)
    assert (sum(failure["count"] for failure in listed["failures"]), listed["not_read"]) == (2, [])


def test_files_that_the_job_writes_stay_as_they_are(lab):
    source = """
        import json, os, time
        attempt = os.environ["TRAINMEDIC_ATTEMPT"]
        while attempt == "1" and not os.path.exists("run0/evidence.json"):
            time.sleep(0.01)
        if attempt == "1":
            os.mkdir("run0/attempt-1")
            with open("run0/evidence.json", "a") as file:
                file.write("mine")
        for name in ("report.json", "attempt-1/report.json"):
            with open(f"run0/{name}", "a") as file:
                file.write(attempt)
        if attempt == "1":
            os.abort()
    """

    run = lab.run(lab.python(source), "--restarts", "1")

    assert [(run.folder / name).read_text() for name in ("report.json", "attempt-1/report.json")] == ["12", "12"]
    assert (run.folder / "evidence.json").read_text().endswith("mine")
    assert "so the report is report.trainmedic.json" in run.stderr
    read = api.read_run(run.folder)
    assert [each.report.cause for each in (*read.earlier_attempts, read)] == ["native-crash", "none"]


def test_a_report_that_the_job_has_added_to_is_no_longer_ours(tmp_path):
    ours = json.loads(to_json(Report(cause="none", certainty="proven", summary="")))
    for content, is_ours in ((ours, True), (ours | {"accuracy": 1}, False)):
        (tmp_path / "report.json").write_text(json.dumps(content))
        assert layout.is_ours(tmp_path / "report.json", layout.REPORT) == is_ours


@pytest.mark.parametrize("order", [pytest.param((3, 4), marks=pytest.mark.drills), (4, 3)])
def test_two_runs_at_once_lose_no_report(lab, order):
    runs = {}
    for number, status in enumerate((3, 4), 1):
        job = f"touch up{status}; until [ -e end{status} ]; do sleep 0.05; done; exit {status}"
        runs[status] = lab.start(["sh", "-c", job], "--dir", "same", folder=False)
        lab.wait_for_files(f"up{status}", f"same/.trainmedic/{number}.top")  # a job may start before its run's claim

    for status in order:
        (lab.folder / f"end{status}").touch()
        runs[status].finish()

    top = lab.folder / "same"
    assert statuses(top) == {"earlier-1": 3, ".": 4}
    assert [RunFolder(place).read_evidence().exit_status for place in (top / "earlier-1", top)] == [3, 4]
    assert [len(RunFolder(place).read_panels()) for place in (top / "earlier-1", top)] == [1, 1]
    assert "Evidence: same/earlier-1" in runs[3].stderr


def test_many_runs_that_start_together_get_a_place_each(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    claims = [Claim(tmp_path) for _ in range(12)]

    with ThreadPoolExecutor(len(claims)) as pool:
        list(pool.map(Claim.acquire, claims))

    places = {claim.locate() for claim in claims}
    assert len(places) == len(claims) and tmp_path in places
    assert list(tmp_path.rglob("evidence*")) == [tmp_path / "earlier-1/evidence.json"]
    assert tmp_path / "earlier-1" not in places


@pytest.mark.drills
def test_two_jobs_of_several_supervisors_lose_no_report(lab):
    are_intact = put(lab.folder / "shared", "nodes", "attempt-1/model.pt")
    first = Nodes(lab, ["sh", "-c", "until [ -e end ]; do sleep 0.05; done; exit 3"])
    lab.wait_for_files("shared/.trainmedic/1.top")

    Nodes(lab, ["sh", "-c", "exit 4"]).finish()
    (lab.folder / "end").touch()
    first.finish()

    assert are_intact() and statuses(first.folder) == {"earlier-1": 3, ".": 4}


def test_a_viewer_leaves_a_knock_file_that_is_not_ours(tmp_path):
    are_intact = put(tmp_path, ".knock")
    RunFolder(tmp_path).request(layout.PANEL_REQUEST)
    assert len(RunFolder(tmp_path).read_request(layout.PANEL_REQUEST)) == 16
    RunFolder(tmp_path).withdraw_request(layout.PANEL_REQUEST)
    assert are_intact() and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["notes.md", pytest.param("notes.html", marks=pytest.mark.drills)])
def test_a_report_costs_no_file_of_the_users(lab, name):
    shutil.copytree(SAVED, lab.folder / "run")
    put(lab.folder, name)
    is_intact = put(lab.folder / "run", name)

    results = [lab.plain([TRAINMEDIC, "report", "-o", file, "run"], text=True) for file in (name, name, f"run/{name}")]

    assert [result.returncode for result in results] == [0, 0, 2] and is_intact()
    assert f"what it held is now in {name}.~1~" in results[0].stderr
    assert [json.loads(file.read_text()) for file in lab.folder.glob("*~")] == [{"mine": name}]
