"""The job's environment: the user's own, plus what lets the probe in."""

import os
import shutil
import stat
from pathlib import Path

from trainmedic import debug
from trainmedic.process import procfs
from trainmedic.storage import DEFAULT_PARENT

PACKAGE = Path(__file__).resolve().parent.parent
BOOT = PACKAGE / "probe" / "boot"
LINK = "TRAINMEDIC_LINK"
RESCUE_LINK = "TRAINMEDIC_RESCUE_LINK"  # for `guard.steps`, which needs no probe
BOOT_VARIABLE = "TRAINMEDIC_BOOT"  # for the stubs in the bytecode cache
BYTECODE_PREFIX = "PYTHONPYCACHEPREFIX"
BYTECODE_CACHE = "trainmedic/bytecode-1"  # in the user's cache folder; sitecustomize knows it too
_CONTAINER_TOOLS = ("APPTAINER", "SINGULARITY")


def users_variables() -> dict[str, str]:
    """Return the variables that we were given. Under the C locale, Python has added LC_CTYPE."""
    variables = dict(os.environ)
    if "LC_CTYPE" not in procfs.environ("self"):
        variables.pop("LC_CTYPE", None)
    return variables


def rescue_folder(run_folder: Path) -> Path:
    """Return where `guard.steps` is to keep the job's state between attempts."""
    folder, job = run_folder.absolute(), os.environ.get("SLURM_JOB_ID", "")
    with debug.ignoring(FileNotFoundError):  # the working folder has been deleted
        if job.isdecimal() and folder.parent == DEFAULT_PARENT.absolute():
            return folder.parent / f"rescued-slurm-{job}"  # a requeue gets a new run folder
    return folder / "rescued"


def probe_obstacle() -> str | None:
    """Return why the probe must be kept out of the job, if it must."""
    if os.pathsep in str(BOOT):
        return f"PYTHONPATH cannot hold {BOOT}"
    folders = (PACKAGE / "probe", PACKAGE / "guard")  # a job with no trainmedic is lent the guard
    for path in (*folders, BOOT, *(file for folder in folders for file in folder.rglob("*.py"))):
        if path.stat().st_mode & stat.S_IWOTH:
            return f"anyone can write to {path}"
    return None


def with_probe(
    variables: dict[str, str], address: str, parts_off: tuple[str, ...]
) -> dict[str, str]:
    """Return the variables with those that load the probe and link it to `address`."""
    settings = {LINK: address}
    if parts_off:
        settings["TRAINMEDIC_PROBE_OFF"] = ",".join(parts_off)
    if procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() == b"1":
        settings["TRAINMEDIC_YAMA"] = "1"
    if _has_container_tool():
        # These pass --cleanenv. They do nothing until the user lets the probe in, which then needs
        # no shell to expand a variable.
        settings |= {
            f"{tool}ENV_{name}": value
            for name, value in (settings | {RESCUE_LINK: variables.get(RESCUE_LINK, "")}).items()
            for tool in _CONTAINER_TOOLS
        }
    return variables | {"PYTHONPATH": python_path_with_probe(variables)} | settings


def python_path_with_probe(variables: dict[str, str]) -> str:
    """Return their PYTHONPATH, with the folder that loads the probe in front."""
    return os.pathsep.join(filter(None, (str(BOOT), variables.get("PYTHONPATH"))))


def with_bytecode_cache(variables: dict[str, str], cache: Path) -> dict[str, str]:
    """Return the variables with those that load the probe although PYTHONPATH is replaced."""
    settings = {BYTECODE_PREFIX: str(cache), BOOT_VARIABLE: str(BOOT)}
    if _has_container_tool():  # an image's Python has no stub, and would compile all its imports
        settings |= {f"{tool}ENV_{BYTECODE_PREFIX}": "" for tool in _CONTAINER_TOOLS}
    return variables | settings


def has_own_bytecode_prefix(variables: dict[str, str]) -> bool:
    """Return whether the user has given PYTHONPYCACHEPREFIX a folder of their own."""
    prefix = variables.get(BYTECODE_PREFIX, "")
    return bool(prefix) and not prefix.endswith(BYTECODE_CACHE)


def remove_probe(variables: dict[str, str]) -> None:
    """Take out of a process's variables all that lets the probe in."""
    variables.pop(LINK, None)
    variables.pop(BOOT_VARIABLE, None)
    folders = variables.pop("PYTHONPATH", "").split(os.pathsep)
    if kept := os.pathsep.join(folder for folder in folders if folder != str(BOOT)):
        variables["PYTHONPATH"] = kept
    if not has_own_bytecode_prefix(variables):
        variables.pop(BYTECODE_PREFIX, None)


def _has_container_tool() -> bool:
    return any(shutil.which(tool.lower()) for tool in _CONTAINER_TOOLS)
