"""The rules on faults that a job trains on with, on built readings."""

import textwrap

import pytest

from trainmedic.diagnose.anomalies import arguments, crossings, drift, members, nonfinite
from trainmedic.diagnose.anomalies.call_order import SourceFile
from trainmedic.evidence import Counters, Frame
from trainmedic.evidence.anomalies import Nonfinite, Onset
from trainmedic.evidence.readings import (
    GroupIdentity,
    MemberReadings,
    RankNonfinite,
    Readings,
    SampledCall,
    SampledSite,
    WeightSample,
)

WORLD = "29500/2"


def member(rank, created_s=0.0, updated_s=9.0, **samples):
    return MemberReadings(WORLD, rank, GroupIdentity("0", 0, created_s), updated_s, **samples)


# Sizes and reductions


def find_resized(*calls_by_rank, kind="all_reduce", backend="nccl"):
    """Each rank has the numbers and sizes of its calls, between a first and a last one that all agree on."""
    site = SampledSite(kind, (Frame("job.py", 3, "main"),))
    ranks = [
        member(rank, calls=[SampledCall(backend, number, 0, -1, 0, size) for number, size in [(0, 8), *calls, (99, 8)]])
        for rank, calls in enumerate(calls_by_rank)
    ]
    return arguments.find(Readings({0: site}, ranks))


def test_the_rank_with_the_rare_size_is_at_fault_from_its_first_such_call():
    usual = [(1, 32), (2, 32), (3, 32)]

    found = find_resized(usual, [(1, 32), (2, 28), (3, 24)], usual)

    assert (found.number, found.ranks, found.peers, found.sizes) == (2, (1,), (0, 2), (28, 32))
    assert found.are_ranks_at_fault


def test_sizes_may_differ_between_calls_within_a_batch_and_where_the_kind_or_the_backend_deals_with_it():
    assert not find_resized([(1, 8), (2, 16)], [(1, 8), (2, 16)])
    assert not find_resized([(1, 8), (1, 16)], [(1, 8)])
    assert not find_resized([(1, 8)], [(1, 16)], kind="all_to_all")
    assert not find_resized([(1, 8)], [(1, 16)], backend="gloo")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_rank_with_the_rare_reduction_is_at_fault(backend):
    site = SampledSite("all_reduce", (Frame("job.py", 3, "main"),))
    usual, odd = ["SUM", "MAX", "SUM", "SUM"], ["SUM", "MAX", "MIN", "SUM"]
    ranks = [
        member(rank, calls=[SampledCall(backend, number, 0, -1, 0, 8, name) for number, name in enumerate(names)])
        for rank, names in enumerate([odd, usual, usual])
    ]

    found = arguments.find(Readings({0: site}, ranks))

    assert (found.number, found.ranks, found.peers, found.are_ranks_at_fault) == (2, (0,), (1, 2), True)
    assert (found.reductions, found.sizes) == (("MIN", "SUM"), None)
    assert not arguments.find(Readings({0: site}, ranks[1:]))


@pytest.mark.parametrize(
    ("backend", "other", "is_found"),
    [("nccl", "", False), ("nccl", "PREMUL_SUM", False), ("gloo", "AVG", False), ("nccl", "AVG", True)],
)
def test_a_sum_may_meet_an_unknown_reduction_or_one_that_only_scales_its_own_values(backend, other, is_found):
    site = SampledSite("all_reduce", (Frame("job.py", 3, "main"),))
    ranks = [
        member(rank, calls=[SampledCall(backend, number, 0, -1, 0, 8, name, number) for number in range(3)])
        for rank, name in enumerate(["SUM", other])
    ]

    assert bool(arguments.find(Readings({0: site}, ranks))) == is_found


# Crossings


