"""Which thread another one waits for in native code: for its mutex, for its end, or for the GIL."""

import contextlib
import os
import re
import struct

from trainmedic.collect import procfs
from trainmedic.inspection.kernel import Task

_FUTEX_PRIVATE = 0x80
_CONTENDED = 2  # what a waiter expects to find in glibc's mutex
_OWNER_OFFSET = 8  # in pthread_mutex_t
# The interpreter's data, and the zeroed part that follows it without a name.
_STATIC_DATA = re.compile(
    rb"^(\w+)-(\w+) rw-p .*/(?:lib)?python[^/\n]*$(?:\n\2-(\w+) rw-p \w+ 00:00 0 *$)?", re.MULTILINE
)


def add_waits(pid: int, tasks: dict[int, Task]) -> None:
    """This needs the process's memory lock, so give it a deadline."""
    waiters = {tid: task for tid, task in tasks.items() if task.call == "futex"}
    by_own_tid = {task.own_tid: tid for tid, task in tasks.items()}
    interpreter = _static_data(pid) if any(task.is_timed for task in waiters.values()) else []
    for tid, task in waiters.items():
        if not task.is_timed:
            task.awaited = by_own_tid.get(_awaited(f"/proc/{pid}/task/{tid}", task))
        elif any(task.arguments[0] in addresses for addresses in interpreter):  # its only timed wait on static data
            task.obstacle = "gil"


def _static_data(pid: int) -> list[range]:
    found = _STATIC_DATA.findall(procfs.read(f"/proc/{procfs.door(pid)}/maps"))
    return [range(int(start, 16), int(zeroed_end or end, 16)) for start, end, zeroed_end in found]


def _awaited(folder: str, task: Task) -> int:
    """A thread id as the process knows it, or a number that is none."""
    address, operation, expected = task.arguments[:3]
    if expected != _CONTENDED:
        return 0 if operation & _FUTEX_PRIVATE else expected  # pthread_join waits for the kernel to clear that id
    with contextlib.suppress(OSError, OverflowError, struct.error), open(f"{folder}/mem", "rb", buffering=0) as memory:
        return int(struct.unpack("i", os.pread(memory.fileno(), 4, address + _OWNER_OFFSET))[0])
    return 0
