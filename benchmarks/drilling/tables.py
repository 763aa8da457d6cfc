"""Scores as Markdown."""

import math
import statistics


def summary(scores):
    """A row for each contender."""
    head = ["", "provable faults freed", "median", "ranks ended", "unprovable faults freed", "median", "ranks ended"]
    head += ["right rank", "right line", "survivors", "false stops"]
    counted = _by([one for one in scores if not one.is_void], lambda one: one.contender.name)
    return _table(head, [[name, *_totals(own)] for name, own in counted.items()])


def analysed(scores):
    """A row for each analyser, on the dumps of each contender. The summary counts their answers for the contender."""
    rows = []
    for name, own in _by([one for one in scores if one.analyses], lambda one: one.contender.name).items():
        for analyser in own[0].analyses:
            answers = [one.analyses[analyser] for one in own]
            rows.append([analyser, name, *map(_share, zip(*answers, strict=True))])
    return rows and _table(["analyser", "dumps of", "right rank", "only other ranks", "right line"], rows)


def load(scores):
    loads = [one.outcome.load for one in scores]
    lines = [f"Load average: median {statistics.median(loads):.1f}, highest {max(loads):.1f}"]
    timed = _by([one.outcome for one in scores if one.outcome.freed_s], lambda outcome: outcome.alone)
    for alone, outcomes in sorted(timed.items(), reverse=True):
        times = [outcome.freed_s for outcome in outcomes]
        company = "with no other job starting up" if alone else "while other jobs started up"
        lines.append(f"Times taken {company}: {len(times)}, from {min(times):.1f} to {max(times):.1f} s")
    if void := sum(one.is_void for one in scores):
        lines.append(f"{void} runs did not come to their fault, and are not counted")
    return "\n".join(lines)


def details(scores):
    """A row for each drill."""
    names = list(_by(scores, lambda one: one.contender.name))
    rows = []
    for drill, own in _by(scores, lambda one: one.drill.name).items():
        cells = {one.contender.name: cell(one) for one in own}
        rows.append([drill, *(cells.get(name, "not run") for name in names)])
    return _table(["drill", *names], rows)


def cell(score):
    outcome = score.outcome
    if score.drill.kind == "healthy":
        words = ["stopped" if score.false_stop else "finished"]
    elif not outcome.faulted:
        words = ["did not come to the fault"]
    else:
        words = [_time(outcome.freed_s, outcome.cap_s), score.right_rank and "rank", score.right_line and "line"]
    return ", ".join(filter(None, [*words, outcome.survivors and f"{outcome.survivors} left"]))


def _totals(scores):
    kinds = _by(scores, lambda one: one.drill.kind)
    for kind in ("provable", "unprovable"):
        outcomes = [one.outcome for one in kinds.get(kind, [])]
        cap_s = min(one.outcome.cap_s for one in scores)
        yield _share(outcome.freed_s is not None for outcome in outcomes)
        yield _median([outcome.freed_s for outcome in outcomes], cap_s)
        yield _median([outcome.ranks_ended_s for outcome in outcomes], cap_s)
    yield _share(one.right_rank for one in scores)
    yield _share(one.right_line for one in scores)
    yield str(sum(one.outcome.survivors for one in scores))
    yield _share(one.false_stop for one in kinds.get("healthy", []))


def _median(times, cap_s):
    return _time(statistics.median(math.inf if one is None else one for one in times), cap_s) if times else ""


def _time(seconds, cap_s):
    return f"not within {cap_s:g} s" if seconds in (None, math.inf) else f"{seconds:.1f} s"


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


ALL = (details, summary, analysed, load)
