"""Copies from the device: small values in stream order, and weights past a blocked stream.

A GPU writes straight into the journal, so the values arrive even if the host is killed a moment
later. To learn how far the GPU has got asks nothing of CUDA, which is safe on any thread, during a
graph capture and after a fault.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist

from . import Refusal
from .copying import Blocked, ProcessCopier, StreamCopier
from .encoding import memory_of
from .journal import STAMPS, WORD, Journal

CHUNK_BYTES = 2**24

# CUDA may write to pinned memory for as long as a stream is blocked, and unpinning waits for that.
_pinned_for_ever: list[Any] = []

Sender = Callable[[int], None]  # is given a stamp


class CpuDevice:
    """The device of a rank whose host does the computing, and so is never ahead."""

    runs_behind = False

    def __init__(self, journal: Journal) -> None:
        self._memory = journal.memory

    def make_sender(self, tensors: list[Any], span: slice) -> Sender:
        """Return a function that copies these tensors, and then a stamp, to the journal."""
        memory, views = self._memory, list(map(memory_of, tensors))

        def send(stamp: int, _owners: list[Any] = tensors) -> None:
            memory[span] = b"".join(views) + WORD.pack(stamp)

        return send

    def is_capturing(self) -> bool:
        """Return whether the calls that are made now go into a graph, and do not run."""
        return False

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Allow `read` within the block, on this thread."""
        yield

    def read(self, flat: Any) -> Iterator[Any]:
        """Yield a tensor of bytes in chunks on the host. Each is valid until the next."""
        yield from flat.split(CHUNK_BYTES)


class GpuDevice(CpuDevice):
    """A CUDA device. All that may wait for the whole of it is done here, before the first step."""

    runs_behind = True

    def __init__(self, journal: Journal, device: Any) -> None:
        self._device = device
        self._host = _pin(journal.memory, journal.layout.marks_at, device)
        self._stream_copier = _stream_copier(device)
        self._process_copier: ProcessCopier | None = None
        stamps = torch.arange(STAMPS + 1, dtype=torch.int32, device="cpu").to(device)
        self._stamps = stamps.view(torch.uint8).split(WORD.size)
        self._gathered: dict[int, Any] = {}  # by size

    def make_sender(self, tensors: list[Any], span: slice) -> Sender:
        target, stamps = self._host[span], self._stamps
        if not tensors:
            return lambda stamp: target.copy_(stamps[stamp], True)
        views = [tensor.detach().view(-1).view(torch.uint8) for tensor in tensors]
        if len(target) not in self._gathered:
            self._gathered[len(target)] = torch.empty_like(target, device=self._device)
        gathered = self._gathered[len(target)]

        def send(stamp: int) -> None:
            target.copy_(torch.cat([*views, stamps[stamp]], out=gathered), True)

        return send

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            self._stream_copier.find_free_stream()
        except Blocked:
            self._process_copier = ProcessCopier(self._device)
        try:
            yield
        finally:
            if self._process_copier:
                self._process_copier.close()
                self._process_copier = None

    def read(self, flat: Any) -> Iterator[Any]:
        chunks = super().read(flat)
        return map(self._copy, chunks) if flat.is_cuda else chunks

    def _copy(self, chunk: Any) -> Any:
        if self._process_copier is None:
            with contextlib.suppress(Blocked):  # the job's thread may have got stuck meanwhile
                return self._stream_copier.copy(chunk)
            self._process_copier = ProcessCopier(self._device)
        return self._process_copier.copy(chunk)


@functools.lru_cache(maxsize=None)
def _stream_copier(device: Any) -> StreamCopier:
    size = CHUNK_BYTES + 1
    return StreamCopier(device, _pin(mmap.mmap(-1, size), size, device))


def _pin(memory: mmap.mmap, size: int, device: Any) -> Any:
    """Let the GPU write to this memory, and return a tensor of its bytes."""
    tensor = torch.frombuffer(memory, dtype=torch.uint8, count=size)
    with torch.cuda.device(device):
        error = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 1))
    if error:
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)  # it raises the error, which the job's next kernel would
        raise Refusal(f"CUDA would not pin shared memory (error {error})")
    _pinned_for_ever.append(tensor)
    return tensor


class NcclHealth:
    """Tells whether NCCL may have been aborted, which lets queued updates run on garbage.

    Torch notes a group's error before it aborts the group, but not the job's own abort.
    """

    def __init__(self) -> None:
        self._backends: dict[Any, Any] = {}  # by group
        self._aborts = _watch_aborts()
        self._earlier_aborts = len(self._aborts)
        self.has_failed()
        if not all(hasattr(backend, "get_error") for backend in self._backends.values()):
            raise Refusal("on NCCL it needs torch 2.7 or newer")

    def has_failed(self) -> bool:
        """Return whether a group has an error, or the job has left them all."""
        if len(self._aborts) > self._earlier_aborts:
            return True
        if not (dist.is_available() and dist.is_initialized()):
            return bool(self._backends)
        groups = list(dist.distributed_c10d._world.pg_map.items())
        self._backends = {
            group: group._get_backend(torch.device("cuda"))
            for group, (name, _) in groups
            if _uses_nccl(group, name)
        }
        return any(map(_has_error, self._backends.values()))


@functools.lru_cache(maxsize=1)
def _watch_aborts() -> list[None]:
    """Return a list that grows just before the job aborts a group or a backend."""
    aborts: list[None] = []

    def watch(owner: Any, abort: Any) -> None:
        def note_and_abort(*args: Any, **kwargs: Any) -> Any:
            aborts.append(None)
            return abort(*args, **kwargs)

        owner.abort = note_and_abort

    for owner in list(vars(getattr(torch._C, "_distributed_c10d", object)).values()):
        if isinstance(owner, type) and "abort" in vars(owner):
            watch(owner, vars(owner)["abort"])
    return aborts


def _uses_nccl(group: Any, name: str) -> bool:
    return name != "gloo" and "nccl" in dist.get_backend_config(group)


def _has_error(backend: Any) -> bool:
    return hasattr(backend, "get_error") and backend.get_error().name != "SUCCESS"
