"""Notices a training forward pass that no backward pass followed.

A *run* is the forward passes of one model between two backward passes. Some models always make
several, so only a run that is longer than the recent ones is reported. Whether the other ranks
skipped too is for the supervisor to see.

trainmedic.guard, of any release, finds `on_agreed_skip` by its name and this module's.
"""

from __future__ import annotations

import sys
from collections import deque
from typing import Any, Callable

from . import counters, frames, hooks, link, reductions, responder, trail

SAMPLE_ELEMENTS = 4096
SAMPLED_TENSORS = 2
MAX_GPU_READS = 16  # reading an output on a GPU waits for the GPU
HOOK_FRAMES = 4  # `_on_forward`, the hook that calls it, its guard and its wrapper


class _ForwardPass:
    """What is kept of a forward pass, in case it turns out to have been skipped.

    It has no constructor, whose call would add a tenth to the cost of the hook.
    """

    __slots__ = ("counts", "is_synced", "output_samples", "stack")

    counts: dict[str, int]  # the counters before it
    stack: frames.Stack
    output_samples: list[Any]
    is_synced: bool  # not under DDP's no_sync()


class _ForwardHistory:
    """One model's current run of forward passes, and what its recent runs were like."""

    def __init__(self) -> None:
        self.backwards = -1  # the count of backward passes during the current run
        self.run_length = 0
        self.counted_passes = 0  # those of the run that are in the counters
        self.last_pass: _ForwardPass | None = None
        # Of the last runs that did end in a backward pass: their lengths, and where they ended.
        self.recent_run_lengths = deque([1], maxlen=4)
        self.recent_stacks: deque[frames.Stack] = deque(maxlen=8)

    def is_usual_site(self, forward: _ForwardPass) -> bool:
        """Return whether a pass came from the code that trains.

        Validation without no_grad() looks like a skip too, but it comes from another place.
        """
        return not self.recent_stacks or forward.stack in self.recent_stacks


_histories: dict[int, _ForwardHistory] = {}  # by the id of a model
_gpu_reads = 0
# Torch's own, looked up once.
_tensor_class: Any = None
_is_grad_enabled: Callable[[], bool] = bool


def watch(torch: Any) -> None:
    """Observe the end of the forward pass of DDP, FSDP1, FSDP2 and DeepSpeed's engine."""
    global _tensor_class, _is_grad_enabled
    _tensor_class, _is_grad_enabled = torch.Tensor, torch.is_grad_enabled
    is_tracing = hooks.find_is_tracing(torch)

    def after_ddp(output: Any, model: Any, *_: Any, **__: Any) -> None:
        if is_tracing():
            return
        forward = _on_forward(model, output, model.require_backward_grad_sync)
        if forward and forward.is_synced:
            reductions.note_forward(model, forward.counts, forward.stack)

    def after_fsdp1(output: Any, state: Any, module: Any, *_: Any) -> None:
        if not is_tracing() and state._is_root:
            _on_forward(module, output)

    def after_fsdp2(output: Any, state: Any, *_: Any) -> None:
        if not is_tracing() and state._is_root:
            _on_forward(state._modules[0], output)

    def after_deepspeed(output: Any, engine: Any, *_: Any, **__: Any) -> None:
        # The stages of a pipeline each run another number of forward passes ahead.
        if not is_tracing() and not engine.pipeline_parallelism:
            _on_forward(engine, output, not getattr(engine, "inside_no_sync_ctxt", False))

    ddp = torch.nn.parallel.DistributedDataParallel
    method = "_post_forward" if hasattr(ddp, "_post_forward") else "forward"
    hooks.observe(ddp, method, after=after_ddp)
    hooks.after_import(
        "torch.distributed.fsdp._runtime_utils",
        lambda module: hooks.observe(module, "_register_pre_backward_hooks", after=after_fsdp1),
    )
    hooks.after_import(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        lambda module: hooks.observe(
            module.FSDPState, "_register_pre_backward_hook", after=after_fsdp2
        ),
    )
    hooks.after_import(
        "deepspeed.runtime.engine",
        lambda module: hooks.observe(module.DeepSpeedEngine, "forward", after=after_deepspeed),
    )
    for question in ("threads", "farewell"):
        responder.add_field(question, "open_forward", _describe_open_forward)
    responder.on_fork.append(_histories.clear)


