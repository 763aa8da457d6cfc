"""Steps, memory and GPUs over time. Many curves become their highest, median and lowest."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from trainmedic.diagnose.dossier.subject import Subject
from trainmedic.evidence.dossier import Curve, Plot, Unit
from trainmedic.evidence.timeline import GpuPoint, MemoryPoint, RankPoint

MAX_CURVES, MAX_AT_FAULT, MOMENTS = 8, 3, 100


class _Source(NamedTuple):
    name: str
    offset_s: float
    points: Sequence[RankPoint | MemoryPoint | GpuPoint]
    is_at_fault: bool = False

    def curve(self, field: str) -> Curve:
        pairs = map(attrgetter("time_s", field), self.points)
        points = [(self.offset_s + time_s, value) for time_s, value in pairs if value is not None]
        return Curve(self.name, points, self.is_at_fault)


def of(subject: Subject) -> list[Plot]:
    timelines = subject.timelines
    tracks = sorted(((at, one) for at, each in timelines for one in each.ranks), key=lambda pair: pair[1].rank or 0)
    ranks = [
        _Source(
            f"pid {track.pid}" if track.rank is None else f"rank {track.rank}",
            offset_s,
            [point for point in track.points if point.doing != "ended"],
            track.rank in subject.ranks_at_fault,
        )
        for offset_s, track in tracks
    ]
    # The supervisors of several tasks on one host all see its memory and its GPUs.
    memories = {one.host: (offset_s, one.memory) for offset_s, one in timelines if one.memory}
    hosts = [_Source(host, offset_s, points) for host, (offset_s, points) in memories.items()]
    cards = {(one.host, gpu.index): (offset_s, gpu) for offset_s, one in timelines for gpu in one.gpus}
    is_one_host = len({host for host, _ in cards}) == 1
    gpus = [
        _Source(f"GPU {index}" if is_one_host else f"GPU {index} of {host}", offset_s, gpu.points)
        for (host, index), (offset_s, gpu) in cards.items()
    ]

    def plot(title: str, unit: Unit, sources: list[_Source], field: str, limits: Iterable[int | None] = ()) -> Plot:
        distinct = set(limits)
        return Plot(
            title, unit, _curves(sources, field, subject.lasted_s), distinct.pop() if len(distinct) == 1 else None
        )

    plots = [
        plot("Steps", "steps", ranks, "steps"),
        plot("Resident memory of each rank", "bytes", ranks, "resident_bytes"),
        plot("Host memory in use", "bytes", hosts, "used_bytes", (one[-1].limit_bytes for _, one in memories.values())),
        plot("GPU load", "percent", gpus, "load_percent"),
        plot("GPU power", "watts", gpus, "power_w", (gpu.power_limit_w for _, gpu in cards.values())),
        plot("GPU memory in use", "bytes", gpus, "used_bytes", (gpu.memory_bytes for _, gpu in cards.values())),
    ]
    return [
        one for one in plots if any(value or one.unit == "percent" for curve in one.curves for _, value in curve.points)
    ]


def _curves(sources: list[_Source], field: str, end_s: float) -> list[Curve]:
    if len(sources) <= MAX_CURVES:
        return [curve for source in sources if (curve := source.curve(field)).points]
    moments = [end_s * number / MOMENTS for number in range(MOMENTS + 1)]
    columns: list[list[float]] = [[] for _ in moments]
    for source in sources:
        times = [source.offset_s + point.time_s for point in source.points]
        values = list(map(attrgetter(field), source.points))
        for moment, column in zip(moments, columns, strict=True):
            # A series counts up to the first moment after its end, so that its last value is not lost.
            index = bisect_right(times, moment)
            if index and moment < times[-1] + end_s / MOMENTS and values[index - 1] is not None:
                column.append(values[index - 1])
    ordered = [(moment, sorted(column)) for moment, column in zip(moments, columns, strict=True) if column]
    summary = [
        Curve(f"{name} of {len(sources):,}", [(moment, one[round(share * (len(one) - 1))]) for moment, one in ordered])
        for name, share in (("highest", 1), ("median", 0.5), ("lowest", 0))
    ]
    blamed = [source.curve(field) for source in [one for one in sources if one.is_at_fault][:MAX_AT_FAULT]]
    return [curve for curve in (*summary, *blamed) if curve.points]