def find_crossing(source, *orders, roots=None):
    """Each order has a rank's calls, each as the letters that mark its lines from the outermost. A dot ends a step."""
    lines = textwrap.dedent(source).splitlines()
    marks = {text[-1]: number for number, text in enumerate(lines, 1) if text[-3:-1] == "# "}
    parts = []
    for rank, order in enumerate(orders):  # each on a node of its own, which numbers the sites in its own way
        names = list(dict.fromkeys(order.replace(".", "").split()))
        stacks = (tuple(Frame("job.py", marks[mark], f"f{depth}") for depth, mark in enumerate(name)) for name in names)
        sites = {number: SampledSite("all_reduce", stack[::-1]) for number, stack in enumerate(stacks)}
        made = [(step, name) for step, text in enumerate(order.split(".")) for name in text.split()]
        calls = [
            SampledCall("nccl", number, names.index(name), roots[number % len(roots)] if roots else -1, step)
            for number, (step, name) in enumerate(made, 1)
        ]
        parts.append(Readings(sites, [member(rank, calls=calls)]))
    readings = members.merge(parts)
    suspects = crossings.find_suspects(readings)
    files = {name: SourceFile("\n".join(lines)) for name in crossings.files_to_read(suspects, readings.sites)}
    return next(filter(None, (crossings.confirm(suspect, readings.sites, files) for suspect in suspects)), None)


TWO_ORDERS = """
    if odd:
        reduce(accuracy)  # c
        reduce(  # d
            loss)
    else:
        reduce(loss)  # a
        reduce(accuracy)  # b
"""
EXTRA = "reduce(loss)  # a\nif odd:\n    reduce(other)  # b"
CROSSED = {
    "one call too many beside only one other": (EXTRA, "a. a. a. a", "a b. a. a"),
    "the same on the first rank": (EXTRA, "a b. a b. a", "a. a. a. a. a"),
    "written in two orders": (TWO_ORDERS, "a b a b", "a b c d"),
    "one call missed": ("if has_loss:\n    reduce(loss)  # a\nreduce(count)  # b", "a b a b a", "a b b a b"),
    "one call too many": ("reduce(loss)  # a\nreduce(count)  # b\nlog()  # x", "a b a b a", "a b x a b"),
    "one name for both": ("reduce(t)  # a\nreduce(t)  # b", "a b a b a", "a b b a b"),
    "in one expression": ("log({\n1: mean(x),  # a\n2: mean(y),  # b\n})", "a b a b a", "a b b a b"),
    "through a helper": ("mean(x)  # a\nmean(y)  # b\nif many:\n    reduce(t)  # h", "ah bh ah bh", "bh ah bh ah"),
    "a loop over metrics": ("for m in ms:\n    reduce(m)  # a\nreduce(loss)  # b", "a a b a a b", "a b a a b a"),
}
STAND_INS = {
    "padding for fewer micro-batches": (EXTRA, "a b. a a. a b.", "a a. a b. a a."),
    "a last call before a loop": (
        "for x in data:\n    sync(1)  # a\nmore = sync(0)  # b\nwhile more:\n    more = sync(0)  # c",
        "a a a b a b c c",
        "a b c c a a a b",
    ),
    "two branches": ("if data:\n    reduce(loss)  # a\nelse:\n    reduce(zero)  # b", "a b a b", "a b b a"),
    "two ifs": ("if data:\n    reduce(loss)  # a\nif not data:\n    reduce(zero)  # b", "a b a b", "a b b a"),
    "continue": ("for _ in x:\n  if no:\n    reduce(zero)  # a\n    continue\n  reduce(loss)  # b", "a b", "b a"),
    "a handler": ("try:\n    reduce(f())  # a\nexcept E:\n    reduce(zero)  # b", "a b a b", "a b b a"),
    "an expression": ("(reduce(x)  # a\n if data else\n reduce(zero))  # b", "a b a b", "a b b a"),
    "the end of a with": ("with Join(model):  # a\n    model(batch)  # b", "b b a b a a", "b a a b b a"),
    "a loader that votes": ("for x in together(data):  # a\n    reduce(x)  # b", "a b", "b a"),
    "the end of the data": (
        "for x in data:\n    if reduce(more):  # a\n        break\nreduce(done)  # b",
        "a a a b",
        "a b a a",
    ),
    "the same in two functions": (
        "train()  # a\ndrain()  # b\nreduce(more)  # c\nwhile reduce(done):  # d\n    pass",
        "ac ac bd ac bd bd",
        "ac bd bd ac ac bd",
    ),
    "one order written twice": (
        "if main:\n    reduce(x)  # a\n    reduce(y)  # b\nelse:\n    reduce(x)  # c\n    reduce(y)  # d",
        "a b a b",
        "c d c d",
    ),
    "one name in two branches": (
        "if main:\n    reduce(t)  # a\n    reduce(t)  # b\nelse:\n    reduce(t)  # c\n    reduce(t)  # d",
        "a b a b",
        "c d c d",
    ),
    "zeros in two places": (
        "if main:\n    reduce(x)  # a\n    reduce(zero)  # b\nelse:\n    reduce(zero)  # c\n    reduce(y)  # d",
        "a b a b",
        "c d c d",
    ),
    "a source that is not Python": ("reduce(x  # a\nreduce(y)  # b", "a b", "b a"),
}


