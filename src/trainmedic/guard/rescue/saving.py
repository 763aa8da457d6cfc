"""Writes what a rank has after a fault: its journal, and its weights or why they will not do."""

from __future__ import annotations

import fcntl
import json
import threading
import time
import zlib
from pathlib import Path
from typing import BinaryIO, Callable

from .. import wording
from . import FORMAT, Refusal, device, folder, weights
from .planning import Offer
from .tracker import Position, Tracker

POLL_S = 0.02
# How long a rank must stand still to count as stuck: two of its steps, within these bounds. Shards
# are of use only if all ranks stop at the same update, so they wait longer.
REPLICA_STILL_S, SHARD_STILL_S, MAX_STILL_S = 0.1, 1.0, 10.0
END_OF_STEP_S = 3.0  # on top of that, for a rank that is past its update
TRIES = 3


class _Moved(Refusal):
    """The device has gone on to another update during the copy."""


class Saver:
    """Saves one rank's state to a generation. `on_progress` is called as long as it gets on."""

    generation: Path  # it is set once the ranks have agreed on it

    def __init__(self, tracker: Tracker, rank: int, on_progress: Callable[[], None]) -> None:
        self.is_host_halted = False  # it waits at a boundary, or has left the loop
        self.has_tried = False  # to save
        self._tracker = tracker
        self._rank = rank
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._looking = threading.Lock()
        self._health = device.NcclHealth() if tracker.device.runs_behind else None
        self._seen: Position | None = None
        self._moved_at = time.monotonic()
        self._trusted_updates = 0  # the device had begun these before NCCL had any error
        self._saved: tuple[Position, Offer] | None = None

    def look(self) -> bool:
        """Note how far the device has got. Return whether NCCL is still sound."""
        with self._looking:
            position = self._tracker.position()
            if position != self._seen:
                self._seen, self._moved_at = position, time.monotonic()
            if (
                self._health and self._health.has_failed()
            ):  # asked second, so it covers the position
                return False
            self._trusted_updates = position.begun
            return True

    def save(self) -> Offer:
        """Save the state unless that has been done, and return the offer. It never raises."""
        self.has_tried = True
        with self._lock:
            position, offer = self._try_to_save()
            if self._saved is None or self._saved[1] is not offer:
                self._saved = position, offer
                self._write_offer(offer)
            return offer

    def _try_to_save(self) -> tuple[Position, Offer]:
        tracker = self._tracker
        position = tracker.position()
        reason = ""
        for _ in range(TRIES):
            try:
                position = self._wait_until_still()
                if self._saved and (self._saved[0] == position or not self._saved[1].reason):
                    return self._saved
                with tracker.gate:
                    return position, self._save_at(position)
            except _Moved as refusal:
                reason = str(refusal)
                continue
            except Refusal as refusal:
                reason = str(refusal)
            except OSError as error:
                reason = f"it could not write to {self.generation} ({error.strerror})"
            except Exception as error:  # such as CUDA's, from a GPU that has faulted
                reason = f"it could not read its state ({str(error).partition(chr(10))[0]})"
            break
        return position, self._offer(reason=reason)

    def _wait_until_still(self) -> Position:
        """Wait until the rank has reached a boundary, or seems to be stuck short of one."""
        tracker = self._tracker
        least_s = REPLICA_STILL_S if tracker.contents.are_replicas else SHARD_STILL_S
        still_s = min(max(2 * tracker.usual_step_s, least_s), MAX_STILL_S)
        while True:
            is_halted = self.is_host_halted
            self.look()
            position = self._seen
            assert position is not None
            if is_halted and position == tracker.host_position():
                return position
            patience_s = still_s + END_OF_STEP_S * tracker.is_in_update(position)
            if time.monotonic() - self._moved_at > patience_s:
                return position
            self._on_progress()
            time.sleep(POLL_S)

    def _save_at(self, position: Position) -> Offer:
        tracker = self._tracker
        folder.write(self.generation / folder.marks_name(self._rank), tracker.journal.pack())
        self._check(position)
        with tracker.device.reading():
            checksum = self._write_weights(position)
        step = None if tracker.is_in_update(position) else tracker.boundary_at(position).step
        late = tracker.changes_weights_late
        return self._offer(
            step=step, updates=position.begun, checksum=checksum, changes_weights_late=late
        )

    def _check(self, position: Position) -> None:
        tracker = self._tracker
        if tracker.is_off:
            raise Refusal("its steps were no longer followed")
        if position.begun != self._trusted_updates:
            raise Refusal("its GPU may have run updates after NCCL had failed")
        is_host_past = (
            not tracker.device.runs_behind and tracker.host_position().begun != position.begun
        )
        if is_host_past or tracker.position().begun != position.begun:
            raise _Moved("its weights kept changing while they were copied")
        tracker.check_weights(position)

    def _write_weights(self, position: Position) -> int:
        """Write the file, unless another replica does. Return its checksum."""
        if not self._tracker.contents.are_replicas:
            return self._write_file(position, self._rank)
        with open(self.generation / ".lock", "a") as lock:
            if _lock(lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB) and not any(
                self.generation.glob("weights-*")
            ):
                return self._write_file(position, None)
            _lock(lock.fileno(), fcntl.LOCK_UN)
            checksum = self._copy(
                position, None
            )  # it shows whether the replicas have drifted apart
            _lock(lock.fileno(), fcntl.LOCK_EX)  # this rank takes over if the writer dies
            if (self.generation / folder.weights_name(checksum, None)).exists():
                return checksum
            return self._write_file(position, None)

    def _write_file(self, position: Position, owner: int | None) -> int:
        with folder.staged(self.generation) as (file, temporary):
            checksum = self._copy(position, file)
            file.close()
            temporary.replace(self.generation / folder.weights_name(checksum, owner))
        return checksum

    def _copy(self, position: Position, file: BinaryIO | None) -> int:
        tracker = self._tracker
        checksum = 0
        export = weights.Export(tracker.contents, tracker.optimizer_entries(position))
        for chunk in export.stream(tracker.device):
            checksum = zlib.crc32(chunk, checksum)
            if file:
                file.write(chunk)
            self._on_progress()
        try:
            tracker.check_samples(position)
        finally:
            self._check(position)  # an update since then explains any difference
        return checksum

    def _offer(self, **fields: object) -> Offer:
        size, are_replicas = (
            self._tracker.journal.layout.world_size,
            self._tracker.contents.are_replicas,
        )
        return Offer(self._rank, size, are_replicas, **fields)  # type: ignore[arg-type]

    def _write_offer(self, offer: Offer) -> None:
        content = json.dumps({"format": FORMAT, **offer._asdict()}).encode()
        try:
            folder.write(self.generation / folder.offer_name(self._rank), content)
        except OSError as error:
            reason = offer.reason or f"it could not write to {self.generation} ({error.strerror})"
            wording.warn(f"rank {self._rank} has not rescued its state: {reason}")


def _lock(descriptor: int, operation: int) -> bool:
    """Return False if another rank has the lock. Where there are no locks, more ranks write."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
