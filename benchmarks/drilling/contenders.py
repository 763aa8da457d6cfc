"""The tools that are compared: each with its defaults, and with its best set-up for one limit on a hang.

torchrun's follows PyTorch's pages on torchrun, on error propagation, on the variables of the NCCL backend and on the
Flight Recorder. ft_launcher gets the same, and what its guide to sections and its --help ask for.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import harness
import installs

LIMIT_S = 20
GRACE_S = 2  # from SIGTERM to SIGKILL, which is 30 s in torchrun and 15 s in ft_launcher
POLL_S = 0.05  # how often a launcher looks at its ranks, and ft_launcher at their sections
SHIM = str(Path(__file__).with_name("shim.py"))
NVRX = installs.TOOLS / "nvrx"
DUMPS = "dumps/rank_"


@dataclass(frozen=True)
class Contender:
    tool: str
    limited: bool

    @property
    def name(self):
        return f"{self.tool}-{LIMIT_S}s" if self.limited else self.tool

    @property
    def stops_nothing(self):
        """By default the rivals have no limit under ten minutes."""
        return self.tool != "trainmedic" and not self.limited

    @property
    def analysers(self):
        """Those that read its Flight Recorder dumps."""
        if self.tool == "trainmedic" or not self.limited:
            return ()
        return ("torchfrtrace", "fr_attribution") if self.tool == "ft_launcher" else ("torchfrtrace",)

    def can_run(self, drill):
        if self.tool == "torchrun-detail" and not drill.uses_nccl:
            return False  # DDP on gloo segfaults in that mode, on torch 2.11 to 2.16
        return self.tool == "trainmedic" or "command" not in drill.facts  # which has chosen its launcher

    def command(self, drill, folder):
        return COMMANDS[self.tool](drill, folder, self.limited)


def _torchrun(drill, *options):
    address = ["--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
    return ["torchrun", f"--nproc-per-node={drill.facts['nproc']}", *address, *options, drill.script]


def _diagnostics(folder):
    return [
        "TORCH_FR_BUFFER_SIZE=2000",
        f"TORCH_FR_DUMP_TEMP_FILE={folder / DUMPS}",
        "TORCH_NCCL_DUMP_ON_TIMEOUT=1",
        "TORCH_NCCL_PROPAGATE_ERROR=1",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING=3",  # the launchers set 1, which first waits for NCCL to abort
        f"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC={LIMIT_S}",
        "TORCH_NCCL_COORD_CHECK_MILSEC=100",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=250",  # the watchdog sleeps four times as long before it aborts
    ]


def with_nvrx():
    """The start of a command that has ft_launcher's packages beside the torch on PATH."""
    return ["env", f"PYTHONPATH={next(NVRX.glob('lib/*/site-packages'))}"]


def trainmedic(drill, folder, limited):
    blanks = {"here": drill.folder, "port": harness.free_port(), "port2": harness.free_port()}
    job = drill.facts.get("command") or _torchrun(drill)
    for key, value in blanks.items():
        job = [word.replace(f"{{{key}}}", str(value)) for word in job]
    limit = [f"--stall-timeout={LIMIT_S}"] if limited else []
    return ["trainmedic", "run", f"--dir={folder / 'run'}", *limit, "--", *job]


def torchrun(drill, folder, limited):
    """Its only limit is the process group's timeout."""
    if not limited:
        return _torchrun(drill)
    variables = [
        *("env", *_diagnostics(folder)),
        "TORCH_NCCL_DESYNC_DEBUG=1",  # not for ft_launcher: it marks calls as started, which fr_attribution skips
        f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={GRACE_S}",  # torch 2.13 waits 30 s all the same after a rank has failed
    ]
    return [*variables, *_torchrun(drill, f"--monitor-interval={POLL_S}", SHIM, f"--timeout={LIMIT_S}")]


def torchrun_detail(drill, folder, limited):
    """PyTorch's mode for debugging, which compares the ranks' calls over gloo before each collective."""
    return ["env", "TORCH_DISTRIBUTED_DEBUG=DETAIL", *torchrun(drill, folder, limited)]


def ft_launcher(drill, folder, limited):
    launcher = [
        *("python", "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"),
        *(f"--nproc-per-node={drill.facts['nproc']}", "--max-restarts=0"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{harness.free_port()}", "--local-addr=127.0.0.1"),
    ]
    if not limited:
        return [*with_nvrx(), *launcher, drill.script]
    (folder / "logs").mkdir()
    tuning = [
        f"--monitor-interval={POLL_S}",
        f"--workers-stop-timeout={GRACE_S}",
        f"--ft-workload-check-interval={POLL_S}",
        f"--ft-rank-section-timeouts=setup:{LIMIT_S},step:{LIMIT_S}",
        "--ft-rank-termination-signal=SIGTERM",  # at which a rank writes its stacks
        "--ft-gpu-memory-reclaim-timeout=0",  # or it waits for the GPUs to empty, though it will restart nothing
        "--ft-install-exception-hook=true",  # a rank that raised cannot hang at exit
        "--ft-timeout-dump-tools=pyspy",
        "--ft-timeout-dump-sections=setup,step",
        f"--ft-timeout-dump-local-root={folder}",
        # The dumps need both logs, and the logs would else start a server on every interface.
        f"--ft-nvrx-logfile={folder / 'logs/launcher.log'}",
        f"--ft-per-cycle-applog-prefix={folder / 'logs/job.log'}",
        "--ft-enable-log-server=false",
    ]
    # The process group's timeout comes later, or the ranks would be gone before their stacks are taken.
    script = [SHIM, f"--timeout={LIMIT_S + 10}", "--sections", drill.script]
    return [*with_nvrx(), *_diagnostics(folder), *launcher, *tuning, *script]


COMMANDS = {
    "trainmedic": trainmedic,
    "torchrun": torchrun,
    "ft_launcher": ft_launcher,
    "torchrun-detail": torchrun_detail,
}
_FIELD = [Contender(tool, limited) for limited in (False, True) for tool in COMMANDS]
CONTENDERS = {one.name: one for one in _FIELD if one.name != "torchrun-detail"}


def install(contenders):
    """The analysers of torchrun's dumps come with ft_launcher's packages too."""
    if all(one.tool == "trainmedic" for one in contenders):
        return
    if sys.version_info < (3, 11):
        sys.exit("the rivals need Python 3.11 or newer; leave them out with --under")
    installs.install("nvrx")
