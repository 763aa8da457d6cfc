"""One adapter for each of PyTorch's Flight Recorders, from its entries to operations of one form.

An *entry* is a dict as the recorder dumps it. An *operation* is a dict with the fields of
evidence.Operation, but for these differences, which `operations.describe` removes:

    stack, created_ns   stand in the place of `site`
    title               is the entry's own name for it
    peer                is still a rank within the group
"""

from __future__ import annotations

from typing import Any, Dict

Entry = Dict[str, Any]
Operation = Dict[str, Any]

NCCL_BACKENDS = ("nccl", "nccl2", "nccl-lazy")  # a group's configuration says "nccl" for all
UNKNOWN_KIND = "unknown"
BARRIER_BYTES = 4  # to NCCL a barrier is an all_reduce of one float
NS_PER_MS = 10**6

# All ranks must agree on the size of these.
_SIZED_KINDS = (
    "all_reduce",
    "allreduce_coalesced",
    "broadcast",
    "reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
)
_UNSIZED_KINDS = (
    "barrier",
    "all_to_all",
    "gather",
    "scatter",
    "coalesced",
    "sparse_all_reduce",
    "send",
    "recv",
)
# By the name of an entry, the kind of its operation.
_KINDS = {
    **{kind: kind for kind in (*_SIZED_KINDS, *_UNSIZED_KINDS)},
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "all_reduce_barrier": "barrier",
    "all_to_all_single": "all_to_all",
    "allgather_coalesced": "all_gather_coalesced",
    "gather_single": "gather",
    # An uneven all_gather or reduce_scatter is a batch, with these members and closing entries.
    "_broadcast_oop": "coalesced",
    "_reduce_oop": "coalesced",
    "ALLGATHER_coalesced": "all_gather",
    "REDUCE_SCATTER_coalesced": "reduce_scatter",
}
_CLOSING_NAMES = ("coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")
_OUTCOME_FIELDS = ("state", "retired", "time_discovered_completed_ns")
_ELEMENT_BYTES = {
    "Bool": 1,
    "Byte": 1,
    "Char": 1,
    "Float8_e4m3fn": 1,
    "Float8_e5m2": 1,
    "Short": 2,
    "Half": 2,
    "BFloat16": 2,
    "Int": 4,
    "Float": 4,
    "Long": 8,
    "Double": 8,
    "ComplexFloat": 8,
    "ComplexDouble": 16,
}


class Adapter:
    """What the recorders have in common. Each subclass corrects the quirks of one."""

    backend = ""
    dump_function = "_dump_fr_trace"  # in torch._C._distributed_c10d
    # Whether torch's FlightRecorderHook feeds the recorder. The hook numbers a group's collectives
    # by itself, in one series over all the group's backends.
    is_hook = False

    def __init__(self, name: str) -> None:
        self.name = name  # the backend's own

    def read(self, entries: list[Entry], now_ns: int) -> list[Operation]:
        """Return the operations that these entries stand for, in the same order."""
        return [self._to_operation(entry, now_ns) for entry in entries]

    def _to_operation(self, entry: Entry, now_ns: int) -> Operation:
        kind = _KINDS.get(_name(entry), UNKNOWN_KIND)
        size = self._agreed_size(kind, entry)
        return {
            "group": group_name(entry),
            "backend": self.backend,
            "kind": kind,
            "title": entry["profiling_name"],
            "number": int(entry["collective_seq_id"]),
            "peer": _peer(entry) if kind in ("send", "recv") else None,
            "done": self._is_done(entry, now_ns),
            "size": size,
            "dtype": entry["input_dtypes"][0] if size and kind != "barrier" else "",
            "timed_out": self._has_timed_out(entry, now_ns),
            "thread": int(entry.get("thread_id") or 0),
            "timeout_s": entry["timeout_ms"] / 1000 if "timeout_ms" in entry else None,
            "stack": [
                (frame["filename"], frame["line"], frame["name"])
                for frame in entry.get("frames", ())
            ],
            "created_ns": entry["time_created_ns"],
        }

    def _is_done(self, entry: Entry, now_ns: int) -> bool:
        return bool(entry["retired"])

    def _has_timed_out(self, entry: Entry, now_ns: int) -> bool:
        """Judge by how long it ran: an abort ends NCCL's kernels, which then read as completed."""
        if self.backend != "nccl" or "timeout_ms" not in entry:
            return False
        if not entry["retired"] and entry["state"] == "completed":
            return False  # only this dump has found its end, which may be long past
        ended_ns = entry.get("time_discovered_completed_ns") or now_ns
        return bool(ended_ns - entry["time_created_ns"] >= entry["timeout_ms"] * NS_PER_MS)

    def _agreed_size(self, kind: str, entry: Entry) -> int | None:
        """Return the size in bytes, if it is one that all ranks must agree on."""
        if kind == "barrier" and self.backend == "nccl":
            return BARRIER_BYTES
        # These two take a list of tensors, which may differ in size.
        shapes = {"all_gather": entry["output_sizes"], "reduce_scatter": entry["input_sizes"]}
        is_uneven = len({_count_elements(shape) for shape in shapes.get(kind, ())}) > 1
        if kind not in _SIZED_KINDS or is_uneven:
            return None
        return _input_bytes(entry)


