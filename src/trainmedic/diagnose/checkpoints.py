"""What checkpoints add to a finding: a file that is damaged, and the step that a job resumed at."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from msgspec import Struct

from trainmedic.diagnose.facts import Consequence
from trainmedic.diagnose.finding import Case, Finding
from trainmedic.evidence import Evidence, Process
from trainmedic.evidence.checkpoints import Damage, Resumption
from trainmedic.launchers import number_in

MAX_ROWS = 2
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


class LoadFailure(Struct, frozen=True):
    """Processes failed because the file that they were loading is damaged."""

    processes: Sequence[Process]
    damage: Damage

    @property
    def is_data(self) -> bool:
        """Whether a DataLoader was reading the file, which is then no checkpoint."""
        frames = (frame for error in self.processes[0].raised[-1:] for frame in error.stack)
        return any(frame.file.endswith("/data/_utils/fetch.py") for frame in frames)


def add_checkpoint_context(case: Case, finding: Finding) -> Finding:
    """Return the finding with the damaged files. If one is the cause, it is also the summary."""
    if finding.cause == "none":
        return finding
    damage = fatal_damage(finding.culprits)
    if damage and finding.cause == "python-exception":
        failure = LoadFailure(finding.culprits, damage)
        rows = [Consequence(finding.summary), *finding.rows]
        return replace(finding, summary=failure, rows=rows, advice=[failure])
    damaged = all_damage(case.evidence)[:MAX_ROWS]
    return replace(finding, rows=[*finding.rows, *damaged], advice=[*finding.advice, *damaged[:1]])


def all_damage(evidence: Evidence) -> list[Damage]:
    """Return each damaged checkpoint once. What data workers read and write is data."""
    processes = (process for process in evidence.processes.values() if not process.data_worker)
    found = (damage for process in processes for damage in _damage_of(process))
    return list({damage.path: damage for damage in found}.values())


def fatal_damage(culprits: Iterable[Process]) -> Damage | None:
    """Return the damage that a culprit's last error is of, or follows from before any training.

    A job that has trained has got over the checkpoints that it could not load at its start.
    """
    for process in culprits:
        for error in process.raised[-1:]:
            links = [error] if error.counters.backwards else list(error.chain())
            for damage in _damage_of(process):
                if damage.error and any(_is_same(damage.error, link.text) for link in links):
                    return damage
    return None


def _is_same(error_start: str, error: str) -> bool:
    return error.startswith(error_start.removesuffix(": "))  # as one without a message ends


def _damage_of(process: Process) -> list[Damage]:
    return process.checkpoints.damage if process.checkpoints else []


def first_step(processes: Iterable[Process]) -> int:
    """Return what to add to the counted steps of these ranks to get the job's own."""
    return next((known.step for known in _resumptions(processes) if known.step), 0)


def counts_only_this_attempt(case: Case) -> bool:
    """Return whether the job may have resumed, at a step that is not known."""
    mains = case.rank_map.mains
    if first_step(mains):
        return False
    was_restarted = any(
        number_in(main.environment, name) for main in mains for name in _RESTART_COUNTS
    )
    return was_restarted or case.evidence.attempt > 1 or bool(_resumptions(mains))


def _resumptions(processes: Iterable[Process]) -> list[Resumption]:
    records = filter(None, (process.checkpoints for process in processes))
    return [checkpoints.resumption for checkpoints in records if checkpoints.resumption]
