"""Sets the job up and starts it. Everything that can refuse a run happens here, before the job exists."""

import asyncio
import contextlib
import errno
import os
import resource
import signal
import socket
import time
from datetime import datetime

import trainmedic
from trainmedic.collect import identity, probes, procfs
from trainmedic.collect.deadline import within
from trainmedic.evidence import Evidence, Interruption, folder
from trainmedic.supervise import environment, notify
from trainmedic.supervise.archive import DISK_DEADLINE_S, Archive
from trainmedic.supervise.job import Job
from trainmedic.supervise.keeper import Keeper, Launch
from trainmedic.supervise.options import CANNOT_START, NOT_EXECUTABLE, NOT_FOUND, Options
from trainmedic.supervise.relay import Relay
from trainmedic.supervise.restarts import Sequel
from trainmedic.supervise.series import Series
from trainmedic.supervise.session import Session


class StartError(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def run(options: Options) -> int:
    """Run the job to its end, again if it is to be restarted, and return the status to exit with."""
    _fill_standard_descriptors()
    try:
        notify.check(options.notify)
    except notify.NotifyError as error:
        raise StartError(str(error), CANNOT_START) from None
    series = Series.begin(options)
    try:
        while True:
            status, sequel = _attempt(series)
            if sequel is None:
                return status
            series.sequels.append(sequel)
    finally:
        series.witness.close()


def _attempt(series: Series) -> tuple[int, Sequel | None]:
    options, archive = series.options, _open_archive(series)
    address = f"trainmedic-{os.urandom(12).hex()}"
    listeners = (
        probes.listen(address, "events", socket.SOCK_SEQPACKET),
        probes.listen(address, "crashes", socket.SOCK_STREAM),
        probes.listen(address, "bell", socket.SOCK_DGRAM),
    )
    variables = environment.original() | series.variables
    archive.evidence.launch_blocking = variables.get("CUDA_LAUNCH_BLOCKING") == "1"
    if obstacle := environment.probe_obstacle():
        archive.note_gap(f"what the probe would see: it was kept out, as {obstacle}")
    elif "all" not in options.probe_off:
        variables = environment.with_probe(variables, address, options.probe_off)
    relay = Relay()
    resource.setrlimit(resource.RLIMIT_NOFILE, series.open_files)
    try:
        launch = Launch(options.command, variables, *relay.job_ends, series.signal_mask)
        not_for_keeper = [*relay.sources, *(one.fileno() for one in listeners)]
        keeper = Keeper(launch, not_for_keeper, lambda: _save_abandoned(series, archive))
    except OSError as error:
        raise _failed_start(series, archive, error) from None
    archive.evidence.root = keeper.root
    relay.start()
    with contextlib.suppress(OSError, ValueError):  # three descriptors for each of the job's processes
        resource.setrlimit(resource.RLIMIT_NOFILE, (series.open_files[1],) * 2)

    async def supervise() -> tuple[int, Sequel | None]:
        return await Session(series, Job(keeper.pid, listeners, archive, relay), keeper).run()

    try:
        status, sequel = asyncio.run(supervise())
    except Exception as error:
        relay.say(f"trainmedic: an error of its own ({error!r}) leaves the job unwatched. Please report it.\n")
        for listener in listeners:
            listener.close()
        return _wait_unwatched(keeper, relay, series.caught), None
    if sequel:
        keeper.close()
        relay.close()
    return status, sequel


def _wait_unwatched(keeper: Keeper, relay: Relay, caught: list[int]) -> int:
    """The last resort. Exiting instead would look to the keeper like our death, and end the job."""
    root = procfs.stat(keeper.root)
    while (status := keeper.poll()) is None:
        received = signal.sigtimedwait(caught, 0.2)
        if received and root and received.si_pid:  # the terminal's signals, which have no sender, reach it anyway
            procfs.send_signal(root, received.si_signo)
    keeper.dismiss(sweep=status != 0)
    relay.finish()
    while not (relay.is_finished and relay.has_spoken):
        time.sleep(0.01)
    return status


def _fill_standard_descriptors() -> None:
    """If one is closed, the next file that we open would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _open_archive(series: Series) -> Archive:
    options = series.options
    evidence = Evidence(
        trainmedic=trainmedic.__version__,
        host=socket.gethostname(),
        command=identity.scrub_command(options.command),
        started=time.monotonic(),
        started_at=datetime.now().astimezone().isoformat(timespec="milliseconds"),
        attempt=series.attempt,
    )
    archive = Archive(options.folder, evidence)
    try:
        folder.prepare(options.folder)
        if not options.placement:  # among several, the first to come does that
            folder.make_way(options.folder, series.attempt)
    except folder.FolderError as error:
        raise StartError(str(error), CANNOT_START) from None
    except OSError as error:
        archive.problem = error.strerror
    return archive


def _save_abandoned(series: Series, archive: Archive) -> None:
    """For the keeper, when the supervisor has been killed: judge what that had saved."""
    evidence = archive.evidence
    if not series.options.placement:
        with contextlib.suppress(folder.FolderError):
            evidence = folder.load(archive.path)
    evidence.interruption = Interruption(time.monotonic(), signal.SIGKILL, evidence.is_stalled)
    _leave(series, archive, evidence)


def _leave(series: Series, archive: Archive, evidence: Evidence) -> None:
    if placement := series.options.placement:
        from trainmedic.supervise.cluster import parting

        with contextlib.suppress(OSError), parting.leave_word(archive.path, placement, series.seat, evidence):
            archive.save_unattended(evidence)
    else:
        archive.save_unattended(evidence)


def _failed_start(series: Series, archive: Archive, error: OSError) -> StartError:
    program = series.options.command[0]
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        hint = (
            "its #! line names a program that does not exist"
            if os.path.isfile(program) and "/" in program
            else "check its name and PATH"
        )
        message, status = f"{program}: command not found; {hint}", NOT_FOUND
    elif error.errno in (errno.EACCES, errno.ENOEXEC, errno.EISDIR):
        message, status = (
            f"{program}: cannot be run ({error.strerror}); chmod +x it, or put `python` before it",
            NOT_EXECUTABLE,
        )
    else:
        message, status = f"{program}: cannot be started ({error.strerror})", CANNOT_START
    archive.evidence.start_error = procfs.text(os.fsencode(message))
    with contextlib.suppress(OSError):
        asyncio.run(within(DISK_DEADLINE_S, lambda: _leave(series, archive, archive.evidence)))
    return StartError(message, status)
