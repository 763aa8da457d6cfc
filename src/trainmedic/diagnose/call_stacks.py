"""What a stack says: whose code each frame is, and what the thread is in the middle of.

A stack has its innermost frame first.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import dropwhile, takewhile

from trainmedic.evidence import Frame, NativeThread, Stack, Thread

_PYTHON = re.compile(
    r"/lib(64)?/python\d\.\d+t?/(?!site-packages|dist-packages)|^<(?!string>|stdin>)"
)
# Other projects have folders called torch too, so a source checkout is known by torch's packages.
_TORCH = re.compile(
    r"-packages/torch/|/torchinductor_|/bin/torchrun$|/trainmedic/(guard|probe)/"
    r"|/torch/(_tensor\.py|_ops\.py"
    r"|(nn/(modules|parallel)|autograd|distributed|cuda|utils/data|_dynamo)/)"
)
_PACKAGE = re.compile(r"/(site|dist)-packages/(?!trainmedic/demos/)|\.(egg|whl)/")
# Toolkits are often run from a checkout. Only their machinery is listed, as users add their models
# to the other folders.
_TOOLKIT = re.compile(
    r"/returnn/(__main__\.py|config\.py|(torch|tf|frontend|tensor|datasets|engine|util)/)|/rnn\.py$"
    r"|/espnet2/(train|tasks|main_funcs|iterators|samplers|fileio|torch_utils|utils|bin)/"
    r"|/(lightning/(pytorch|fabric)|pytorch_lightning|src/accelerate"
    r"|nemo/(core|lightning|utils)|deepspeed/runtime)/"
    r"|/(fairseq_cli/|fairseq/(trainer\.py|distributed/)|icefall/(checkpoint|dist|utils)\.py"
    r"|transformers/trainer\.py)"
    r"|/(\.?venv|envs/[^/]+|\.local|usr|usr/local)/bin/[\w-]+$"  # the command that pip made for it
)
_DISTRIBUTED = re.compile(
    r"/torch/(nn/parallel/distributed\.py|distributed/(distributed_c10d\.py|rendezvous\.py"
    r"|utils\.py|_functional_collectives\.py|fsdp/|algorithms/|pipelining/))"
)
_PARALLEL_MODEL = re.compile(
    r"/torch/(nn/parallel/distributed\.py|distributed/fsdp/)|/deepspeed/runtime/engine\.py"
)
_WAITS_ON_GPU = re.compile(
    r"/torch/(cuda/(streams|graphs|nccl)\.py|accelerator/graphs\.py|distributed/_symmetric_memory/)"
    r"|/(deep_ep|nvshmem|pplx_kernels|nccl)/|/(pynccl\w*|custom_all_reduce)\.py$"
)
# By the end of a file's path and a function in it: the name by which users know the call.
_JOINING_CALLS = {
    ("/distributed_c10d.py", "init_process_group"): "init_process_group",
    ("/jax/_src/distributed.py", "initialize"): "jax.distributed.initialize",
    ("/collective_all_reduce_strategy.py", "_initialize_multi_worker"): (
        "MultiWorkerMirroredStrategy"
    ),
}
_CALLBACK_FILES = ("/jax/_src/callback.py", "/jax/_src/debugging.py", "/python/ops/script_ops.py")
_SERIALISER = re.compile(r"/torch/(serialization\.py$|distributed/checkpoint/)|/safetensors/")
_TERMINAL_DEBUGGER = re.compile(
    r"/(bdb|pdb)\.py$|/(ipdb|pudb|pdbpp)/|/python\d\.\d+/code\.py$|/IPython/terminal/"
)
# Libraries whose service threads never call a collective, and never run the job's code.
_SERVICE = re.compile(
    r"/(tqdm|wandb|tensorboard|tensorboardX|sentry_sdk|mlflow)/|/rich/live\.py$"
    r"|/torch/(utils/data/_utils/pin_memory|_inductor/)"
    r"|/multiprocessing/(resource_sharer|queues)\.py$"
    r"|/trainmedic/guard/rescue/(triggers|copying)\.py$"
)
# These libraries start threads for their own work only, and run neither Python nor
# torch.distributed in them.
_SELF_CONTAINED_LIBRARIES = re.compile(
    r"lib(torch_(cpu|cuda|hip|xpu)|[nr]ccl|cuda|cupti|nvidia-|nvshmem|amdhip|hsa-runtime"
    r"|[gi]?omp|\w*openblas|mkl_|ibverbs|fabric|uc[pst]\.|mpi\.|pmix|open-pal|jemalloc|arrow)"
)
_SELF_CONTAINED_NAMES = (
    "gloo_tcp_loop",
    "pt_gloo_runloop",
    "pt_tcpstore",
    "pt_nccl_",
    "cuda",
    "jemalloc_bg_thd",
)
# Torch's own threads that do run the job's code: the backward pass, TorchScript's tasks, and
# TensorPipe's, which take in remote calls.
_RUNNING_THE_JOB = ("pt_autograd_", "pt_thread_pool", "TP_")
_TENSOR_READS = ("item", "cpu", "tolist", "__bool__", "__float__", "__int__")

_remembered = lru_cache(maxsize=1024)  # most ranks have the same stacks

# Of the evidence that is being judged. A frame has only a path, which does not tell a library
# outside site-packages from the user's code.
_installed_files: frozenset[str] = frozenset()


def file_name(path: str) -> str:
    """Return the last part of a path on the job's host."""
    return path.rpartition("/")[2]


