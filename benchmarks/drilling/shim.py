"""Runs a drill as if its author had followed the rivals' manuals, so that the drills need no edit.

shim.py --timeout SECONDS [--sections] SCRIPT
"""

import argparse
import contextlib
import datetime
import faulthandler
import functools
import os
import pickle
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch._dynamo  # (the first optimizer would import it, on the rival's clock)
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

RANK = os.environ["RANK"]
DUMP_INTERVAL_S = 1
GROUPS = {}  # also those that have been destroyed


def limit_collectives(seconds):
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group = functools.partial(dist.init_process_group, timeout=timeout)
    dist.new_group = functools.partial(dist.new_group, timeout=timeout)


@contextlib.contextmanager
def dumping_stacks():
    """At a crash, and at the launcher's SIGTERM, which finds a stuck rank on its line."""
    file = os.open(f"stacks{RANK}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(file)
    faulthandler.register(signal.SIGTERM, file, chain=True)
    try:
        yield
    except Exception:
        # ft_launcher's exception hook exits while torch's own hook still holds back what it printed.
        os.write(file, traceback.format_exc().encode())
        raise


def name_groups(dump):
    """gloo files every group under an empty name, and both analysers then fail with a KeyError."""
    for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
        GROUPS[group.group_name] = {"name": group.group_name, "desc": group.group_desc, "ranks": str(list(ranks))}
    return dump | {"pg_config": GROUPS} if "" in dump["pg_config"] else dump


def dump_recorder(path):
    c10d = torch._C._distributed_c10d
    for read in (c10d._dump_fr_trace, lambda: c10d._dump_nccl_trace(), lambda: c10d._dump_fr_trace(backend="nccl2")):
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # not in this torch, or CUDA has failed
            if (dump := pickle.loads(read())).get("entries"):
                partial = Path(f"dump{RANK}.tmp")
                partial.write_bytes(pickle.dumps(name_groups(dump)))
                partial.replace(path)
                return


@contextlib.contextmanager
def dumping_recorder():
    """At intervals and at the end: gloo writes no dump by itself, and nor does a rank that is killed."""
    path = Path(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + RANK)
    path.parent.mkdir(exist_ok=True)
    ended = threading.Event()

    def keep_dumping():
        while not ended.wait(DUMP_INTERVAL_S):
            dump_recorder(path)
        dump_recorder(path)

    thread = threading.Thread(target=keep_dumping, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def mark_sections():
    """One for the set-up, and one for each step until the end of training."""
    import common
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client, sections = RankMonitorClient(), []

    def enter(section):
        if sections:
            client.end_section(sections.pop())
        else:
            client.init_workload_monitoring()
        client.start_section(section)
        sections.append(section)

    def sign_off():
        client.end_section(sections.pop())
        client.shutdown_workload_monitoring()

    def after(name, action):
        original = getattr(common, name)
        setattr(common, name, lambda *arguments: (original(*arguments), action())[0])

    after("log" if hasattr(common, "log") else "update", lambda: enter("step"))
    after("finish", sign_off)
    enter("setup")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("--sections", action="store_true")
    parser.add_argument("script")
    args = parser.parse_args()
    sys.path[0] = str(Path(args.script).parent)
    limit_collectives(args.timeout)
    if args.sections:
        mark_sections()
    with dumping_stacks(), dumping_recorder():
        record(runpy.run_path)(args.script, run_name="__main__")


if __name__ == "__main__":
    main()
