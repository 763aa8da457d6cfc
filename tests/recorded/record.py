"""Records this folder again from real torch: run it after `make cuda-builds`.

entries/ has what each Flight Recorder holds of each form of operation. runs/ has the evidence of real NCCL jobs, so
that `make test` can judge them with no CUDA build of torch. Without GPUs those jobs run on the stand-in.

On a machine with GPUs, `record.py --gpu BUILD` records under the name `gpu`, and leaves the rest as it is.
"""

import json
import re
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import cuda_builds  # noqa: E402
from harness import ROOT, Lab  # noqa: E402

RECORDERS = {"gloo": (None, "gloo"), "hooked-gloo": ("cuda-new", "gloo")}
RECORDERS |= {"nccl": ("cuda-old", "nccl"), "nccl2": ("cuda-new", "nccl")}
SCENARIOS = (
    "groups_behind_item",
    "metric_against_gradients",
    "ring_of_receives",
    "barrier_in_a_mixed_group",
    "stuck_until_the_watchdog",
    "evaluating_until_the_watchdog",
    "sticky_error",
)
# What the stand-in only assumes.
GPU_SCENARIOS = ("gather_of_another_size", "mismatch_behind_a_first_launch", "mismatch_behind_a_full_queue")
DIVERGENCES = ("stopped_early_and_exit", "extra_call")  # a rank leaves, and its peer's watchdog notices


def lab_for(build, folder):
    lab = Lab(Path(folder))
    if build:
        lab.interpreter, lab.environment = cuda_builds.python_of(build), cuda_builds.with_gpus(build, lab.environment)
    return lab


def record_entries(recorder, build, backend):
    with tempfile.TemporaryDirectory() as folder:
        lab, file = lab_for(build, folder), HERE / f"entries/{recorder}.json"
        lab.plain([lab.interpreter, ROOT / "tests/jobs/recorder_forms.py", backend, file], check=True)


def record_run(build, name, label):
    with tempfile.TemporaryDirectory() as folder:
        lab = lab_for(build, folder)
        job = ["diverging.py", name, 2, "nccl"] if name in DIVERGENCES else ["nccl_scenarios.py", name]
        command = [lab.interpreter, ROOT / "tests/jobs" / job[0], *job[1:]]
        evidence = lab.run(command, env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}).evidence
    venv = Path(lab.interpreter).parents[1]
    places = {venv.resolve(): "/venv", venv: "/venv", ROOT / "src": "/venv/site-packages", ROOT: "/job", folder: "/job"}
    save(evidence, places | {sys.base_prefix: "/usr", f'"{socket.gethostname()}"': '"node01"'}, f"{name}/{label}")


def save(evidence, places, name):
    """Writes the evidence without what tells of this machine."""
    evidence.update(environment=None, output="", printed=[], host="node01")
    for process in evidence["processes"].values():
        process.update(environment={}, directory="/job")
    text = json.dumps(evidence, separators=(",", ":"))
    for place, neutral in places.items():
        text = text.replace(str(place), neutral)
    text = re.sub(r'"/[^"]*(?=/lib/python[.0-9]+/site-packages/)', '"/venv', text)
    file = HERE / f"runs/{name}/evidence.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(re.sub(r"GPU-[-0-9a-f]{36}", "GPU-0", text) + "\n")


def record_on_gpus(build):
    assert not cuda_builds.uses_standin(build), "this torch sees no GPU"
    record_entries("gpu", build, "nccl")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: record_run(build, name, "gpu"), SCENARIOS + GPU_SCENARIOS + DIVERGENCES))


def record_all():
    for recorder, (build, backend) in RECORDERS.items():
        record_entries(recorder, build, backend)
    for build in cuda_builds.BUILDS:
        for name in SCENARIOS:
            record_run(build, name, build)


if __name__ == "__main__":
    record_on_gpus(sys.argv[2]) if "--gpu" in sys.argv else record_all()