def _has(frames: Iterable[Frame], file: str | tuple[str, ...], *functions: str) -> bool:
    """Return whether any frame is in one of these functions of a file with such an ending."""
    return any(frame.file.endswith(file) and frame.function in functions for frame in frames)


def _has_file(frames: Iterable[Frame], file: str) -> bool:
    return any(frame.file.endswith(file) for frame in frames)


# Whose code it is


@_remembered
def is_stdlib(frame: Frame) -> bool:
    """Return whether a frame is in the standard library."""
    return bool(_PYTHON.search(frame.file))


def is_torch(frame: Frame) -> bool:
    """Return whether a frame is torch's, or of trainmedic's own code in the job."""
    return bool(_TORCH.search(frame.file))


def set_installed_files(files: Iterable[str]) -> None:
    """Take these files, and no earlier ones, for a library's wherever they are."""
    global _installed_files
    _installed_files = frozenset(files)


def is_user_code(frame: Frame) -> bool:
    """Return whether a frame is in no library or toolkit."""
    if frame.file in _installed_files:
        return False
    return not any(pattern.search(frame.file) for pattern in (_PYTHON, _TORCH, _PACKAGE, _TOOLKIT))


def since_fork(stack: Stack) -> Stack:
    """Return a stack without the frames that a forked child has kept from its parent."""
    for index, frame in enumerate(stack):
        if frame.function in ("_bootstrap", "spawn_main") and "/multiprocessing/" in frame.file:
            return stack[:index]
    return stack


def own_frames(stack: Stack) -> list[Frame]:
    """Return the user's frames.

    If there are none, the job's code is an installed package: then return all that are neither
    Python's nor torch's.
    """
    stack = since_fork(stack)
    return list(filter(is_user_code, stack)) or [
        frame for frame in stack if not is_stdlib(frame) and not is_torch(frame)
    ]


def own_frame(stack: Stack) -> Frame | None:
    """Return the innermost of `own_frames`."""
    return next(iter(own_frames(stack)), None)


@_remembered
def callers(stack: Stack) -> Stack:
    """Return a stack without torch's innermost frames.

    Those move on between issuing an operation and waiting for it.
    """
    return tuple(dropwhile(is_torch, stack))


# What kind of process or thread it is


def process_target(stack: Stack) -> tuple[str, str] | None:
    """Return the file and function that a multiprocessing child was given to run."""
    own = since_fork(stack)
    frames = [frame for frame in own if not frame.file.endswith("/multiprocessing/process.py")]
    return (frames[-1].file, frames[-1].function) if frames and own != stack else None


def is_spawned_by_torch(stack: Stack) -> bool:
    return _has(since_fork(stack), "/torch/multiprocessing/spawn.py", "_wrap")


def is_data_worker(stack: Stack) -> bool:
    return _has(since_fork(stack), "/worker.py", "_worker_loop")