class Gloo(Adapter):
    """ProcessGroupGloo's own recorder, from torch 2.8 to 2.14.

    It never updates `state`, and holds no messages.
    """

    backend = "gloo"


class HookedGloo(Adapter):
    """Gloo under the hook, in torch 2.16."""

    backend = "gloo"
    is_hook = True

    def read(self, entries: list[Entry], now_ns: int) -> list[Operation]:
        # Its messages lack their tags, and do not show a source that was left open. `calls` keeps a
        # better record of them.
        return super().read([entry for entry in entries if not entry["is_p2p"]], now_ns)

    def _is_done(self, entry: Entry, now_ns: int) -> bool:
        # An operation that fails is never retired, but none outlives its timeout.
        age_ns = now_ns - entry["time_created_ns"]
        return bool(entry["retired"] or age_ns > entry["timeout_ms"] * NS_PER_MS)


class Nccl(Adapter):
    """ProcessGroupNCCL's own recorder, from torch 2.4 to 2.14."""

    backend = "nccl"
    dump_function = "_dump_nccl_trace"
    _retires_entries = False  # it does not under TORCH_NCCL_BLOCKING_WAIT

    def read(self, entries: list[Entry], now_ns: int) -> list[Operation]:
        self._retires_entries = any(entry["retired"] for entry in entries)
        operations = super().read(_flatten_batches(entries), now_ns)
        _finish_overtaken(operations)
        if not self._retires_entries:
            # Each entry then keeps its CUDA event, which a later operation uses again. So an old
            # entry can read as unfinished once more.
            for operation in operations:
                operation["doubtful"] = not operation["done"]
        return operations

    def _is_done(self, entry: Entry, now_ns: int) -> bool:
        # Neither field is enough. What timed out is retired too, and an entry that is dumped before
        # its launch reads as completed from then on.
        return entry["state"] == "completed" and bool(entry["retired"] or not self._retires_entries)


class Nccl2(Adapter):
    """The nccl2 and nccl-lazy backends under the hook, from torch 2.15.

    Entries are retired up to a second late.
    """

    backend = "nccl"
    is_hook = True

    def read(self, entries: list[Entry], now_ns: int) -> list[Operation]:
        operations = super().read(entries, now_ns)
        _finish_overtaken(operations)
        return operations


def choose(name: str, is_hooked: bool) -> Adapter | None:
    """Return the adapter for the backend of this name, given whether torch's hook records it."""
    if name == "gloo":
        return HookedGloo(name) if is_hooked else Gloo(name)
    if name == "nccl":
        return Nccl(name)
    if name in ("nccl2", "nccl-lazy"):
        return Nccl2(name)
    return None


