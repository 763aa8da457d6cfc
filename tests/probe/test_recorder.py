"""The adapters on entries that real torch made, and what a job is told when its recorder cannot be read."""

import json

import pytest
from harness import ROOT, rigged
from scenes import RECORDERS, adapter_for, recording

ON_NCCL = {
    "all_reduce": [("all_reduce", 8)],
    "barrier": [("barrier", 4)],
    "broadcast": [("broadcast", 8)],
    "reduce": [("reduce", 8)],
    "all_gather": [("all_gather", 8)],
    "all_gather_into_tensor": [("all_gather_into_tensor", 8)],
    "reduce_scatter_tensor": [("reduce_scatter_tensor", 16)],
    "all_to_all_single": [("all_to_all", None)],
    "gather": [("gather", None)],
    "scatter": [("scatter", None)],
    "coalesced_all_reduce": [("allreduce_coalesced", 20)],
    "send": [("send", None)],
    "recv": [("recv", None)],
    "batch": [("send", None), ("recv", None)],
}
ON_GLOO = ON_NCCL | {"barrier": [("barrier", None)], "send": [], "recv": [], "batch": [], "recv_any": []}
ON_NCCL |= {
    "uneven_all_gather": [("all_gather", None)],
    "reduce_scatter": [("reduce_scatter", 16)],
    "uneven_reduce_scatter": [("reduce_scatter", None)],
    "gather_single": [("gather", None)],
}
EXPECTED = {
    # Gloo's own recorder shows the collectives that it builds the others from.
    "gloo": ON_GLOO
    | {
        "all_gather_into_tensor": [("all_gather", 8)],
        "reduce_scatter_tensor": [("all_reduce", 16)],
        "coalesced_all_reduce": [("all_reduce", 20)],
    },
    "hooked-gloo": ON_GLOO,
    "nccl": ON_NCCL | {"all_reduce_in_a_batch": [("coalesced", None)], "broadcasts_in_a_batch": [("coalesced", None)]},
    "nccl2": ON_NCCL
    | {
        "all_reduce_in_a_batch": [("allreduce_coalesced", 20)],
        "broadcasts_in_a_batch": [("broadcast", 8), ("broadcast", 12)],
    },
}


def assert_is_read_as_expected(recorded, lacking=()):
    adapter = adapter_for(recorded)
    recorder = next(name for name in RECORDERS if type(adapter_for(recording(name))) is type(adapter))
    by_form = {form: adapter.read(entries, now_ns=0) for form, entries in recorded["forms"].items()}

    kinds = {form: [(op["kind"], op["size"]) for op in operations] for form, operations in by_form.items()}
    assert kinds == {form: expected for form, expected in EXPECTED[recorder].items() if form not in lacking}
    everything = [operation for operations in by_form.values() for operation in operations]
    assert all(operation["done"] and not operation["timed_out"] for operation in everything)
    assert {operation["peer"] for operation in everything if operation["kind"] in ("send", "recv")} <= {1}
    numbers = [operation["number"] for operation in everything if operation["peer"] is None]
    assert numbers == sorted(set(numbers))


@pytest.mark.parametrize("recorder", RECORDERS)
def test_each_recorders_entries_come_to_one_form(recorder):
    assert_is_read_as_expected(recording(recorder))


def test_so_do_the_entries_from_a_real_gpu():
    assert_is_read_as_expected(recording("gpu"), lacking=["gather_single"])  # which came after its torch


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_installed_torch_still_makes_such_entries(nccl_lab, backend):
    command = [nccl_lab.interpreter, ROOT / "tests/jobs/recorder_forms.py", backend, "entries.json"]

    nccl_lab.plain(command, check=True)

    assert_is_read_as_expected(json.loads((nccl_lab.folder / "entries.json").read_text()))


def test_a_job_is_told_what_is_watched(lab):
    run = lab.run(rigged(lab, "def main(rank): dist.monitored_barrier(dist.new_group()), train(*ddp())"))

    run.assert_healthy()
    assert run.coverage == ["2 ranks, gloo, steps and collectives seen"]