def is_service(thread: Thread) -> bool:
    """Return whether a thread only serves others, and never goes on with the job by itself."""
    stack = thread.stack
    if _has(stack[:1], "/concurrent/futures/thread.py", "_worker"):  # idle in a pool
        return True
    # Its event loop runs the requests of file systems, for callers that wait with a timeout.
    if thread.name == "fsspecIO" and _has(stack[:2], "/asyncio/base_events.py", "_run_once"):
        return True
    if thread.main or any(map(is_user_code, stack)):
        return False
    files = [frame.file for frame in stack if not frame.file.endswith("/threading.py")]
    return bool(files and _SERVICE.search(files[-1]))


# Which threads could still issue an operation, and so break a cycle of waits


def native_may_act(thread: NativeThread) -> bool:
    """Return whether a thread without Python frames could issue an operation."""
    if thread.name.startswith(_RUNNING_THE_JOB) and thread.library.startswith("libtorch_cpu"):
        return True
    # The library is the better guide, as a thread inherits the name of the one that starts it.
    if thread.library:
        is_self_contained = _SELF_CONTAINED_LIBRARIES.match(thread.library)
        return not is_self_contained and thread.name != "jemalloc_bg_thd"
    return not thread.name.startswith(_SELF_CONTAINED_NAMES)


def may_act(thread: Thread) -> bool:
    """Return whether a Python thread that waits for no other rank could issue an operation."""
    only_joins_at_exit = _has(thread.stack[:1], "/threading.py", "_shutdown")
    if is_service(thread) or only_joins_at_exit:
        return False
    # A parked thread that has called into a service may be woken by that service's thread.
    return not thread.parked or is_calling_service(thread.stack)


# Waits for other ranks or for a GPU


@_remembered
def distributed_call(stack: Stack) -> str | None:
    """Return the torch.distributed function that a thread is in, if no other code runs under it."""
    inside = [frame for frame in takewhile(is_torch, stack) if _DISTRIBUTED.search(frame.file)]
    if not inside or not (_DISTRIBUTED.search(stack[0].file) or is_waiting_for_tensor(stack)):
        return None
    for frame in reversed(inside):
        if frame.file.endswith("distributed_c10d.py") and not frame.function.startswith("_"):
            return frame.function  # the outermost public one
    return inside[0].function


def is_waiting_for_tensor(stack: Stack) -> bool:
    """Return whether a thread waits for the result of a functional collective."""
    return _has(stack[:3], "/_functional_collectives.py", "wait_tensor", "trigger_wait")


@_remembered
def joining_call(stack: Stack) -> str | None:
    """Return the call in which a thread waits for all ranks to start, if it is in one."""
    return next((name for place, name in _JOINING_CALLS.items() if _has(stack, *place)), None)


def is_joining(stack: Stack) -> bool:
    return joining_call(stack) is not None


def is_in_torch_distributed(stack: Stack) -> bool:
    """Return whether a thread is in a call of torch.distributed, or below the rendezvous."""
    return bool(distributed_call(stack)) or is_joining(stack)


def is_leaving_group(stack: Stack) -> bool:
    is_in_torch = _has(stack, "/distributed_c10d.py", "destroy_process_group")
    return is_in_torch or is_at_shutdown_barrier(stack)


def is_at_shutdown_barrier(stack: Stack) -> bool:
    """Return whether a process of JAX has finished, and waits until all the others have."""
    return _has(stack[:1], "/jax/_src/distributed.py", "shutdown")


def is_in_backward(stack: Stack) -> bool:
    """Return whether a thread is in the native part of a backward pass."""
    return is_under_backward(stack[:1])


@_remembered
def is_under_backward(stack: Stack) -> bool:
    """Return whether a thread is in a backward pass, or in a hook or function that it called."""
    is_in_engine = _has(stack, "/autograd/graph.py", "_engine_run_backward")
    return is_in_engine or _has(stack, "/autograd/__init__.py", "backward")


def is_in_parallel_model(stack: Stack) -> bool:
    """Return whether a thread is in a backward pass, or in DDP's, FSDP's or DeepSpeed's code."""
    return is_under_backward(stack) or any(_PARALLEL_MODEL.search(frame.file) for frame in stack)


@_remembered
def is_synchronizing_device(stack: Stack) -> bool:
    files = ("/torch/cuda/__init__.py", "/torch/accelerator/__init__.py")
    return _has(stack[:1], files, "synchronize")


