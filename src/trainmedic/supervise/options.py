"""What `trainmedic run` is asked to do, and the statuses it answers with."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from trainmedic.cluster.meeting import Meeting
from trainmedic.cluster.placement import ALONE, Placement
from trainmedic.storage.sharing import UnixGroup

if TYPE_CHECKING:
    from trainmedic.evidence.phases import Limits, Phase, Timeout

STOPPED, CANNOT_START, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127
GRACE_S, REQUEUE_LIMIT = 60.0, 5  # the defaults
PROBE_PARTS = (
    "all",
    "thread",
    "exceptions",
    "exits",
    "crashes",
    "progress",
    "skips",
    "collectives",
    "messages",
    "nonfinite",
    "pairing",
    "replicas",
    "glances",
    "bytecode",
)


class MetricsPort(NamedTuple):
    """Where metrics are served: on the first of the ports that is free."""

    address: str
    ports: range


class Options(NamedTuple):
    """The command to watch and the options of `run`, which docs/reference/commands.md describes."""

    command: tuple[str, ...]
    folder: Path
    stall_timeout_s: Timeout = "auto"
    startup_timeout_s: Timeout | None = None
    step_timeout_s: Timeout | None = None
    eval_timeout_s: Timeout | None = None
    checkpoint_timeout_s: Timeout | None = None
    grace_s: float = GRACE_S
    report_only: bool = False
    probe_off: tuple[str, ...] = ()
    restarts: int = 0
    requeue: bool = False
    requeue_limit: int = REQUEUE_LIMIT
    launch_blocking: bool = False
    notify: tuple[str, ...] = ()
    on_verdict: str | None = None
    job_name: str | None = None
    termination_log: Path | None = None
    retry_statuses: bool = False
    upload: str | None = None
    share_group: UnixGroup | Literal["off"] = "off"
    metrics_port: MetricsPort | Literal["off"] = "off"
    metrics_file: Path | Literal["off"] = "off"
    placement: Placement = ALONE
    meeting: Meeting | None = None  # if the job's supervisors meet over TCP

    def __repr__(self) -> str:
        shown = self._asdict() | {"notify": ..., "upload": ...}  # the URLs hold secrets
        return f"Options({shown})"

    @property
    def limits(self) -> Limits:
        from trainmedic.evidence.phases import Limits

        by_phase: dict[Phase, Timeout | None] = {
            "startup": self.startup_timeout_s,
            "step": self.step_timeout_s,
            "eval": self.eval_timeout_s,
            "checkpoint": self.checkpoint_timeout_s,
        }
        given = {phase: timeout for phase, timeout in by_phase.items() if timeout is not None}
        return Limits(self.stall_timeout_s, given)

    @property
    def wants_metrics(self) -> bool:
        return self.metrics_port != "off" or self.metrics_file != "off"

    @property
    def wants_probe(self) -> bool:
        return "all" not in self.probe_off
