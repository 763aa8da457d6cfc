"""Tells from a launcher's variables and options whether this supervisor is one of several."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmedic import launchers
from trainmedic.launchers import number_in

MAX_SUPERVISORS = 2**17
UNNAMED = "nodes"  # the name of a job for which only the user has said that there are several

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps
_OPEN_MPI_JOB_VARIABLES = (
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "OMPI_MCA_orte_precondition_transports",
)
_SCHEDULER_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


class Placement(NamedTuple):
    """A supervisor's place among those of one job."""

    name: str  # the same for all supervisors of the job
    count: int  # type: ignore[assignment]
    # None if the launcher does not number them.
    index: int | None = None  # type: ignore[assignment]
    is_unique: bool = False  # no other run has this name
    shares_output: bool = False  # one launcher collects what all of them print
    is_elastic: bool = False  # the job outlives a node
    serves_jobs: bool = False  # the nodes are a cluster's, and any number of jobs run on them
    node_0: str = ""  # its name or address, maybe with a port, if the launcher tells

    @property
    def is_alone(self) -> bool:
        """Whether this supervisor has the whole job."""
        return self.count == 1

    @property
    def is_first(self) -> bool:
        """Whether it is the job's first or only supervisor. Without numbers, each one may be."""
        return not self.index

    @property
    def speaks_for_all(self) -> bool:
        """Whether it is to print what all supervisors would say alike."""
        return self.is_first or not self.shares_output


ALONE = Placement(UNNAMED, 1)


def find(
    environment: Mapping[str, str], command: Sequence[str], count: int | None = None
) -> Placement | None:
    """Return this supervisor's placement, or None if it has the whole job.

    `count` is the number of supervisors that the user has given, and overrides the launcher's.
    """
    placement = next(
        (place for place in _candidates(environment, command) if place and place.count > 1),
        ALONE,
    )
    if count is not None and count != placement.count:
        placement = placement._replace(count=count, index=None)
    if launchers.serves_jobs(command):
        # Its head and its workers are often started in different ways.
        given = Placement(UNNAMED, count) if count else placement
        placement = given._replace(is_elastic=True, serves_jobs=True)
    if 1 < placement.count <= MAX_SUPERVISORS and (placement.index or 0) < placement.count:
        return placement
    return None


def _candidates(
    environment: Mapping[str, str], command: Sequence[str]
) -> Iterator[Placement | None]:
    """Yield the placement by each kind of launcher, the innermost first."""
    yield _from_open_mpi(environment)
    yield _from_pmi(environment)
    if "TORCHELASTIC_RUN_ID" in environment:  # torchrun has started us, and collects our output
        yield _from_rank_variables(environment, shares_output=True)
    yield _from_slurm(environment)
    command_line = " ".join(command)
    if launchers.mentions_launcher(command_line, launchers.Trait.NAMES_RENDEZVOUS):
        yield _from_rendezvous(environment, command_line)
    yield _from_rank_variables(environment, shares_output=False)
    yield _from_rendezvous(environment, "")  # a Kubeflow pod, whose torchrun may be in a script


def _file_name(*parts: str | None) -> str:
    return re.sub(r"[^\w.-]+", "-", "-".join(filter(None, parts)), flags=re.ASCII)[:100]


def _slurm_step_name(environment: Mapping[str, str]) -> str | None:
    job = number_in(environment, "SLURM_JOB_ID")
    step = number_in(environment, "SLURM_STEP_ID")
    if job is None or step is None or step >= _FIRST_SPECIAL_STEP:
        return None
    if restarts := number_in(environment, "SLURM_RESTART_COUNT"):
        return f"slurm-{job}.{step}-restart{restarts}"
    return f"slurm-{job}.{step}"


def _is_in_interactive_shell(environment: Mapping[str, str]) -> bool:
    """Return whether we were typed into the shell of `srun -n8 --pty bash`.

    Only task 0 gets a terminal, and the other shells end at once. SLURM_PTY_PORT alone does not
    tell: `srun --pty trainmedic run` has it too, and so has every step that is started from that
    shell. There we are in the task's own process group, whereas the shell makes a new one for each
    command.
    """
    if "SLURM_PTY_PORT" not in environment or number_in(environment, "SLURM_PROCID"):
        return False
    return number_in(environment, "SLURM_TASK_PID") != os.getpgrp()


def _from_slurm(environment: Mapping[str, str]) -> Placement | None:
    name = _slurm_step_name(environment)
    count = number_in(environment, "SLURM_STEP_NUM_TASKS")
    if not (name and count) or _is_in_interactive_shell(environment):
        return None
    index = number_in(environment, "SLURM_PROCID")
    node_0 = _first_node_of_step(environment)
    return Placement(name, count, index, is_unique=True, shares_output=True, node_0=node_0)