def is_reading_tensor(thread: Thread) -> bool:
    """Return whether a thread fetches a tensor's value. On a GPU that waits for its stream."""
    is_printing = _has_file(thread.stack[:1], "/torch/_tensor_str.py")
    return is_printing or thread.calling in _TENSOR_READS


def is_in_gpu_library(stack: Stack) -> bool:
    """Return whether a thread waits on a stream, or runs kernels that wait for peers unrecorded."""
    return bool(stack and _WAITS_ON_GPU.search(stack[0].file))


# Waits for other threads and processes


def is_waiting_for_batch(stack: Stack) -> bool:
    files = ("/utils/data/dataloader.py", "/stateful_dataloader.py")
    return _has(stack, files, "_try_get_data")


def is_idle_worker(stack: Stack) -> bool:
    """Return whether a data worker waits for its next task."""
    is_fetching = _has(stack, "/_utils/fetch.py", "fetch")
    return _has(stack, "/multiprocessing/queues.py", "get") and not is_fetching


def is_in_multiprocessing(stack: Stack) -> bool:
    """Return whether the library call that the user's code is in deals with another process."""
    in_stdlib = takewhile(is_stdlib, since_fork(stack))
    return any("/multiprocessing/" in frame.file for frame in in_stdlib)


def may_wait_for_child(stack: Stack, wchan: str = "") -> bool:
    runs_program = _has_file(stack[:3], "/subprocess.py")
    return runs_program or is_in_multiprocessing(stack) or "do_wait" in wchan


def is_in_callback(stack: Stack) -> bool:
    """Return whether a thread runs Python for a compiled program of JAX or TensorFlow."""
    return any(frame.file.endswith(_CALLBACK_FILES) for frame in stack)


def is_in_threading(stack: Stack) -> bool:
    return _has_file(stack[:1], "/threading.py")


def is_waiting_for_thread(stack: Stack) -> bool:
    """Return whether a thread waits on a condition or an event, perhaps with a timeout."""
    return _has(stack[:1], "/threading.py", "wait")


def is_calling_service(stack: Stack) -> bool:
    """Return whether a thread is inside a library whose service threads may do its work."""
    innermost = next(dropwhile(is_stdlib, stack), None)
    return bool(innermost and _SERVICE.search(innermost.file))


def is_polling_for_others(stack: Stack) -> bool:
    """Return whether a library's loop wakes at times, but goes on only when a process delivers."""
    if is_joining(stack):
        return True
    is_manager = _has(stack, "/multiprocessing/managers.py", "serve_forever", "accepter")
    is_idle = is_data_worker(stack) and is_idle_worker(stack)
    return (is_waiting_for_batch(stack) or is_idle or is_manager) and is_stdlib(stack[0])


# Other states


def sleeps_in(wchan: str, functions: Iterable[str]) -> bool:
    """Return whether a wchan is one of these kernel functions, whose full names vary by kernel."""
    return any(name in wchan for name in functions)


@_remembered
def is_exiting(stack: Stack) -> bool:
    """Return whether the script has ended, and Python waits for threads, children or peers."""
    return (
        _has(stack, "/threading.py", "_shutdown")
        or _has(stack, "/multiprocessing/util.py", "_exit_function")
        or is_at_shutdown_barrier(stack)
        or _has(stack[-1:], "/multi_proc_non_daemonic_spawn.py", "__call__")  # RETURNN's own
    )


def is_saving(thread: Thread) -> bool:
    """Return whether a thread is running inside a library that writes checkpoints."""
    if thread.state != "R" or distributed_call(thread.stack):
        return False
    return any(
        frame.function.lstrip("_").startswith(("save", "write")) and _SERIALISER.search(frame.file)
        for frame in thread.stack[:4]
    )


def is_in_debugger(stack: Stack) -> bool:
    """Return whether a debugger holds a thread."""
    return any(map(_waits_for_user, stack))


def _waits_for_user(frame: Frame) -> bool:
    # The file is not enough: `python -m pdb` keeps bdb's `run` under a stack that runs freely.
    if frame.function in ("interaction", "trace_dispatch", "interact", "mainloop"):
        return bool(_TERMINAL_DEBUGGER.search(frame.file))
    is_suspended = frame.function in ("do_wait_suspend", "wait_for_client")
    return is_suspended and bool(re.search("pydevd|debugpy", frame.file))
