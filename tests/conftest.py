import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Lab  # noqa: E402

from trainmedic.collect import memory  # noqa: E402

collect_ignore = ["drills", "jobs"]


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def small_cgroup(lab):
    """Of 200 MiB."""
    parent = memory.cgroup_of(os.getpid())
    folder = Path(parent or "/nowhere", f"trainmedic-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("cannot make a memory cgroup here")
    try:
        limits = [folder / name for name in ("memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes")]
        if not any(limit.exists() for limit in limits):
            pytest.skip("the memory controller is not delegated here")
        for limit in filter(Path.exists, limits):
            limit.write_text(str(200 * 2**20))
        yield folder
    finally:
        lab.close()
        folder.rmdir()
