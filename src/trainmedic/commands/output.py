"""Writes a command's answer to stdout, and its notes to stderr, as UTF-8 in any locale."""

import contextlib
import sys


def write(text: str | bytes) -> None:
    """Write to stdout. A reader that leaves early, as `head` does, is no error."""
    with contextlib.suppress(BrokenPipeError):
        _write(sys.stdout.fileno(), text)


def write_if_possible(fd: int, text: str | bytes) -> None:
    """Write what can be written, where a closed or full stream must not end the command."""
    with contextlib.suppress(OSError):
        _write(fd, text)


def note(text: str, *lines: str) -> None:
    """Write a line to stderr, and any more indented, with control characters spelled out."""
    from trainmedic.report.terminal import plain

    if sys.stderr:  # if it is closed, descriptor 2 may come to be any file
        write_if_possible(2, "trainmedic: " + "\n  ".join(map(plain, (text, *lines))) + "\n")


def printable(text: str) -> str:
    """Return the text without secrets, and without anything that a terminal would act on."""
    from trainmedic.collect import secrets
    from trainmedic.report.terminal import plain

    return plain(secrets.scrub(text))


def _write(fd: int, text: str | bytes) -> None:
    with open(fd, "wb", closefd=False) as stream:
        stream.write(text.encode(errors="replace") if isinstance(text, str) else text)
