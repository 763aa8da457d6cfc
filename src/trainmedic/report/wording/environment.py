"""The words for a job's surroundings: its GPUs, libraries and nodes, and the scheduler."""

from trainmedic.diagnose.call_stacks import file_name
from trainmedic.diagnose.facts import (
    GpuCode,
    GpuIncident,
    HostGpus,
    LostNodes,
    MixedLibraries,
    SilentGpus,
    SpinningGpus,
)
from trainmedic.diagnose.failures import xids
from trainmedic.diagnose.failures.nodes import GridEngineEnding
from trainmedic.diagnose.finding import Case
from trainmedic.evidence import Dismissal
from trainmedic.evidence.environment import Gpu, GpuEvent, Library, Remark
from trainmedic.evidence.job import REQUEUE_STATUS
from trainmedic.iterables import distinct
from trainmedic.report import repairs, words
from trainmedic.report.wording import dispatch
from trainmedic.report.wording.dispatch import Row
from trainmedic.signal_names import Signal

_ORIGINS = {"conda": "conda", "system": "the system"}
_DISMISSALS = {
    "time-limit": "reached its time limit",
    "cancelled": "was cancelled",
    "requeued": "was requeued",
    "preempted": "was preempted",
}
_DISMISSAL_ADVICE = {
    "time-limit": (
        "Ask for more time, or have `--signal=USR1@120` warn the job so that it can save and "
        "requeue itself."
    ),
    "cancelled": "`sacct -j {job} -o state%30` says by whom.",
    "requeued": "The scheduler will start it again.",
    "preempted": "Save checkpoints often and submit with --requeue, or use another partition.",
}
_WITH_NOTICE = "Submit with -notify, and start trainmedic with `exec`, to get a warning first."
_GRIDENGINE_SIGNALS: dict[int | None, str] = {
    Signal.SIGUSR1: (
        "Grid Engine sends SIGUSR1 at the limit s_rt, and under -notify before it suspends a job. "
        "Ask for more time, or handle the signal: save, and exit with status 99 to be run again."
    ),
    Signal.SIGUSR2: (
        "Grid Engine sends SIGUSR2 under -notify before it kills a job, on qdel or at a hard limit "
        "such as h_rt. `qacct -j {job}` shows what the job had used."
    ),
    Signal.SIGXCPU: "Grid Engine sends SIGXCPU at the limits s_cpu and s_vmem. Ask for more.",
    Signal.SIGKILL: (
        "Grid Engine kills a job on qdel, and at a hard limit such as h_rt or h_vmem. "
        f"`qacct -j {{job}}` says which. {_WITH_NOTICE}"
    ),
    None: (
        "If `qstat -j {job}` no longer knows the job, Grid Engine has killed it together with "
        f"trainmedic, and `qacct -j {{job}}` says why. {_WITH_NOTICE}"
    ),
}


# GPUs


def describe_gpu_event(event: GpuEvent, whose: str = "") -> str:
    """Say what happened to a GPU. `whose` follows its number, as in " on node7"."""
    name = f"GPU {event.gpu}{whose}"
    if event.kind == "xid":
        return words.noted(f"{name} reported Xid {event.xid}", xids.meaning(event.xid))
    if event.kind == "recovery":
        return f"{name} {repairs.NEEDS.get(event.recovery or 'other')}, according to the driver"
    return f"{name} was lost" if event.kind == "lost" else f"{name} had an uncorrectable ECC error"


def _whose(gpus: HostGpus) -> str:
    return words.prefixed(" of ", words.ranks(gpus.ranks)) + words.prefixed(" on ", gpus.host)


def _name_gpus(gpus: HostGpus) -> str:
    noun = "GPUs" if len(gpus.indexes) > 1 else "GPU"
    return f"{noun} {words.numbers(gpus.indexes)}{_whose(gpus)}"


@dispatch.phrase.register
def _incident_phrase(fact: GpuIncident, case: Case) -> str:
    return f"a GPU failed: {describe_gpu_event(fact.event, _whose(fact.gpus))}"


@dispatch.rows.register
def _incident_rows(fact: GpuIncident, case: Case) -> list[Row]:
    return [Row("GPU", describe_gpu_event(fact.event, _whose(fact.gpus)))]


