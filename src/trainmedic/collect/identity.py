"""A process's command, folder and environment, without the user's secrets."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from trainmedic.collect import procfs

MAX_ARGUMENTS, MAX_ARGUMENT_CHARS = 64, 256
KEPT_VARIABLES = frozenset(
    (
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_VISIBLE_DEVICES",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "NODE_RANK",
        "OMPI_COMM_WORLD_RANK",
        "PMI_RANK",
        "RANK",
        "SLURM_JOB_ID",
        "SLURM_PROCID",
        "TORCHELASTIC_MAX_RESTARTS",
        "TORCHELASTIC_RESTART_COUNT",
        "WORLD_SIZE",
    )
)

_NAME = r"[\w.-]*(?:secret|passw(?:or)?d|credentials?|authorization|(?<![a-z])(?:token|key|auth)|apikey)(?:[_-]key)?"
_OPTION = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_SECRETS = re.compile(
    rf"""(?<![\w.-])((?:--?{_NAME}\s+|{_NAME}["']?\s*[=:]\s*)["']?(?:(?:bearer|basic)\s+)?)"""
    r"""(?:(?<=")[^"\n]{1,200}(?=")|(?<=')[^'\n]{1,200}(?=')|[^\s"'&]+)"""
    r"|(://[^/\s:@]*:)[^/\s@]+(?=@)"
    r"|\b(?:hf_|gh[opsu]_|github_pat_|glpat-|xox[abpr]-|wandb_v1_|sk-|AKIA|AIza)[\w-]{16,}"
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|(?<=\bbearer )[\w.~+/=-]{16,}|(?<=[?&-]signature=)[^\s\"'&]+"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[\w+/=\s]|\\n)*(?:-----END [A-Z ]*-----)?",
    re.IGNORECASE,
)


def scrub(text: str) -> str:
    return _SECRETS.sub(lambda match: f"{match[1] or match[2] or ''}***", text)


def scrub_command(arguments: Iterable[str]) -> tuple[str, ...]:
    clean: list[str] = []
    for argument in list(arguments)[:MAX_ARGUMENTS]:
        is_secret = bool(clean and _OPTION.fullmatch(clean[-1]))
        printable = procfs.text(os.fsencode(argument[: 2 * MAX_ARGUMENT_CHARS]))
        clean.append("***" if is_secret else scrub(printable)[:MAX_ARGUMENT_CHARS])
    return tuple(clean)


def keep(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value[:MAX_ARGUMENT_CHARS] for name, value in environment.items() if name in KEPT_VARIABLES}


def read(pid: int) -> tuple[tuple[str, ...], str, dict[str, str]]:
    """Command, folder and environment. This takes the process's memory lock, so it can block: give it a deadline."""
    command = procfs.read(f"/proc/{pid}/cmdline").rstrip(b"\0")
    arguments = procfs.text(command).split("\0") if command else []
    return scrub_command(arguments), procfs.link(f"/proc/{pid}/cwd"), keep(procfs.environ(pid))


def accounts(folder: os.PathLike[str]) -> dict[str, str]:
    """By user name, the home of whoever owns the folder and of whoever runs us. It is empty where it is unknown."""
    found = {}
    with contextlib.suppress(ImportError, KeyError, OSError):
        import pwd

        owner = pwd.getpwuid(os.stat(folder).st_uid)
        found[owner.pw_name] = owner.pw_dir
    with contextlib.suppress(ImportError, KeyError, OSError):
        import getpass

        found[getpass.getuser()] = os.path.expanduser("~")
    return found
