"""One node's part in a trial: a small computation on each rank's GPU, and an all-reduce."""

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from trainmedic import debug, launchers
from trainmedic.collect.libraries import PythonLaunch
from trainmedic.diagnose.finding import Case
from trainmedic.doctor.devices import VISIBLE
from trainmedic.doctor.smoke_ranks import RankPlace, SmokeJob, SmokeRank
from trainmedic.evidence import Evidence, Process, causes
from trainmedic.evidence.trials import NodeTrials, Outcome, Trial
from trainmedic.iterables import distinct
from trainmedic.launchers import number_in
from trainmedic.logs import catalogue
from trainmedic.report import words

DEADLINE_S = 45.0
HUNG_AFTER_S = 20.0  # in one step; with less, the start may only have been slow
# With it, rank 0 would wait for torchrun's store and not open its own.
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


class NodeTrial:
    """Runs trials with the Python and the variables that the attempt's ranks had."""

    def __init__(self, launch: PythonLaunch, mains: Sequence[Process]) -> None:
        self._launch = launch
        self._gpus = _gpus_of(mains) if launch.python else []

    def introduce(self, token: str, host: str, has_peers: bool) -> NodeTrials:
        """Return what the other supervisors need to know of this one, before any trial."""
        return NodeTrials(token, host, address=host, ranks=len(self._gpus), has_peers=has_peers)

    def find_address(self) -> str:
        """Return this host's address on the way to the job's rank 0. This blocks."""
        master = self._launch.variables.get("MASTER_ADDR", "")
        with debug.ignoring(OSError, UnicodeError):
            family, kind, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as unused:
                unused.connect(target)  # which only looks the route up
                address: str = unused.getsockname()[0]
            # On rank 0's own host the name may stand for an address that the others cannot reach.
            return master if address.startswith("127.") or address == "::1" else address
        return socket.gethostname()

    def run(
        self,
        nodes: Sequence[NodeTrials],
        number: int,
        partner: int | None,
        is_cancelled: Callable[[], bool],
    ) -> Trial:
        """Run the next round as node `number`, alone if it has no partner. This blocks."""
        first_rank, size, rendezvous = 0, len(self._gpus), ""
        if partner is not None:
            first = nodes[min(number, partner)]
            first_rank = first.ranks if partner < number else 0
            size += nodes[partner].ranks
            rendezvous = _url(first.address, first.ports[-1])
        assert self._launch.python
        job = SmokeJob(self._launch.python, "node", self._places(first_rank), size, rendezvous)
        try:
            ranks = job.run(time.monotonic() + DEADLINE_S, is_cancelled)
        except OSError as error:
            return Trial("unclear", partner, f"it cannot start: {error.strerror}")
        outcome, problem = judge(ranks, is_alone=partner is None)
        if is_cancelled() and outcome in ("hung", "unclear"):
            return Trial("skipped", partner)
        return Trial(outcome, partner, problem)

    def _places(self, first_rank: int) -> list[RankPlace]:
        common = {
            name: value for name, value in self._launch.variables.items() if name != _AGENT_STORE
        }
        return [
            RankPlace(rank, gpu, common if visible is None else common | {VISIBLE: visible})
            for rank, (visible, gpu) in enumerate(self._gpus, first_rank)
        ]


def judge(ranks: Sequence[SmokeRank], is_alone: bool) -> tuple[Outcome, str]:
    """Return what the ranks of one node have shown, and their problem."""
    if all(rank.is_done for rank in ranks):
        return "passed", ""
    rank = min(ranks, key=lambda rank: (not rank.error, rank.is_done, len(rank.steps)))
    problem = f"its {rank.step} hung"
    if rank.error:
        problem = f"its {rank.step} failed: {words.first_line(rank.error)}"
    elif time.monotonic() - rank.step_began < HUNG_AFTER_S:
        return "unclear", "it was too slow to start"

    if rank.step == "all-reduce" and not is_alone:
        return "error" if rank.error else "hung", problem
    # An all-reduce on one host also fails or hangs for want of a setting that the job makes itself.
    is_stuck_in_kernel = rank.step == "kernel" and not rank.error
    return "fault" if is_stuck_in_kernel or _shows_bad_gpu(rank) else "unclear", problem


def _shows_bad_gpu(rank: SmokeRank) -> bool:
    signature = Case(Evidence(), catalogue.load()).recognise(rank.error or "")
    is_gpu_fault = signature and causes.has(signature.cause, causes.CauseTrait.GPU_FAULT)
    return rank.has_wrong_result or bool(is_gpu_fault)


def _gpus_of(mains: Sequence[Process]) -> list[tuple[str | None, int]]:
    """Return the GPUs of torch's ranks, each as the visible ones and its number among those."""
    ranks = [main for main in mains if main.torch]
    # A supervisor with one rank may be one of several tasks on its host.
    own = _local_rank(os.environ, 0) if len(ranks) == 1 else 0
    return distinct(
        (rank.environment.get(VISIBLE), _local_rank(rank.environment, own + position))
        for position, rank in enumerate(ranks)
    )


def _local_rank(variables: Mapping[str, str], otherwise: int) -> int:
    numbers = (number_in(variables, name) for name in launchers.LOCAL_RANK_VARIABLES)
    return next((number for number in numbers if number is not None), otherwise)


def _url(address: str, port: int) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
