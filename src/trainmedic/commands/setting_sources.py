"""Gives an option that has no flag its value: from its variable, or else from a file."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainmedic.cluster.meeting import SECRET_VARIABLE
from trainmedic.commands import output, setting_files
from trainmedic.commands.parsing import Option, Parser, variable_of
from trainmedic.commands.run_options import OPTIONS
from trainmedic.commands.setting_files import SettingsFile
from trainmedic.errors import Error

# These have no flag. Every command reads them from their variables.
_VARIABLES = (
    Option("history", "DIR", str, field="", help="the index of past failures, or `off`"),
    Option("signatures", "FILE", str, field="", help="files of signatures", separator=os.pathsep),
)
KEYS = {option.name: option for option in (*OPTIONS, *_VARIABLES)}
_KEYS_OF_ALL_COMMANDS = frozenset(("dir", "share-group", "history", "signatures"))
_PATH_METAVARS = ("DIR", "FILE", "PATH")


class Setting(NamedTuple):
    """An option's value, and where it comes from."""

    text: str  # as it would stand on the command line
    value: Any  # None if a file sets the option back to its default
    origin: str  # a variable's name, or a file's path


class Settings:
    """The variables and files of settings that apply in the working folder."""

    def __init__(self, parser: Parser, uses_all: bool) -> None:
        """Read the files, and raise `Error` for one that is broken or has an unknown key.

        Unless the command `uses_all` keys, a mistake that can concern only `run` is just noted.
        """
        self._parser = parser
        self._exported: dict[str, Setting | None] = {}
        try:
            self.files = setting_files.read_all()
        except Error as error:
            raise Error(str(error), parser.error_status) from None
        for file in self.files:
            for problem, keys in _find_mistakes(file):
                if uses_all or not _KEYS_OF_ALL_COMMANDS.isdisjoint(keys):
                    raise Error(problem, parser.error_status)
                output.note(output.printable(f"`trainmedic run` will refuse {problem}"))

    def export_variables(self) -> None:
        """Put the settings that have no flag into their variables."""
        for option in _VARIABLES:
            setting = self._exported[option.name] = self.find(option)
            if setting and setting.text:
                os.environ[variable_of(option.name)] = setting.text

    def find(self, option: Option) -> Setting | None:
        """Return the setting that wins for an option, or None if nothing sets it."""
        if option.name in self._exported:
            return self._exported[option.name]
        variable = variable_of(option.name)
        if text := os.environ.get(variable):
            return Setting(text, self._parser.read_variable(option.name, option.read), variable)
        if option.name == "secret-file" and os.environ.get(SECRET_VARIABLE):
            return Setting("", None, SECRET_VARIABLE)
        for file in self.files:
            if option.name in file.values and _may_set(file, option):
                return self._read(file, option)
        return None

    def _read(self, file: SettingsFile, option: Option) -> Setting:
        try:
            text = _to_text(option, file.values[option.name], file.path.parent)
            return Setting(text, option.read(text) if text else None, str(file.path))
        except argparse.ArgumentTypeError as error:
            raise Error(f"{file.path}: {option.name}: {error}", self._parser.error_status) from None


def _may_set(file: SettingsFile, option: Option) -> bool:
    """Return whether a file may set an option, and say so if it may not."""
    if not (option.is_sensitive and file.other_writers):
        return True
    output.note(
        f"{file.path}: {option.name} is ignored, as {file.other_writers} can write to that file;"
        f" set it in a file that only you or root can write, or as {variable_of(option.name)}"
    )
    return False


def _find_mistakes(file: SettingsFile) -> Iterator[tuple[str, list[str]]]:
    """Yield each mistake in a file's syntax or keys, with the settings that it may concern."""
    if file.damage:
        yield file.damage.problem, [key for word in file.damage.keys for key in _nearest(word)]
    for key in file.values:
        if key not in KEYS:
            nearest = _nearest(key)
            advice = f"did you mean {nearest[0]}?" if nearest else f"the keys are {', '.join(KEYS)}"
            # With a colon after a key such as `secret`, the rest would be masked as its value.
            yield f"{file.path}: there is no setting `{key}`; {advice}", nearest


def _nearest(word: str) -> list[str]:
    """Return the key that a word may be meant for, if any."""
    import difflib

    spelling = word.lower().removeprefix("trainmedic_").strip("-").replace("_", "-")
    return difflib.get_close_matches(spelling, KEYS, n=1)


def _to_text(option: Option, value: object, folder: Path) -> str:
    """Return a TOML value as it would stand in the option's variable."""
    if not isinstance(value, list):
        return _item_to_text(option, value, folder)
    if option.separator is None:
        raise argparse.ArgumentTypeError("it takes one value, and no list")
    return option.separator.join(_item_to_text(option, item, folder) for item in value)


def _item_to_text(option: Option, value: object, folder: Path) -> str:
    if option.metavar is None and isinstance(value, bool):
        return str(value).lower()
    if type(value) not in (str, int, float):
        wanted = "a number or text in quotes" if option.metavar else "true or false"
        raise argparse.ArgumentTypeError(f"it takes {wanted}")
    text = str(value)
    if "\0" in text:
        raise argparse.ArgumentTypeError("its value has a NUL character")
    if option.metavar in _PATH_METAVARS and text not in ("", "on", "off"):
        return str(folder / os.path.expanduser(text))
    return text
