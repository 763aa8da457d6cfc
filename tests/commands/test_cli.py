import os
import re
import shutil
import subprocess
import sys

import manual
import pytest
from harness import ROOT, TRAINMEDIC
from nodes import with_set_up
from terminals import Terminal

from trainmedic import api, commands
from trainmedic.commands.parsing import seconds

PARSER = commands.make_parser()
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@pytest.mark.parametrize(("text", "value"), [("20", 20), ("20s", 20), ("5m", 300), ("1h30m", 5400), ("0.5", 0.5)])
def test_durations(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "COMMAND"),
        (["walk"], 2, "walk"),
        (["run"], 125, "no command"),
        (["run", "--"], 125, "no command"),
        (["run", "--stal-timeout", "5", "--", "true"], 125, "--stal-timeout"),
        *[
            (["run", f"--stall-timeout={text}", "--", "true"], 125, "1h30m")
            for text in ("soon", "", "-5", "5x", "1.2.3", "nan", "m")
        ],
        (["run", "--stall-timeout", "0", "--", "true"], 125, "off"),
        (["run", "--probe-off", "hooks", "--", "true"], 125, "crashes"),
        (["run", "--dir", "plain.txt", "--", "true"], 125, "not a folder"),
        (["run", "--", "no-such-command"], 127, "not found"),
        (["run", "--", "no\x1b[31mcommand"], 127, "no\\x1b[31mcommand"),
        (["run", "--", "./plain.txt"], 126, "chmod"),
        (["explain", "nowhere"], 2, "does not exist"),
        (["demo", "nothing"], 2, "skipped-batch"),
        (["selftest", "--only", "nothing"], 2, "lone-barrier"),
        *[(["selftest", "--python", name], 2, "name an interpreter") for name in ("nowhere", "", "./plain.txt", ".")],
    ],
)
def test_bad_input_gets_one_clear_line(lab, arguments, status, words):
    lab.write("plain.txt", "text")

    result = lab.plain([TRAINMEDIC, *arguments], text=True)

    assert (result.returncode, result.stdout) == (status, "")
    assert len(result.stderr.splitlines()) == 1
    assert words in result.stderr


def test_a_job_that_cannot_start_still_gets_a_report(lab):
    run = lab.run(["no-such-command"])

    assert (run.report["cause"], run.report["job_exit_status"]) == ("unknown", None)
    lab.wait_until_empty()


def test_options_come_from_the_environment_unless_given(lab):
    env = {"TRAINMEDIC_DIR": "from-env", "TRAINMEDIC_STALL_TIMEOUT": "1s"}

    assert lab.plain([TRAINMEDIC, "run", "sleep", "600"], env).returncode == 124
    assert lab.plain([TRAINMEDIC, "run", "--dir", "given", "true"], env).returncode == 0
    assert (lab.folder / "from-env/report.json").exists()
    assert (lab.folder / "given/report.json").exists()


def test_a_bad_variable_is_named(lab):
    result = lab.plain([TRAINMEDIC, "run", "true"], {"TRAINMEDIC_REPORT_ONLY": "maybe"}, text=True)

    assert result.returncode == 125
    assert "TRAINMEDIC_REPORT_ONLY" in result.stderr


def test_the_jobs_own_options_are_left_alone(lab):
    assert lab.run(["printf", "%s,", "--dir", "--", "-h"]).stdout == b"--dir,--,-h,"


def test_a_script_without_a_shebang_runs_as_in_a_shell(lab):
    os.chmod(lab.write("job", "echo $1"), 0o755)

    assert lab.run(["./job", "hello"]).stdout == b"hello\n"


def test_the_supervisor_never_imports_torch():
    code = "import sys, trainmedic.commands, trainmedic.supervise.supervision; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_job_does_not_wait_for_slow_imports(lab):
    note_modules = "import sys; from trainmedic.supervise import keeper; start = keeper.start"
    note_modules += "; keeper.start = lambda job: print(*sys.modules, flush=True) or start(job)"

    modules = lab.run(["true"], prefix=with_set_up(note_modules)).stdout.decode().split()

    assert "trainmedic.supervise.launch" in modules
    assert {"asyncio", "msgspec", "json", "trainmedic.evidence", "trainmedic.commands.explain"}.isdisjoint(modules)


def test_a_job_on_one_node_is_spared_the_imports_for_tcp_and_uploads(lab):
    run = lab.run(["true"], env={"PYTHONPROFILEIMPORTTIME": "1", "TRAINMEDIC_SECRET": "set for the whole team"})

    assert "trainmedic.supervise.attempt" in run.stderr
    assert not [name for name in ("trainmedic.cluster.tcp", "cryptography", "fsspec") if name in run.stderr]


@pytest.mark.parametrize("parser", [PARSER, *PARSER.commands.values()], ids=lambda parser: parser.prog)
def test_help_has_examples_that_parse(parser):
    """Two spaces set an example apart from its explanation."""
    lines = COLOUR.sub("", parser.format_help()).partition("\nexamples:\n")[2].partition("\n\n")[0].splitlines()
    assert lines, f"give `{parser.prog}` an epilog with `examples:`, as commands/run.py has"

    for line in lines:
        found = (manual.arguments_of(part, PARSER.commands) for part in manual.split(line.strip().split("  ")[0]))
        parsed = [commands.parse(words).parser.prog for words in found if words]
        assert any(prog.startswith(parser.prog) for prog in parsed), f"{line!r} does not call `{parser.prog}`"


@pytest.fixture
def saved(lab):
    folder = shutil.copytree(ROOT / "tests/saved_runs/format-1/segv_helper_eof", lab.folder / "saved")
    (folder / "report.json").write_text(api.to_json(api.explain(folder)))


def screen(lab, command, **variables):
    with Terminal(lab, command, variables) as terminal:
        return terminal.read_all()


@pytest.mark.parametrize(
    "words",
    ["run -- false", "explain saved", "history saved", "top saved", "doctor saved", "doctor --diff old.json new.json"],
)
def test_no_color_takes_the_colours_off_a_terminal(lab, saved, words):
    lab.write("old.json", api.to_json(api.Examination(python_version="3.11.7")))
    lab.write("new.json", api.to_json(api.Examination(python_version="3.12.1")))

    assert COLOUR.search(screen(lab, [TRAINMEDIC, *words.split()]))
    assert "\x1b" not in screen(lab, [TRAINMEDIC, *words.split()], NO_COLOR="1")


def test_help_has_no_colour_under_no_color(lab):
    """argparse has colours of its own from Python 3.14."""
    code = (
        "from trainmedic.commands import make_parser as p\n"
        "for parser in p(), *p().commands.values(): parser.print_help()"
    )

    shown = screen(lab, [sys.executable, "-c", code], NO_COLOR="1", FORCE_COLOR="1", PYTHON_COLORS="1")

    assert shown.count("usage: trainmedic") == len(PARSER.commands) + 1
    assert "\x1b" not in shown


def test_the_progress_bar_has_no_colour(lab):
    code = "from trainmedic.commands import explain, main; explain.BAR_AFTER_S = 0; main()"
    command = [sys.executable, "-c", code, "explain", str(ROOT / "tests/logs/samples/failures/a_defunct_rank.log")]

    shown = screen(lab, command, NO_COLOR="1", TQDM_COLOUR="green", TQDM_MININTERVAL="0")

    assert "reading: 100%" in shown
    assert "\x1b" not in shown
