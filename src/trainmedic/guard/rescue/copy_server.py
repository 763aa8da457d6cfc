"""A program that copies a rank's GPU memory for it: `copy_server.py BUS_ID`. It needs no torch.

It reads requests from its input. Each answer is an empty line and the bytes, or a line that says
what went wrong.
"""

from __future__ import annotations

import ctypes
import signal
import struct
import sys
from ctypes import byref, c_size_t, c_uint64
from typing import Any

REQUEST = struct.Struct("64sQQ")  # an allocation's IPC handle, an offset into it, and a size
LAZY_PEER_ACCESS = 1  # the one flag that cuIpcOpenMemHandle takes


class DriverError(Exception):
    """A call of the driver has failed."""


class _Handle(ctypes.Structure):
    _fields_ = (("content", ctypes.c_ubyte * 64),)


class DriverCalls:
    """The calls of CUDA's driver that both ends make."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._opened: dict[bytes, int] = {}  # addresses by handle

    def enter_gpu(self, index: int) -> str:
        """Make a GPU's context this thread's, and return the GPU's bus id."""
        device, context = ctypes.c_int(), ctypes.c_void_p()
        bus_id = ctypes.create_string_buffer(32)
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuDeviceGetPCIBusId", bus_id, len(bus_id), device)
        return bus_id.value.decode()

    def find_gpu(self, bus_id: str) -> int:
        """Start the driver, and return a GPU's index in this process."""
        device = ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGetByPCIBusId", byref(device), bus_id.encode())
        return device.value

    def share(self, address: int) -> tuple[bytes, int]:
        """Return the handle of the allocation that holds an address, and the offset into it."""
        start, size, handle = c_uint64(), c_size_t(), _Handle()
        self._call("cuMemGetAddressRange_v2", byref(start), byref(size), c_uint64(address))
        self._call("cuIpcGetMemHandle", byref(handle), start)
        return bytes(handle), address - start.value

    def read(self, handle: bytes, offset: int, size: int) -> Any:
        """Return a part of another process's allocation."""
        if handle not in self._opened:
            start, shared = c_uint64(), _Handle.from_buffer_copy(handle)
            self._call("cuIpcOpenMemHandle_v2", byref(start), shared, LAZY_PEER_ACCESS)
            self._opened[handle] = start.value
        content = ctypes.create_string_buffer(size)
        address = c_uint64(self._opened[handle] + offset)
        self._call("cuMemcpyDtoH_v2", content, address, c_size_t(size))
        return content

    def _call(self, name: str, *args: Any) -> None:
        error = getattr(self._library, name)(*args)
        if error:
            raise DriverError(f"{name} gave error {error}")


def serve(bus_id: str) -> None:
    """Answer requests until the input ends or a call fails."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    driver = DriverCalls()
    try:
        driver.enter_gpu(driver.find_gpu(bus_id))
        for request in iter(lambda: requests.read(REQUEST.size), b""):
            answers.writelines((b"\n", driver.read(*REQUEST.unpack(request))))
            answers.flush()
    except DriverError as error:
        print(error, flush=True)
        requests.read()  # or the rank's request would find the pipe broken


if __name__ == "__main__":
    # A launcher signals the rank's whole group, and the rank's rescue is the answer to that.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    serve(sys.argv[1])
