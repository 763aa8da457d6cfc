"""Judges what a contender said against drills.json.

trainmedic is held to its report: only the culprit among `culprits`, and the line among its first three `locations`.
The rivals give no verdict, so they get the benefit of every doubt. Their rank is right if any one of their hints names
the culprit, whatever the others say, and their line if it is anywhere in any traceback or stack dump of any rank.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import harness

from . import hints
from .contenders import LIMIT_S, Contender
from .trials import Drill, Outcome


@dataclass(frozen=True)
class Score:
    drill: Drill
    contender: Contender
    folder: Path
    outcome: Outcome
    right_rank: bool | None  # None where the drill has no right answer
    right_line: bool | None
    report: dict
    analyses: dict  # for each analyser: whether it has the right rank, only other ranks, and the right line

    @property
    def is_void(self):
        return self.drill.kind != "healthy" and not self.outcome.faulted

    @property
    def false_stop(self):
        return self.drill.kind == "healthy" and self.outcome.status != 0

    @property
    def is_promised(self):
        """Whether trainmedic must get this one wholly right: only a limit can end an unprovable fault."""
        return self.contender.tool == "trainmedic" and self.contender.limited == (self.drill.kind == "unprovable")

    def broken_promises(self, deadline_s):
        facts, outcome = self.drill.facts, self.outcome
        if outcome.status is None:
            return ["never ended"]
        if not self.report:
            return [f"no readable report.json (exit {outcome.status})"]
        faults = [
            outcome.survivors and f"{outcome.survivors} processes left",
            self.report["cause"] not in facts["accept"] and f"says {self.report['cause']}",
        ]
        if facts["healthy"]:
            faults.append(outcome.status != 0 and f"exit {outcome.status}")
        elif not outcome.faulted:
            faults.append("ended before the fault")
        else:
            limit_s = deadline_s + LIMIT_S * self.contender.limited
            native = self.report.get("native") or {}
            missing = [
                want for key, want in facts.get("native", {}).items() if want and want not in (native.get(key) or "")
            ]
            faults += [
                outcome.status == 0 and "exit 0",
                (outcome.freed_s or 0) > limit_s and f"took over {limit_s} s",
                self.right_rank is False and "wrong rank",
                self.right_line is False and "wrong line",
                missing and f"native crash lacks {missing}",
            ]
        return [fault for fault in faults if fault]


def judge(drill, contender, folder, outcome):
    report, analyses = {}, {}
    if contender.tool == "trainmedic":
        report = _read_report(folder)
        guesses = [{culprit.get("rank") for culprit in report.get("culprits", [])}]
        places = [(place["file"], place["line"]) for place in report.get("locations", [])[:3]]
    else:
        guesses, places = hints.of_launcher(folder, drill)
    for name in contender.analysers if outcome.faulted else ():
        named, lines = hints.of_analyser(folder, drill, name)
        right = _right_rank(drill, named)
        analyses[name] = (right, not right and any(named), _right_line(drill, lines))
        guesses, places = guesses + named, places + lines
    right_rank, right_line = _right_rank(drill, guesses), _right_line(drill, places)
    return Score(drill, contender, folder, outcome, right_rank, right_line, report, analyses)


def _read_report(folder):
    try:
        return json.loads((folder / "run/report.json").read_text())
    except (OSError, ValueError):
        return {}


def _right_rank(drill, guesses):
    culprit = drill.facts["culprit"]
    if culprit is None:
        return None
    if culprit != "DRILL_RANK":
        return any(named and named <= set(culprit) for named in guesses)
    partner = {(drill.rank + 1) % drill.facts["nproc"]} if drill.facts.get("partner") else set()
    return any(named - partner == {drill.rank} for named in guesses)


def _right_line(drill, places):
    slack = drill.facts.get("line_within", 0 if drill.facts["line_on_stack"] else None)
    if slack is None:
        return None
    files = drill.facts.get("marked", [drill.script])
    marks = [mark for file in files for mark in harness.marked_lines(drill.folder / file, "<- fault")]
    return any(Path(file).name == name and abs(line - at) <= slack for file, line in places for name, at in marks)
