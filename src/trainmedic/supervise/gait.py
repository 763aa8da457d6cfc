"""How one rank has been moving, over the glances at it."""

import math
import statistics
from collections import Counter, deque
from typing import TypeVar

from trainmedic.diagnose.stragglers import LOOKS
from trainmedic.evidence.panel import Activity
from trainmedic.evidence.timeline import GpuPoint, MemoryPoint, RankPoint, RankTrack

MAX_POINTS, RECENT_POINTS, OLDER_POINTS = 256, 96, 128
PACES_KEPT, BUSY_KEPT = 9, 32
STARTING = Activity("starting", "is starting")

Point = TypeVar("Point", RankPoint, MemoryPoint, GpuPoint)


def extend(series: list[Point], point: Point) -> None:
    """Once it is full, all but the latest points are thinned out, evenly over their time."""
    series.append(point)
    if len(series) > MAX_POINTS:
        older = series[:-RECENT_POINTS]
        # A power of two, so that two slots of one thinning make one slot of a later one.
        width_s = 2.0 ** math.ceil(math.log2(max(older[-1].time_s - older[0].time_s, 1) / OLDER_POINTS))
        firsts = {int((one.time_s - older[0].time_s) / width_s): one for one in reversed(older)}
        series[:-RECENT_POINTS] = reversed(firsts.values())


class Gait:
    def __init__(self, track: RankTrack) -> None:
        self.track = track
        self.now = STARTING
        self.waits = ""
        self.runs_ahead = False
        self.stepped: tuple[int, float] | None = None  # how often, and when last
        self._paces: deque[float] = deque(maxlen=PACES_KEPT)
        self._busy: deque[Activity] = deque(maxlen=BUSY_KEPT)
        self._counted = 0.0

    @property
    def step_s(self) -> float | None:
        return statistics.median_low(self._paces) if self._paces else None

    @property
    def busy(self) -> Activity | None:
        """Only if it did one thing in at least half of the looks in which it did not wait."""
        most = Counter(self._busy).most_common(1)
        return most[0][0] if most and 2 * most[0][1] >= len(self._busy) else None

    def note(self, activity: Activity, stepped: tuple[int, float] | None, time: float) -> None:
        """Both times are by the rank's own clock."""
        self.now = activity
        if stepped and self.stepped and stepped[0] > self.stepped[0] and stepped[1] > self.stepped[1]:
            self._paces.append((stepped[1] - self.stepped[1]) / (stepped[0] - self.stepped[0]))
        self.stepped = stepped
        step_s = self.step_s
        # An evaluation or a checkpoint on one rank is no straggling, and neither is one slow step among long ones.
        if stepped and step_s and time - stepped[1] < 3 * step_s + 1 and time - self._counted >= step_s / 4:
            self._counted = time
            self.waits = (self.waits + "01"[activity.doing == "waiting"])[-LOOKS[-1] :]
            if activity.doing != "waiting":
                self._busy.append(activity)
