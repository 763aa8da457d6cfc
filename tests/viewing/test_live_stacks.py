"""`trainmedic stacks`, on real jobs and on made-up dumps."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, TRAINMEDIC, marked_lines, rigged, wait_for
from nodes import Nodes

from trainmedic.evidence import Frame
from trainmedic.evidence.panel import Activity, Panel, PanelRow
from trainmedic.evidence.stack_dump import DumpedProcess, DumpedThread, StackDump
from trainmedic.report.terminal import Style
from trainmedic.viewing import stack_listing, stacks
from trainmedic.viewing.table import TopView

ONE_IS_LATE = """
    def main(rank):
        model, optimizer = ddp()
        train(model, optimizer)
        open(f"trained{rank}", "w").close()
        while rank == 1 and not os.path.exists("over"): time.sleep(0.05)  # <- fault
        train(model, optimizer)
"""
SLEEPER = """
    import os, time
    open("began" + os.environ.get("RANK", ""), "w").write(str(os.getpid()))
    while not os.path.exists("over"): time.sleep(0.2)
"""


def ask(lab, *arguments):
    return lab.plain([TRAINMEDIC, "stacks", *map(str, arguments)], text=True)


def groups_in(lab, *arguments):
    result = ask(lab, "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["groups"]


def own_line(group):
    return next(frame["line"] for frame in group["frames"] if frame["is_own"])


def test_the_odd_rank_comes_first_and_the_job_ends_as_it_would_have(lab):
    run = lab.start(rigged(lab, ONE_IS_LATE, "launch(main, 3)"), folder=False)
    ((_, line),) = marked_lines(lab.folder / "job.py")
    lab.wait_for_files("trained0", "trained1", "trained2")

    shown = wait_for(lambda: re.search(r"^> rank 1 on \S+, pid \d+: .*", ask(lab).stdout, re.MULTILINE | re.DOTALL))[0]
    lab.write("over", "")

    assert f"\n    job.py:{line} main  while rank == 1 and not" in shown
    assert re.search(r"\n\nranks 0, 2 on \S+: wait in all_reduce #\d+ .*\n    torch/autograd/graph.py:\d+ ", shown)
    assert (run.finish().status, "Deadlock" in run.stderr) == (0, False)
    late = ask(lab)
    assert (late.returncode, late.stdout, "has ended" in late.stderr) == (2, "", True)


@pytest.mark.parametrize("way", [pytest.param("folder", marks=pytest.mark.cluster), "tcp"])
def test_every_node_answers_and_a_silent_one_is_named(lab, way):
    apart = {"folders": [lab.folder / "run0", lab.folder / "run1"], "env": [{"TRAINMEDIC_SECRET": "a" * 32}] * 2}
    nodes = Nodes(lab, lab.python(SLEEPER), **(apart if way == "tcp" else {}))
    folders = apart["folders"] if way == "tcp" else [nodes.folder] * 2
    lab.wait_for_files("began0", "began1")
    wait_for(lambda: all((folder / "nodes").exists() for folder in folders))

    with ThreadPoolExecutor() as pool:  # two viewers at once, one on each node
        answers = list(pool.map(lambda folder: groups_in(lab, folder), folders))

    for (group,) in answers:
        assert [(member["rank"], member["host"]) for member in group["members"]] == [(n, nodes.host(n)) for n in (0, 1)]
        assert own_line(group) == 3
    if way == "folder":
        os.kill(nodes.runs[1].supervisor, signal.SIGSTOP)
        partial = json.loads(ask(lab, "--json", nodes.folder).stdout)
        os.kill(nodes.runs[1].supervisor, signal.SIGCONT)
        assert [group["ranks"] for group in partial["groups"]] == [[0]]
        assert partial["not_collected"] == [f"No stacks came from {nodes.host(1)}."]
    lab.write("over", "")
    assert nodes.finish().statuses == [0, 0]


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_rank_that_holds_the_gil_and_a_data_worker_that_is_awaited(lab):
    source = """
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                open("loading", "w").close(); time.sleep(600)  # password = "hunter2hunter2"

        def main(rank):
            if rank == 0:
                list(torch.utils.data.DataLoader(Data(), num_workers=1))
            open("holding", "w").close(); ctypes.PyDLL(None).sleep(600)  # <- fault
    """
    run = lab.start(rigged(lab, source))
    ((_, line),) = marked_lines(lab.folder / "job.py")
    lab.wait_for_files("loading", "holding")

    groups = {(group["kind"], *group["ranks"]): group for group in groups_in(lab, run.folder)}

    assert groups.keys() == {("rank", 0), ("rank", 1), ("data-worker", 0)}
    assert own_line(groups["rank", 1]) == line
    assert groups["data-worker", 0]["frames"][0]["function"] == "__getitem__"
    assert "hunter2" not in "".join(file.read_text() for file in run.folder.glob("stacks/*"))
    assert len(groups_in(lab, "--all", run.folder)) > 3


@pytest.mark.drills
@pytest.mark.not_in_ci
def test_a_deadlock_is_proven_while_stacks_are_asked_for_without_pause(lab):
    source = """
        def main(rank):
            train(*ddp())
            open(f"trained{rank}", "w").close()
            while not os.path.exists("go"): time.sleep(0.05)
            dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))
    """
    run = lab.start(rigged(lab, source, "launch(main, 3)"), "--stall-timeout", "off")
    lab.wait_for_files("trained0", "trained1", "trained2")

    wait_for(lambda: ask(lab, run.folder).returncode or not lab.write("go", ""))

    assert (run.finish().status, run.report["certainty"], run.ranks) == (124, "proven", {2})


@pytest.mark.not_in_ci
def test_on_nccl_a_rank_that_has_run_on_shows_where_it_issued_the_operation(nccl_lab):
    lab = nccl_lab
    script = lab.write(
        "job.py",
        """
        import os, time, torch, torch.distributed as dist
        from gpus import choose_gpu
        choose_gpu(rank := int(os.environ["RANK"]), 3)
        dist.init_process_group("nccl")
        value = torch.ones(1, device="cuda")
        dist.all_reduce(value); value.item()
        while rank == 1 and not os.path.exists("over"): time.sleep(0.05)
        dist.all_reduce(value)
        value.item()
        dist.destroy_process_group()
        """,
    )
    run = lab.start(
        ["torchrun", "--standalone", "--nproc-per-node=3", script], env={"PYTHONPATH": f"{ROOT}/tests/jobs"}
    )

    pattern = (
        r"ranks 0, 2 on \S+: wait in all_reduce #2, issued at job.py:8 <module>\n    job.py:9 <module>  value.item"
    )
    wait_for(lambda: re.search(pattern, ask(lab, run.folder).stdout))
    lab.write("over", "")

    assert run.finish().status == 0


def test_a_large_job_takes_a_few_lines_and_its_text_stays_text():
    usual, odd = (Frame("/job/train.py", 9, "main"),), (Frame("/job/\x1b[2J.py", 5, "load"),)
    idle = (Frame("/usr/lib/python3.11/threading.py", 320, "wait"),)

    def node(number):
        processes = [
            DumpedProcess(
                kind="rank",
                rank=rank,
                pid=rank % 8,
                threads=[DumpedThread("main", rank == 77), DumpedThread("other", 2, "pin"), DumpedThread("other", 9)],
            )
            for rank in range(8 * number, 8 * number + 8)
        ]
        return StackDump(format=1, requests=(), host=f"n{number}", processes=processes, stacks=[usual, odd, idle])

    row = PanelRow(rank=0, pid=0, now=Activity("waiting", "waits in a sample of another moment"))
    view = TopView([Panel(format=1, serial=1, host="n0", command=("train",), rows=[row])])
    found = stacks.arrange(view, list(map(node, range(128))), ["n128"])

    assert stack_listing.render(found, Style(directory="/job"), shows_all=False).splitlines() == [
        "Running for 0 s: train",
        "",
        "rank 77 on n9, pid 5",
        "    \\x1b[2J.py:5 load",
        "",
        "ranks 0-76, 78-1023 on n0, n1, n2 and 125 more",
        "    train.py:9 main",
        "",
        "No stacks came from n128.",
        "--all adds the stacks of 1024 more threads.",
    ]
    assert ", in the thread pin\n    threading.py:320 wait\n" in stack_listing.render(found, Style(), shows_all=True)
