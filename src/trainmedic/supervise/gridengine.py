"""What Grid Engine tells a job. It sends no SIGTERM: only warnings, if asked to, and SIGKILL."""

import os
import signal

from trainmedic.evidence.job import REQUEUE_STATUS
from trainmedic.launchers import number_in


def find_job() -> int | None:
    """Return the number of the Grid Engine job that we run in, if we do."""
    # Other programs set JOB_ID too, and a login shell has SGE_ROOT.
    return number_in(os.environ, "JOB_ID") if "SGE_JOB_SPOOL_DIR" in os.environ else None


def announces_kill(number: int) -> bool:
    """Return whether this is the signal that precedes SIGKILL in a job submitted with -notify."""
    return number == signal.SIGUSR2 and find_job() is not None


def asks_for_requeue(status: int) -> bool:
    """Return whether Grid Engine takes this exit status as the wish to be run again."""
    return status == REQUEUE_STATUS and find_job() is not None