def _first_node_of_step(environment: Mapping[str, str]) -> str:
    """Return r1n07 for Slurm's "r[1-2]n[07-09,12],login"."""
    nodes = environment.get("SLURM_STEP_NODELIST", "")
    return re.sub(r"\[([0-9]+)[^]]*\]", r"\1", nodes).partition(",")[0]


def from_skypilot(environment: Mapping[str, str]) -> Placement | None:
    """Place one supervisor for each node of a SkyPilot task. Those share no folder."""
    count = number_in(environment, "SKYPILOT_NUM_NODES") or 0
    index = number_in(environment, "SKYPILOT_NODE_RANK")
    addresses = environment.get("SKYPILOT_NODE_IPS", "").split()
    if not (addresses and 1 < count <= MAX_SUPERVISORS and index in range(count)):
        return None
    return Placement(_file_name("skypilot", addresses[0]), count, index, node_0=addresses[0])


def _from_open_mpi(environment: Mapping[str, str]) -> Placement | None:
    job = "".join(environment.get(name, "") for name in _OPEN_MPI_JOB_VARIABLES)
    count = number_in(environment, "OMPI_COMM_WORLD_SIZE")
    if not (job and count):
        return None
    name = f"mpi-{zlib.crc32(job.encode(errors='replace')):08x}"
    index = number_in(environment, "OMPI_COMM_WORLD_RANK")
    return Placement(name, count, index, is_unique=True, shares_output=True)


def _from_pmi(environment: Mapping[str, str]) -> Placement | None:
    """Read MPICH's and Intel MPI's variables. They name no run, so a scheduler's job must."""
    job = next(filter(None, map(environment.get, _SCHEDULER_JOB_VARIABLES)), None)
    count = number_in(environment, "PMI_SIZE")
    if not (job and count):
        return None
    index = number_in(environment, "PMI_RANK")
    step = _slurm_step_name(environment)
    # The step of an interactive shell outlasts many runs.
    if step and "SLURM_PTY_PORT" not in environment:
        node_0 = _first_node_of_step(environment)
        return Placement(step, count, index, is_unique=True, shares_output=True, node_0=node_0)
    return Placement(_file_name("mpi", job), count, index, shares_output=True)


def _from_rank_variables(environment: Mapping[str, str], shares_output: bool) -> Placement | None:
    """Place one supervisor for each rank, as Kubernetes operators and shell loops start them."""
    count = number_in(environment, "WORLD_SIZE")
    index = number_in(environment, "RANK")
    address, port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    if not (count and address and port) or index is None:
        return None
    # A PyTorchJob's RANK is the pod's, but its WORLD_SIZE counts the processes of all pods.
    is_whole_pod = "PET_NNODES" in environment and "LOCAL_RANK" not in environment
    if is_whole_pod and count != number_in(environment, "PET_NNODES"):
        return None
    name = _file_name("ranks", address, port, environment.get("TORCHELASTIC_RUN_ID"))
    return Placement(name, count, index, shares_output=shares_output, node_0=address)


def _from_rendezvous(environment: Mapping[str, str], command_line: str) -> Placement | None:
    """Place one supervisor for each node's torchrun or `accelerate launch`, by its options.

    torchrun takes any option that its command line lacks from a PET_ variable.
    """

    def option(*names: str) -> str | None:
        spellings = "|".join(name.replace("_", "[_-]") for name in names)
        given = re.search(rf"--(?:{spellings})[= ]+([^\s$]+)(?!\S)", command_line)
        return given[1] if given else environment.get(f"PET_{names[0].upper()}")

    counts = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", option("nnodes", "num_machines") or "")
    endpoint = option("rdzv_endpoint")
    address = option("master_addr", "main_process_ip")
    if not (counts and (endpoint or address)):
        return None
    fewest, most = counts.groups()
    port = option("master_port", "main_process_port") or "29500"
    name = _file_name("torchrun", endpoint or f"{address}:{port}", option("rdzv_id"))
    # Only the static rendezvous takes a node's number from its command line.
    is_static = option("rdzv_backend") in (None, "static")
    node_rank = option("node_rank", "machine_rank") or ""
    index = int(node_rank) if is_static and re.fullmatch("[0-9]+", node_rank) else None
    is_elastic = fewest not in (None, most)
    return Placement(
        name, int(most), index, is_elastic=is_elastic, node_0=endpoint or address or ""
    )
