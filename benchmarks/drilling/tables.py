"""Scores as Markdown."""

import math
import statistics

from .trials import CAP_S


def summary(scores):
    """A row for each contender."""
    head = ["", "provable faults freed", "median", "unprovable faults freed", "median"]
    head += ["right rank", "right line", "survivors", "false stops"]
    return _table(head, [[name, *_totals(own)] for name, own in _by(scores, lambda one: one.contender.name).items()])


def details(scores):
    """A row for each drill."""
    names = list(_by(scores, lambda one: one.contender.name))
    rows = []
    for drill, own in _by(scores, lambda one: one.drill.name).items():
        cells = {one.contender.name: cell(one) for one in own}
        rows.append([drill, *(cells.get(name, "cannot run") for name in names)])
    return _table(["drill", *names], rows)


def cell(score):
    outcome = score.outcome
    if score.drill.kind == "healthy":
        words = ["stopped" if score.false_stop else "finished"]
    elif not outcome.faulted:
        words = ["ended before the fault"]
    else:
        words = [_time(outcome.freed_s), score.right_rank and "rank", score.right_line and "line"]
    return ", ".join(filter(None, [*words, outcome.survivors and f"{outcome.survivors} left"]))


def _totals(scores):
    kinds = _by(scores, lambda one: one.drill.kind)
    for kind in ("provable", "unprovable"):
        times = [math.inf if one.outcome.freed_s is None else one.outcome.freed_s for one in kinds.get(kind, [])]
        yield _share(map(math.isfinite, times))
        yield _time(statistics.median(times)) if times else ""
    yield _share(one.right_rank for one in scores)
    yield _share(one.right_line for one in scores)
    yield str(sum(one.outcome.survivors for one in scores))
    yield _share(one.false_stop for one in kinds.get("healthy", []))


def _time(seconds):
    return f"not within {CAP_S} s" if seconds in (None, math.inf) else f"{seconds:.1f} s"


def _share(answers):
    counted = [answer for answer in answers if answer is not None]
    return f"{sum(counted)} of {len(counted)}" if counted else ""


def _by(scores, key):
    groups = {}
    for score in scores:
        groups.setdefault(key(score), []).append(score)
    return groups


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
