"""The programs that start ranks, and the variables in which they give each rank its number."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Innermost launcher first: a rank also inherits the variables of whatever started its launcher.
RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",  # the rank in the job only on the first node
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
)
LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
NODE_RANK_VARIABLES = ("NODE_RANK", "GROUP_RANK")
SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# All ranks of a job have the same values in one of these sets.
RENDEZVOUS_VARIABLES = (
    ("MASTER_ADDR", "MASTER_PORT"),
    ("PMIX_NAMESPACE",),
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


class Trait(enum.Flag):
    """What may be assumed of a launcher. Leave a trait out unless it is known to hold."""

    # It does no training itself, and the ranks of this host descend from it.
    PARENT_OF_RANKS = enum.auto()
    # It only polls its ranks, so a rank that waits on a queue is not waiting for it.
    ONLY_POLLS = enum.auto()
    # Its options say how many nodes there are and where they meet.
    NAMES_RENDEZVOUS = enum.auto()
    # It is torch's elastic agent, which may be without ranks while it waits for other nodes.
    ELASTIC_AGENT = enum.auto()
    # Given a list of hosts, it starts ranks on them.
    TAKES_HOSTS = enum.auto()


class Launcher(NamedTuple):
    """A program that starts ranks."""

    program: str  # a pattern for the whole name of its executable, script or module
    traits: Trait
    # Words that give it away anywhere in a command line. The program's name may not do:
    # `--deepspeed` is also an option of training scripts.
    phrases: tuple[str, ...] = ()


_LIKE_TORCHRUN = Trait.PARENT_OF_RANKS | Trait.ONLY_POLLS | Trait.NAMES_RENDEZVOUS

LAUNCHERS = (
    Launcher(
        r"torchrun|torch\.distributed\.run",
        _LIKE_TORCHRUN | Trait.ELASTIC_AGENT,
        ("torchrun", "torch.distributed.run"),
    ),
    Launcher(r"torch\.distributed\.launch", _LIKE_TORCHRUN, ("torch.distributed.launch",)),
    Launcher(r"accelerate(\.commands\.launch)?", _LIKE_TORCHRUN, ("accelerate launch",)),
    # torchtune runs a recipe for one device in its own process.
    Launcher("tune", Trait.NAMES_RENDEZVOUS, ("tune run",)),
    Launcher(r"deepspeed(\.launcher\.launch)?", Trait.PARENT_OF_RANKS, ("deepspeed.launcher",)),
    Launcher("horovodrun", Trait.PARENT_OF_RANKS),
    Launcher(r"(mpirun|mpiexec)(\.\w+)?|orterun", Trait.PARENT_OF_RANKS | Trait.TAKES_HOSTS),
    Launcher("prterun|prte|prted|orted|hydra_pmi_proxy", Trait.PARENT_OF_RANKS),
)


def is_launcher(program: str, trait: Trait) -> bool:
    """Return whether an executable, script or module, without its folder, has this trait."""
    return any(
        trait in launcher.traits and re.fullmatch(launcher.program, program)
        for launcher in LAUNCHERS
    )


def runs_launcher(command: Sequence[str], trait: Trait) -> bool:
    """Return whether a process's command runs a launcher with this trait.

    The name is among the first three words, as in `python -m torch.distributed.run`.
    """
    return any(is_launcher(word.rpartition("/")[2], trait) for word in command[:3])


def mentions_launcher(command_line: str, trait: Trait) -> bool:
    """Return whether a launcher with this trait is named anywhere, as inside `sh -c '...'`."""
    return any(
        re.search(rf"\b{re.escape(phrase)}\b", command_line)
        for launcher in LAUNCHERS
        if trait in launcher.traits
        for phrase in launcher.phrases
    )


def serves_jobs(command: Sequence[str]) -> bool:
    """Return whether a command runs a node of a cluster, on which any number of jobs come and go.

    It may be inside `sh -c '...'`, but not beside other commands that follow it.
    """
    return bool(re.search(r"(^|[\s/;&])ray start\s(?=[^;&|]*$)(.*\s)?--block\b", " ".join(command)))


def number_in(environment: Mapping[str, str], variable: str, digits: int = 20) -> int | None:
    """Return the variable's value if it is a whole number of at most so many digits."""
    text = environment.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= digits else None
