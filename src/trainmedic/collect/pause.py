"""A program that pauses a process, and then becomes the command that is to read it.

Its arguments are the pid and the command. The pause is by ptrace, so the kernel ends it when the
command ends, and the process's parent sees no stop, as it would after a SIGSTOP.
"""

import ctypes
import os
import sys

PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4206, 0x4207


def pause(pid: int) -> None:
    """Keep each thread from running any more of its own code, if the kernel allows us to."""
    ptrace = ctypes.CDLL(None).ptrace
    for tid in map(int, os.listdir(f"/proc/{pid}/task")):
        ptrace(PTRACE_SEIZE, tid, None, None)
        ptrace(PTRACE_INTERRUPT, tid, None, None)


if __name__ == "__main__":
    try:
        pause(int(sys.argv[1]))
    except FileNotFoundError:
        sys.exit("no such process")
    os.execv(sys.argv[2], sys.argv[2:])
