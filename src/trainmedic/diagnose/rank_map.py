"""Which processes are ranks, and which rank owns each of the others.

RANK alone misleads: helpers inherit it, and mp.spawn never sets it. The rank that a process has in
its process group always wins.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from trainmedic import launchers
from trainmedic.evidence import Evidence, Membership, Process
from trainmedic.evidence.processes import PID_BITS
from trainmedic.iterables import group_by
from trainmedic.launchers import number_in

NEVER = float("inf")
TICK_S = 0.01  # the kernel rounds a start time down to this
START_SLACK_S = 0.05  # by so much a child may seem older than its parent
END_SLACK_S = 2.0  # processes that end within this of each other have ended together


def end_time(process: Process) -> float:
    """Return when a process ended, or NEVER."""
    return process.ending.time if process.ending else NEVER


def last_progress(processes: Iterable[Process]) -> float:
    """Return when any of the processes last made progress, or 0."""
    return max((process.last_progress for process in processes), default=0.0)


def _claimed_rank(process: Process) -> int | None:
    """Return the rank that a process's variables give it."""
    is_on_first_node = process.environment.get("NODE_RANK", "0") == "0"
    for name in launchers.RANK_VARIABLES:
        rank = number_in(process.environment, name)
        if rank is not None and (is_on_first_node or name != "LOCAL_RANK"):
            return rank
    return None


def _restarts(process: Process) -> int | None:
    return number_in(process.environment, "TORCHELASTIC_RESTART_COUNT")


def _is_replaceable(rank: Process) -> bool:
    if rank.has_recovering_framework:
        return True
    allowed = number_in(rank.environment, "TORCHELASTIC_MAX_RESTARTS") or 0
    return allowed > (_restarts(rank) or 0)


@dataclass(eq=False)
class World:
    """The ranks in the evidence that share one default process group, or are about to."""

    restarts: int = 0  # by torchrun
    joined: Membership | None = None  # of any of its ranks
    ranks: dict[int, Process] = field(default_factory=dict)
    _oldest: dict[int, Process] = field(default_factory=dict)  # by node

    @property
    def address(self) -> str | None:
        return self.joined.address if self.joined else None

    @cached_property
    def size(self) -> int | None:
        """Return the world size, from the process group or else from WORLD_SIZE."""
        processes = self.ranks.values()
        of_group = (process.membership.size for process in processes if process.membership)
        of_variable = (number_in(process.environment, "WORLD_SIZE") for process in processes)
        return next(filter(None, chain(of_group, of_variable)), None)

    @property
    def is_partial(self) -> bool:
        """Return whether it has ranks that are not in the evidence."""
        return (self.size or 0) > len(self.ranks)

    @property
    def missing_ranks(self) -> set[int]:
        """Return its ranks that are not in the evidence."""
        return range(self.size or 0) - self.ranks.keys()

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self.ranks.values()}

    @property
    def started(self) -> float:
        return min(process.started for process in self.ranks.values())

    @property
    def ended(self) -> float:
        return max(map(end_time, self.ranks.values()))

    @cached_property
    def recovers(self) -> bool:
        """Return whether its launcher or framework replaces failed ranks."""
        return any(map(_is_replaceable, self.ranks.values()))

    def accepts(self, rank: int, process: Process) -> bool:
        """Return whether a process, older than the ranks so far, can be this world's `rank`."""
        if rank in self.ranks or (self.joined and self.joined.size and rank >= self.joined.size):
            return False
        if process.membership and self.address not in (None, process.membership.address):
            return False
        # Times and torchrun's count of restarts compare only within a node.
        oldest = self._oldest.get(process.node)
        if oldest is None:
            return True
        return _restarts(oldest) == _restarts(process) and end_time(process) > oldest.started

    def add(self, rank: int, process: Process) -> None:
        """Add a rank. Each node's processes must come newest first."""
        self.ranks[rank] = self._oldest[process.node] = process
        self.joined = process.membership or self.joined
        self.restarts = max(self.restarts, _restarts(process) or 0)


