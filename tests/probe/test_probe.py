"""The probe in other interpreters, and the outside view where it cannot get in."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
import pythons
from harness import ROOT

from trainmedic import launchers
from trainmedic.probe import frames, hooks, link

PROBE = ROOT / "src/trainmedic/probe"


def need_python(version, required=False):
    if pythons.find(version) is None:
        (pytest.fail if required and os.environ.get("CI") else pytest.skip)(f"no Python {version}; see `make pythons`")
    return pythons.find(version)


@pytest.fixture(params=pythons.VERSIONS)
def python(request):
    return need_python(request.param, required=True)


def test_an_exception(lab, python):
    command = lab.python("def main():\n    [][0]  # <- fault\nmain()", python)

    run = lab.run(command)

    run.assert_verdict("python-exception", script=command[1])
    assert run.report["not_collected"] == []
    assert lab.plain(command).stderr.decode() in run.stderr


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_helpers_crash_is_tied_to_its_rank(lab, python, method):
    source = f"""
        import ctypes, multiprocessing
        def serve(connection):
            ctypes.string_at(0)  # <- fault
        if __name__ == "__main__":
            parent_end, child_end = multiprocessing.Pipe()
            multiprocessing.get_context("{method}").Process(target=serve, args=(child_end,)).start()
            child_end.close()
            parent_end.recv()
    """
    command = lab.python(source, python)

    run = lab.run(command, env={"RANK": "3"})

    run.assert_verdict("native-crash", {3}, command[1])
    assert run.report["native"]["library"]


def test_a_burst_of_handled_errors_does_not_crowd_out_the_fatal_one(lab):
    source = """
        import time, traceback
        exec(compile("def f(n, g): return f(n - 1, g) if n else g()", "/site-packages/" + "x" * 120, "exec"))
        def decode():
            try: f(60, lambda: 1 / 0)
            except ZeroDivisionError: raise OSError("cannot decode")
        time.sleep(1.1)
        for _ in range(20):
            try: f(60, decode)
            except OSError: traceback.format_exc()
            time.sleep(0.004)
        raise RuntimeError("the last straw")
    """

    assert "RuntimeError: the last straw" in lab.run(lab.python(source)).report["summary"]


def test_a_hang(lab, python):
    source = (
        "import threading, time\nthreading.Thread(target=time.sleep, args=(600,)).start()\ntime.sleep(600)  # <- fault"
    )
    command = lab.python(source, python)

    lab.run(command, "--stall-timeout", "3").assert_verdict("rank-stuck", script=command[1])


def test_the_probe_leaves_no_mark_that_a_job_would_trip_over(lab, python):
    lab.write("json.py", "print('my own json')")
    source = """
        import faulthandler, os, pickle, signal, sys, threading
        import json
        print(sys.path, sys.excepthook is sys.__excepthook__, faulthandler.is_enabled(), threading.active_count())
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(all(pickle.loads(pickle.dumps(hooked)) is hooked for hooked in (sys.exit, os.waitpid, os._exit)))
        pid = os.fork()
        if pid == 0:
            os._exit(4)
        class Launcher:
            wait = os.waitpid
        print(Launcher().wait(pid, 0)[1], getattr(sys.modules.get("sitecustomize"), "__file__", None))
    """
    command = [python, "-W", "error", *lab.python(source)[1:]]

    run, plain = lab.run(command), lab.plain(command)

    run.assert_healthy()
    assert (run.stdout, run.job_stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("version", [None, *pythons.VERSIONS])
def test_reading_a_running_threads_stack_does_not_set_off_its_finalizers(lab, version):
    """On Python 3.11 a finalizer that runs during the walk deadlocks the process, or lets the frames go stale."""
    source = """
        import gc, sys, threading, time
        from _trainmedic_probe import frames
        main, finalized_in = threading.get_ident(), set()
        class Garbage:
            def __init__(self): self.cycle = self
            def __del__(self):
                finalized_in.add(sys._getframe(1).f_code.co_name)
                time.sleep(0)
        def descend(depth): return descend(depth - 1) if depth else (Garbage(), time.sleep(0))
        def read_stacks():
            reads = 0
            while reads < 3000 or not finalized_in:  # the main thread may get no turn in the first 3000
                reads += 1
                assert frames.thread_stack(main)[-1][2] == "<module>"
                time.sleep(0)
        gc.set_threshold(40)
        thread = threading.Thread(target=read_stacks)
        thread.start()
        while thread.is_alive():
            descend(20)
        assert gc.isenabled() and finalized_in
        assert sys.version_info[:2] != (3, 11) or not finalized_in & {"stack_from", "<lambda>"}, finalized_in
    """

    python = need_python(version, required=True) if version else sys.executable
    lab.run(lab.python(source, python)).assert_healthy()  # a deadlock ends at the lab's own limit


def test_every_part_of_the_probe_loads_and_sees_which_method_is_being_called(lab, python):
    source = """
        import sys, threading, time
        from _trainmedic_probe import groups, operations, progress, recorder, skips, threads
        lock = threading.Lock()
        lock.acquire()
        def bare(): lock.acquire()
        def timed(): lock.acquire(True, 600)
        def parked(): threading.Event().wait()
        def dozing(): threading.Event().wait(600)
        for work in (bare, timed, parked, dozing):
            threading.Thread(target=work, name=work.__name__, daemon=True).start()
        def waits_by_name():
            workers = [thread for thread in threads.describe_python_threads() if not thread["main"]]
            return {thread["name"]: (thread["calling"], thread["parked"]) for thread in workers}
        knows_tids = sys.version_info >= (3, 8)
        unknown = (None, False)
        expected = {"bare": ("acquire", knows_tids), "timed": unknown, "parked": ("acquire", True), "dozing": unknown}
        while waits_by_name() != expected:
            time.sleep(0.01)
    """

    lab.run(lab.python(source, python), "--stall-timeout", "20").assert_healthy()


@pytest.mark.parametrize("version", ["2.7", "3.6"])
def test_older_pythons_run_unharmed(lab, version):
    run = lab.run([need_python(version), "-c", "print(42)"])

    assert (run.status, run.stdout, run.job_stderr) == (0, b"42\n", b"")


def test_python_2_leaves_no_bytecode_in_our_installation(lab):
    boot = shutil.copytree(PROBE / "boot", lab.folder / "boot", ignore=shutil.ignore_patterns("__pycache__"))

    subprocess.run([need_python("2.7"), "-c", ""], env={"PYTHONPATH": str(boot)}, check=True)

    assert [path.name for path in boot.iterdir()] == ["sitecustomize.py"]


def test_the_users_own_sitecustomize_still_runs(lab):
    lab.write("sitecustomize.py", "print('mine')")

    run = lab.run(
        ["sh", "-c", 'PYTHONPATH=$PYTHONPATH:$PWD exec "$@"', "sh", *lab.python("import sitecustomize\n1 / 0")]
    )

    assert (run.stdout, run.report["cause"], run.report["not_collected"]) == (b"mine\n", "python-exception", [])


def test_a_job_that_closes_every_descriptor_keeps_its_files_clean(lab):
    source = """
        import os, sys, traceback
        os.closerange(3, 1024)
        files = [open(f"file{n}", "w") for n in range(20)]
        try: 1 / 0
        except ZeroDivisionError: traceback.format_exc()
        if os.fork() == 0:
            are_open = all(os.path.samefile(file.name, f"/dev/fd/{file.fileno()}") for file in files)
            os._exit(not are_open or any(os.path.getsize(file.name) for file in files))
        sys.exit(os.wait()[1])
    """

    lab.run(lab.python(source)).assert_healthy()


def test_a_default_socket_timeout_does_not_upset_the_link(lab):
    command = lab.python("""
        import ctypes, os, socket
        socket.setdefaulttimeout(0.01)
        if os.fork() == 0:
            ctypes.string_at(0)
        raise SystemExit(128 + os.wait()[1] % 128)
    """)

    assert lab.run(command).report["native"]["library"]


@pytest.mark.parametrize(
    "way_out", [("{}", "-I"), ("env", "PYTHONPATH=", "PYTHONPYCACHEPREFIX=", "{}")], ids=["isolated", "own-path"]
)
@pytest.mark.parametrize(
    ("body", "cause"), [("[][0]", "python-exception"), ("time.sleep(600)", "rank-stuck")], ids=["raises", "hangs"]
)
def test_a_python_out_of_the_probes_reach_is_watched_from_outside(lab, way_out, body, cause):
    script = lab.write("job.py", f"import time\ntime.sleep(1)\n{body}  # <- fault")

    run = lab.run([*(word.format(sys.executable) for word in way_out), script], "--stall-timeout", "4")

    run.assert_verdict(cause, script=script)
    assert "watched from outside only" in run.report["not_collected"][0]


def test_output_stands_in_for_steps_in_a_program_that_is_not_python(lab):
    run = lab.run(
        ["sh", "-c", "for n in $(seq 12); do echo $n; sleep 0.5; done; exec sleep 600"], "--stall-timeout", "4"
    )

    assert (run.status, run.stdout.split()[-1]) == (124, b"12")
    assert "not Python" in run.report["not_collected"][0]


@pytest.mark.parametrize(
    ("part", "check"),
    [
        ("all", "'TRAINMEDIC_LINK' not in os.environ"),
        ("exceptions", "type(sys.excepthook) is type(len)"),
        ("exits", "type(sys.exit) is type(os.waitpid) is type(len)"),
        ("crashes", "type(faulthandler.enable) is type(len) and not faulthandler.is_enabled()"),
    ],
)
def test_hooks_have_an_off_switch(lab, part, check):
    command = lab.python(f"import faulthandler, os, sys\nprint({check})")

    assert (lab.run(command).stdout, lab.run(command, "--probe-off", part).stdout) == (b"False\n", b"True\n")


def imported_names(node):
    """Return what a syntax node imports from outside the probe. A computed name comes out as its source text."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.level != 1:
        return ["." * node.level + (node.module or "")]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("__import__", "import_module")):
        return [ast.unparse(node.args[0]).strip("'")]
    return []


