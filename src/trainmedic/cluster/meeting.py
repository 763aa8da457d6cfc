"""Where the supervisors of a job meet over TCP, if the user has given them a secret."""

import codecs
import re
import socket
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from trainmedic.cluster.placement import Placement

SECRET_VARIABLE = "TRAINMEDIC_SECRET"
SAFE_SECRET_BYTES = 16
# Above Linux's ephemeral ports, and far from those that people give to their launchers.
FIRST_PORT, PORT_COUNT = 61000, 4000


class Endpoint(NamedTuple):
    """A host's name or address, and maybe a port."""

    host: str
    port: int | None = None


class Meeting(NamedTuple):
    """All that a supervisor needs to reach the others."""

    host: str  # node 0's
    port: int
    job: str  # goes into the key, so that two jobs with one secret cannot hear each other
    secret: bytes
    is_node_0: bool = False

    def __repr__(self) -> str:  # without the secret
        return f"Meeting({self.host!r}, {self.port}, {self.job!r})"


def trim_secret(content: bytes) -> bytes:
    """Return a secret without what an editor or `echo` has put around it."""
    return content.removeprefix(codecs.BOM_UTF8).strip()


def parse_endpoint(text: str) -> Endpoint | None:
    """Read HOST, HOST:PORT, an IPv6 address or [ADDRESS]:PORT. Return None for anything else."""
    if re.fullmatch(r"[0-9a-fA-F.]*(?::[0-9a-fA-F.]*){2,7}", text):
        return Endpoint(text)
    label = r"[A-Za-z0-9_-]{1,63}"
    parts = re.fullmatch(
        rf"(?:\[([0-9a-fA-F:.]{{2,45}})\]|((?:{label}\.)*{label}\.?))(?::([0-9]{{1,5}}))?", text
    )
    if not parts or not 0 < int(parts[3] or 1) < 2**16:
        return None
    return Endpoint(parts[1] or parts[2], int(parts[3]) if parts[3] else None)


def find(
    environment: Mapping[str, str], placement: Placement, secret: bytes, given: Endpoint | None
) -> Meeting | None:
    """Return the meeting, or None if nothing tells where node 0 is. `given` is by the user."""
    host = given.host if given else _find_node_0(environment, placement)
    if not host:
        return None
    job = f"{placement.name} {placement.count}"
    port = (given and given.port) or FIRST_PORT + zlib.crc32(job.encode()) % PORT_COUNT
    return Meeting(host, port, f"{job} {port}", secret, is_node_0=placement.index == 0)


def _find_node_0(environment: Mapping[str, str], placement: Placement) -> str | None:
    sources = (
        placement.node_0,
        next(iter(environment.get("SKYPILOT_NODE_IPS", "").split()), ""),
        environment.get("MASTER_ADDR", ""),
    )
    endpoint = next(filter(None, map(parse_endpoint, sources)), None)
    endpoint = endpoint or parse_endpoint(_first_pod_of_indexed_job(environment))
    return endpoint.host if endpoint else None


def _first_pod_of_indexed_job(environment: Mapping[str, str]) -> str:
    """Return pod 0's name, by ours. Kubernetes puts JOB-INDEX.SUBDOMAIN... into /etc/hosts."""
    index = environment.get("JOB_COMPLETION_INDEX")
    if not index:
        return ""
    pod, dot, domain = socket.getfqdn().partition(".")
    job, _, own_index = pod.rpartition("-")
    return f"{job}-0{dot}{domain}" if own_index == index else ""
