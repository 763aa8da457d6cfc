"""What `trainmedic run` is asked to do, and the statuses it answers with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainmedic.supervise.cluster.placement import Placement

STOPPED, CANNOT_START, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127
PROBE_PARTS = (
    *("all", "thread", "exceptions", "exits", "crashes"),
    *("progress", "skips", "collectives", "messages", "glances"),
)


@dataclass(frozen=True)
class Options:
    command: tuple[str, ...]
    folder: Path
    stall_timeout_s: float | Literal["auto", "off"] = "auto"
    grace_s: float = 60.0
    report_only: bool = False
    probe_off: tuple[str, ...] = ()
    restarts: int = 0
    launch_blocking: bool = False
    notify: tuple[str, ...] = field(default=(), repr=False)  # the URLs hold secrets
    on_verdict: str | None = None
    placement: Placement | None = None  # among several supervisors

    @property
    def shares_output(self) -> bool:
        """Then what all supervisors would say alike is said by one."""
        return self.placement is not None and self.placement.shares_output

    @property
    def supervisors(self) -> int:
        return self.placement.count if self.placement else 1

    @property
    def is_first(self) -> bool:
        return not (self.placement and self.placement.index)