def test_the_probe_imports_only_the_standard_library():
    """At any depth of its source. It finds torch in sys.modules, and the rest of trainmedic may not be there."""
    nodes = [node for file in PROBE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]

    imported = {name for node in nodes for name in imported_names(node)}

    assert imported - sys.stdlib_module_names == {"sitecustomize"}  # the one that the probe's shadows


def test_the_probes_start_loads_no_module_that_a_file_of_the_jobs_could_be_named_after(lab, python):
    without_yama = ["env", "-u", "TRAINMEDIC_YAMA"]  # for which it has to import ctypes
    command = [*without_yama, *lab.python("import sys\nprint(*sys.modules)", python)]

    added = set(lab.run(command).stdout.decode().split()) - set(lab.plain(command, text=True).stdout.split())

    assert "_trainmedic_probe" in added
    built_in = {"atexit", "faulthandler", "gc", "time"}
    assert {name for name in added if not name.startswith("_")} <= built_in


def test_the_probe_passes_on_each_variable_that_numbers_a_rank():
    assert all(name.endswith(link._PLACEMENT_SUFFIXES) for name in launchers.RANK_VARIABLES)


def test_a_hook_hides_its_own_bug_but_not_the_jobs_signal_handler():
    def handler(number, frame):
        raise TimeoutError

    hooks.guarded(lambda: 1 / 0)()
    with pytest.raises(TimeoutError):
        hooks.guarded(lambda: handler(14, sys._getframe()))()


def test_an_exception_with_a_broken_or_huge_message_is_still_described():
    class BrokenError(Exception):
        def __str__(self):
            raise ValueError

    assert frames.describe_error(BrokenError())["message"] == ""
    assert len(frames.describe_error(ValueError("x" * 10**6))["message"]) < 3000


def test_output_stands_in_for_steps_when_torch_is_only_imported_beside_jax(lab):
    lab.write("jax.py", "")
    command = lab.python("import jax, time, torch\ntime.sleep(600)  # <- fault")

    lab.run(command, "--stall-timeout", "8").assert_verdict("rank-stuck", script=command[1])
