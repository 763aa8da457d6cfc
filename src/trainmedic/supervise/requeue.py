"""Has Slurm requeue the job without some of its nodes, with the rights of the job's owner.

The job is never held. Slurm takes exclusions only for a pending job, and does not start a requeued
one for two minutes, which is the time to add them.
"""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainmedic.launchers import number_in
from trainmedic.report import words
from trainmedic.supervise import slurm

DEADLINE_S = 10.0  # for each command


class RequeueError(Exception):
    """The job cannot be requeued. The text is a clause that says why."""


@dataclass(frozen=True)
class Requeue:
    """A requeue that Slurm is expected to accept."""

    job: str
    nodes: tuple[str, ...]  # by Slurm's names
    excluded: str  # those, and the ones that the job had excluded before
    number: int  # of this restart

    def carry_out(self) -> None:
        """Requeue the job, which ends this process too. It blocks, and raises RequeueError."""
        update = f"update JobId={self.job} ExcNodeList={self.excluded}"
        # One process for both, as SIGKILL may follow the first command within a second.
        _run("scontrol", text=f"requeue {self.job}\n{update}\n")
        fields = _show(self.job)
        if fields.get("JobState") == "RUNNING":
            raise RequeueError("Slurm has refused it")
        if not set(self.nodes) <= _expand(_listed(fields, "ExcNodeList")):
            _run("scontrol", *update.split())


def find_job(variables: Mapping[str, str]) -> str | None:
    """Return the name by which Slurm knows this job and no other."""
    array = number_in(variables, "SLURM_ARRAY_JOB_ID")
    task = number_in(variables, "SLURM_ARRAY_TASK_ID")
    if array is not None and task is not None:  # one task's job id stands for the whole array
        return f"{array}_{task}"
    job = number_in(variables, "SLURM_JOB_ID")
    return None if job is None else str(job)


def plan(hosts: Sequence[str], limit: int) -> Requeue:
    """Return the requeue that leaves these hosts out. It blocks, and raises RequeueError."""
    job = find_job(os.environ)
    if job is None:
        raise RequeueError("this is no job of Slurm's")
    fields = _show(job)
    if obstacle := find_obstacle(fields, limit):
        raise RequeueError(obstacle)

    names = _names_by_host(fields["NodeList"])
    if unknown := [host for host in hosts if _short(host) not in names]:
        raise RequeueError(f"Slurm has given the job no node named {unknown[0]}")
    nodes = tuple(names[_short(host)] for host in hosts)
    if required := _expand(_listed(fields, "ReqNodeList")).intersection(nodes):
        raise RequeueError(f"the job asks for {min(required)} by name")

    excluded = ",".join(filter(None, (_listed(fields, "ExcNodeList"), *nodes)))
    partition = fields["Partition"]
    others = _run("sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N")
    left = set(others.split()) - _expand(excluded)
    if len(left) < len(_expand(fields["NodeList"])):
        too_few = words.counted(len(left), "node")
        raise RequeueError(f"it would wait for ever, with {too_few} left in partition {partition}")
    return Requeue(job, nodes, excluded, (number_in(fields, "Restarts") or 0) + 1)


def find_obstacle(fields: Mapping[str, str], limit: int) -> str | None:
    """Return why a job with these fields of `scontrol show job` is not to be requeued."""
    if fields.get("JobState") != "RUNNING":
        return "Slurm is ending the job already"
    if fields.get("BatchFlag") == "0":
        return "Slurm requeues only jobs of sbatch"
    if fields.get("Requeue") == "0":
        return "the job does not allow it; submit it with `sbatch --requeue`"
    restarts = number_in(fields, "Restarts") or 0
    if restarts >= limit:
        return f"Slurm has restarted it {words.counted(restarts, 'time')}; see --requeue-limit"
    return None


def _show(job: str) -> dict[str, str]:
    return slurm.job_fields(_run("scontrol", "--oneliner", "show", "job", job))


def _listed(fields: Mapping[str, str], name: str) -> str:
    return fields.get(name, "").replace("(null)", "")


def _expand(nodes: str) -> set[str]:
    """Return the names in a list such as "node[01-04],login"."""
    return set(_run("scontrol", "show", "hostnames", nodes).split()) if nodes else set()


def _names_by_host(nodes: str) -> dict[str, str]:
    """Return Slurm's name for each of these nodes, by that name and by its host's."""
    listing = _run("sinfo", "--noheader", "--all", "--Node", f"--nodes={nodes}", "--format=%N %n")
    rows = [row.split() for row in listing.splitlines()]
    return {_short(row[-1]): row[0] for row in rows} | {_short(row[0]): row[0] for row in rows}


def _short(host: str) -> str:
    return host.partition(".")[0]


def _run(*command: str, text: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, errors="replace", timeout=DEADLINE_S
        )
    except OSError as error:
        raise RequeueError(f"{command[0]} cannot be run here ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise RequeueError(f"{command[0]} gave no answer in {DEADLINE_S:g} s") from None
    if done.returncode:
        raise RequeueError(f"{command[0]} said: {words.first_line(done.stderr)}")
    return done.stdout