# NCCL's batches and order


def _flatten_batches(entries: list[Entry]) -> list[Entry]:
    """Replace each batch by its messages, or by its closing entry if it has no messages.

    A batch has an entry for each member, and one that closes it. Only that one ever finishes
    (PyTorch #137969), so the messages take their outcome from it.
    """
    newest_first = []
    for closing, *members in _group_into_batches(entries):
        outcome = {field: closing.get(field) for field in _OUTCOME_FIELDS}
        messages = [{**member, **outcome} for member in members if member["is_p2p"]]
        newest_first += messages or [closing]
    return newest_first[::-1]


def _group_into_batches(entries: list[Entry]) -> list[list[Entry]]:
    """Return the batches and their entries, newest first. A lone entry makes its own batch."""
    batches = []
    open_batches: dict[tuple[Any, Any], list[Entry]] = {}  # by thread and group
    for entry in reversed(entries):
        issuer = entry.get("thread_id"), entry["pg_id"]
        batch = open_batches.get(issuer)
        if batch and _belongs_to_batch(entry, batch):
            batch.append(entry)
        else:
            open_batches[issuer] = [entry]
            batches.append(open_batches[issuer])
    return batches


def _belongs_to_batch(entry: Entry, batch: list[Entry]) -> bool:
    """Return whether `entry` is one more member. `batch` has those that came after it."""
    closing = batch[0]
    if _name(closing) not in _CLOSING_NAMES:
        return False
    if _name(entry) in _CLOSING_NAMES:
        return False
    if entry["retired"] or entry["state"] == "completed":
        # A member never finishes, but for the one that torch 2.11 joins a batch's reductions into.
        return _name(entry).endswith("_coalesced") and _has_same_ids(entry, closing)
    if len(batch) > 1 and entry["is_p2p"] != batch[-1]["is_p2p"]:
        return False  # the members are all messages, or all collectives
    if entry["collective_seq_id"] != closing["collective_seq_id"]:
        return False
    return not entry["is_p2p"] or bool(entry["p2p_seq_id"] == closing["p2p_seq_id"])


def _has_same_ids(entry: Entry, other: Entry) -> bool:
    return all(entry[field] == other[field] for field in ("collective_seq_id", "op_id"))


def _finish_overtaken(operations: list[Operation]) -> None:
    """Mark as done each collective that a finished one follows in its group, whatever it reads.

    A communicator runs its collectives in order. Only one with a size counts as finished here, as a
    batch's closing entry can read so too early.
    """
    overtaken_groups = set()
    for operation in reversed(operations):
        if operation["peer"] is not None:
            continue
        if not operation["done"] and operation["group"] in overtaken_groups:
            operation.update(done=True, timed_out=False)
        if operation["done"] and operation["size"] is not None:
            overtaken_groups.add(operation["group"])


# An entry's fields


def group_name(entry: Entry) -> str:
    """Return the name of an entry's group."""
    return str(entry["process_group"][0])


def _name(entry: Entry) -> str:
    """Return "recv" for the title "nccl:recv 1<-0"."""
    return str(entry["profiling_name"]).partition(":")[2].partition(" ")[0]


def _peer(entry: Entry) -> int:
    """Return 0 for the titles "nccl:recv 1<-0" and "nccl:send 1->0"."""
    route = entry["profiling_name"].partition(" ")[2]
    return int(route.replace("<-", "->").split("->")[1])


def _count_elements(shape: list[int]) -> int:
    count = 1
    for length in shape:
        count *= length
    return count


def _input_bytes(entry: Entry) -> int | None:
    dtypes = entry.get("input_dtypes", ())
    if not dtypes or any(dtype not in _ELEMENT_BYTES for dtype in dtypes):
        return None
    return sum(
        _ELEMENT_BYTES[dtype] * _count_elements(shape)
        for shape, dtype in zip(entry["input_sizes"], dtypes)
    )
