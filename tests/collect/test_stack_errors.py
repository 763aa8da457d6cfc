"""A reader's own errors never reach a verdict."""

import asyncio
import select
import socket
import subprocess
import sys

import pytest

from trainmedic.collect import stacks


@pytest.mark.parametrize(
    ("printed", "said"),
    [
        ("Error: Failed to get process executable name. Check that the process is running.", "it ended"),
        ("Error: Unsupported version of Python: 3.99.0", "does not know its version"),
        ("Error: Failed to copy PyInterpreterState\n\nCaused by:\n 0: Bad address (os error 14)", "could not make"),
        ("thread 'main' panicked at src/python_spy.rs:81", "could not make sense"),
    ],
)
def test_a_readers_error_is_put_into_our_words(printed, said):
    assert said in stacks.describe_failure(printed)


@pytest.mark.slow
def test_a_process_without_python_is_said_to_have_none():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process, pytest.raises(stacks.StackError) as caught:
        asyncio.run(stacks.python_stacks(process.pid))

    assert str(caught.value).startswith("no running Python was found in it")


@pytest.mark.slow
def test_native_stacks_wait_for_no_server_of_debugging_symbols(monkeypatch, tmp_path):
    # It lets anyone trace it, and waits below libffi, for which few machines have symbols.
    script = "import ctypes; c = ctypes.CDLL(None); c.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)"
    waits = [sys.executable, "-c", f"{script}; print(flush=True); c.getchar()"]
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(waits, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        process.stdout.readline()
        monkeypatch.setenv("DEBUGINFOD_URLS", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path))

        assert asyncio.run(stacks.native_stacks(process.pid))[process.pid]
        assert select.select([server], [], [], 0)[0] == []
