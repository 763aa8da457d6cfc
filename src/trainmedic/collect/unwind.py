"""A program that prints the native stacks of a Python process as JSON.

It runs apart because pystack can crash or hang. Its arguments are the pid as we know it, the pid
as the process itself does, and our `sys.path`. A crashed job waits for it, so it does no more
than it must.
"""

import fcntl
import gc
import json
import os
import signal
import sys
from typing import Any

MAX_FRAMES = 80
NS_GET_USERNS = 0xB701
PR_SET_PDEATHSIG = 1


def is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def enter_container(pid: int) -> bool:
    """Go on in a child that has the process's files and pids. Return False if that is denied.

    pystack opens the process's paths, and uses its thread ids.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    kinds = [
        kind
        for kind in ("mnt", "pid")
        if not is_same_file(f"/proc/self/ns/{kind}", f"/proc/{pid}/ns/{kind}")
    ]
    try:
        namespaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]
        # It takes root, or the user namespace of a container that was made without root.
        if libc.setns(namespaces[0], 0) and libc.setns(
            fcntl.ioctl(namespaces[0], NS_GET_USERNS), 0
        ):
            return False
    except OSError:
        return False
    if any(libc.setns(namespace, 0) for namespace in namespaces):
        sys.exit("its container's namespaces cannot be entered")
    if child := os.fork():
        sys.exit(bool(os.waitpid(child, 0)[1]))
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return True


def describe_frame(frame: Any, are_symbols_right: bool) -> dict[str, object]:
    """Return one of pystack's frames with the fields of a NativeFrame."""
    fields: dict[str, object] = {"library": frame.library}
    if are_symbols_right and frame.symbol != "???":
        fields["symbol"] = frame.symbol.removesuffix(" (inlined)")[:300]
    if are_symbols_right and frame.linenumber:
        fields.update(file=frame.path, line=frame.linenumber)
    return fields


def main(pid: int, own_pid: int) -> None:
    from pystack.engine import NativeReportingMode, get_process_threads

    # Where the namespace cannot even be read, pystack is left to say that ptrace is denied.
    mounts = f"/proc/{pid}/ns/mnt"
    is_contained = os.path.exists(mounts) and not is_same_file("/proc/self/ns/mnt", mounts)
    shares_our_files = not is_contained or enter_container(pid)
    if own_pid != pid and not (is_contained and shares_our_files):
        sys.exit("its container's PID namespace cannot be entered")
    stacks: dict[int, list[dict[str, object]]] = {}
    for thread in get_process_threads(own_pid, native_mode=NativeReportingMode.ALL):
        frames = stacks[thread.tid] = []
        for frame in thread.native_frames[::-1][:MAX_FRAMES]:
            # The host's file of the same name may have other symbols.
            is_same_library = shares_our_files or is_same_file(
                frame.library, f"/proc/{pid}/root{frame.library}"
            )
            frames.append(describe_frame(frame, is_same_library))
    print(json.dumps(stacks), flush=True)


if __name__ == "__main__":
    gc.disable()
    sys.path[:] = sys.argv[3:]
    # libdw would download debugging symbols while the process is held, and miss the deadline.
    os.environ.pop("DEBUGINFOD_URLS", None)
    try:
        main(*map(int, sys.argv[1:3]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    os._exit(0)
