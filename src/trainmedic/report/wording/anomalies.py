"""The words for faults that a job trains on with, for its warnings and for its verdict."""

from collections.abc import Sequence

from trainmedic.diagnose import call_stacks
from trainmedic.diagnose.anomalies.nonfinite import Blowup
from trainmedic.diagnose.anomalies.verdict import Earlier
from trainmedic.diagnose.finding import Case, Fact
from trainmedic.evidence import Frame
from trainmedic.evidence.anomalies import Crossing, Drift, Onset
from trainmedic.report import words
from trainmedic.report.wording import dispatch
from trainmedic.report.wording.checkpoints import step_number
from trainmedic.report.wording.dispatch import Row

FINITE_AGAIN = "The loss and the weights are finite again"

_STATES = {
    "weights": "the weights are NaN",
    "scale": "the loss scale has collapsed",
    "loss": "the loss is not finite",
}
_BEGINNINGS = {
    "weights": "they first held NaN",
    "scale": "the gradients began to overflow",
}


def describe_warning(anomaly: Fact, case: Case) -> str:
    """Return the warning of a job that still runs, without its full stop."""
    text = words.sentence(dispatch.phrase(anomaly, case)).removesuffix(".")
    if isinstance(anomaly, Blowup) and (frame := call_stacks.own_frame(anomaly.onset.stack)):
        text += f" ({_line(frame)})"
    return f"{text}. The job is left running"


@dispatch.rows.register
def _earlier_rows(fact: Earlier, case: Case) -> list[Row]:
    return [Row("Also", dispatch.phrase(fact.anomaly, case))]


def _line(frame: Frame) -> str:
    return f"{call_stacks.file_name(frame.file)}:{frame.line}"


# Numbers that are not finite


@dispatch.phrase.register
def _blowup_phrase(fact: Blowup, case: Case) -> str:
    state = _STATES[fact.lasting] + words.prefixed(" on ", words.ranks(fact.ranks))
    return f"{state}: {_beginning(fact, case)}"


def _beginning(fact: Blowup, case: Case) -> str:
    if not fact.began_with_loss:
        return f"{_BEGINNINGS[fact.lasting]} {_when(fact.onset, case)}"
    whose = words.prefixed(" of ", words.ranks(fact.first_ranks))
    if fact.lasting == "loss" and fact.first_ranks == fact.ranks:
        return f"it has not been since {_when(fact.onset, case).partition(' ')[2]}"
    return f"the loss{whose} was first not finite {_when(fact.onset, case)}"


def _when(onset: Onset, case: Case) -> str:
    """Return "in step 5", or "in one of steps 3-5" if those were not all read."""
    last = onset.first_bad.steps
    first = onset.last_good.steps + 1 if onset.last_good else 0
    if first < last:
        return f"in one of steps {step_number(case, first, last)}"
    return f"in step {step_number(case, last)}"


@dispatch.rows.register
def _blowup_rows(fact: Blowup, case: Case) -> list[Row]:
    frame = call_stacks.own_frame(fact.onset.stack)
    if not fact.began_with_loss:
        return [Row("Loss", "was finite when it was last read before that", frame)]
    rows = [Row("Loss", f"not finite {_when(fact.onset, case)}", frame)]
    if fact.were_others_finite:
        rows.append(Row("Others", "their loss was still finite then"))
    return rows


@dispatch.advice.register
def _blowup_advice(fact: Blowup, case: Case) -> list[str]:
    resume = []
    if fact.lasting == "weights":
        resume = ["Resume from a checkpoint from before that step: later ones hold NaN."]
    if fact.began_with_loss:
        return resume
    return [
        *resume,
        "Look for an operation with no finite gradient there, such as sqrt, log or a norm at 0: "
        "`torch.autograd.set_detect_anomaly(True)` names it. Then look at the learning rate and "
        "the precision.",
    ]


# Collectives that pair up out of step


@dispatch.phrase.register
def _crossing_phrase(fact: Crossing, case: Case) -> str:
    when = f"at collective {fact.number} of their group"
    if fact.step:
        when = f"in step {step_number(case, fact.step)}"
    if fact.sizes:
        return (
            f"collectives of different sizes pair up, and hang or give wrong results: the "
            f"{fact.kind} at {_line(fact.frame)} had {fact.sizes[0]} bytes on "
            f"{words.ranks(fact.ranks)} and {fact.sizes[1]} on {words.ranks(fact.peers)}, "
            f"first seen {when}"
        )
    if fact.reductions:
        return (
            f"collectives with different reductions pair up, and give wrong results: the "
            f"{fact.kind} at {_line(fact.frame)} had {fact.reductions[0]} on "
            f"{words.ranks(fact.ranks)} and {fact.reductions[1]} on {words.ranks(fact.peers)}, "
            f"first seen {when}"
        )
    return (
        f"collectives pair up out of step, and give wrong results: the {fact.kind} of "
        f"{words.ranks(fact.ranks)} at {_line(fact.frame)} met that of {words.ranks(fact.peers)} "
        f"at {_line(fact.peer_frame)}, first seen {when}"
    )


@dispatch.rows.register
def _crossing_rows(fact: Crossing, case: Case) -> list[Row]:
    if fact.sizes:
        return _argument_rows(fact, [f"{size} bytes" for size in fact.sizes])
    if fact.reductions:
        return _argument_rows(fact, fact.reductions)
    return [
        Row(words.ranks(fact.ranks), f"called {fact.kind}", fact.frame),
        Row(words.ranks(fact.peers), f"called {fact.kind}", fact.peer_frame),
        Row(
            "Why",
            "one of these calls follows the other, and collectives pair up by their order alone",
        ),
    ]


def _argument_rows(fact: Crossing, arguments: Sequence[str]) -> list[Row]:
    return [
        Row(words.ranks(ranks), f"called {fact.kind} with {argument}", fact.frame)
        for ranks, argument in zip((fact.ranks, fact.peers), arguments, strict=True)
    ]


@dispatch.advice.register
def _crossing_advice(fact: Crossing, case: Case) -> list[str]:
    distrust = "Do not trust what these collectives have returned since then."
    if fact.sizes:
        return ["Give the tensor one shape and type on all ranks, by padding if need be.", distrust]
    if fact.reductions:
        return ["Pass the same `op` on all ranks.", distrust]
    return [
        "Make every rank call the same collectives in the same order. Look for a branch that "
        "depends on the rank or on the data, and that adds, skips or reorders one.",
        distrust,
    ]


# Replicas that differ


@dispatch.phrase.register
def _drift_phrase(fact: Drift, case: Case) -> str:
    since = f"after step {step_number(case, fact.step)}"
    if fact.equal_step is not None:
        since += f", and was equal after step {step_number(case, fact.equal_step)}"
    return (
        f"DDP's replicas have drifted apart: {fact.parameter} on {words.ranks(fact.ranks)} "
        f"differed from rank {fact.peer}'s {since}"
    )


@dispatch.rows.register
def _drift_rows(fact: Drift, case: Case) -> list[Row]:
    return [Row("Why", "DDP averages gradients only, so weights that once differ stay different")]


@dispatch.advice.register
def _drift_advice(fact: Drift, case: Case) -> list[str]:
    return [
        "Look for what only some ranks do: skip optimizer.step(), use another learning rate, or "
        "load or change weights. Call the DDP model itself and not its `.module`, and unfreeze "
        "parameters before DDP wraps them."
    ]
