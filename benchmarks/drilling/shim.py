"""Runs a drill as if its author had followed a rival's manual, so that the drills need no edit.

shim.py [--record] [--timeout SECONDS] [--heartbeats] SCRIPT
"""

import argparse
import datetime
import functools
import runpy
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401 (the first optimizer would import it, on the rival's clock)
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.optim.optimizer import register_optimizer_step_post_hook


def limit_collectives(seconds):
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group = functools.partial(dist.init_process_group, timeout=timeout)
    dist.new_group = functools.partial(dist.new_group, timeout=timeout)


def send_heartbeats():
    """One for each step, from the start of the script to the end of training."""
    import common
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client, finish = RankMonitorClient(), common.finish
    client.init_workload_monitoring()
    register_optimizer_step_post_hook(lambda *_: client.send_heartbeat())

    def finish_and_sign_off():
        finish()
        client.shutdown_workload_monitoring()

    common.finish = finish_and_sign_off


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--heartbeats", action="store_true")
    parser.add_argument("script")
    args = parser.parse_args()
    sys.path[0] = str(Path(args.script).parent)
    if args.timeout:
        limit_collectives(args.timeout)
    if args.heartbeats:
        send_heartbeats()
    run = record(runpy.run_path) if args.record else runpy.run_path
    run(args.script, run_name="__main__")


if __name__ == "__main__":
    main()
