"""A job, by default with no checkpoints of its own, which meets the faults in ./plan.json, each once.

It runs under a launcher, or forks its own ranks. Each rank lists the steps that it begins in ./steps.RANK, and leaves a
digest of each part of its final state in ./state.RANK. `rescuing.py` writes the plan and reads those.
"""

import contextlib
import ctypes
import datetime
import hashlib
import itertools
import json
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import rig
import torch
import torch.distributed as dist
from gpus import choose_gpu
from torch import nn

from trainmedic import guard

PLAN = {}
ON_GPU = "--gpu" in sys.argv
WIDTH = 7  # not a multiple of the ranks, so FSDP2 pads its shards


def fail():
    raise RuntimeError("a bad sample")


def preempt():
    os.kill(int(Path("trainmedic.pid").read_text()), signal.SIGTERM)


def wait_for_idle_peer():
    while not Path("idle").exists():
        time.sleep(0.01)


def abort_nccl():
    """As the watchdog does once a peer hangs, and then with time for the queued updates to run."""
    wait_for_idle_peer()
    dist.distributed_c10d._abort_process_group()
    torch.cuda.synchronize()
    fail()


def behind_a_collective(call):
    """Blocks inside CUDA, behind a collective that the peer never joins."""
    wait_for_idle_peer()
    value = torch.ones(1, device="cuda")
    dist.all_reduce(value)
    Path("hung").touch()
    call(value)


STRIKES = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "exception": fail,
    "deadlock": lambda: (dist.barrier(), rig.forever()),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda: (Path("hung").touch(), rig.forever()),
    "sleep": rig.forever,
    "full queue": lambda: behind_a_collective(lambda value: [value.fill_(2) for _ in range(5000)]),
    "first launch": lambda: behind_a_collective(torch.Tensor.floor),
    "idle": lambda: (torch.cuda.synchronize(), Path("idle").touch(), rig.forever()),
    "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "ecc": lambda: (ctypes.CDLL(None).standin_launch_faulty_kernel(214), torch.cuda.synchronize()),
    "preempt": preempt,
    "abort": abort_nccl,
    "assert": lambda: (torch._assert_async(torch.zeros((), device="cuda")), torch.cuda.synchronize()),
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
}


