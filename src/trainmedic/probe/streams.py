"""Notes the CUDA stream of each NCCL call, and the streams that were told to wait for it.

No recorder holds that. A blocking call, or `work.wait()`, makes the thread's current stream wait
for the operation, and whatever is issued on that stream afterwards cannot start before the
operation ends. `ordering` draws those conclusions.
"""

from __future__ import annotations

import _thread
import sys
import weakref
from collections import deque
from typing import Any, NamedTuple, Tuple

from . import clock, groups, hooks, responder, threads
from .adapters import NCCL_BACKENDS

KEPT_CALLS = 2048  # as many as a recorder holds entries
CAPTURE_MODE_THREAD_LOCAL, STREAM_PER_THREAD = 1, 2  # from CUDA's driver_types.h

# A thread, a device, and the id of the thread's current stream there. A plain tuple, for speed.
Stream = Tuple[int, int, int]


class StreamCall:
    """One call that issues NCCL operations: a collective, a message, a batch or a backward pass."""

    __slots__ = (
        "began_ns",
        "ended_ns",
        "group",
        "has_future",
        "kind",
        "messages",
        "order",
        "stream",
        "thread",
        "waits",
    )

    def __init__(
        self,
        group: str | None,
        kind: str,
        thread: int,
        stream: Stream | None,
        order: int,
        began_ns: int,
    ) -> None:
        self.group = group  # None for a backward pass, which may use any of DDP's groups
        self.kind = kind  # that of its operation, or "batch", or "backward"
        self.thread = thread
        self.stream = stream  # None if it is not known
        self.order = order  # its place in the one sequence of all calls and waits
        self.began_ns = began_ns
        self.ended_ns: int | None = None
        self.messages: list[tuple[int, int]] = []  # the peer and the number of each
        self.waits: dict[Stream, int] = {}  # by stream that waits for it, the first wait's order
        self.has_future = False  # through which a stream may wait for it unseen


class ObservedCalls(NamedTuple):
    """What the probe has seen of this rank's NCCL calls, as of one moment."""

    calls: list[StreamCall]  # in the order in which they began
    ddp_groups: set[str]  # on which DDP reduces gradients
    main_stream: Stream | None  # the main thread's current one, if that is known for sure
    followed_stream: Stream | None = None  # the same for the followed thread, if that is another


class _ThreadState:
    """One thread's current stream and GPU, as the hooks have seen them."""

    stream: Stream | None = None
    device: int | None = None  # which it has chosen, or waits for
    has_missed_switch = False  # it has changed streams in a way that has no hook, as C++ can


class _StreamState:
    """All that is known of this process's calls and streams. A forked child starts afresh."""

    def __init__(self) -> None:
        self.calls: deque[StreamCall] = deque(maxlen=KEPT_CALLS)
        self.open_calls: dict[int, StreamCall] = {}  # by thread
        self.call_of_work: weakref.WeakKeyDictionary[Any, StreamCall] = weakref.WeakKeyDictionary()
        self.order = 0
        self.device: int | None = None  # of the latest call
        self.ddp_groups: set[str] = set()
        self.threads = threads.PerThread(_ThreadState)


_state = _StreamState()
_has_all_switch_hooks = False


