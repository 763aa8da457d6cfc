"""The connection to the supervisor. Telling it something never blocks the job."""

from __future__ import annotations

import _socket
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROTOCOL = 1
PACKET_BYTES = 60_000
WHOLE, PART, LAST_PART = b"!", b"+", b"."
PR_SET_PTRACER = 0x59616D61

_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), ord('"'), ord("\\"))}
_address = os.environ.get("TRAINMEDIC_LINK", "")  # kept, as the job may clear its environment and then fork


class Channel:
    """A socket to the supervisor, which notices if the job closes its descriptor and reuses the number."""

    def __init__(self, name: str, kind: int) -> None:
        self._kind = kind
        sock = _socket.socket(_socket.AF_UNIX, kind)
        try:
            sock.setblocking(False)
            sock.connect(f"\0{_address}/{name}")
            credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            self.peer, uid, _ = memoryview(credentials).cast("I")
            if uid not in (0, os.geteuid()):
                raise PermissionError("the supervisor belongs to another user")
            sock.setblocking(True)
            self.fd = _move_up(sock.fileno())
        finally:
            sock.close()
        self._inode = os.fstat(self.fd).st_ino

    def is_open(self) -> bool:
        try:
            return os.fstat(self.fd).st_ino == self._inode
        except OSError:
            return False

    def call(self, method: str, *args: Any) -> Any:
        """Call a socket method. No socket object is kept, as it would close the descriptor when collected."""
        if not self.is_open():
            raise OSError("the job closed the link")
        # With SOCK_NONBLOCK, Python leaves the descriptor's mode alone whatever the job's default timeout is.
        sock = _socket.socket(_socket.AF_UNIX, self._kind | _socket.SOCK_NONBLOCK, 0, self.fd)
        try:
            return getattr(sock, method)(*args)
        finally:
            sock.detach()

    def close(self) -> None:
        if self.is_open():
            os.close(self.fd)


def _move_up(fd: int) -> int:
    """A copy of `fd` that is not 0, 1 or 2, which the job may have been started without."""
    low = []
    copy = os.dup(fd)
    while copy <= 2:
        low.append(copy)
        copy = os.dup(fd)
    for taken in low:
        os.close(taken)
    return copy


_channel: Channel | None = None


def connect() -> bool:
    global _channel
    if _channel is not None:
        _channel.close()
        _channel = None
    try:
        _channel = Channel("events", _socket.SOCK_SEQPACKET)
    except OSError:
        return False
    placement = {
        name: value[:100]
        for name, value in os.environ.items()
        if name.endswith(("RANK", "WORLD_SIZE", "PROCID", "RESTARTS", "RESTART_COUNT"))
    }
    python = ".".join(map(str, sys.version_info[:3]))
    send("hello", protocol=PROTOCOL, python=python, parent=os.getppid(), environment=placement)
    if "TRAINMEDIC_YAMA" in os.environ:
        _allow_tracing_by(_channel.peer)
    return True


def _allow_tracing_by(supervisor: int) -> None:
    """Under Yama only ancestors may read our stacks, and the readers are the supervisor's children."""
    try:
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(supervisor), 0, 0, 0)
    except (ImportError, OSError):
        pass


def send(kind: str, **fields: Any) -> None:
    """Tell the supervisor something, or drop it if the supervisor is not reading."""
    if _channel is not None:
        try:
            _channel.call("send", WHOLE + _message(kind, fields), _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
            if kind != "progress":
                _ring()
        except OSError:
            pass


def _ring() -> None:
    """The supervisor reads routine reports only now and then. A burst of others would fill the link meanwhile."""
    bell = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        bell.setblocking(False)
        bell.sendto(b".", f"\0{_address}/bell")
    finally:
        bell.close()


def answer(kind: str, **fields: Any) -> None:
    """Send a message of any size, waiting for room. For the responder thread only."""
    if _channel is not None:
        data = _message(kind, fields)
        for start in range(0, len(data), PACKET_BYTES):
            mark = PART if start + PACKET_BYTES < len(data) else LAST_PART
            _channel.call("send", mark + data[start : start + PACKET_BYTES], _socket.MSG_NOSIGNAL)


def next_question() -> bytes:
    """Wait for the supervisor to ask something. Empty once it is gone."""
    return b"" if _channel is None else _channel.call("recv", 64)


def _message(kind: str, fields: dict[str, Any]) -> bytes:
    return encode({"type": kind, "time": time.monotonic(), **fields}).encode("utf-8", "replace")


def encode(value: Any) -> str:
    """JSON, without the 10 ms that importing `json` costs."""
    if isinstance(value, str):
        return '"' + value.translate(_ESCAPES) + '"'
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, float)):
        return repr(value + 0)  # an IntEnum becomes a plain number
    if isinstance(value, dict):
        return "{" + ",".join([encode(key) + ":" + encode(item) for key, item in value.items()]) + "}"
    return "[" + ",".join(map(encode, value)) + "]"
