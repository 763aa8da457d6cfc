"""Finds and reads the files of settings: the project's, the user's and the site's.

Every `run` looks for them, so nothing is imported or parsed for a file that has none.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainmedic.commands import output
from trainmedic.errors import Error

VARIABLE = "TRAINMEDIC_SETTINGS"
SITE_FILE = Path("/etc/trainmedic/settings.toml")
MAX_BYTES = 2**20

# A header or a dotted key that surely begins our table, and those within which it may stand.
_OUR_TABLE = r"""(?m)^[ \t\[]*["']?tool["']?[ \t]*\.[ \t]*["']?trainmedic(?![\w-])"""
_TOOL_TABLE = r"""(?m)^[ \t\[]*["']?tool["']?[ \t]*[\]=]"""
_KEY = r"""(?<![\w-])([\w-]{1,40})["']?[ \t]*[=:]"""


class ParseFailure(NamedTuple):
    """Why a file cannot be parsed, and the words in it that look like keys."""

    problem: str
    keys: frozenset[str]


class SettingsFile(NamedTuple):
    """The keys of one file."""

    path: Path
    values: dict[str, Any]
    other_writers: str | None  # who else can change it, in words; None if only we and root can
    damage: ParseFailure | None = None  # then it has no values


def read_all() -> list[SettingsFile]:
    """Return the files that apply in the working folder. An earlier one wins over a later one."""
    named = os.environ.get(VARIABLE, "")
    if named == "off":
        return []
    site_file = Path(os.path.expanduser(named)) if named else SITE_FILE
    if named and not os.path.isfile(site_file):
        raise Error(f"{VARIABLE}: {site_file} is not a file; name a TOML file, or `off`")
    project = next(filter(None, map(_read_project_file, _project_files())), None)
    return list(filter(None, (project, _read_own_file(user_file()), _read_own_file(site_file))))


def user_file() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config_home, "trainmedic", "settings.toml")


def _project_files() -> Iterator[Path]:
    """Yield each pyproject.toml from the working folder up to the top of its repository."""
    try:
        start = Path.cwd()
    except OSError:  # it has been deleted
        return
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if os.path.isfile(path) and not _is_a_strangers(path):
            yield path
        if os.path.exists(folder / ".git"):
            return


def _is_a_strangers(path: Path) -> bool:
    """Return whether another user has left the file in a folder for all, such as /tmp."""
    return bool(path.parent.stat().st_mode & stat.S_ISVTX) and _has_other_owner(path.lstat())


def _read_project_file(path: Path) -> SettingsFile | None:
    """Return our table in a pyproject.toml. Without one, nothing about that file matters."""
    try:
        text, status = _read_text(path)
    except OSError:
        return None
    # A table in UTF-16, or with CR alone between its lines, is to be refused and not missed.
    letters = text.replace("\0", "").replace("\r", "\n").lstrip("\ufffd")
    if "trainmedic" not in letters:
        return None
    is_ours = bool(re.search(_OUR_TABLE, letters))
    if not (is_ours or re.search(_TOOL_TABLE, letters)):
        return None
    try:
        table = _table_in(_parse(path, text, status))
    except Error as error:
        return _make_damaged_file(path, text, error) if is_ours else None
    return None if table is None else _make_file(path, table, status)


def _read_own_file(path: Path) -> SettingsFile | None:
    """Return a user's or site's keys, which stand at the top or as in a pyproject.toml."""
    if not os.path.isfile(path):
        return None
    try:
        text, status = _read_text(path)
    except OSError as error:
        output.note(f"ignoring the settings in {path}, which cannot be read ({error.strerror})")
        return None
    try:
        document = _parse(path, text, status)
    except Error as error:
        return _make_damaged_file(path, text, error)
    table = _table_in(document)
    if table is None:
        return _make_file(path, document, status)
    if strays := document.keys() - {"tool"}:
        raise Error(f"{path}: {min(strays)} stands outside [tool.trainmedic]; move it into that")
    return _make_file(path, table, status)


def _read_text(path: Path) -> tuple[str, os.stat_result]:
    """Return a file's text, and the status of that very file."""
    with path.open("rb") as file:
        content, status = file.read(MAX_BYTES), os.fstat(file.fileno())
    return content.decode("utf-8-sig", "replace"), status


def _parse(path: Path, text: str, status: os.stat_result) -> dict[str, Any]:
    import msgspec

    if status.st_size > MAX_BYTES:
        raise Error(f"{path} is larger than {MAX_BYTES >> 20} MiB, which is the limit for settings")
    if "\0" in text:
        raise Error(f"{path} is not UTF-8, as TOML must be; save it as UTF-8")
    try:
        return msgspec.toml.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        key = line and re.match(r"\s*([\w-]+)\s*=", text.split("\n")[int(line[1]) - 1])
        if key:
            hint = 'text needs quotes, as in "10m", and a key may stand only once'
            raise Error(f"{path}: {key[1]}: this is not valid TOML: {error}; {hint}") from None
        raise Error(f"{path} is not valid TOML: {error}; correct that line") from None


def _table_in(document: dict[str, Any]) -> object:
    tools = document.get("tool")
    return tools.get("trainmedic") if isinstance(tools, dict) else None


def _make_file(path: Path, table: object, status: os.stat_result) -> SettingsFile:
    if not isinstance(table, dict):
        raise Error(f"{path}: tool.trainmedic is not a table; begin it with [tool.trainmedic]")
    return SettingsFile(path.absolute(), table, _other_writers(path, status))


def _make_damaged_file(path: Path, text: str, error: Error) -> SettingsFile:
    keys = frozenset(re.findall(_KEY, text.replace("\0", "")))
    return SettingsFile(path.absolute(), {}, None, ParseFailure(str(error), keys))


def _has_other_owner(status: os.stat_result) -> bool:
    return hasattr(os, "geteuid") and status.st_uid not in (0, os.geteuid())


def _other_writers(path: Path, status: os.stat_result) -> str | None:
    """Return who else can write to a file. Whoever replaces it in its folder becomes its owner."""
    if not hasattr(os, "geteuid"):  # Windows has no such modes, and runs no job
        return None
    if _has_other_owner(status):
        return f"its owner (user {status.st_uid})"
    if status.st_mode & stat.S_IWOTH:
        return "anyone"
    if status.st_mode & stat.S_IWGRP and (_has_acl(path) or not _is_private_group(status)):
        return "its group"
    return None


def _has_acl(path: Path) -> bool:
    """Return whether the group's mode is a mask for a list of other users and groups."""
    try:
        return any("acl" in name for name in os.listxattr(path))
    except (OSError, AttributeError):
        return False


def _is_private_group(status: os.stat_result) -> bool:
    """Return whether a file's group is its owner's alone, as on systems with a umask of 002."""
    import grp
    import pwd

    try:
        owner, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    # Containers often run any user in root's group.
    is_named_for_owner = group.gr_name == owner.pw_name and group.gr_gid != 0
    return is_named_for_owner and set(group.gr_mem) <= {owner.pw_name}
