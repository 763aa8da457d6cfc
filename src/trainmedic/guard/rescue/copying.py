"""Copies a GPU's memory to the host while the job's own work on that GPU is stuck.

A free stream is enough while the job waits for its GPU. But a launch that waits for room in the
default stream's queue, the first launch of a kernel and `cudaFree` each hold up the copies of the
whole process. Another process is not held up, so one is started then.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import subprocess
import sys
import threading
import time
from typing import Any, Callable

import torch

from . import Refusal, copy_server
from .encoding import memory_of

POOL_STREAMS = 32  # torch hands out these in turn, to the job too
FREE_STREAM_S = 0.25
BLOCKED_S = 2.0  # a copy that is not held up takes milliseconds


class Blocked(Exception):
    """No copy of this process gets through."""


class StreamCopier:
    """Copies on a stream that is not queued behind a stuck collective.

    Its calls may never return, so a thread of its own makes them. That is started early, as
    Python starts none in an exit handler.
    """

    def __init__(self, device: Any, pinned: Any) -> None:
        """`pinned` has room for a chunk and one more byte."""
        self._device = device
        self._chunk, self._trial_target = pinned[:-1], pinned[-1:]
        self._trial_source = torch.empty(1, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device)
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="trainmedic-copies", daemon=True).start()

    def find_free_stream(self) -> None:
        """Choose the stream for the next copies, or raise Blocked."""
        if not any(self._call(self._try_stream) for _ in range(POOL_STREAMS)):
            raise Blocked

    def copy(self, chunk: Any) -> Any:
        """Return a tensor of bytes on the host, which is valid until the next copy."""
        return self._call(self._copy, chunk)

    def _try_stream(self) -> bool:
        """Try a copy. An idle stream may share a hardware queue with one that is blocked."""
        if self._stream.query():
            with torch.cuda.stream(self._stream):
                self._trial_target.copy_(self._trial_source, True)
            deadline = time.monotonic() + FREE_STREAM_S
            while time.monotonic() < deadline:
                if self._stream.query():
                    return True
                time.sleep(0.001)
        self._stream = torch.cuda.Stream(self._device)
        return False

    def _copy(self, chunk: Any) -> Any:
        target = self._chunk[: len(chunk)]
        with torch.cuda.stream(self._stream):
            target.copy_(chunk, True)
        self._stream.synchronize()
        return target

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._calls.put((future, function, args))
        try:
            return future.result(BLOCKED_S)
        except concurrent.futures.TimeoutError:
            future.cancel()
            raise Blocked from None

    def _serve(self) -> None:
        while True:
            self._answer(*self._calls.get())

    def _answer(self, future: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            torch.cuda.set_device(self._device)  # or this thread would make a context on GPU 0
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)


class ProcessCopier:
    """Copies through a child process, which opens the GPU's memory by CUDA's IPC."""

    def __init__(self, device: Any) -> None:
        self._driver = copy_server.DriverCalls()
        bus_id = self._driver.enter_gpu(device.index)
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", copy_server.__file__, bus_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def copy(self, chunk: Any) -> Any:
        """Return a tensor of bytes on the host. Raise Refusal if CUDA does not allow it."""
        assert self._child.stdin and self._child.stdout
        target = torch.empty(len(chunk), dtype=torch.uint8, device="cpu")
        try:
            handle, offset = self._driver.share(chunk.data_ptr())
        except copy_server.DriverError as error:
            raise _refusal(f"{error}, as it does with expandable segments") from None
        with contextlib.suppress(BrokenPipeError):  # the missing answer tells that it has ended
            self._child.stdin.write(copy_server.REQUEST.pack(handle, offset, len(chunk)))
            self._child.stdin.flush()
        problem = self._child.stdout.readline().decode().strip()
        if problem or self._child.stdout.readinto(memory_of(target)) != len(chunk):  # type: ignore[attr-defined]
            raise _refusal(problem or "it ended")
        return target

    def close(self) -> None:
        """End the child."""
        self._child.kill()
        self._child.communicate()


def _refusal(problem: str) -> Refusal:
    return Refusal(
        f"it was blocked inside CUDA, and no other process could read its GPU ({problem})"
    )
