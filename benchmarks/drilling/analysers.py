"""Runs the two analysers of Flight Recorder dumps: PyTorch's torchfrtrace, and NVIDIA's fr_attribution.

analysers.py FOLDER...    writes NAME.txt into each run's folder, from its dumps/
"""

import contextlib
import importlib
import logging
import multiprocessing
import os
import sys
from pathlib import Path

ANALYSERS = {
    "torchfrtrace": ("torch.distributed.flight_recorder.fr_trace", "dumps --prefix=rank_ --allow-incomplete-ranks"),
    "fr_attribution": (
        "nvidia_resiliency_ext.attribution.trace_analyzer.fr_attribution",
        "--fr-path=dumps --pattern=rank_* --emit-stdout",
    ),
}
PATIENCE_S = 10


def analyse(name, folder):
    module, arguments = ANALYSERS[name]
    os.chdir(folder)
    with open(f"{name}.txt", "wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = [name, *arguments.split()]
    if name == "fr_attribution":
        logging.basicConfig(level=logging.INFO)  # as it does when it is run as a script
    importlib.import_module(module).main()


def main():
    for module, _ in ANALYSERS.values():
        with contextlib.suppress(ImportError):  # which then shows in each output
            importlib.import_module(module)  # once, as it takes seconds
    for folder in map(Path, sys.argv[1:]):
        for name in ANALYSERS:
            child = multiprocessing.get_context("fork").Process(target=analyse, args=(name, folder))
            child.start()
            child.join(PATIENCE_S)
            child.kill()


if __name__ == "__main__":
    main()