class RankMap:
    """The job's process tree, with the role of each process."""

    def __init__(self, evidence: Evidence) -> None:
        self.processes = evidence.processes
        self.roots = {root >> PID_BITS: root for root in evidence.roots}
        """The pid of the job's command, by node."""
        self._on_node = group_by(self.processes.values(), lambda process: process.node)
        self._claims = {pid: _claimed_rank(process) for pid, process in self.processes.items()}

        self._parents: dict[int, Process] = {}
        self._children: dict[int, list[Process]] = {}
        for process in self.processes.values():
            if parent := self._find_parent(process):
                self._parents[process.pid] = parent
                self._children.setdefault(parent.pid, []).append(process)

        self._ranks = self._find_ranks()
        self.worlds = self._find_worlds()
        """The current worlds: not those of ranks that have since been replaced."""
        self.mains = [process for world in self.worlds for process in world.ranks.values()]
        """The processes that do the job's work now, or did it last."""
        for node in sorted(self._on_node.keys() - {main.node for main in self.mains}):
            self.mains += self._find_unranked_mains(node)
        self._main_pids = {process.pid for process in self.mains} | set(self._ranks)

    def parent(self, process: Process) -> Process | None:
        return self._parents.get(process.pid)

    def ancestors(self, process: Process) -> Iterator[Process]:
        """Yield the parent, its parent, and so on."""
        visited = {process.pid}  # reused pids can make a loop
        while (parent := self.parent(process)) and parent.pid not in visited:
            visited.add(parent.pid)
            yield parent
            process = parent

    def descendants(self, process: Process) -> list[Process]:
        """Return the children, then their children, and so on."""
        family = [process]
        for member in family:
            # Each process has one parent, so a loop of reused pids can lead only to the start.
            family += [
                child for child in self._children.get(member.pid, ()) if child.pid != process.pid
            ]
        return family[1:]

    def owner(self, process: Process) -> Process | None:
        """Return the main process that this one is, or works for."""
        lineage = chain([process], self.ancestors(process))
        return next((member for member in lineage if member.pid in self._main_pids), None)

    def helpers(self, main: Process) -> list[Process]:
        """Return the processes that work for a main process."""
        return [process for process in self.descendants(main) if self.owner(process) is main]

    def launchers(self) -> list[Process]:
        """Return the processes above the main ones."""
        above = {ancestor.pid: ancestor for main in self.mains for ancestor in self.ancestors(main)}
        return [process for pid, process in above.items() if pid not in self._main_pids]

    def rank(self, process: Process) -> int | None:
        """Return the rank that a process is, or works for."""
        owner = self.owner(process)
        return self._ranks.get(owner.pid) if owner else None

    def ranks_of(self, processes: Iterable[Process]) -> set[int]:
        """Return the ranks that any of the processes are, or work for."""
        return {rank for rank in map(self.rank, processes) if rank is not None}

    def has_unseen_peer(self, process: Process) -> bool:
        """Return whether a rank's launcher has started a rank that ended before we knew it."""
        started = number_in(process.environment, "LOCAL_WORLD_SIZE") or 0
        seen = sum(main.node == process.node for main in self.mains)
        sees_launcher = any(
            "LOCAL_WORLD_SIZE" not in ancestor.environment for ancestor in self.ancestors(process)
        )
        return sees_launcher and seen < started

    def _find_parent(self, process: Process) -> Process | None:
        parent = self.processes.get(process.parent) or self._find_adopter(process)
        # A pid can be reused, so a "parent" that is younger than its child is not the parent.
        if parent and parent is not process and parent.started <= process.started + START_SLACK_S:
            return parent
        return None

    def _find_adopter(self, orphan: Process) -> Process | None:
        """Return the rank whose variables an orphan has.

        A daemon's parent is often gone before we see either.
        """
        claim = self._claims[orphan.pid]
        root = self.roots.get(orphan.node)
        if orphan.pid == root or orphan.membership or claim is None:
            return None
        candidates = [
            process
            for process in self._on_node[orphan.node]
            if claim in (self._claims[process.pid], process.joined_rank)
            and self._could_have_started(process, orphan)
        ]
        return min(
            candidates, key=lambda process: (not process.membership, process.started), default=None
        )

    def _could_have_started(self, process: Process, orphan: Process) -> bool:
        """Return whether a process was there when the orphan started."""
        is_root = process.pid == self.roots.get(orphan.node)
        is_older = is_root or (process.started, process.pid) < (orphan.started, orphan.pid)
        was_alive = is_older and end_time(process) > orphan.started
        return was_alive and not self._descends_from(process, orphan)

    def _descends_from(self, process: Process, ancestor: Process) -> bool:
        """Go by the parents on record, as start times cannot order two processes of one tick."""
        visited = set()
        while process.parent in self.processes and process.parent not in visited:
            visited.add(process.parent)
            process = self.processes[process.parent]
        return ancestor.pid in visited

    def _find_ranks(self) -> dict[int, int]:
        """Return the rank of each process that is or was one, by pid."""
        joined = {
            process.pid: process.joined_rank
            for process in self.processes.values()
            if process.joined_rank is not None
        }
        ranks = dict(joined)
        for pid, claim in self._claims.items():
            process = self.processes[pid]
            if claim is None or pid in joined or self._is_helper_of_rank(process, claim):
                continue
            is_launcher = any(
                child.pid in joined or self._claims[child.pid] not in (claim, None)
                for child in self.descendants(process)
                if not child.data_worker
            )
            if not is_launcher:
                ranks[self._behind_wrappers(process).pid] = claim
        return ranks

    def _is_helper_of_rank(self, process: Process, claim: int) -> bool:
        """Return whether a process has only inherited the rank in its variables."""
        parent = self.parent(process)
        if process.data_worker or (parent and self._claims[parent.pid] == claim):
            return True
        # A rank may set RANK or LOCAL_RANK after its start, and then only its children are seen to
        # have them. But not every child of a rank is a helper: Lightning's rank 0 starts the other
        # ranks, before it joins the group.
        memberships = filter(None, (ancestor.membership for ancestor in self.ancestors(process)))
        return any(
            membership.rank == claim
            or (membership.state == "joined" and membership.time < process.started + TICK_S)
            for membership in memberships
        )

    def _behind_wrappers(self, process: Process) -> Process:
        """Return the Python that a wrapper runs, or else the process itself.

        `sh -c 'python train.py'` has the rank's variables, but is not the rank.
        """
        if process.is_python:
            return process
        pythons = [child for child in self.descendants(process) if _may_wrap(process, child)]
        outermost = [
            python
            for python in pythons
            if not any(ancestor in pythons for ancestor in self.ancestors(python))
        ]
        return max(outermost, key=_likeness_to_training, default=process)

    def _find_worlds(self) -> list[World]:
        """Sort the ranks into worlds, and return those that were alive at a node's last start."""
        worlds: list[World] = []
        latest_start: dict[int, float] = {}  # by node
        newest_first = sorted(
            (self.processes[pid] for pid in self._ranks),
            key=lambda process: (process.node, -process.started, -process.pid),
        )
        for process in newest_first:
            rank = self._ranks[process.pid]
            world = next((world for world in worlds if world.accepts(rank, process)), None)
            if world is None:
                world = World()
                worlds.append(world)
            world.add(rank, process)
            latest_start.setdefault(process.node, process.started)

        current = [
            world
            for world in worlds
            if any(
                end_time(process) > latest_start[process.node] for process in world.ranks.values()
            )
        ]
        for world in current:
            self._place_unjoined_siblings(world)
            world.ranks = dict(sorted(world.ranks.items()))
        return current

    def _place_unjoined_siblings(self, world: World) -> None:
        """Add the ranks that never joined, by their place among their parent's children."""
        parents = {process.parent for process in world.ranks.values()}
        if len(parents) != 1 or len(world.ranks) == world.size:
            return
        children = self._children.get(parents.pop(), ())
        trainers = (child for child in children if child.torch or child.other_framework)
        siblings = [child for child in trainers if end_time(child) > world.started]
        if any(_may_serve_another_job(sibling, world) for sibling in siblings):
            return
        in_order = dict(enumerate(sorted(siblings, key=lambda sibling: sibling.pid)))
        fits = all(in_order.get(rank) == process for rank, process in world.ranks.items())
        if fits and len(in_order) == world.size:
            world.ranks = in_order
            self._ranks.update((process.pid, rank) for rank, process in in_order.items())

    def _find_unranked_mains(self, node: int) -> list[Process]:
        """Return the processes that trained last on a node without ranks, or else its command."""
        oldest_first = sorted(self._on_node[node], key=lambda process: process.started)
        trainers = [
            process
            for process in oldest_first
            if process.progressed is not None and not process.data_worker
        ]
        latest = [process for process in trainers if end_time(process) > trainers[-1].started]
        root = self.processes.get(self.roots.get(node, 0))
        if root is None or any(
            end_time(process) >= end_time(root) - END_SLACK_S for process in latest
        ):
            return latest
        # The command has outlived the training.
        return [self._behind_wrappers(root), *(latest if root.ending else ())]


def _may_serve_another_job(sibling: Process, world: World) -> bool:
    """Return whether a rank's sibling shows that their parent starts more than that world."""
    address = sibling.membership.address if sibling.membership else world.address
    return sibling.uses_ray or address != world.address


def _may_wrap(wrapper: Process, child: Process) -> bool:
    """Return whether a child is a Python, but no earlier step, nor a service left behind."""
    ended_earlier = end_time(child) < end_time(wrapper) - END_SLACK_S
    is_service = end_time(child) > end_time(wrapper) + END_SLACK_S and not child.progressed
    return child.is_python and not (ended_earlier or is_service)


def _likeness_to_training(process: Process) -> tuple[bool, bool, bool, float]:
    return bool(process.progressed), bool(process.torch), bool(process.python), process.started