class Faults:
    """The faults of one rank."""

    def __init__(self, rank):
        self.rank, self.step, self.weight = rank, None, None

    def at(self, moment):
        for number, (step, rank, kind, when) in enumerate(PLAN["faults"]):
            mark = Path(f"struck.{number}")
            is_due = step == self.step or (moment == "rescue" and step <= self.step)
            is_now = when == moment or (moment == "start" and isinstance(when, int))
            if is_due and is_now and rank == self.rank and not mark.exists():
                mark.touch()
                self.strike_after_calls(kind, when) if isinstance(when, int) else self.strike(kind)

    def strike_after_calls(self, kind, count):
        """Strikes at any call or return, also in torch and in the guard, and at the latest as the next step begins."""
        calls, step = itertools.count(), self.step

        def on_call(*_):
            if self.step > step or next(calls) == count:
                sys.setprofile(None)
                self.strike(kind)

        sys.setprofile(on_call)

    def strike(self, kind):
        if kind in ("nan", "drift"):
            self.weight.data.add_(float("nan") if kind == "nan" else 1.0)
        elif kind == "outrun":  # it hangs, and says so once the other's host is three steps ahead
            while str(self.step + 3) not in Path(f"steps.{1 - self.rank}").read_text().split():
                time.sleep(0.01)
            STRIKES["hang"]()
        elif kind == "capture":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                self.optimizer.step()
        elif kind == "clamp":
            self.weight.detach().mul_(0.5)
        else:
            STRIKES[kind]()

    def watch_rescue(self):
        """Strikes in the middle of the file of weights, in whichever thread writes it."""

        def on_call(frame, event, _):
            if event == "c_call" and frame.f_code.co_name == "_is_finite":
                self.at("rescue")

        if any(when == "rescue" for *_, when in PLAN["faults"]):
            threading.setprofile(on_call)
            sys.setprofile(on_call)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.linspace(0.5, 1, WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x * self.weight + self.bias


class Statistics(nn.BatchNorm1d):
    """It updates its statistics as BatchNorm does, with kernels that the stand-in has."""

    def forward(self, x):
        self.running_mean.add_(x.detach().sum(0))
        self.num_batches_tracked.add_(1)
        return x


class Momentum(torch.optim.Optimizer):
    """Like Adam, it has state on the GPU and counts its steps on the host. The stand-in has its kernels."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(step=torch.zeros(()), calls=0, mean=torch.zeros_like(parameter))
                state["step"] += 1
                state["calls"] += 1
                state["mean"].mul_(0.5).add_(parameter.grad)
                parameter.sub_(state["mean"] * (group["lr"] / (state["step"].item() + state["calls"])))


class Loader:
    """A stateful loader, whose position is each rank's own."""

    def __init__(self, rank):
        self.generator, self.position = torch.Generator().manual_seed(rank), 1000 * rank

    def __next__(self):
        self.position += 1
        noise = torch.randn(4, WIDTH) + random.gauss(0, 1) + numpy.random.randn()
        return torch.randn(4, WIDTH, generator=self.generator) + noise / self.position

    def state_dict(self):
        return {"position": self.position, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.generator.set_state(state["generator"])


class Table:
    """Too large to keep at each step, and each rank's own."""

    def __init__(self, rank):
        self.order = torch.arange(20_000) + rank

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


def build(device):
    torch.manual_seed(0)
    if ON_GPU and not PLAN.get("real_kernels"):
        model = nn.Sequential(Scale(), Statistics(WIDTH, affine=False), Scale())
    else:
        hidden = PLAN.get("hidden", 9)
        model = nn.Sequential(nn.Linear(WIDTH, hidden), nn.BatchNorm1d(hidden), nn.Dropout(), nn.Linear(hidden, 3))
    model.to(device)
    if not PLAN.get("fsdp"):
        return rig.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def make_optimizer(model, faults):
    is_simulated = ON_GPU and not PLAN.get("real_kernels")
    parameters = list(model.parameters())

    class Group(dict):
        def __getitem__(self, key):
            if key == "params" and self.is_stepping:  # by now the first group has been updated
                self.is_stepping = False
                faults.at("update")
            return super().__getitem__(key)

    second = Group(params=parameters[2:])
    second.is_stepping = False
    optimizer = (Momentum if is_simulated else torch.optim.AdamW)([{"params": parameters[:2]}, second], lr=0.01)
    return optimizer, second


def digest(value):
    if isinstance(value, torch.Tensor):
        value = getattr(value, "_local_tensor", value).detach().cpu().numpy().tobytes()
    elif isinstance(value, dict):
        value = {key: digest(value[key]) for key in sorted(value, key=str)}
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def save_checkpoint(rank, objects, step):
    generators = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    torch.save((step, generators, [value.state_dict() for value in objects.values()]), f"checkpoint.{rank}")


def load_checkpoint(rank, objects):
    """Returns the step to start at."""
    if not Path(f"checkpoint.{rank}").exists():
        return PLAN.get("start", 0)
    step, generators, states = torch.load(f"checkpoint.{rank}", weights_only=False)
    for value, state in zip(objects.values(), states, strict=True):
        value.load_state_dict(state)
    for set_state, state in zip(
        (torch.set_rng_state, random.setstate, numpy.random.set_state), generators, strict=True
    ):
        set_state(state)
    return step


def main(rank):
    if ON_GPU:
        size, timeout = PLAN.get("ranks", 2), datetime.timedelta(seconds=PLAN.get("timeout_s", 600))
        device = choose_gpu(rank, size)
        store = f"file://{Path.cwd()}/store.{os.getppid()}"
        dist.init_process_group("nccl", store, timeout, size, rank, device_id=device)
    else:
        device = torch.device("cpu")
    faults, loader, model = Faults(rank), Loader(rank), build(device)
    faults.weight = next(model.parameters())
    optimizer, second_group = make_optimizer(model, faults)
    faults.optimizer = optimizer
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
    scaler = torch.amp.GradScaler(device.type, growth_interval=3, enabled=PLAN.get("scaler", False))
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(rank + 1)
    faults.watch_rescue()
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "loader": loader}
    if PLAN.get("own_table"):
        objects["table"] = Table(rank)
    staged = torch.empty(PLAN["steps"], 4, WIDTH, pin_memory=ON_GPU)  # so that no copy waits for the GPU
    every, micro_batches = PLAN.get("update_every", 1), PLAN.get("micro_batches", 1)
    for step in guard.steps(range(load_checkpoint(rank, objects), PLAN["steps"]), **objects):
        with open(f"steps.{rank}", "a") as log:
            print(step, file=log)
        faults.step = step
        faults.at("start")
        time.sleep(PLAN.get("step_s", 0))
        if ON_GPU and rank in PLAN.get("slow_gpus", ()):
            torch.cuda._sleep(30_000_000)
        for micro_batch in range(micro_batches):
            is_last = micro_batch == micro_batches - 1 and step % every == every - 1
            if PLAN.get("fsdp"):
                model.set_requires_gradient_sync(is_last)
            with contextlib.nullcontext() if is_last or PLAN.get("fsdp") else model.no_sync():
                output = model(staged[step].copy_(next(loader)).to(device, non_blocking=True))
                faults.at("forward")
                scaler.scale((output * output).mean()).backward()
        faults.at("backward")
        if step % every == every - 1:
            second_group.is_stepping = True
            scaler.step(optimizer)
            faults.at("updated")
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        if PLAN.get("logs_loss"):
            dist.all_reduce(output.detach().sum())
        faults.at("end")
        if (step + 1) % PLAN.get("checkpoint_every", 10**9) == 0:
            save_checkpoint(rank, objects, step + 1)
        if PLAN.get("waits"):
            torch.cuda.synchronize()
    state = {name: digest(value.state_dict()) for name, value in objects.items()}
    state["generators"] = digest((torch.rand(()).item(), random.gauss(0, 1), numpy.random.randn()))
    state["is_finite"] = all(getattr(one, "_local_tensor", one).cpu().isfinite().all() for one in model.parameters())
    Path(f"state.{rank}").write_text(json.dumps(state))


def launch():
    PLAN.update(json.loads(Path("plan.json").read_text()))
    rig.launch(main, size=PLAN.get("ranks", 2), joined=not ON_GPU, name=f"store.{os.getpid()}")


if __name__ == "__main__":
    if "RANK" not in os.environ:
        launch()
    else:
        PLAN.update(json.loads(Path("plan.json").read_text()))
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store)
        timeout = datetime.timedelta(seconds=PLAN.get("timeout_s", 1800))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        main(rank)
        dist.barrier()
        dist.destroy_process_group()
