"""The site of a call is right whether or not it is the one that the loop has led the probe to expect."""

import random

import pytest

from trainmedic.probe import frames, trail


def issue(kind):
    return trail.find_site(kind, 0), frames.current_stack()


def through(depth, kind):
    return through(depth - 1, kind) if depth else issue(kind)


def from_two_lines(is_first):
    if is_first:
        return issue("all_reduce")
    return issue("all_reduce")


@pytest.mark.parametrize("max_sites", [3, trail.MAX_SITES])
def test_a_break_in_the_routine_gets_its_own_site(monkeypatch, max_sites):
    monkeypatch.setattr(trail, "_sites", {})
    monkeypatch.setattr(trail, "MAX_SITES", max_sites)
    calls = [(through, depth, kind) for depth in (0, 1) for kind in ("all_reduce", "barrier")]
    calls += [(from_two_lines, True), (from_two_lines, False)]
    sites = {}

    for call in 5 * calls + random.Random(0).choices(calls, k=200):
        site, stack = call[0](*call[1:])

        assert sites.setdefault(call, site) is site
        if calls.index(call) < max_sites:
            assert site.stack == frames.trim(stack)
            assert site.kind == ("barrier" if "barrier" in call else "all_reduce")
        else:
            assert site.stack == []