def watch(torch: Any) -> None:
    """Observe waits for NCCL's work, changes of the current stream or GPU, and DDP's set-up."""
    global _has_all_switch_hooks
    if not hasattr(torch._C, "_cuda_getCurrentStream"):
        return
    work_class = sys.modules[groups.C10D].Work
    is_tracing = hooks.find_is_tracing(torch)

    def is_tracked(work: Any) -> bool:
        return (
            not is_tracing()
            and type(work).__module__.startswith("torch.")
            and work in _state.call_of_work
        )

    hooks.observe_instances(work_class, "wait", is_tracked, before=_on_wait)
    hooks.observe_instances(work_class, "get_future", is_tracked, before=_on_get_future)
    hooks.observe(torch.cuda, "_set_stream_by_id", after=_on_stream_switch)
    hooks.observe(torch._C, "_accelerator_setStream", after=_on_stream_switch)
    hooks.observe(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", before=_on_new_ddp)
    for name in ("__enter__", "__exit__"):
        hooks.observe(torch.cuda.device, name, after=_on_device_change)
    hooks.observe(torch._C, "_cuda_setDevice", after=_on_device_change)
    hooks.observe(
        torch._C, "_accelerator_synchronizeDevice", before=_on_synchronize, after=_on_device_change
    )
    groups.on_joining.append(lambda: _state.ddp_groups.clear())
    responder.on_fork.append(_reset_after_fork)
    for name in ("__enter__", "__exit__"):
        hooks.observe_builtin(torch.Stream, name, after=_on_stream_switch)
    _has_all_switch_hooks = True


def _reset_after_fork() -> None:
    global _state
    _state = _StreamState()


# Calls and waits, on the job's threads


def begin_call(group: str, kind: str, device: int | None) -> StreamCall:
    """Open a call on this thread and return it, or return the open batch that it is part of."""
    thread = _thread.get_ident()
    call = _state.open_calls.get(thread)
    if call is None or call.kind != "batch":
        call = _state.open_calls[thread] = _record_call(group, kind, device)
    return call


def end_call(work: Any) -> bool:
    """Close this thread's call, unless it is a batch. Return False if it was not on NCCL."""
    call = _state.open_calls.get(_thread.get_ident())
    if call is None:
        return False
    if call.kind != "batch":
        _close_call(call, work)
        if work is None:  # a blocking call, which from torch 2.8 runs on the current stream
            _record_wait(call)
    return True


def abandon_call(*_: Any) -> None:
    """Close this thread's call or batch after an error."""
    call = _state.open_calls.get(_thread.get_ident())
    if call is not None:
        _close_call(call, None)


def begin_batch(group: str, device: int | None) -> None:
    """Open a batch on this thread, which the calls until `end_batch` are part of."""
    abandon_call()  # a batch whose block raised is never ended
    _state.open_calls[_thread.get_ident()] = _record_call(group, "batch", device)


def end_batch(work: Any, *_args: Any) -> None:
    """Close this thread's batch."""
    call = _state.open_calls.get(_thread.get_ident())
    if call is None:
        return
    if call.stream is not None:
        _, device, _ = call.stream
        if call.stream != _sample_stream(device):
            call.stream = None  # its members may be on either
    _close_call(call, work)


def on_backward() -> None:
    """Record a backward pass as a blocking call.

    DDP reduces the gradients from C++, and makes the caller's stream wait for them before
    backward() returns. Their entries do not name the caller, so only one thread's passes count.
    """
    if not (_state.ddp_groups and threads.is_caller_leading()):
        return
    call = _record_call(None, "backward", None)
    if call.stream is not None:
        _state.order += 1
        call.waits[call.stream] = _state.order


def _on_new_ddp(model: Any, *_: Any, **__: Any) -> None:
    backend_name = groups.traffic_of(model.process_group).backend_names.get("cuda")
    if backend_name in NCCL_BACKENDS and model.device_type == "cuda":
        _state.ddp_groups.add(model.process_group.group_name)
        _sample_stream(model.device.index)


def _on_wait(work: Any, *_: Any, **__: Any) -> None:
    _record_wait(_state.call_of_work[work])


def _on_get_future(work: Any) -> None:
    _state.call_of_work[work].has_future = True


def _record_call(group: str | None, kind: str, device: int | None) -> StreamCall:
    _state.order += 1
    stream = _sample_stream(device)
    call = StreamCall(group, kind, _thread.get_ident(), stream, _state.order, clock.now_ns())
    _state.calls.append(call)
    return call


def _close_call(call: StreamCall, work: Any) -> None:
    call.ended_ns = clock.now_ns()
    del _state.open_calls[call.thread]
    if work is not None:
        _state.call_of_work[work] = call


def _record_wait(call: StreamCall) -> None:
    """Note that this thread's current stream on the call's device now waits for the call."""
    if call.stream is None:
        return
    _, device, _ = call.stream
    waiting_stream = _sample_stream(device)
    if waiting_stream is not None:
        _state.order += 1
        call.waits.setdefault(waiting_stream, _state.order)


# The current stream and GPU, on the job's threads


def _current_stream(device: int) -> Stream:
    return _thread.get_ident(), device, sys.modules["torch"]._C._cuda_getCurrentStream(device)[0]


def _sample_stream(device: int | None) -> Stream | None:
    """Return this thread's current stream, and check it against what the hooks have seen.

    A call that names no device is taken to use that of the call before.
    """
    if device is None:
        device = _state.device
    if device is None:
        return None
    stream = _current_stream(device)
    _state.device = device
    own = _state.threads.own()
    if own.stream != stream:
        own.has_missed_switch |= own.stream is not None
        own.stream = stream
    return stream


def _on_stream_switch(*_args: Any, **_kwargs: Any) -> None:
    own = _state.threads.own()
    if own.stream is not None:
        _, device, _ = own.stream
        own.stream = _current_stream(device)


def _on_device_change(*_: Any, **__: Any) -> None:
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        _state.threads.own().device = torch._C._cuda_getDevice()


def _on_synchronize(device: int) -> None:
    _state.threads.own().device = device


# For the responder thread


def observed_calls() -> ObservedCalls:
    """Return a copy of what is known, as the job's threads go on changing it."""
    main, followed = threads.main_ident(), threads.followed_ident()
    followed_stream = None if followed == main else _sure_stream(followed)
    calls = list(_state.calls)
    return ObservedCalls(calls, set(_state.ddp_groups), _sure_stream(main), followed_stream)


def _sure_stream(ident: int) -> Stream | None:
    thread: _ThreadState | None = _state.threads.of(ident)
    if thread is None or thread.has_missed_switch or not _has_all_switch_hooks:
        return None
    return thread.stream


def uses_several_gpus() -> bool:
    """Return whether this process has used several GPUs, so that a tensor may be on any of them."""
    native = sys.modules["torch"]._C
    if _state.device is None or not hasattr(native, "_cuda_hasPrimaryContext"):
        return False
    return sum(map(native._cuda_hasPrimaryContext, range(native._cuda_getDeviceCount()))) > 1


def is_on_another_gpu() -> bool:
    """Return whether the main or the followed thread has left the GPU of the NCCL calls."""
    states = map(_state.threads.of, (threads.main_ident(), threads.followed_ident()))
    devices = {state.device for state in states if state} - {None, _state.device}
    return _state.device is not None and bool(devices)


def prepare_event_queries() -> None:
    """Prepare this thread to dump ProcessGroupNCCL's recorder, which queries each open CUDA event.

    This makes the queries harmless to a graph capture that C++ has begun, as torch does for its
    watchdog's. It raises if a kernel has faulted, since torch would log a backtrace for each query.
    """
    cuda = sys.modules["torch"].cuda
    ctypes = sys.modules["ctypes"]
    if _state.device is None:
        return
    with cuda.device(_state.device):
        exchange_mode = getattr(ctypes.CDLL(None), "cudaThreadExchangeStreamCaptureMode", None)
        if exchange_mode is not None:
            exchange_mode(ctypes.byref(ctypes.c_int(CAPTURE_MODE_THREAD_LOCAL)))
            cuda.ExternalStream(STREAM_PER_THREAD).query()
