from pathlib import Path

import pytest

from trainmedic import guard
from trainmedic.diagnose import call_stacks
from trainmedic.evidence import Frame, Thread

SITE = "/venv/lib/python3.11/site-packages"
INNER = [f"{SITE}/torch/nn/modules/loss.py", "/usr/lib/python3.11/threading.py", "/src/pytorch/torch/autograd/graph.py"]


@pytest.mark.parametrize(
    ("outer", "telling"),
    [
        ([f"{SITE}/lightning/loop.py", "/job/train.py"], "/job/train.py"),
        (["/job/torch/model.py", "/job/train.py"], "/job/torch/model.py"),
        ([f"{SITE}/returnn/torch/engine.py", "<frozen runpy>"], f"{SITE}/returnn/torch/engine.py"),
        (
            ["/src/returnn/returnn/torch/engine.py", "/exp/returnn/asr.config", "/src/returnn/rnn.py"],
            "/exp/returnn/asr.config",
        ),
        (["/src/returnn/returnn/torch/engine.py", "/src/returnn/rnn.py"], "/src/returnn/returnn/torch/engine.py"),
        (["/espnet/espnet2/train/reporter.py", "/espnet/espnet2/asr/mine.py"], "/espnet/espnet2/asr/mine.py"),
        ([f"{SITE}/fairseq/trainer.py", "/venv/bin/fairseq-train"], f"{SITE}/fairseq/trainer.py"),
    ],
)
def test_the_telling_frame_is_the_users_or_else_the_toolkits(outer, telling):
    stack = tuple(Frame(file, 1, "f") for file in INNER + outer)

    assert call_stacks.own_frame(stack).file == telling


@pytest.mark.parametrize("module", ["triggers", "copying"])
def test_the_threads_of_the_rescue_are_no_suspects(module):
    serving = Frame(str(Path(guard.__file__).parent / f"rescue/{module}.py"), 1, "_serve")

    assert call_stacks.is_service(Thread((serving, Frame("/usr/lib/python3.12/threading.py", 1010, "run"))))
