"""Counts optimizer steps, backward passes, batches, checkpoints and bytes sent.

The hooks are placed where they stay off the job's stack while it computes.
"""

from __future__ import annotations

import sys
import weakref
from time import monotonic
from typing import Any, Callable

from . import counters, feeds, graphs, hooks, link, pacing, responder, streams, threads

# After this many steps without the lead optimizer, as in a new phase of training, another leads.
NEW_LEAD_AFTER_STEPS = 16

# For the checks that `--probe-off` can name by themselves.
after_step = pacing.Checks()  # run with an optimizer that has stepped
before_backward = pacing.Checks()  # run with the tensors that a backward pass starts from
before_replay: list[hooks.Hook] = []

# A GAN has two optimizers and one step, so only the lead optimizer's steps count.
_lead_optimizer: Callable[[], Any] = lambda: None  # noqa: E731  # a weak reference
_steps_without_lead: dict[int, int] = {}  # by the id of an optimizer
_sent_bytes = 0


def watch(torch: Any) -> None:
    """Install the hooks that count steps, backward passes, graph replays, batches and saves."""
    is_tracing = hooks.find_is_tracing(torch)
    count, counts, any_open_captures = counters.count, counters.current, graphs.any_open_captures

    def on_step(optimizer: Any, *_: Any) -> None:
        if is_tracing():
            return
        is_usual = optimizer is _lead_optimizer() and not _steps_without_lead
        now = count("steps") if is_usual else _count_step(optimizer)
        is_due = now >= after_step.due or counts["backwards"] >= after_step.due_backwards
        if is_due or any_open_captures:
            after_step.run(optimizer)

    def on_backward(outputs: Any = (), *_: Any, **__: Any) -> None:
        if is_tracing():
            return
        now = count("backwards")
        threads.mark_as_training()
        streams.on_backward()
        if now >= before_backward.due:
            before_backward.run(outputs)

    def on_replay(_graph: Any) -> None:
        counters.count("replays")
        for hook in before_replay:
            hook()

    # `_make_grads` is the first thing that backward() calls.
    hooks.observe(torch.autograd, "_make_grads", before=on_backward)
    for graph_class in graphs.graph_classes(torch):
        hooks.observe(graph_class, "replay", before=on_replay)
    optimizers: Any = sys.modules.get("torch.optim.optimizer")
    if hasattr(optimizers, "register_optimizer_step_post_hook"):
        optimizers.register_optimizer_step_post_hook(hooks.guarded(on_step))
    elif optimizers:
        _watch_step_methods(optimizers.Optimizer, on_step)
    hooks.after_import("torch.utils.data.dataloader", _watch_loaders)
    hooks.after_import("torch.utils.data._utils.signal_handling", _watch_workers)
    _watch_saves(torch.serialization)
    hooks.after_import("safetensors.torch", _watch_safetensors)
    responder.on_fork.extend((before_backward.wake, after_step.wake))


def _watch_step_methods(base: Any, on_step: Callable[[Any], None]) -> None:
    """Count steps before torch 2.0, which has no hook for them, around each class's own method."""
    watched: weakref.WeakSet[type] = weakref.WeakSet()

    def after_step(_loss: Any, optimizer: Any, *_: Any, **__: Any) -> None:
        on_step(optimizer)

    def after_init(_none: None, optimizer: Any, *_: Any, **__: Any) -> None:
        if watched.isdisjoint(type(optimizer).__mro__):
            watched.add(type(optimizer))
            hooks.observe(type(optimizer), "step", after=after_step)

    hooks.observe(base, "__init__", after=after_init)


def _count_step(optimizer: Any) -> float:
    """Count a step if this optimizer leads or now takes the lead, and return the time."""
    global _lead_optimizer
    lead = _lead_optimizer()
    if lead is not None and lead is not optimizer:
        steps_alone = _steps_without_lead.get(id(optimizer), 0) + 1
        _steps_without_lead[id(optimizer)] = steps_alone
        if steps_alone < NEW_LEAD_AFTER_STEPS:
            return monotonic()
        counters.adjust("steps", steps_alone - 1)
    if lead is not optimizer:
        _lead_optimizer = weakref.ref(optimizer)
    _steps_without_lead.clear()
    return counters.count("steps")


# Batches


class _YieldCounter:
    """A descriptor that sees a DataLoader's iterator count its batches.

    It has no __get__, so a read goes straight to the instance.
    """

    def __set__(self, iterator: Any, value: int) -> None:
        iterator.__dict__["_num_yielded"] = value
        if value:
            _count_batch(iterator, value)
        else:
            _mark("new-loader")


_mark = hooks.guarded(counters.mark)


@hooks.guarded
def _count_batch(iterator: Any, number: int) -> None:
    counters.count("batches")
    feeds.note_batch(iterator, number)


def _watch_loaders(module: Any) -> None:
    module._BaseDataLoaderIter._num_yielded = _YieldCounter()


def _watch_workers(module: Any) -> None:
    def on_worker_start() -> None:
        link.send("worker")
        responder.start()

    hooks.observe(module, "_set_worker_signal_handlers", before=on_worker_start)


# Checkpoints


def _watch_saves(serialization: Any) -> None:
    """Count a save when torch.save closes its writer.

    torch.save itself is not hooked: it is pickled by name, and it also serves to pickle tensors.
    """

    def on_close(_result: Any, _writer: Any, error_type: Any = None, *_: Any) -> None:
        if error_type is None:
            counters.count_save()

    def on_close_legacy(_result: Any, opener: Any, error_type: Any = None, *_: Any) -> None:
        if "w" in opener.file_like.mode and error_type is None:  # torch.load uses it too
            counters.count_save()

    for writer in ("_open_zipfile_writer_file", "_open_zipfile_writer_buffer"):
        hooks.observe(getattr(serialization, writer, None), "__exit__", after=on_close)
    hooks.observe(getattr(serialization, "_open_file", None), "__exit__", after=on_close_legacy)


def _watch_safetensors(module: Any) -> None:
    hooks.observe(module, "save_file", after=lambda *_, **__: counters.count_save())


# Sockets


def watch_sockets(_torch: Any) -> None:
    """Count the bytes that Python sends over sockets, which the kernel's I/O counters leave out."""
    responder.add_field("threads", "sent_bytes", lambda: _sent_bytes)
    hooks.after_import("socket", _observe_sends)


def _observe_sends(module: Any) -> None:
    hooks.observe(
        module.socket, "sendall", before=lambda _, data, *__: _count_sent(memoryview(data).nbytes)
    )
    for name in ("send", "sendmsg"):
        hooks.observe(module.socket, name, after=_count_sent)


def _count_sent(size: int, *_: Any) -> None:
    global _sent_bytes
    _sent_bytes += size
