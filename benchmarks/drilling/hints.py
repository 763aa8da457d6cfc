"""What a reader could take from a rival's output: guesses at the rank, each a set, and the lines of its stacks."""

import re
from collections import defaultdict
from pathlib import Path

ERROR = r"(?:\[rank|Rank )(\d+)(?:\]: Traceback|: UNCAUGHT EXCEPTION)"
FIRST_ONLY = (  # later matches are victims
    r"Root Cause \(first observed failure\):.*?rank\s*: (\d+)",
    r"failed \(exitcode: -?\d+\) local_rank: (\d+)",
    r"\[workload:\S*?\((\d+)\)[^\n]*has been open for",
    r"\(local_rank: (\d+)\)\s*exitcode\s*: -(?!15)",  # dead of a signal that is not the launcher's
    r"local_rank=(\d+), pid=\d+, exitcode=-(?!15)",
    r"Ranks? ([\d, ]+) failed to pass monitoredBarrier",
    r"\[([\d, ]+)\] (?:finished collective|joined but didn't finish)",  # the report of a desync
    ERROR,
)
ALL_BUT_ONE = (  # each rank says something of itself, and the one that differs stands out
    r"(?P<rank>\d+)(?P<said>\]: Traceback|: UNCAUGHT EXCEPTION)",
    r"Rank (?P<rank>\d+)\] Watchdog caught collective operation timeout: WorkNCCL\((?P<said>.*?), Timeout",
    r"between collectives on ranks\. Rank (?P<rank>\d+) is running collective: (?P<said>.*?), but Rank",
)
OF_ANALYSERS = {
    "torchfrtrace": (r"missing ranks: \{([\d, ]+)\}", r"missed FR dumps from ranks \(\{([\d, ]+)\}"),
    "fr_attribution": (r"(?m)^\S+\s*\|.*\|\s*([\d, ]+)$",),
}
FRAMES = (  # of Python, py-spy, the Flight Recorder, and NCCL's watchdog
    r'File "([^"]+)", line (\d+)',
    r"\(([^\s():]+\.py):(\d+)\)",
    r" (?:at|from) (\S+\.py):(\d+)",
)
CAPTURE = r"(?s)=== BEGIN [^\n]*global_rank=(\d+)(.*?)=== END"  # of ft_launcher's dumps


def of_launcher(folder, drill):
    """From all that a run printed and dumped, but for the Flight Recorder's dumps."""
    ranks = range(drill.facts["nproc"])
    captures = re.findall(CAPTURE, _read(folder, "diags/*/*.txt"))
    stacks = {
        rank: _read(folder, f"stacks{rank}.txt") + "".join(text for of, text in captures if int(of) == rank)
        for rank in ranks
    }
    output = _read(folder, "output.txt") + _read(folder, "logs/*.log") + "".join(stacks.values())
    guesses = [_numbers(found[1]) for hint in FIRST_ONLY if (found := re.search(hint, output, re.DOTALL))]
    for hint in ALL_BUT_ONE:
        said = {int(found["rank"]): found["said"] for found in re.finditer(hint, output)}
        guesses += _two_camps({rank: said.get(rank) for rank in ranks})
    guesses += _two_camps({rank: "Traceback" in text for rank, text in stacks.items()})
    guesses += _two_camps({rank: _own_lines(text, drill) for rank, text in stacks.items()})
    return guesses, _places(output)


def of_analyser(folder, drill, name):
    output = _read(folder, f"{name}.txt")
    guesses = [_numbers(found[1]) for hint in OF_ANALYSERS[name] if (found := re.search(hint, output))]
    if errors := re.search(r"error msg: .*", output):
        # torchfrtrace blames all that differ from the first dump that it read, which may be the culprit's.
        blamed = set(map(int, re.findall(r"Culprit rank (\d+)", errors[0])))
        others = set(range(drill.facts["nproc"])) - blamed
        guesses += [blamed, others] if len(others) == 1 else [blamed]
    return guesses, _places(output)


def _read(folder, pattern):
    return "".join(path.read_text(errors="replace") for path in sorted(folder.glob(pattern)))


def _numbers(text):
    return set(map(int, re.findall(r"\d+", text)))


def _places(text):
    return [(file, int(line)) for frame in FRAMES for file, line in re.findall(frame, text)]


def _own_lines(text, drill):
    own = {Path(drill.script).name, "common.py"}
    return frozenset((Path(file).name, line) for file, line in _places(text) if Path(file).name in own)


def _two_camps(by_rank):
    camps = defaultdict(set)
    for rank, value in by_rank.items():
        camps[value].add(rank)
    return list(camps.values()) if len(camps) == 2 else []