CHANGED_RECORDER = """
    import pickle

    def dump(*args, original=torch._C._distributed_c10d._dump_fr_trace):
        trace = pickle.loads(original(*args))
        for entry in trace.get("entries", ()):
            {change}
        return pickle.dumps(trace)

    torch._C._distributed_c10d._dump_fr_trace = dump

    def main(rank):
        model, optimizer = ddp()
        train(model, optimizer)
        time.sleep(3600 * rank)
        train(model, optimizer)
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("del entry['retired']", "cannot be read (KeyError: 'retired')"),
        ("entry['profiling_name'] = 'gloo:all_mix'", "an operation that trainmedic does not know, gloo:all_mix"),
        ("trace['entries'] = []", "does not hold all that were issued"),
    ],
)
def test_an_unreadable_recorder_is_warned_of_and_no_rank_is_named(lab, change, reason):
    run = lab.start(rigged(lab, CHANGED_RECORDER.format(change=change)), "--stall-timeout", "6")

    run.wait_for_stderr("cannot see the collectives on gloo")
    run.finish().assert_verdict("unknown", set())
    assert run.coverage == ["2 ranks, gloo, steps seen, collectives not seen"]
    assert run.stderr.count("cannot see") == 1
    assert [reason in line for line in run.report["not_collected"]] == [True]


def test_a_short_job_with_its_recorder_off_is_told_so(lab):
    source = "def main(rank): dist.monitored_barrier(), train(*ddp())"

    run = lab.run(rigged(lab, source), env={"TORCH_FR_BUFFER_SIZE": "0"})

    assert (run.status, run.report["cause"]) == (0, "none")
    assert "cannot see the collectives on gloo" in run.stderr
    assert ["TORCH_FR_BUFFER_SIZE" in line for line in run.report["not_collected"]] == [True]


def test_entries_are_dumped_in_a_stall_but_never_during_a_graph_capture(lab):
    source = """
        from _trainmedic_probe import graphs

        class Graph:
            def capture_begin(self): pass
            def capture_end(self): pass

        dumps = []
        def dump(entries, *others, original=torch._C._distributed_c10d._dump_fr_trace):
            dumps.append(entries)
            return original(entries, *others)

        def wait_for(condition):
            while not condition():
                time.sleep(0.05)

        def main(rank):
            torch.accelerator.Graph = Graph
            graphs.watch(torch)
            graph = Graph()
            graph.capture_begin()
            dist.barrier()
            torch._C._distributed_c10d._dump_fr_trace = dump
            wait_for(lambda: len(dumps) > 12)
            print("during", True in dumps)
            graph.capture_end()
            wait_for(lambda: True in dumps)
    """

    run = lab.run(rigged(lab, source, "launch(main, 1)"))

    run.assert_healthy()
    assert run.stdout == b"during False\n"


def test_subclasses_of_a_group_are_not_hooked(lab):
    source = """
        class Own(dist.ProcessGroup):
            pass

        def main(rank):
            print(Own(0, 1).allreduce.__func__ is dist.ProcessGroup.allreduce, dist.group.WORLD.allreduce.__name__)
    """

    run = lab.run(rigged(lab, source, "launch(main, 1)"))

    assert run.stdout == b"True allreduce\n"


def test_a_new_group_does_not_get_the_entries_of_a_destroyed_one_with_its_name(lab):
    source = """
        def main(rank):
            c10d = dist.distributed_c10d
            for life in range(2):
                c10d._world.group_count = 7  # from which torch makes the name
                c10d._world.pg_map[dist.group.WORLD] = "gloo", dist.FileStore(f"store{life}", 2)
                group = dist.new_group()
                time.sleep(3 * life * rank)
                dist.all_reduce(torch.ones(1 + life), group=group)
                dist.barrier()
                dist.destroy_process_group(group)
    """

    lab.run(rigged(lab, source)).assert_healthy()
