"""Reads the kernel's tables of TCP sockets."""

import ipaddress
import sys
from collections.abc import Iterator
from typing import NamedTuple

from trainmedic.collect import procfs

ESTABLISHED, LISTEN = 1, 10
UNANSWERED_TRIES = 3  # in a row: over a second of silence, where a busy network loses one packet


class Socket(NamedTuple):
    own: str  # ADDRESS:PORT, in the kernel's hexadecimal
    peer: str
    state: int
    tries: int
    file: str  # its name in /proc/PID/fd


def table(pid: int | str) -> Iterator[Socket]:
    """All in the process's network namespace."""
    for name in ("tcp", "tcp6"):
        for line in procfs.text(procfs.read(f"/proc/{pid}/net/{name}")).splitlines()[1:]:
            _, own, peer, state, _, _, resent, _, probes, inode, *_ = line.split()
            # With no route, nothing is sent to be resent, and the kernel counts probes instead.
            yield Socket(own, peer, int(state, 16), max(int(resent, 16), int(probes)), f"socket:[{inode}]")


def _address(end: str) -> str:
    digits = end.partition(":")[0]
    words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(words))
    return str(getattr(address, "ipv4_mapped", None) or address)


def listening_ports() -> set[int]:
    return {int(one.own.rpartition(":")[2], 16) for one in table("self") if one.state == LISTEN}


def unanswered(pids: list[int]) -> dict[int, tuple[str, ...]]:
    """For processes in one network namespace: the addresses that each keeps sending to in vain."""
    connected = (one for one in table(pids[0]) if one.state == ESTABLISHED) if pids else ()
    stuck = {one.file: _address(one.peer) for one in connected if one.tries >= UNANSWERED_TRIES}
    found = {pid: {stuck[file] for file in procfs.files(pid).values() if file in stuck} for pid in pids if stuck}
    return {pid: tuple(sorted(peers)) for pid, peers in found.items() if peers}
