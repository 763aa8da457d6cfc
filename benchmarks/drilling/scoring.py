"""Judges what a contender said against drills.json.

trainmedic is held to its report: only the culprit among `culprits`, and the line among its first three `locations`.
The rivals give no verdict, so they get the benefit of every doubt. Their rank is right if any of their hints names the
culprit or if it alone printed no error, and their line if it is anywhere in any traceback or stack dump of any rank.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import harness

from .contenders import LIMIT_S, Contender
from .trials import Drill, Outcome

ERROR = r"(?:\[rank|Rank )(\d+)(?:\]: Traceback|: UNCAUGHT EXCEPTION)"
RANK_HINTS = (  # of each, the first match
    r"Root Cause \(first observed failure\):.*?rank\s*: (\d+)",
    r"failed \(exitcode: -?\d+\) local_rank: (\d+)",
    r"\[workload:\S*?\((\d+)\)[^\n]*Did not get \w+ heartbeat",
    r"\(local_rank: (\d+)\)\s*exitcode\s*: -(?!15)",  # dead of a signal that is not the launcher's
    r"local_rank=(\d+), pid=\d+, exitcode=-(?!15)",
    ERROR,
)
FRAME = r'File "([^"]+)", line (\d+)'


@dataclass(frozen=True)
class Score:
    drill: Drill
    contender: Contender
    folder: Path
    outcome: Outcome
    right_rank: bool | None  # None where the drill has no right answer
    right_line: bool | None
    report: dict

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
    if contender.tool == "trainmedic":
        report = _read_report(folder)
        guesses = [{culprit.get("rank") for culprit in report.get("culprits", [])}]
        places = [(place["file"], place["line"]) for place in report.get("locations", [])[:3]]
    else:
        report, output = {}, (folder / "output.txt").read_text(errors="replace")
        guesses = [{int(found[1])} for hint in RANK_HINTS if (found := re.search(hint, output, re.DOTALL))]
        quiet = set(range(drill.facts["nproc"])) - set(map(int, re.findall(ERROR, output)))
        guesses += [quiet] if len(quiet) == 1 else []
        places = [(file, int(line)) for file, line in re.findall(FRAME, output)]
    return Score(drill, contender, folder, outcome, _right_rank(drill, guesses), _right_line(drill, places), report)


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
