"""Sends the sites of some collectives with their numbers, to show which calls pair up across ranks.

The number is the backend's own. A count of Python's calls would not do: a rank under DDP's `Join`
answers from Python what its peers issue from C++. Calls are sampled in windows, which all ranks
choose alike.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from typing import Any

from . import counters, graphs, groups, hooks, link, pacing, readback, responder
from .trail import Site

WINDOW_CALLS = 32
MAX_UNSENT = 512  # of each group, which fit in one packet


class _GroupSampler:
    """Which of a group's calls are sampled, and those that have not been sent yet."""

    def __init__(self, group: Any) -> None:
        self.identity = groups.identify(group)
        self.unsent: deque[tuple[object, ...]] = deque(maxlen=MAX_UNSENT)
        self._stride = pacing.Stride(period_s=1.0, burst=8)
        self._windows = self._left_in_window = 0

    def picks_next_call(self) -> bool:
        """Return whether to sample it. If not, the rest of its window is to be left out too."""
        if not self._left_in_window:
            self._windows += 1
            if not self._stride.picks(self._windows):
                return False
            self._left_in_window = WINDOW_CALLS
        self._left_in_window -= 1
        return True

    @property
    def position(self) -> int:
        """How many calls there have been, up to the one that was picked last."""
        return self._windows * WINDOW_CALLS - self._left_in_window


_is_watching = False
_samplers: weakref.WeakKeyDictionary[groups.Traffic, _GroupSampler] = weakref.WeakKeyDictionary()
_with_unsent: dict[_GroupSampler, None] = {}  # they outlive a group that is destroyed
_site_numbers: dict[Site, int] = {}  # of those that have been sent
_reduction_names: dict[int, str] = {}  # pybind11 searches for a name each time
_sending = pacing.Budget(period_s=2.0, burst=1)


def watch(_torch: Any) -> None:
    """Sample the calls from now on. `calls` passes them here."""
    global _is_watching
    _is_watching = True

    def finish() -> dict[str, Any]:
        _send()
        return {}

    responder.on_question.append(hooks.guarded(_send))
    responder.add_fields("farewell", "pairing", finish)
    responder.on_fork.extend((_samplers.clear, _with_unsent.clear, _site_numbers.clear))


@hooks.guarded  # an error here must not keep `calls` from observing the call
def sample(
    group: Any, traffic: groups.Traffic, site: Site, tensors: Any, arguments: tuple[Any, ...]
) -> None:
    """Sample a collective that is about to be issued, or say how many more are not due either."""
    if not _is_watching:
        return
    sampler = _samplers.get(traffic) or _samplers.setdefault(traffic, _GroupSampler(group))
    if not sampler.picks_next_call():
        traffic.unsampled_calls = WINDOW_CALLS - 1
        return
    backend, size = _backend_and_size(traffic, tensors)
    if not (backend and site.stack and _are_numbers_shared(traffic)):
        return
    number = groups.collective_counts(group).get(backend)
    if number is None:
        return
    root, steps = _root_of(arguments), counters.value("steps")
    call = backend, number + 1, _number_of(site), root, steps, size, _reduction_of(arguments)
    sampler.unsent.append((*call, sampler.position))
    _with_unsent[sampler] = None
    if _sending.take():
        _send()


def _backend_and_size(traffic: groups.Traffic, tensors: Any) -> tuple[str, int]:
    """Return the backend that carries the first tensor, if there is one, and its size in bytes."""
    while isinstance(tensors, (list, tuple)) and tensors:
        tensors = tensors[0]
    if not isinstance(tensors, sys.modules["torch"].Tensor):
        return "", 0
    with readback.unobserved():
        name = traffic.backend_names.get(tensors.device.type, "")
        return groups.backend_of(name), tensors.numel() * tensors.element_size()


def _are_numbers_shared(traffic: groups.Traffic) -> bool:
    """Return whether nothing has happened that a backend may count on some ranks only."""
    has_messages = traffic.posted or not traffic.has_all_messages
    return not (has_messages or traffic.failed or traffic.captured or graphs.open_captures)


def _root_of(arguments: tuple[Any, ...]) -> int:
    """Return the rank that a broadcast comes from or that a result goes to, or else -1."""
    for argument in arguments:
        root = getattr(argument, "rootRank", argument)
        if type(root) is int:
            return root
    return -1


def _reduction_of(arguments: tuple[Any, ...]) -> str:
    """Return the name of the reduction in a call's options, such as SUM, if it has one."""
    reduction = getattr(arguments[-1], "reduceOp", None) if arguments else None
    kind = getattr(reduction, "op", None)
    if kind is not None and int(kind) not in _reduction_names:
        _reduction_names[int(kind)] = kind.name
    return "" if kind is None else _reduction_names[int(kind)]


def _number_of(site: Site) -> int:
    if site not in _site_numbers:
        _site_numbers[site] = number = len(_site_numbers)
        link.send("site", number=number, site={"kind": site.kind, "stack": site.stack})
    return _site_numbers[site]


def _send() -> None:
    """Send the unsent calls. Two threads may be here at once."""
    for sampler in list(_with_unsent):
        _with_unsent.pop(sampler, None)
        calls, sampler.unsent = sampler.unsent, deque(maxlen=MAX_UNSENT)
        link.send("calls", group=sampler.identity, calls=list(calls))
