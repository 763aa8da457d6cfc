"""The supervisor's end of its link to the keeper."""

import asyncio
import os
import socket
from collections.abc import Callable

import msgspec

from trainmedic import debug
from trainmedic.process import procfs
from trainmedic.supervise.keeper import PACKET, Order, StartedKeeper
from trainmedic.supervise.roles import Roles


class Keeper:
    """The supervisor's handle on the keeper."""

    def __init__(self, started: StartedKeeper) -> None:
        self.pid, self.root, self._socket = started

    def listen(self, on_reaped: Callable[[int, int], None]) -> None:
        """Call `on_reaped` with the pid and wait status of each process that the keeper reaps."""
        asyncio.get_running_loop().add_reader(self._socket, self._read_reaped, on_reaped)

    def _read_reaped(self, on_reaped: Callable[[int, int], None]) -> None:
        try:
            packet = self._socket.recv(PACKET.size)
        except ConnectionResetError:
            packet = b""
        if not packet:  # if it was killed, its orphans are now ours, and the tree still knows them
            asyncio.get_running_loop().remove_reader(self._socket)
            return
        on_reaped(*PACKET.unpack(packet))

    def send(self, order: Order | Roles) -> None:
        """Send an order without waiting. Roles only matter if the supervisor fails."""
        packet = msgspec.msgpack.encode(order) if isinstance(order, Roles) else order.encode()
        with debug.ignoring(OSError):  # it may have been dismissed already
            self._socket.send(packet, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    @property
    def has_ended(self) -> bool:
        """Whether the keeper has exited."""
        keeper = procfs.stat(self.pid)
        return keeper is None or keeper.is_dead

    def close(self) -> None:
        """Dismiss the keeper, and wait for its end."""
        self.send("leave")
        os.waitpid(self.pid, 0)
        self._socket.close()
