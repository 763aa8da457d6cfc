"""Fetches the real CUDA files that `pytest -m cuda_files` and benchmarks/doctor.py examine. Run it to fetch them.

They take about 8 GB in .tools/cuda, and come from PyPI and conda-forge. None needs a GPU.
"""

import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pythons import TOOLS, from_conda_forge

FOLDER = TOOLS / "cuda"
TORCH_ENV, TOOLKIT, WHEELS, NVCC = (FOLDER / name for name in ("torch", "toolkit", "wheels", "nvcc"))
CUOBJDUMP = TOOLKIT / "bin/cuobjdump"
TARGET = TOOLKIT / "targets/x86_64-linux"

# cuobjdump 13 aborts on libraries that hold sm_35, as k2's do.
_FROM_CONDA = ("cuda-cuobjdump=12.9", "cuda-nvml-dev=12.9", "cuda-driver-dev_linux-64=12.9")
_COMPILER = (
    "nvidia-cuda-nvcc==13.0.*",
    "nvidia-nvvm==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
)
_WHEELS = ("k2==0.3.3.dev20210321", "nvidia-cufft-cu11==10.9.0.58", "bitsandbytes==0.45.5", "torchvision==0.19.1")
_PIP = (sys.executable, "-m", "pip", "--quiet")


def wheel(name):
    return next(WHEELS.glob(f"{name}-*.whl"))


def _run(*command):
    subprocess.run(command, check=True)


def _torch(folder):
    _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin/pip", "install", "--quiet", "--no-compile", "torch==2.14.1", "torchvision==0.29.1")


def _toolkit(folder):
    if not from_conda_forge(folder, "--no-deps", *_FROM_CONDA):
        sys.exit("cuobjdump and nvml.h come from conda-forge: install micromamba or conda, and run this again.")


def _wheels(folder):
    for_k2 = ("--python-version", "3.8", "--only-binary", ":all:")
    _run(*_PIP, "download", "--no-deps", "--dest", folder, *for_k2, *_WHEELS)
    # A second libcufft.so.10, as a cluster's CUDA module would have it.
    _run(*_PIP, "download", "--no-deps", "--dest", folder / "older", "nvidia-cufft-cu11==10.7.2.91")


def _nvcc(folder):
    _run(*_PIP, "install", "--no-deps", "--target", folder, *_COMPILER)


def _fetch(folder, fill):
    if not (done := folder / "fetched").exists():
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder)
        done.touch()


if __name__ == "__main__":
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("These files are for Linux on x86-64.")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_fetch, (TORCH_ENV, WHEELS, TOOLKIT, NVCC), (_torch, _wheels, _toolkit, _nvcc)))
