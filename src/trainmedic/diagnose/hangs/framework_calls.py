"""The calls of JAX and TensorFlow that wait for other ranks outside any compiled program."""

from functools import lru_cache

from trainmedic.evidence import Stack

# By the end of a file's path and a function in it: the name by which users know the call.
_CALLS = {
    ("/jaxlib/xla_client.py", "make_cpu_client"): "jax.devices",
    ("/jaxlib/xla_client.py", "make_c_api_client"): "jax.devices",
    ("/orbax/checkpoint/_src/multihost/multihost.py", "_fn"): "a barrier of Orbax",
    ("/gen_collective_ops.py", "collective_reduce_v2"): "all_reduce",
    ("/gen_collective_ops.py", "collective_gather_v2"): "all_gather",
    ("/gen_collective_ops.py", "collective_bcast_send"): "broadcast",
    ("/gen_collective_ops.py", "collective_bcast_recv"): "broadcast",
}


@lru_cache(maxsize=1024)  # most ranks have the same stacks
def name_of(stack: Stack) -> str | None:
    """Return the name of the call that a thread is in, if it is one of these."""
    innermost = stack[:3]  # two more of TensorFlow's may lie below an operation's own frame
    for (file, function), name in _CALLS.items():
        if any(frame.function == function and frame.file.endswith(file) for frame in innermost):
            return name
    return None
