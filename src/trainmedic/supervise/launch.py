"""Sets the job up and starts it. All that can refuse a run happens here, before the job exists.

The job waits for all that this module imports. So that leaves out asyncio, msgspec and the
evidence, which are loaded while the job itself is starting.
"""

import errno
import functools
import gc
import os
import resource
import socket
import time
from pathlib import Path

from trainmedic import debug
from trainmedic.cluster.meeting import SECRET_VARIABLE
from trainmedic.storage import sharing
from trainmedic.supervise import bytecode_cache, environment, keeper, libc
from trainmedic.supervise.front import Front, StartError
from trainmedic.supervise.job_output import JobOutput
from trainmedic.supervise.options import CANNOT_START, NOT_EXECUTABLE, NOT_FOUND, Options
from trainmedic.supervise.run_state import AttemptStart, RunState

_LISTENERS = {
    "events": socket.SOCK_SEQPACKET,
    "crashes": socket.SOCK_STREAM,
    "bell": socket.SOCK_DGRAM,
    "rescue": socket.SOCK_SEQPACKET,
}


def run(options: Options, front: Front) -> int:
    """Run the job to its end, with any restarts, and return the status to exit with."""
    _hide_secret(options)
    try:
        _check_options(options)
        return _run_attempts(options, front)
    except StartError as error:
        from trainmedic.supervise import termination_log

        termination_log.write_refusal(str(error), options.termination_log)
        raise


def _hide_secret(options: Options) -> None:
    """Keep the secret from the job, which may log its variables, even if it has only one node."""
    variable = os.environ.pop(SECRET_VARIABLE, "").strip()
    of_meeting = os.fsdecode(options.meeting.secret) if options.meeting else ""
    for secret in filter(None, (variable, of_meeting)):
        from trainmedic.collect import secrets

        secrets.learn((), {SECRET_VARIABLE: secret})


def _check_options(options: Options) -> None:
    """Raise StartError for a group or a destination that cannot be used."""
    if options.share_group != "off":
        from trainmedic.supervise import group_access

        group_access.begin(options.share_group)
    if options.notify:
        from trainmedic.supervise import notify

        notify.check(options.notify)
    if options.upload:
        from trainmedic.supervise import upload

        upload.check(options.upload)


def _run_attempts(options: Options, front: Front) -> int:
    libc.become_subreaper()  # for the case that the keeper is killed
    state = RunState(options, front)
    try:
        while (status := _run_attempt(state)) is None:
            pass
        return status
    finally:
        state.group_signals.close()


def _run_attempt(state: RunState) -> int | None:
    """Start the job once and supervise it. Return its status, or None if it is to start again."""
    folder = state.options.folder
    debug.log("starting attempt %d, with its evidence in %s", state.attempt, folder)
    folder_problem = _make_run_folder(folder)
    address = f"trainmedic-{os.urandom(12).hex()}"
    listeners = [_listen(address, name, kind) for name, kind in _LISTENERS.items()]
    obstacle = environment.probe_obstacle()
    variables = _make_environment(state, address, state.options.wants_probe and not obstacle)
    launch_blocking = variables.get("CUDA_LAUNCH_BLOCKING") == "1"
    start = AttemptStart(time.monotonic(), time.time(), launch_blocking, obstacle, folder_problem)
    if state.attempt > 1 or _has_files(folder):  # the job must not find an earlier report on top
        from trainmedic.supervise import attempt_files

        attempt_files.open_writer(state, start)
    output = JobOutput()
    command = keeper.JobCommand(
        command=state.options.command,
        environment=variables,
        output=output,
        front=state.front,
        group_signals=state.group_signals,
        grace_s=state.options.grace_s,
        not_for_keeper=[listener.fileno() for listener in listeners],
        write_report=functools.partial(_save_abandoned, state, start),
    )
    started = _start_job(state, start, command)

    # The job does not wait for this import. What its probes send meanwhile waits in the sockets.
    gc.disable()
    from trainmedic.supervise.supervision import supervise

    if state.attempt == 1:  # modules never become garbage
        gc.freeze()
    gc.enable()
    return supervise(state, start, started, listeners, output)


def _start_job(
    state: RunState, start: AttemptStart, command: keeper.JobCommand
) -> keeper.StartedKeeper:
    state.group_signals.forget()
    resource.setrlimit(resource.RLIMIT_NOFILE, state.open_files)
    try:
        started = keeper.start(command)
    except OSError as error:
        from trainmedic.supervise import attempt_files

        refusal = _explain_failed_start(command.command[0], error)
        attempt_files.save_failed_start(state, start, str(refusal))
        raise refusal from None
    command.output.start()
    # The supervisor needs three descriptors for each of the job's processes.
    _, hard_limit = state.open_files
    with debug.ignoring(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return started


def _make_run_folder(path: Path) -> str | None:
    """Make the folder, or return why that fails. An unwritable folder does not stop the job."""
    try:
        if path.exists() and not path.is_dir():
            raise StartError(f"{path} is not a folder; name another with --dir", CANNOT_START)
        sharing.make_folder(path, parents=True)
        if path.stat().st_uid != os.geteuid():
            advice = "name a folder of your own with --dir"
            raise StartError(f"{path} belongs to another user; {advice}", CANNOT_START)
    except OSError as error:
        return error.strerror
    return None


def _has_files(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False


def _listen(address: str, name: str, kind: int) -> socket.socket:
    """Bind a socket in the abstract namespace, which needs no writable disk and leaves no file."""
    listener = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    listener.bind(f"\0{address}/{name}")
    if kind != socket.SOCK_DGRAM:
        listener.listen(4096)
    return listener


def _make_environment(state: RunState, address: str, has_probe: bool) -> dict[str, str]:
    """Return the job's variables."""
    variables = environment.users_variables()
    variables[environment.RESCUE_LINK] = f"{address}:{state.rescue_folder}"
    if state.options.restarts:
        variables["TRAINMEDIC_ATTEMPT"] = str(state.attempt)
    if state.restarts and state.restarts[-1].launch_blocking:
        variables["CUDA_LAUNCH_BLOCKING"] = "1"
    if not has_probe:
        return variables
    variables = environment.with_probe(variables, address, state.options.probe_off)
    cache = bytecode_cache.prepare(state.options, variables)
    return environment.with_bytecode_cache(variables, cache) if cache else variables


def _save_abandoned(state: RunState, start: AttemptStart, status: int | None) -> None:
    from trainmedic.supervise import attempt_files

    attempt_files.save_abandoned(state, start, status)


def _explain_failed_start(program: str, error: OSError) -> StartError:
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        hint = "check its name and PATH"
        if os.path.isfile(program) and "/" in program:
            hint = "its #! line names a program that does not exist"
        return StartError(f"{program}: command not found; {hint}", NOT_FOUND)
    if error.errno in (errno.EACCES, errno.ENOEXEC, errno.EISDIR):
        hint = "chmod +x it, or put `python` before it"
        return StartError(f"{program}: cannot be run ({error.strerror}); {hint}", NOT_EXECUTABLE)
    return StartError(f"{program}: cannot be started ({error.strerror})", CANNOT_START)
