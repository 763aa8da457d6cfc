"""A program on a pseudo-terminal."""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import termios

import pytest
from harness import PATIENCE_S


class Terminal:
    def __init__(self, lab, command, env=None):
        self._ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 120, 0, 0))
        self._unread = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=lab.folder,
            env=lab.environment | {"TERM": "xterm", "NO_COLOR": ""} | (env or {}),
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def read_until(self, marker):
        while marker.encode() not in self._unread:
            if not self._read():
                pytest.fail(f"it ended without printing {marker!r}: {self._unread!r}")
        before, _, self._unread = self._unread.partition(marker.encode())
        return before.decode()

    def read_all(self):
        while self._read():
            pass
        return self._unread.decode()

    def _read(self):
        if not select.select([self._ours], [], [], PATIENCE_S)[0]:
            pytest.fail(f"it prints no more after {self._unread!r}")
        chunk = b""
        with contextlib.suppress(OSError):  # EIO, once the other end is closed
            chunk = os.read(self._ours, 2**16)
        self._unread += chunk
        return bool(chunk)
