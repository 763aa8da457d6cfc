"""Remembers from where, and in which step, Python called each of a group's latest collectives.

Ranks that are out of step go on for as long as their collectives have the same sizes. Their trails
then show where they parted. What C++ issues, such as DDP's buckets, is not in the trail.
"""

from __future__ import annotations

import sys
from collections import deque
from itertools import groupby
from typing import Any

from . import counters, frames, groups, responder

KEPT_CALLS = 8192  # of each group
MAX_SITES = 2048


class Site:
    """A kind of collective, and the stack from which it is called."""

    def __init__(self, kind: str, stack: frames.Stack, places: list[tuple[Any, int]]) -> None:
        self.kind = kind
        self.stack = frames.trim(stack)
        self.places = places  # each frame's code and instruction, innermost first
        self.successor = self  # the site that came next, the last time


class _GroupTrail:
    """A group's latest calls, each with its number, site and step."""

    def __init__(self) -> None:
        self.total = 0
        self.calls: deque[tuple[int, Site, int]] = deque(maxlen=KEPT_CALLS)


_UNKNOWN_SITE = Site("unknown", [], [])
_sites: dict[tuple[Any, ...], Site] = {}
_latest_site = _UNKNOWN_SITE


def watch(_torch: Any) -> None:
    """Add the trail to snapshots. `calls` feeds it."""
    responder.add_field("collectives", "calls", describe_calls)
    groups.on_joining.append(_forget_trails)
    responder.on_fork.append(_forget_trails)


def _forget_trails() -> None:
    for traffic in groups.all_traffic():
        traffic.trail = None


def note_call(traffic: groups.Traffic, kind: str, depth: int) -> Site:
    """Add a collective to its group's trail, and return its site.

    Between this function and the code that called the collective lie `depth` frames.
    """
    site = find_site(kind, depth + 1)
    trail = traffic.trail
    if trail is None:
        trail = traffic.trail = _GroupTrail()
    trail.total = number = trail.total + 1
    trail.calls.append((number, site, counters.current["steps"]))
    return site


def find_site(kind: str, depth: int) -> Site:
    """Return the site that lies `depth` frames above the caller's. Past MAX_SITES it has no stack.

    Line numbers are slow to read, so a site is known by its frames' code and instruction. A loop
    passes its sites in one order, and to check the expected one is cheaper than to look it up.
    """
    global _latest_site
    previous = _latest_site
    site = previous.successor
    frame: Any = sys._getframe(depth + 1)
    for code, instruction in site.places:
        if frame is None or frame.f_lasti != instruction or frame.f_code is not code:
            break
        frame = frame.f_back
    else:
        if frame is None and site.kind == kind:
            _latest_site = site
            return site
    site = _latest_site = previous.successor = _look_up(kind, sys._getframe(depth + 1))
    return site


def _look_up(kind: str, innermost: Any) -> Site:
    parts: list[Any] = [kind]
    frame = innermost
    while frame is not None:
        parts.append(id(frame.f_code))  # which the site keeps alive
        parts.append(frame.f_lasti)
        frame = frame.f_back
    key = tuple(parts)
    return _sites.get(key) or _add_site(key, kind, innermost)


def _add_site(key: tuple[Any, ...], kind: str, frame: Any) -> Site:
    if len(_sites) >= MAX_SITES:
        return _UNKNOWN_SITE
    site = Site(kind, frames.stack_from(frame), [])
    while frame is not None:
        site.places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return _sites.setdefault(key, site)


def describe_calls(latest: int = KEPT_CALLS) -> dict[str, Any]:
    """Return the `latest` calls of each current group, with the fields of evidence.Calls."""
    frame_numbers: dict[tuple[str, int, str], int] = {}
    site_numbers: dict[tuple[str, tuple[int, ...]], int] = {}
    numbered: dict[Site, int] = {}  # Python may run one call from two instructions

    def number_of(site: Site) -> int:
        if site not in numbered:
            stack = tuple(frame_numbers.setdefault(at, len(frame_numbers)) for at in site.stack)
            numbered[site] = site_numbers.setdefault((site.kind, stack), len(site_numbers))
        return numbered[site]

    described = []
    for group, name in groups.current_groups().items():
        traffic = groups.traffic_of(group)
        calls = list(traffic.trail.calls)[-latest:] if traffic.trail else []
        described.append(
            {
                "group": name,
                "first_member": min(traffic.members),
                "total": calls[-1][0] if calls else 0,
                "stretches": _compress([(step, number_of(site)) for _, site, step in calls]),
            }
        )
    return {"frames": list(frame_numbers), "sites": list(site_numbers), "groups": described}


def _compress(calls: list[tuple[int, int]]) -> list[list[Any]]:
    """Turn steps and sites into evidence.Stretch, which holds a series of alike steps once."""
    stretches: list[list[Any]] = []
    for step, of_step in groupby(calls, key=lambda call: call[0]):
        sites = [site for _, site in of_step]
        first_step, steps, earlier_sites = stretches[-1] if stretches else (0, 0, None)
        if (first_step + steps, earlier_sites) == (step, sites):
            stretches[-1][1] += 1
        else:
            stretches.append([step, 1, sites])
    return stretches
