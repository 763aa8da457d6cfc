"""A process's command, folder and environment, without the user's secrets."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from trainmedic import launchers
from trainmedic.collect import secrets
from trainmedic.process import procfs

MAX_ARGUMENTS = 64
MAX_ARGUMENT_CHARS = 256
KEPT_VARIABLES = frozenset(
    (
        *launchers.RANK_VARIABLES,
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_VISIBLE_DEVICES",
        "KUBERNETES_SERVICE_PORT",
        "LOCAL_WORLD_SIZE",
        "NODE_RANK",
        "SLURM_JOB_ID",
        "TORCHELASTIC_MAX_RESTARTS",
        "TORCHELASTIC_RESTART_COUNT",
        "WORLD_SIZE",
    )
)


def scrub_command(arguments: Iterable[str]) -> tuple[str, ...]:
    """Return the command, masked and shortened. From now on its secrets are masked everywhere."""
    printable = [procfs.text(os.fsencode(argument)) for argument in arguments]
    secrets.learn(printable, {})
    # The final cut comes after the masking: half a secret is not known as one.
    kept = [argument[: 2 * MAX_ARGUMENT_CHARS] for argument in printable[:MAX_ARGUMENTS]]
    return tuple(
        argument[:MAX_ARGUMENT_CHARS] for argument in secrets.of_job().scrub_arguments(kept)
    )


def kept_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that may be stored."""
    return {
        name: value[:MAX_ARGUMENT_CHARS]
        for name, value in environment.items()
        if name in KEPT_VARIABLES
    }


def read(pid: int) -> tuple[tuple[str, ...], str, dict[str, str]]:
    """Return the command, folder and variables of a process, fit to be stored.

    This takes the process's memory lock, so it can block: give it a deadline.
    """
    arguments = procfs.command(pid)
    environment = procfs.environ(pid)
    secrets.learn((), environment)
    return scrub_command(arguments), procfs.link(f"/proc/{pid}/cwd"), kept_variables(environment)


def accounts(folder: os.PathLike[str]) -> dict[str, str]:
    """Return the homes of the folder's owner and of our own user, by name, as far as known."""
    homes = {}
    with contextlib.suppress(ImportError, KeyError, OSError):
        import pwd

        owner = pwd.getpwuid(os.stat(folder).st_uid)
        homes[owner.pw_name] = owner.pw_dir
    with contextlib.suppress(ImportError, KeyError, OSError):
        import getpass

        homes[getpass.getuser()] = os.path.expanduser("~")
    return homes
