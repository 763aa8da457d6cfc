"""Harmless ways for a process to make no progress for a number of seconds."""

import ctypes
import itertools
import os
import subprocess
import threading
import time


def sleep(seconds):
    time.sleep(seconds)


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def gil_spin(seconds):
    """One call, all of it in C, so that no other thread gets a turn."""
    end = time.monotonic() + seconds
    all(map(end.__gt__, itertools.starmap(time.monotonic, itertools.repeat(()))))


def gil_sleep(seconds):
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        ctypes.PyDLL(None).poll(None, 0, int(left * 1000) + 1)


def child(seconds):
    subprocess.run(["sleep", str(seconds)], check=True)


def pipe(seconds):
    with subprocess.Popen(["sleep", str(seconds)], stdout=subprocess.PIPE) as writer:
        writer.stdout.read()


def event(seconds):
    done = threading.Event()
    threading.Timer(seconds, done.set).start()
    done.wait()


def write(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with open(f"scratch{os.getpid()}", "wb") as file:
            file.write(bytes(2**18))
        time.sleep(0.1)