@dispatch.rows.register
def _spinning_rows(fact: SpinningGpus, case: Case) -> list[Row]:
    power = f"{fact.spin.power_w} of {fact.spin.power_limit_w} W"
    text = f"{_name_gpus(fact.gpus)}: full load at idle power ({power}), as in a wait in NCCL"
    if fact.others.indexes:
        text += f"; not so {_name_gpus(fact.others)}"
    return [Row("GPU", text)]


@dispatch.rows.register
def _silent_gpu_rows(fact: SilentGpus, case: Case) -> list[Row]:
    return [Row("GPU", f"{_name_gpus(fact.gpus)}: the driver gives no answer")]


@dispatch.advice.register
def _failed_gpu_advice(gpu: Gpu, case: Case) -> list[str]:
    return list(filter(None, (repairs.advise_report(gpu), repairs.advise_recovery(gpu))))


# Libraries


@dispatch.rows.register
def _remark_rows(remark: Remark, case: Case) -> list[Row]:
    return [Row("Library" if remark.path else "Host", remark.summary)]


@dispatch.advice.register
def _remark_advice(remark: Remark, case: Case) -> list[str]:
    return [remark.advice]


@dispatch.rows.register
def _loaded_library_rows(library: Library, case: Case) -> list[Row]:
    name = library.soname or file_name(library.path)
    version = f"version {library.version}" if library.version else "of unknown version"
    source = words.prefixed(", from ", library.package or _ORIGINS.get(library.origin))
    return [Row("Loaded", f"{name}, {version}{source}: {library.path}")]


@dispatch.rows.register
def _gpu_code_rows(fact: GpuCode, case: Case) -> list[Row]:
    machine_code = ", ".join(fact.library.sass) or "no machine code"
    ptx = "PTX" if fact.library.ptx else "no PTX"
    return [Row("Library", f"{file_name(fact.library.path)} has {machine_code}, and {ptx}")]


@dispatch.rows.register
def _mixed_library_rows(fact: MixedLibraries, case: Case) -> list[Row]:
    return [Row("Context", words.first_line(fact.remark.summary, 500))]


@dispatch.advice.register
def _mixed_library_advice(fact: MixedLibraries, case: Case) -> list[str]:
    return [f"The mixed copies may or may not be to blame. {fact.remark.advice}"]


# Nodes and the scheduler


def _name_hosts(fact: LostNodes) -> str:
    return words.some(distinct(node.host for node in fact.nodes))


@dispatch.phrase.register
def _lost_node_phrase(fact: LostNodes, case: Case) -> str:
    # A sentence that began with a host's name would give it a capital.
    hosts = "host" if len({node.host for node in fact.nodes}) == 1 else "hosts"
    with_ranks = words.prefixed(", with ", words.ranks(fact.ranks))
    return f"{hosts} {_name_hosts(fact)} went away{with_ranks}"


@dispatch.rows.register
def _lost_node_rows(fact: LostNodes, case: Case) -> list[Row]:
    silence = words.duration(min(node.silent_s for node in fact.nodes))
    text = f"{_name_hosts(fact)}: no answer for {silence}, while the run folder worked from here"
    return [Row("Node", text)]


@dispatch.phrase.register
def _dismissal_phrase(dismissal: Dismissal, case: Case) -> str:
    job = f"job {dismissal.job}"
    if dismissal.reason == "node-failure":
        return f"the scheduler ended {job} because {dismissal.detail or 'a node'} failed"
    return f"{job} {_DISMISSALS[dismissal.reason]}{words.prefixed(' of ', dismissal.detail)}"


@dispatch.advice.register
def _dismissal_advice(dismissal: Dismissal, case: Case) -> list[str]:
    return [_DISMISSAL_ADVICE[dismissal.reason].format(job=dismissal.job)]


@dispatch.advice.register
def _gridengine_advice(ending: GridEngineEnding, case: Case) -> list[str]:
    if case.evidence.exit_status == REQUEUE_STATUS:
        return [f"It exited with status {REQUEUE_STATUS}, so Grid Engine will run it again."]
    return [_GRIDENGINE_SIGNALS.get(ending.signal, "").format(job=ending.job)]
