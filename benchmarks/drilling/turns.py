"""Shares the cores among the runs: few jobs start up at a time, and those that only wait overlap."""

import threading


class Cores:
    def __init__(self):
        self.stopped = threading.Event()  # set to end all runs
        self._changed = threading.Condition()
        self._holders = []

    def take(self, shared_by):
        """Wait for a turn. Nobody who holds one sees more than its `shared_by` turns at once."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_room(shared_by))
            self._holders.append(turn := Turn(self, shared_by))
            return turn

    def _has_room(self, shared_by):
        return len(self._holders) < min([shared_by, *(turn.shared_by for turn in self._holders)])

    def give_back(self, turn):
        with self._changed:
            if turn in self._holders:
                self._holders.remove(turn)
                self._changed.notify_all()

    def held_by_others(self, turn):
        return any(holder is not turn for holder in tuple(self._holders))


class Turn:
    def __init__(self, cores, shared_by):
        self.cores, self.shared_by = cores, shared_by

    def end(self):
        self.cores.give_back(self)