def on_agreed_skip(was_cut_short: bool) -> None:
    """Forget the current runs, as the guard has made all ranks skip together.

    `was_cut_short` says that some rank did not finish the forward pass. The run is then taken out
    of the count of forward passes, by which skips are matched across ranks.
    """
    for history in _histories_awaiting_backward():
        if was_cut_short:
            counters.adjust("forwards", -history.counted_passes)
        history.run_length = history.counted_passes = 0
        history.last_pass = None


def _on_forward(module: Any, output: Any, is_synced: bool = True) -> _ForwardPass | None:
    """Note a forward pass, and return it if it is one of the training."""
    if not (module.training and _is_grad_enabled()):
        return None
    counts = counters.read()
    history = _histories.get(id(module)) or _histories.setdefault(id(module), _ForwardHistory())
    previous = history.last_pass
    if history.backwards != counts["backwards"]:  # a backward pass has ended the run
        if previous is not None:
            history.recent_run_lengths.append(history.run_length)
            if previous.stack not in history.recent_stacks:
                history.recent_stacks.append(previous.stack)
        history.run_length, history.counted_passes = 1, 0
        history.backwards = counts["backwards"]
    else:
        history.run_length += 1
        if previous is not None:
            _report_if_skipped(history, previous)
    forward = _ForwardPass()
    forward.counts, forward.is_synced = counts, is_synced
    site = trail.find_site("forward", HOOK_FRAMES)
    forward.stack = site.stack or frames.trim(frames.current_stack())
    if type(output) is _tensor_class:
        forward.output_samples = _sample_tensor(output)
    else:
        forward.output_samples = _sample_collection(output)
    history.last_pass = forward
    if is_synced:  # ranks may accumulate different numbers of micro-batches
        counters.count("forwards")
        history.counted_passes += 1
    return forward


def _report_if_skipped(history: _ForwardHistory, forward: _ForwardPass) -> None:
    has_outgrown_recent_runs = history.run_length == max(history.recent_run_lengths) + 1
    if not (has_outgrown_recent_runs and history.is_usual_site(forward)):
        return
    skip = _describe_skip(forward, may_wait_for_gpu=True)
    # Before the first backward pass nothing is usual yet, so only a non-finite output is reported.
    if history.recent_stacks or skip["finite"] is False:
        link.send("skipped", skip=skip)


def _histories_awaiting_backward() -> list[_ForwardHistory]:
    backwards = counters.value("backwards")
    return [history for history in list(_histories.values()) if history.backwards == backwards]


def _describe_open_forward() -> dict[str, Any] | None:
    """Return the latest forward pass, if its backward pass has not begun."""
    for history in reversed(_histories_awaiting_backward()):
        forward = history.last_pass
        if forward is not None and history.is_usual_site(forward):
            return _describe_skip(forward, may_wait_for_gpu=False)
    return None


def _sample_collection(output: Any) -> list[Any]:
    """Return samples of the first tensors in an output that has several."""
    if isinstance(output, dict):
        output = list(output.values())
    elif not isinstance(output, (list, tuple)):
        return []
    samples = []
    for tensor in output[:SAMPLED_TENSORS]:
        if type(tensor) is _tensor_class:
            samples += _sample_tensor(tensor)
    return samples


def _sample_tensor(tensor: Any) -> list[Any]:
    """Return one sample, or none. To keep all of it, or its graph, would raise peak memory.

    `data` detaches a tensor without a call of the dispatcher.
    """
    count = tensor.numel()
    if count <= SAMPLE_ELEMENTS:
        base = tensor._base
        is_view_of_more = base is not None and base.numel() > SAMPLE_ELEMENTS
        return [tensor.data.clone() if is_view_of_more else tensor.data]
    if not (_is_dense(tensor) and tensor.is_contiguous()):
        return []
    stride = count // SAMPLE_ELEMENTS | 1  # odd, so as not to stay in one column
    return [tensor.data.as_strided(((count - 1) // stride + 1,), (stride,)).clone()]


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def _describe_skip(forward: _ForwardPass, may_wait_for_gpu: bool) -> dict[str, Any]:
    """Return a forward pass with the fields of evidence.Skip."""
    global _gpu_reads
    samples = list(filter(_is_dense, forward.output_samples))
    if may_wait_for_gpu and _gpu_reads < MAX_GPU_READS and not _is_capturing_graph():
        _gpu_reads += 1
    else:
        samples = [sample for sample in samples if sample.device.type == "cpu"]
    return {
        "counters": forward.counts,
        "stack": forward.stack,
        "finite": all(bool(sample.isfinite().all()) for sample in samples) if samples else None,
        "synced": forward.is_synced,
        "next_batch": counters.value("batches") > forward.counts["batches"],
    }


def _is_capturing_graph() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
