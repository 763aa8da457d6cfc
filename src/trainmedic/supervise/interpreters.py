"""Guesses which Pythons a command will start, from its words and from the scripts that it names.

Nothing is run, so the guess may miss one. `bytecode_cache` has other ways to learn of those.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence

from trainmedic import debug, launchers
from trainmedic.iterables import distinct

MAX_PYTHONS = 16
MAX_SCRIPTS = 16
MAX_PATHS = 1000  # in one script
SCRIPT_BYTES = 2**17
LINE_CHARS = 2**12

_PYTHON = re.compile(r"python(3(\.\d+t?)?)?")
_PYTHON_SHEBANG = re.compile(r"#!(.*\bpython[\d.t]*)\s")
_SCRIPT_ENDINGS = (".sh", ".bash", ".zsh", ".env", "rc", ".py", "Makefile")
_ASSIGNMENT = re.compile(r"\b(\w+) ?= ?([^\s;]+)")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})")
_UP_TO_LAST_VARIABLE = re.compile(r"^.*\$[\w{}]+")
_WORD = re.compile(r"[^\s=:;,|&<>()\[\]`]+")
# What these programs use without being told.
_IMPLIED = {"uv": ".venv", "poetry": ".venv", "pdm": ".venv", "make": "Makefile"}


def find(command: Sequence[str], variables: dict[str, str]) -> list[str]:
    """Return the paths of executables, the likeliest first. This may block on a dead mount."""
    search = _Search(variables)
    search.visit(shutil.which(command[0], path=variables.get("PATH")) or command[0])
    search.read(" ".join([*command, "python3"]), ".")
    return distinct([*search.pythons, *filter(is_python, [sys.executable])])[:MAX_PYTHONS]


def is_python(path: str) -> bool:
    """Return whether a file is a Python itself. A wrapper of that name could do anything."""
    return bool(_PYTHON.fullmatch(os.path.basename(path))) and _head(path, 4) == b"\x7fELF"


class _Search:
    """Follows paths to Pythons, environments and further scripts."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.pythons: list[str] = []
        self._variables = dict(variables)
        self._visited: set[str] = set()
        self._scripts = 0
        self._conda_environments = os.fsdecode(
            _head(os.path.expanduser("~/.conda/environments.txt"), SCRIPT_BYTES)
        ).splitlines()

    def read(self, script: str, folder: str) -> None:
        """Visit all that the text of a script in this folder names."""
        words = distinct(self._words(script))
        paths = [path for word in words for path in self._meanings(word, folder)]
        for path in paths[:MAX_PATHS]:
            self.visit(path)

    def visit(self, path: str) -> None:
        """Note the Python that a path is, holds or is run by, and read it if it is a script."""
        path = os.path.abspath(path)
        if path in self._visited:
            return
        self._visited.add(path)
        folder, name = os.path.split(path)
        if is_python(path):
            self.pythons.append(path)
        elif os.path.isdir(path):  # an environment, or an entry of PATH
            self.pythons += filter(is_python, (f"{path}/bin/python3", f"{path}/python3"))
        elif name == "activate":
            self.visit(folder)
        elif name.endswith(_SCRIPT_ENDINGS) or _head(path, 2) == b"#!":
            self._visit_script(path)

    def _visit_script(self, path: str) -> None:
        script = os.fsdecode(_head(path, SCRIPT_BYTES))
        if not script or self._scripts >= MAX_SCRIPTS:
            return
        self._scripts += 1
        shebang = _PYTHON_SHEBANG.match(script)
        if shebang:
            self.read(shebang[1], os.path.dirname(path))
        # The paths in a Python program that launches nothing are only its data.
        if "PYTHONPATH" in script or not (shebang or path.endswith(".py")):
            self.read(script, os.path.dirname(path))

    def _words(self, script: str) -> Iterator[str]:
        for line in script.splitlines():
            code = re.sub(r"""(^|\s)#.*|["'\0]""", "", line)
            code = _VARIABLE.sub(self._expand, code)[:LINE_CHARS]
            self._variables.update(_ASSIGNMENT.findall(code))
            yield from _WORD.findall(code)

    def _expand(self, match: re.Match[str]) -> str:
        bare, braced, default = match.groups()
        value = self._variables.get(bare or braced, "")
        # What a command prints is not known, and its variable is left for `_meanings` to drop.
        return match[0] if "$(" in value or "`" in value else value or default or match[0]

    def _meanings(self, word: str, folder: str) -> Iterator[str]:
        """Yield the paths that a word may stand for."""
        word = _IMPLIED.get(word, word)
        if "/" in word or word.endswith((*_SCRIPT_ENDINGS, ".venv")):
            yield os.path.expanduser(word)
            # A script's own place is mostly computed, as by `$(dirname "$0")`.
            relative = _UP_TO_LAST_VARIABLE.sub("", word).lstrip("/")
            yield from (os.path.join(base, relative) for base in (".", folder, f"{folder}/.."))
        elif _PYTHON.fullmatch(word) or launchers.is_launcher(
            word, launchers.Trait.PARENT_OF_RANKS
        ):
            yield from filter(None, [shutil.which(word, path=self._variables.get("PATH"))])
        else:
            yield from (path for path in self._conda_environments if path.endswith(f"/{word}"))


def _head(path: str, size: int) -> bytes:
    """Return the first bytes of a plain file. Reading a pipe or a device would take from it."""
    if os.path.isfile(path) and not path.startswith(("/proc/", "/sys/", "/dev/fd/", "/dev/std")):
        with debug.ignoring(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""
