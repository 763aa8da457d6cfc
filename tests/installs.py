"""The toolkits, frameworks, sandboxes, schemas and builds of torch that the slow tests use. Run it to fill .tools/.

    installs.py                      all that the `cluster` tests need
    installs.py toolkits             only these
    installs.py cuda-old cuda-new    the CUDA builds of torch that the `nccl` tests need
    installs.py foreign              PyTorch and Accelerate with what their own tests need, for foreign/compare.py
    installs.py nemo k2 gridengine   what the `speech` tests need
    installs.py nvrx                 NVIDIA's ft_launcher, which only benchmarks/drills.py runs

Each goes into a folder of its own and is installed again only when its recipe here changes, or, for cuda-new, when
there is a newer torch. None holds trainmedic, so the tests also show that a job may live in another environment.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pythons
from cuda_builds import BUILDS
from pythons import TOOLS

# On every line that could pull in torch, or pip takes the newest CUDA build.
TORCH = os.environ.get("TORCH", "torch==2.13.0")
NEWEST_TORCH = TOOLS.parent / "requirements-newest-torch.txt"
ESPNET_NEEDS = (
    "packaging configargparse typeguard humanfriendly scipy PyYAML soundfile kaldiio torch_complex opt-einsum librosa"
)
VIRTUALENVS = {
    "toolkits": [
        f"{TORCH} numpy returnn==1.20261022.211313 dm-tree h5py lightning==2.6.6 accelerate==1.16.0 {ESPNET_NEEDS}",
        "--no-deps espnet==202511 torchaudio==2.11.0",
    ],
    "frameworks": ["tensorflow-cpu jax"],
    "stacks": [f"{TORCH} numpy accelerate==1.16.0 transformers==5.27.1 ray[train]==2.61.0"],
    # Apart from transformers, which imports it if it is there, and then starts slowly.
    "deepspeed": [f"{TORCH} numpy ninja deepspeed==0.20.4"],
    "schemas": ["kubernetes-validate==1.37.0 kubeflow-trainer-api==2.3.0 kubeflow-training==1.9.4"],
    "nemo": [f"{TORCH} nemo_toolkit[asr]==3.0.0"],
    # The last k2 on PyPI that does not need a compiler. It is built for this torch, and for the Python in OWN_PYTHONS.
    "k2": ["k2==1.23.4 torch==1.13.1 numpy<2"],
    # Without torch: these packages are put on the path of the torch that the drills use.
    "nvrx": [
        "defusedxml grpcio httpx nvidia-ml-py packaging protobuf psutil pyyaml tabulate",
        # The launcher is pure Python. The wheel needs glibc 2.39 and Python 3.12 for two modules that it never loads.
        "--no-deps --only-binary=:all: --platform=manylinux_2_39_x86_64 --python-version=3.12 --target={packages} "
        "nvidia-resiliency-ext==0.7.1",
    ],
    "foreign": [f"{TORCH} numpy expecttest accelerate==1.16.0"],
    "cuda-old": ["torch==2.14.1 numpy"],
    "cuda-new": ["--requirement={newest_torch} numpy"],
}
OWN_PYTHONS = {"k2": "3.9"}
TARGETS = dict.fromkeys(BUILDS, "test-nccl") | dict.fromkeys(("nemo", "k2", "gridengine"), "test-speech")
ONLY_ON_REQUEST = {"nvrx", "foreign", *TARGETS}
if os.environ.get("SAMPLE") == "1":  # as make passes it on; no test of CI's sample needs this one
    ONLY_ON_REQUEST.add("deepspeed")
# Only what the jobs import is compiled, and now, as the tests may run with PYTHONDONTWRITEBYTECODE.
IMPORTS = {
    "toolkits": "torch._dynamo, torch.distributed.run, lightning, accelerate, espnet2.tasks.abs_task, "
    "returnn.__main__, returnn.torch.engine, returnn.datasets.multi_proc",
    "frameworks": "tensorflow, keras, jax.experimental",
    "stacks": "torch._dynamo, torch.distributed.run, accelerate.commands.launch, transformers.trainer, ray.train.torch",
    "deepspeed": "torch._dynamo, deepspeed, deepspeed.launcher.runner",
    "nemo": "torch._dynamo, nemo.collections.asr",
    "k2": "k2",
    "schemas": "kubernetes_validate, kubeflow_trainer_api.models, kubeflow.training.models",
    "nvrx": "grpc, httpx",
    "foreign": "torch._dynamo, torch.distributed.run, torch.testing._internal.distributed.rpc_utils, "
    "accelerate.test_utils.scripts.test_script",
    **dict.fromkeys(BUILDS, "numpy, torch._dynamo, torch.distributed.run, torch.distributed.fsdp"),
}
PROGRAMS = {"sandboxes": ["apptainer", "bubblewrap"]}
# Unpacked and not installed, as Grid Engine's packages would add a user, a cell, two daemons and a mail server.
DEBIAN_PACKAGES = {
    "gridengine": [
        *(f"gridengine-{part}" for part in ("master", "exec", "client", "common")),
        *("libjemalloc2", "libhwloc15", "libmunge2"),
    ],
    "prometheus": ["prometheus"],  # for promtool, which conda-forge's build lacks
}
RECIPES = {**VIRTUALENVS, **PROGRAMS, **DEBIAN_PACKAGES}


def find(name, program):
    """The path of a program in one of the folders, or None if that folder is not installed."""
    return str(TOOLS / name / "bin" / program) if (TOOLS / name / "installed").exists() else None


def need(name, program):
    """The same, for a test that cannot do without it."""
    import pytest

    missing = pytest.fail if os.environ.get("CI") else pytest.skip
    target = TARGETS.get(name, "test-cluster")
    return find(name, program) or missing(f"no {program} in .tools/{name}; see `make {target}`")


def has_newest_torch(folder):
    trial = [folder / "bin/pip", "install", "--quiet", "--dry-run", "--report=-", "--upgrade", "--no-deps"]
    return not json.loads(subprocess.check_output([*trial, f"--requirement={NEWEST_TORCH}"]))["install"]


def is_up_to_date(name, recipe):
    mark = TOOLS / name / "installed"
    if not mark.exists() or mark.read_text() != recipe:
        return False
    return name != "cuda-new" or has_newest_torch(TOOLS / name)


def python_for(name):
    if name not in OWN_PYTHONS:
        return sys.executable
    version = OWN_PYTHONS[name]
    if found := pythons.find(version):
        return found
    if not pythons.from_conda_forge(TOOLS / f"python{version}", f"python={version}"):
        sys.exit(f"{name} needs Python {version}, or micromamba or conda to get it with")
    return TOOLS / f"python{version}/bin/python"


def make_virtualenv(name, folder):
    subprocess.run([python_for(name), "-m", "venv", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for line in VIRTUALENVS[name]:
        words = [word.format(packages=packages, newest_torch=NEWEST_TORCH) for word in line.split()]
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *words], check=True)
    for library in folder.glob("lib/*/site-packages/torchaudio/lib/*.so"):
        library.unlink()  # They need CUDA, and ESPnet only imports the package.
    subprocess.run([folder / "bin/python", "-E", "-c", f"import {IMPORTS[name]}"], check=True)


def unpack_debian_packages(name, folder):
    folder.mkdir(parents=True)
    subprocess.run(["apt-get", "download", "-qq", *DEBIAN_PACKAGES[name]], cwd=folder, check=True)
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, folder], check=True)
        package.unlink()
    if not (folder / "bin").exists():
        (folder / "bin").symlink_to("usr/bin")


def install(name):
    folder, recipe = TOOLS / name, "\n".join(RECIPES[name])
    if is_up_to_date(name, recipe):
        return
    shutil.rmtree(folder, ignore_errors=True)
    if name in VIRTUALENVS:
        make_virtualenv(name, folder)
    elif name in DEBIAN_PACKAGES:
        if not shutil.which("apt-get"):
            print(f"No apt to get {name} with: its tests will be skipped.")
            return
        unpack_debian_packages(name, folder)
    elif not pythons.from_conda_forge(folder, *PROGRAMS[name]):
        print(f"No micromamba or conda to get {' and '.join(PROGRAMS[name])} with: their tests will be skipped.")
        return
    (folder / "installed").write_text(recipe)


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in RECIPES if name not in ONLY_ON_REQUEST]
    if unknown := set(names) - set(RECIPES):
        sys.exit(f"cannot install {', '.join(unknown)}; choose from {', '.join(RECIPES)}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(install, names))
