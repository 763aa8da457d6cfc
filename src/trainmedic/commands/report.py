"""trainmedic report"""

from trainmedic.commands.parsing import Commands


def add_to(commands: Commands) -> None:
    """Not offered until it has something to write."""
