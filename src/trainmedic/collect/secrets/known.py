"""The values that are known to be a job's secrets, as an error may quote one without a label."""

import contextlib
import functools
import html
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from urllib.parse import quote, quote_plus

from trainmedic.collect.secrets import names, patterns
from trainmedic.collect.secrets.patterns import MASK

MAX_SPELLINGS = 4096
MAX_FOUND_IN_TEXT = 64
LINES_PER_HINT = 40
LINE_BYTES = 1000
SCRIPT_CHARS = 2**16
SHORTEST_PIECE = 4  # of a secret that was cut short
CACHED_TEXTS, CACHED_CHARS = 2048, 500
NOTIFY_NAMES = ("TRAINMEDIC_NOTIFY", "--notify")

# Each begins with a literal, which `re` finds many times faster than any of several.
_VALUE_FOLLOWS = rb"""\w{0,40}\\?["']?(?: ?[=:](?! ?\d{1,5}\.)| (?=\S{3}))"""
_HINTS = [
    *(
        re.compile(word + _VALUE_FOLLOWS)
        for word in (b"secret", b"pass", b"pw", b"token", b"key", b"auth")
    ),
    *map(re.compile, (rb"://[^\n@]{1,512}@", b"hf_", b"ghp_", b"sk-")),
]
_WORD = re.compile(r"[A-Za-z][a-z]{0,15}|[A-Z]{1,15}|\d{1,9}|.{1,5}")
_QUOTED = re.compile(r"""(["'])(?P<inside>.{3,})\1""", re.DOTALL)
_CUT = re.compile(r"\A| ?\.\.\. ?|\Z")
# A verdict masks the same paths and lines several times. These two depend on no known secret.
_mask_line = functools.lru_cache(CACHED_TEXTS)(patterns.mask)
_mask_name = functools.lru_cache(CACHED_TEXTS)(patterns.mask_certain)


