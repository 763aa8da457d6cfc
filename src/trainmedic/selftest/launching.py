"""The command line and the variables that start a scenario's job on this host alone."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainmedic import launchers
from trainmedic.selftest.scenarios import RANKS, Scenario

_DROPPED_PREFIXES = (
    # Notifications, restarts, report-only and all else that was meant for real jobs.
    "TRAINMEDIC_",
    # A scheduler's or launcher's: trainmedic, torchrun and NCCL would look for other nodes.
    "SLURM", "SRUN_", "SBATCH_", "PBS_", "LSB_", "SKYPILOT_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL",
    "PET_", "TORCHELASTIC_", "TORCH_ELASTIC_", "MASTER_", "ROLE_",
)  # fmt: skip
_DROPPED = {
    # More that would make the job a part of another one.
    *launchers.RANK_VARIABLES, *launchers.NODE_RANK_VARIABLES, *launchers.SIZE_VARIABLES,
    "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "JOB_ID", "JOB_COMPLETION_INDEX",
    "NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_SOCKET_FAMILY", "NCCL_RAS_ADDR",
    # These turn a hang into an error or the reverse, so that another verdict would be right.
    "TORCH_DISTRIBUTED_DEBUG", "TORCH_NCCL_NAN_CHECK",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING",
    # These would have a job write over the files of a real one.
    "NCCL_DEBUG_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
    # These would choose another Python for the ranks, or keep them from importing `toy`.
    "PYTHON_EXEC", "PYTHONSAFEPATH",
}  # fmt: skip
_FORCED = {
    "TRAINMEDIC_HISTORY": "off",
    "TRAINMEDIC_SETTINGS": "off",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # After a timeout, torch waits up to a minute for its dump before it aborts.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
    "TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
}
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def job_variables(inherited: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Return the user's variables without those meant for real jobs.

    Temporary files and dumps go to `scratch`.
    """
    kept = {
        name: value
        for name, value in inherited.items()
        if name not in _DROPPED and not name.startswith(_DROPPED_PREFIXES)
    }
    for name in _SEARCH_PATHS:
        if kept.get(name):  # the job may run in another folder
            kept[name] = os.pathsep.join(map(_absolute, kept[name].split(os.pathsep)))
    dump = str(scratch / "recorder-dump-")
    return {
        **kept,
        **_FORCED,
        "TMPDIR": str(scratch),
        "TORCH_FR_DUMP_TEMP_FILE": dump,
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": dump,
    }


def _absolute(folder: str) -> str:
    """Return an absolute path. One such as $ORIGIN/lib is left for the loader to expand."""
    return folder if folder.startswith(("/", "$")) else os.path.abspath(folder)


@dataclass(frozen=True)
class ToyJob:
    """One start of a scenario. `scratch` is an empty folder for it alone."""

    scenario: Scenario
    python: str
    backend: Literal["auto", "gloo", "nccl"]
    scratch: Path

    def command(self) -> tuple[str, ...]:
        """Return the torchrun command. Its options have underscores, which every release takes."""
        return (
            self.python,
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={RANKS}",
            "--local_addr=127.0.0.1",
            "--rdzv_backend=c10d",
            "--rdzv_endpoint=127.0.0.1:0",
            str(self.scenario.script),
            self.backend,
            str(self.scratch),
        )

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the variables for the command."""
        variables = job_variables(inherited, self.scratch)
        if self.backend == "gloo":
            # An optimizer calls CUDA if it sees a GPU, and gloo may be the way round a failing GPU.
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return variables

    def has_started(self) -> bool:
        """Return whether every rank is through its first steps, which come before any fault."""
        return all((self.scratch / str(rank)).exists() for rank in range(RANKS))
