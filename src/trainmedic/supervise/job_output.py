"""The job's stdout and stderr together, with trainmedic's own messages among them."""

import os
import queue
import signal
import stat
import threading
from collections.abc import Callable

from trainmedic import debug
from trainmedic.process import procfs
from trainmedic.supervise.output.pump import Pump
from trainmedic.supervise.output.stream import STDERR, STDOUT, LogFile, Stream, append, has_event


def _open(target: int) -> Stream:
    """Give the job the user's own descriptor, unless its output could then never be seen."""
    mode = os.fstat(target).st_mode
    if stat.S_ISREG(mode):
        return LogFile(target)
    has_reader = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(target)
    if has_reader and not has_event(target):  # an event means that the reader has gone
        return Pump(target)
    if target == STDERR and _is_null(target):  # only stderr says why a process aborted
        return Pump(target)
    return Stream(target)


def _is_null(fd: int) -> bool:
    return os.path.samestat(os.fstat(fd), os.stat(os.devnull))


class JobOutput:
    """Both outputs of one attempt. Make it before any thread, as it may fork."""

    def __init__(self) -> None:
        self._stderr = _open(STDERR)
        # One stream for both keeps their order when they go to the same place.
        is_shared = os.path.sameopenfile(STDOUT, STDERR) and not _is_null(STDOUT)
        self._streams = [self._stderr] if is_shared else [_open(STDOUT), self._stderr]
        self._files = [stream for stream in self._streams if isinstance(stream, LogFile)]
        self._pumps = [stream for stream in self._streams if isinstance(stream, Pump)]
        self.job_ends = self._streams[0].job_end, self._stderr.job_end
        names = {procfs.link(f"/proc/self/fd/{fd}") for fd in self.job_ends}
        self.names = frozenset(names - {os.devnull})  # of the job's ends, as /proc shows them
        self._messages: queue.Queue[bytes | None] = queue.Queue()
        self._message_writer = threading.Thread(target=self._write_messages, daemon=True)

    def start(self) -> None:
        """Start writing messages, once the job has got its ends."""
        for pump in self._pumps:
            pump.start()
        self._message_writer.start()

    async def tail(self, deadline_s: float, note_gap: Callable[[str], None]) -> str:
        """Return the end of stdout, followed by the end of stderr."""
        import asyncio

        from trainmedic.collect.deadline import within

        async def read(stream: Stream) -> bytes:
            try:
                return await within(deadline_s, stream.tail)
            except OSError as error:
                reason = error.strerror or error
                note_gap(f"the job's output: its file cannot be read back ({reason})")
                return b""

        return b"\n".join(await asyncio.gather(*map(read, self._streams))).decode(errors="replace")

    def has_other_writers(self, written_by_job: int | None) -> bool:
        """Return whether a file held another program's output too, as of the last `tail`."""
        added = sum(file.byte_count for file in self._files)
        has_excess = written_by_job is not None and added > written_by_job
        return has_excess or any(file.has_other_supervisor for file in self._files)

    @property
    def byte_count(self) -> int:
        """How much the job is known to have written."""
        return sum(file.byte_count for file in self._files) + sum(
            pump.state.byte_count for pump in self._pumps
        )

    @property
    def is_held_up(self) -> bool:
        """Whether the reader of an output has paused, as a pager or Ctrl-S does."""
        return any(pump.is_held_up for pump in self._pumps)

    @property
    def has_lost_output(self) -> bool:
        """Whether output could not be delivered, too late for the job to get the error."""
        return any(pump.state.has_lost_output for pump in self._pumps)

    @property
    def has_written_messages(self) -> bool:
        """Whether all of our messages have been written."""
        return not self._messages.unfinished_tasks

    @property
    def is_finished(self) -> bool:
        """After `finish`: whether all that the job wrote has been delivered, or never will be."""
        return all(pump.is_finished for pump in self._pumps)

    def follow_window_size(self) -> None:
        """Pass on a new size of the user's terminal."""
        changes = [pump.follow_window_size() for pump in self._pumps]
        if any(changes):
            debug.log("sending SIGWINCH to our process group")
            os.killpg(0, signal.SIGWINCH)  # on the first one, the job may have read the old size

    def resume(self) -> None:
        """Take the pending Ctrl-C, for which output that passes through us has been waiting."""
        signal.sigtimedwait([signal.SIGINT], 0)

    def write_message(self, text: str) -> None:
        """Queue a message of ours for stderr. It never blocks."""
        self._messages.put(text.encode(errors="replace"))

    def write_for_job(self, fd: int, data: bytes) -> None:
        """Append to a file that the job has open.

        Its own log is written at the offset that it shares with us, or it would overwrite `data`.
        """
        shared = (file.target for file in self._files if os.path.sameopenfile(fd, file.target))
        append(next(shared, fd), data)

    def finish(self) -> None:
        """Deliver what has been written, without waiting for processes that are left running."""
        for pump in self._pumps:
            pump.finish()

    def close(self) -> None:
        """End the thread, once all is written. The next attempt can fork only with none left."""
        self._messages.put(None)
        self._message_writer.join()
        for stream in self._streams:
            stream.close()

    def _write_messages(self) -> None:
        for message in iter(self._messages.get, None):
            with debug.ignoring(OSError):
                self._stderr.write_message(message)
            self._messages.task_done()
