"""The table of launchers: which names and commands have which trait."""

import pytest

from trainmedic import launchers
from trainmedic.launchers import Trait


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("torchrun", True),
        ("accelerate.commands.launch", True),
        ("deepspeed", True),
        ("mpiexec.hydra", True),
        ("prted", True),
        ("srun", False),
        ("tune", False),
        ("torchrun_wrapper.py", False),
    ],
)
def test_parents_of_ranks(program, expected):
    assert launchers.is_launcher(program, Trait.PARENT_OF_RANKS) is expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python /env/bin/torchrun train.py", True),
        ("python -m torch.distributed.launch train.py", True),
        ("python /env/bin/accelerate launch train.py", True),
        ("python /src/accelerate/examples/feed.py", False),
        ("python /env/bin/deepspeed train.py", False),
        ("python train.py --launcher torchrun", False),
    ],
)
def test_launchers_that_only_poll(command, expected):
    assert launchers.runs_launcher(command.split(), Trait.ONLY_POLLS) is expected


@pytest.mark.parametrize(
    ("line", "trait", "expected"),
    [
        ("sh -c 'cd src && torchrun --nnodes 2 train.py'", Trait.NAMES_RENDEZVOUS, True),
        ("tune run full_finetune", Trait.NAMES_RENDEZVOUS, True),
        ("tune run full_finetune", Trait.PARENT_OF_RANKS, False),
        ("python -u -m deepspeed.launcher.launch train.py", Trait.PARENT_OF_RANKS, True),
        ("python train.py --deepspeed config.json", Trait.PARENT_OF_RANKS, False),
    ],
)
def test_mentions_in_a_command_line(line, trait, expected):
    assert launchers.mentions_launcher(line, trait) is expected