@pytest.mark.parametrize("name", CROSSED)
def test_calls_that_both_ranks_make_and_pair_crosswise_are_found(name):
    assert find_crossing(*CROSSED[name])


@pytest.mark.parametrize("name", STAND_INS)
def test_a_call_that_stands_in_for_another_is_no_crossing(name):
    assert find_crossing(*STAND_INS[name]) is None


def test_broadcasts_cross_only_if_they_have_one_root():
    assert find_crossing(TWO_ORDERS, "a b a b", "c d c d", roots=[0])
    assert find_crossing(TWO_ORDERS, "a b a b", "c d c d", roots=[0, 1]) is None


@pytest.mark.parametrize(
    ("orders", "at_fault"),
    [
        (("a b a b", "a b c d"), (1,)),
        (("a b c d", "a b a b"), (0,)),
        (("c d", "a b", "a b"), (0,)),
        (("a b", "c d"), None),
    ],
)
def test_the_minority_or_else_the_rank_that_changed_is_at_fault(orders, at_fault):
    crossing = find_crossing(TWO_ORDERS, *orders)

    assert (crossing.ranks if crossing.are_ranks_at_fault else None) == at_fault
    assert {crossing.frame.line, crossing.peer_frame.line} == {3, 7}


# Drift


def weights(*sums, collectives_ahead=0):
    return [WeightSample(step, step + collectives_ahead, step, {"w": (value, 10.0)}) for step, value in enumerate(sums)]


def find_drift(*replicas):
    return drift.find(Readings(members=list(replicas)))


def test_the_replica_that_differs_from_the_others_is_named_even_if_it_is_the_first():
    usual = weights(1, 1, 1, 1, 1)

    found = find_drift(member(0, weights=weights(1, 1, 2, 2, 2)), member(1, weights=usual), member(2, weights=usual))

    assert (found.ranks, found.peer, found.step, found.equal_step) == ((0,), 1, 2, 1)


@pytest.mark.parametrize(
    "other",
    [
        member(1, weights=weights(2, 2, 2, 2, 1)),
        member(1, weights=weights(1, 1, 1, 2, 2)),
        member(1, weights=weights(*[1 + 1e-6] * 5)),
        member(1, weights=weights(2, 2, 2, 2, 2, collectives_ahead=1)),
        member(1, weights=weights(2, 2, 2, 2, 2), created_s=20.0, updated_s=30.0),
        member(0, weights=weights(2, 2, 2, 2, 2)),
    ],
    ids=["equal again", "briefly", "rounding", "at another point", "after a restart", "of another job"],
)
def test_weights_that_differ_so_are_no_drift(other):
    assert find_drift(member(0, weights=weights(1, 1, 1, 1, 1)), other) is None


# Numbers that are not finite


def onset(last_good, first_bad):
    return Onset(Counters(steps=first_bad, backwards=first_bad + 1), Counters(steps=last_good, backwards=last_good + 1))


def find_blowup(weights_onset, *losses):
    records = [
        RankNonfinite(WORLD, rank, Nonfinite("weights", weights_onset, loss)) for rank, loss in enumerate(losses)
    ]
    (blowup,) = nonfinite.find(records)
    return blowup


def test_a_rank_is_first_only_if_the_others_were_read_as_finite_then():
    sure = find_blowup(onset(4, 5), onset(5, 6), onset(4, 5))
    unsure = find_blowup(onset(0, 50), onset(10, 60), onset(0, 50))

    assert (sure.first_ranks, sure.were_others_finite) == ((1,), True)
    assert (unsure.first_ranks, unsure.were_others_finite) == ((0, 1), False)


def test_weights_that_went_bad_before_any_loss_blame_no_rank():
    blowup = find_blowup(onset(4, 5), onset(5, 6), onset(5, 6))

    assert (blowup.began_with_loss, blowup.first_ranks, blowup.onset.first_bad.steps) == (False, (), 5)
