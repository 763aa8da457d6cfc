"""Threads of one process that wait for each other in native code, where no Python stack shows it."""

from itertools import pairwise

from trainmedic.diagnose.finding import Finding, Row
from trainmedic.evidence import Sample
from trainmedic.evidence.vigil import Beat

Beats = dict[int, Beat]  # by thread id

GLOO_WORKER = "pt_gloo_runloop"
_ADVICE = "A library has taken its locks in the wrong order. `gdb -p {pid} -ex 'thread apply all bt'` shows which."
# The model's destructor then ends the group with the GIL held (as in PyTorch #56297).
_ON_GLOO = "On gloo this happens when a DDP model outlives its group: `del` it before destroy_process_group."


def behind(beats: Beats, tid: int) -> list[int]:
    """The thread, the one that it waits for, and so on until one repeats. Empty if none does."""
    chain = [tid]
    while (awaited := beats[chain[-1]].awaited) in beats:
        chain.append(awaited)
        if awaited in chain[:-1]:
            return chain
    return []


def find(beats: Beats, pid: int) -> list[int]:
    """One that holds up the main thread or the GIL."""
    starts = [pid, *(tid for tid, beat in beats.items() if beat.obstacle == "gil")]
    return next(filter(None, (behind(beats, tid) for tid in starts)), [])


def traps_the_gil(beats: Beats) -> bool:
    """No Python code will ever run again."""
    return any(beat.obstacle == "gil" and behind(beats, tid) for tid, beat in beats.items())


def explain(finding: Finding, beats: Beats, pid: int, sample: Sample) -> None:
    chain = find(beats, pid)
    names = {tid: beats[tid].name for tid in chain} | {one.tid: one.name for one in sample.threads if one.name}
    names[pid] = "the main thread"
    links = [
        f"waits for the GIL, held by {names[awaited]}"
        if beats[tid].obstacle == "gil"
        else f"waits in native code for {names[awaited]}"
        for tid, awaited in pairwise(chain)
    ]
    finding.rows.insert(0, Row("Why", f"{names[chain[0]]} {', which '.join(links)}"))
    if finding.cause in ("rank-stuck", "exit-hang"):
        is_gloo = any(beats[tid].name == GLOO_WORKER for tid in chain)
        finding.advice = [_ADVICE.format(pid=pid), *[_ON_GLOO] * is_gloo]
