"""Reads PyTorch's Flight Recorders: gloo's and NCCL's. Only the responder thread calls them."""

from __future__ import annotations

import _thread
import os
import pickle
import sys
import weakref

from . import groups, hooks, operations, responder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
BUFFER_ENTRIES = "2000"
CAPTURE_WAIT_S = 5.0

_dumping = _thread.allocate_lock()
_capturing: weakref.WeakSet[Any] = weakref.WeakSet()  # weak, as a capture that fails never ends
_settled: dict[str, tuple[str, list[dict[str, Any]]]] = {}  # by backend: a status, and its entries if all had finished


def watch(torch: Any) -> None:
    groups.on_joining.append(_switch_on)
    graph = getattr(torch.cuda, "CUDAGraph", None)
    hooks.observe(graph, "capture_begin", before=_on_capture_begin)
    hooks.observe(graph, "capture_end", after=lambda _, graph: _capturing.discard(graph))
    responder.sources["pulse"]["status"] = lambda: _status(*_backends()) if groups.is_member() else ""
    responder.sources["glance"]["in_flight"] = lambda: _in_flight() if groups.is_member() else {}
    responder.sources["collectives"]["collectives"] = read
    responder.on_fork.append(_settled.clear)


def _switch_on() -> None:
    """It is off by default before torch 2.11. Versions that have the new variable print a warning about the old one."""
    new, old = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
    if new not in os.environ and old not in os.environ:
        os.putenv(new if "gloo" in _backends() else old, BUFFER_ENTRIES)


def _on_capture_begin(graph: Any, *_: Any, **__: Any) -> None:
    """A dump queries CUDA events, which aborts a graph capture (PyTorch #104487)."""
    _capturing.add(graph)
    if _dumping.acquire(timeout=CAPTURE_WAIT_S):
        _dumping.release()


def _backends() -> list[str]:
    native = sys.modules["torch"]._C._distributed_c10d
    return [backend for backend, name in DUMPS.items() if hasattr(native, name)]


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, DUMPS[backend])
    try:
        pickled = _without_lazy_imports(lambda: dump(True, True, False)) if entries else dump(False, False, False)
    except TypeError:  # before 2.4 it has no arguments, and no cheap form
        return {}
    trace: dict[str, Any] = pickle.loads(pickled)
    return trace


def _without_lazy_imports(call: Callable[[], bytes]) -> bytes:
    """To name frames, torch looks for torch._inductor, and that look alone would import 800 modules into the job."""
    namespace, ours = vars(sys.modules["torch"]), _thread.get_ident()
    lazy = namespace.get("__getattr__")
    if lazy is None:
        return call()

    def refuse(name: str) -> Any:
        if _thread.get_ident() == ours:
            raise AttributeError(name)
        return lazy(name)

    namespace["__getattr__"] = refuse
    try:
        return call()
    finally:
        namespace["__getattr__"] = lazy


def _status(*backends: str) -> str:
    """Changes whenever a collective is issued or finishes."""
    issued = [groups.issued(group) for group in groups.current()]  # TORCH_NCCL_BLOCKING_WAIT freezes `pg_status`
    return str(hash(repr((issued, [_dump(backend, entries=False).get("pg_status") for backend in backends]))))


def _in_flight() -> dict[str, bool]:
    """For each backend in use, whether an operation has been issued and is not known to have finished."""
    found = {}
    for backend in _backends():
        statuses = _dump(backend, entries=False).get("pg_status", {}).values()
        if statuses:
            found[backend] = any(one["last_enqueued_collective"] > one["last_completed_collective"] for one in statuses)
    return found


def _entries(backend: str) -> list[dict[str, Any]]:
    status = _status(backend)
    if backend in _settled and _settled[backend][0] == status:
        return _settled[backend][1]
    entries = operations.recent(_dump(backend, entries=True).get("entries", []), groups.joined_at_ns)
    if all(operations.is_done(entry) for entry in entries):
        _settled[backend] = status, entries
    return entries


def read() -> dict[str, Any] | None:
    known = groups.describe()
    if known is None:
        return None
    with _dumping:
        if _capturing:
            raise RuntimeError("a CUDA graph is being captured")
        entries = [entry for backend in _backends() for entry in _entries(backend)]
    messages = [dict(record, done=groups.is_finished(work)) for record, work in list(groups.messages)]
    return operations.describe(known, entries, messages)
