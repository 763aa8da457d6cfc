"""The tools that are compared, each with its defaults and with one limit for a hang."""

import sys
from dataclasses import dataclass
from pathlib import Path

import harness
import installs

LIMIT_S = 20
SHIM = str(Path(__file__).with_name("shim.py"))


@dataclass(frozen=True)
class Contender:
    tool: str
    limited: bool

    @property
    def name(self):
        return f"{self.tool}-{LIMIT_S}s" if self.limited else self.tool

    def can_run(self, drill):
        """A drill that brings its own command has chosen its launcher."""
        return self.tool == "trainmedic" or "command" not in drill.facts

    def command(self, drill, folder):
        return COMMANDS[self.tool](drill, folder, self.limited)


def _torchrun(drill, *script):
    address = ["--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
    return ["torchrun", f"--nproc-per-node={drill.facts['nproc']}", *address, *script, drill.script]


def trainmedic(drill, folder, limited):
    blanks = {"here": drill.folder, "port": harness.free_port(), "port2": harness.free_port()}
    job = drill.facts.get("command") or _torchrun(drill)
    for key, value in blanks.items():
        job = [word.replace(f"{{{key}}}", str(value)) for word in job]
    limit = [f"--stall-timeout={LIMIT_S}"] if limited else []
    return ["trainmedic", "run", f"--dir={folder / 'run'}", *limit, "--", *job]


def torchrun(drill, folder, limited):
    """Its only limit is the process group's timeout. @record lets it order the ranks' errors by time."""
    return _torchrun(drill, SHIM, "--record", f"--timeout={LIMIT_S}") if limited else _torchrun(drill)


def ft_launcher(drill, folder, limited):
    tuning = [
        f"--ft-initial-rank-heartbeat-timeout={LIMIT_S}",
        f"--ft-rank-heartbeat-timeout={LIMIT_S}",
        "--ft-workload-check-interval=1",  # or it notices up to 5 s late
        "--ft-install-exception-hook=true",  # a rank that raised cannot hang at exit
    ]
    return [
        *(installs.find("nvrx", "python"), "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"),
        *(f"--nproc-per-node={drill.facts['nproc']}", "--max-restarts=0"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{harness.free_port()}", "--local-addr=127.0.0.1"),
        *(tuning if limited else ()),
        *(SHIM, "--record", "--heartbeats", drill.script),
    ]


COMMANDS = {"trainmedic": trainmedic, "torchrun": torchrun, "ft_launcher": ft_launcher}
CONTENDERS = {one.name: one for one in (Contender(tool, limited) for limited in (False, True) for tool in COMMANDS)}


def install(contenders):
    if any(one.tool == "ft_launcher" for one in contenders):
        if sys.version_info < (3, 11):
            sys.exit("ft_launcher needs Python 3.11 or newer; leave it out with --under")
        installs.install("nvrx")