class Secrets:
    """A set of secrets. Any thread may use it, and it takes no lock, as the supervisor forks."""

    def __init__(self) -> None:
        self._spellings: dict[str, None] = {}
        self._found_in_text = 0
        self._sorted: tuple[int, list[str], list[str]] = 0, [], []

    def learn_process(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            self._add(_secrets_in_value(name, value))
        self._add(_secrets_in_arguments(tuple(arguments)))

    def learn_text(self, text: str) -> None:
        """Learn from the lines that label a secret, such as a trace of `export HF_TOKEN=...`."""
        for line in _lines_with_hints(text):
            fresh = [value for value in patterns.find(line) if value not in self._spellings]
            self._add(fresh[: max(MAX_FOUND_IN_TEXT - self._found_in_text, 0)])
            self._found_in_text += len(fresh)

    def scrub(self, text: str) -> str:
        """Return the text without the known secrets, and whatever else looks like one."""
        distinctive, words = self._by_kind()
        for spelling in distinctive:
            text = text.replace(spelling, MASK)
        text = _without_pieces(text, distinctive)
        text = _mask_line(text) if len(text) <= CACHED_CHARS else patterns.mask(text)
        # Words come last, as a password may be `password`, which is also the label of another.
        for word in words:
            if word in text:
                text = _as_a_word(word).sub(MASK, text)
        return text

    def scrub_name(self, name: str) -> str:
        """Return a file's, function's or host's name without what can only be a secret."""
        for spelling in self._by_kind()[0]:
            name = name.replace(spelling, MASK)
        return _mask_name(name) if len(name) <= CACHED_CHARS else patterns.mask_certain(name)

    def scrub_arguments(self, arguments: Sequence[str]) -> list[str]:
        """Return the arguments without secrets. Unlike in a text, each value's end is known."""
        return [
            self._scrub_argument(before, argument)
            for before, argument in pairwise(("", *arguments))
        ]

    def _scrub_argument(self, before: str, argument: str) -> str:
        for name, value in _named_values(before, argument):
            if value and _is_masked_beside_name(name, value):
                return argument.removesuffix(value) + MASK
        lead = f"{before} " if before in ("-u", "--user") else ""
        return self.scrub(lead + argument).removeprefix(lead)

    def _add(self, values: Iterable[str]) -> None:
        for value in values:
            if value not in self._spellings and len(self._spellings) < MAX_SPELLINGS:
                self._spellings.update(dict.fromkeys(_spellings(value)))

    def _by_kind(self) -> tuple[list[str], list[str]]:
        """Return the spellings that cannot be other text, and those that can. Longest first."""
        if self._sorted[0] != len(self._spellings):
            spellings = sorted(self._spellings.copy(), key=len, reverse=True)
            distinctive = [spelling for spelling in spellings if not _WORD.fullmatch(spelling)]
            self._sorted = len(spellings), distinctive, list(filter(_WORD.fullmatch, spellings))
        return self._sorted[1:]


def _is_masked_beside_name(name: str, value: str) -> bool:
    return name in NOTIFY_NAMES or bool(names.kind_of(name) and not names.is_spared(name, value))


def _named_values(before: str, argument: str) -> Iterator[tuple[str, str]]:
    """Yield the name and value of `--token X` and of `token=X`."""
    if re.fullmatch(r"-[\w.-]+", before) and not argument.startswith("--"):
        yield before, argument
    name, _, value = argument.partition("=")
    is_script = re.fullmatch(r"-[a-z]*c", before)  # sh -c 'TOKEN=X python train.py'
    if re.fullmatch(r"[\w.+@/-]+", name) and not is_script:
        yield name, value


@functools.lru_cache(maxsize=64)  # a job's processes have much the same arguments and variables
def _secrets_in_arguments(arguments: tuple[str, ...]) -> list[str]:
    secrets: list[str] = []
    for before, argument in pairwise(("", *arguments)):
        for name, value in [*_named_values(before, argument), ("", argument)]:
            secrets += _secrets_in_value(name, value)
        if " " in argument and len(words := _shell_words(argument)) > 1:
            secrets += _secrets_in_arguments(words)
    return secrets


@functools.lru_cache(maxsize=2048)
def _secrets_in_value(name: str, value: str) -> list[str]:
    value = value.strip()
    if name in NOTIFY_NAMES or ("WEBHOOK" in name.upper() and "://" in value):
        return [url for url in re.split(r"[\s,]+", value) if "://" in url]
    lines = _lines_with_hints(value)
    secrets = [secret for line in lines for secret in patterns.find(line, is_handed=True)]
    if not names.is_secret(name, value):
        return secrets
    secrets.append(value)
    if quoted := _QUOTED.fullmatch(value):  # Hydra takes the quotes off
        secrets.append(quoted["inside"])
    # An error may quote one line of a key, or a token without its scheme.
    return secrets + [
        part for part in value.split() if len(part) >= 12 and names.looks_random(part)
    ]


def _shell_words(script: str) -> tuple[str, ...]:
    lexer = shlex.shlex(script[:SCRIPT_CHARS], posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):  # a quote that is never closed
        while (word := lexer.get_token()) is not None:
            words.append(word)
    return tuple(words)


def _lines_with_hints(text: str) -> list[str]:
    """Return the first and the last few lines with each hint of a secret.

    This keeps the slow patterns off most of a large log.
    """
    data = text.encode(errors="replace")
    lowered, lines = data.lower(), []
    for hint in _HINTS:
        places = [match.start() for match in hint.finditer(lowered)]
        for at in (*places[:LINES_PER_HINT], *places[LINES_PER_HINT:][-LINES_PER_HINT:]):
            before, after = data[max(at - LINE_BYTES, 0) : at], data[at : at + LINE_BYTES]
            lines.append(before.rpartition(b"\n")[2] + after.partition(b"\n")[0])
    return [line.decode(errors="replace") for line in dict.fromkeys(lines)]


def _spellings(value: str) -> set[str]:
    """Return the value as Python, JSON, a URL, a shell and a web page write it."""
    raw = value.encode(errors="replace")
    escaped = {
        value,
        repr(value)[1:-1],
        ascii(value)[1:-1],
        repr(raw)[2:-1],
        json.dumps(value)[1:-1],
    }
    # With both kinds of quotes in a string, repr escapes one of them.
    twice = {repr(f'"{text}')[2:-1] for text in escaped}
    twice |= {json.dumps(text, ensure_ascii=False)[1:-1] for text in escaped}
    in_url = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    in_shell = {
        value.replace("'", "'\"'\"'"),
        value.replace("'", "'\\''"),
        value.replace(" ", "\\ "),
    }
    others = {json.dumps(value)[1:-1].replace("/", "\\/"), html.escape(value), raw.decode()}
    others.add(re.sub("[\udc80-\udcff]", "\ufffd", value))  # bytes that are not UTF-8
    return escaped | twice | in_url | in_shell | others


@functools.lru_cache(maxsize=256)
def _as_a_word(word: str) -> re.Pattern[str]:
    """Return the pattern of a secret that is an ordinary word, where it stands alone.

    A short one stays in a path, option or dotted name: the password `train` must spare `train.py`.
    """
    if len(word) >= 8:
        return re.compile(rf"{patterns.START}{re.escape(word)}(?![A-Za-z0-9])")
    return re.compile(
        rf"{patterns.START}(?:(?<![_./-]){re.escape(word)}(?![\w/-]|\.\w)|{re.escape(word)}(?=@))"
    )


def _without_pieces(text: str, secrets: list[str]) -> str:
    """Mask what is left of a secret where a long message or the output was cut through it."""
    if not secrets:
        return text
    for cut in reversed(list(_CUT.finditer(text))):
        before, dots, after = text[: cut.start()], text[cut.start() : cut.end()], text[cut.end() :]
        if before and (head := max(_overlap(before, secret) for secret in secrets)):
            before = before[:-head] + MASK
        if after and (tail := max(_overlap(secret, after) for secret in secrets)):
            after = MASK + after[tail:]
        text = before + dots + after
    return text


def _overlap(left: str, right: str) -> int:
    """Return the length of the longest end of `left` that begins `right`, or 0 if it is chance."""
    end, opening = left[-len(right) :], right[:SHORTEST_PIECE]
    if len(opening) < SHORTEST_PIECE:
        return 0
    start = end.find(opening)
    while start >= 0 and not right.startswith(end[start:]):
        start = end.find(opening, start + 1)
    if start < 0 or _WORD.fullmatch(end[start:].strip(" _-.")):
        return 0
    return len(end) - start
