"""Settings in files: which value wins, what a mistake says, and what others' files may not set."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import IS_ROOT, TRAINMEDIC

from trainmedic import commands
from trainmedic.commands import run, setting_files
from trainmedic.commands.setting_sources import KEYS

TABLE = "[tool.trainmedic]\n"


@pytest.fixture
def place(tmp_path, monkeypatch, capfd):
    """A project, a home and a site. `options` starts `run` there, and returns what it would watch with."""
    files = {
        "project": tmp_path / "project/pyproject.toml",
        "user": tmp_path / "config/trainmedic/settings.toml",
        "site": tmp_path / "etc/settings.toml",
    }
    for file in files.values():
        file.parent.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    monkeypatch.setattr(os, "environ", {"XDG_CONFIG_HOME": str(tmp_path / "config")})
    monkeypatch.setattr(setting_files, "SITE_FILE", files["site"])
    monkeypatch.chdir(tmp_path / "project")
    watched = []
    monkeypatch.setattr(run, "watch", lambda options: watched.append(options) or 0)

    def write(**texts):
        for name, text in texts.items():
            files[name].write_bytes(text.encode() if isinstance(text, str) else text)
            files[name].chmod(0o644)

    def options(*flags):
        assert commands.main(["run", *flags, "--", "true"]) == 0
        return watched[-1]

    def refusal():
        assert commands.main(["run", "--", "true"]) == 125
        (line,) = capfd.readouterr().err.splitlines()
        return line

    return SimpleNamespace(**files, write=write, options=options, refusal=refusal)


def test_a_flag_wins_over_a_variable_and_that_over_the_project_the_user_and_the_site(place):
    seen = []
    for source in ({"site": "restarts = 1"}, {"user": "restarts = 2"}, {"project": TABLE + "restarts = 3"}):
        place.write(**source)
        seen.append(place.options().restarts)
    os.environ["TRAINMEDIC_RESTARTS"] = "4"

    assert [*seen, place.options().restarts, place.options("--restarts=0").restarts] == [1, 2, 3, 4, 0]


def test_each_kind_of_value(place):
    place.write(
        site='on-verdict = "page"\nlaunch-blocking = true\ngrace = 1.5',
        user=TABLE + 'notify = ["a://1", "b://2"]\ntermination-log = "log"\nreport-only = true',
        project=TABLE + 'stall-timeout = "1m30s"\nprobe-off = ["skips", "exits"]\non-verdict = ""\n'
        "launch-blocking = false",
    )

    options = place.options()

    assert (options.stall_timeout_s, options.grace_s, options.probe_off) == (90, 1.5, ("skips", "exits"))
    assert (options.on_verdict, options.launch_blocking, options.report_only) == (None, False, True)
    assert (options.notify, options.termination_log) == (("a://1 b://2",), place.user.with_name("log"))


def test_one_run_can_do_without_the_sites_upload(place):
    place.write(site='upload = "s3://bucket/runs"')

    assert place.options().upload == "s3://bucket/runs"
    assert not place.options("--upload", "off").upload


@pytest.mark.parametrize("name", ["DIR", "METRICS_FILE"])
def test_a_path_in_the_home_of_an_unknown_user_is_refused(place, name):
    os.environ[f"TRAINMEDIC_{name}"] = "~no-such-user/runs"

    assert "no home is known for '~no-such-user'" in place.refusal()


def test_the_nearest_table_counts_up_to_the_top_of_the_repository(place, monkeypatch):
    place.write(project=TABLE + "restarts = 3")
    package = place.project.parent / "package"
    package.mkdir()
    (package / "pyproject.toml").write_text('[project]\ndependencies = ["trainmedic"]')
    monkeypatch.chdir(package)
    assert place.options().restarts == 3

    (package / ".git").mkdir()
    assert place.options().restarts == 0


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf[tool.trainmedic]\r\nrestarts = 3\r\n",
        b'# caf\xe9\n  [ "tool" . "trainmedic" ]  # ours\nrestarts = "3"',
        b"tool.trainmedic.restarts = 3",
        b"[tool]\ntrainmedic = { restarts = 3 }",
    ],
)
def test_the_table_is_found_however_it_is_written(place, content):
    place.write(project=content)

    assert place.options().restarts == 3


@pytest.mark.parametrize(
    "content",
    [
        b"[project\nname = ",
        b'[tool]\n[project]\ndependencies = ["trainmedic"\n<<<<<<< HEAD',
        b"# [tool.trainmedic]\n[tool.trainmedic-plugin]\n=",
        b"\xff\xfe\0\1trainmedic",
        b"tool = 'trainmedic'",
    ],
)
def test_a_broken_pyproject_without_our_table_stops_nothing(place, capfd, content):
    place.write(project=content)

    assert (place.options().restarts, capfd.readouterr().err) == (0, "")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("stall_timeout = 5", "there is no setting `stall_timeout`; did you mean stall-timeout?"),
        ("TRAINMEDIC_RESTARTS = 5", "did you mean restarts?"),
        ("zzz = 5", "there is no setting `zzz`; the keys are dir, "),
        ('secret = "x"', "there is no setting `secret`; did you mean secret-file?"),
        ('token = "x"', "there is no setting `token`; the keys are dir, "),
        ('stall-timeout = "soon"', "stall-timeout: 'soon' is not a duration"),
        ("stall-timeout = 10m", "stall-timeout: this is not valid TOML"),
        ("stall-timeout = 00:10:00", "stall-timeout: it takes a number or text in quotes"),
        ("restarts = -1", "restarts: '-1' is not a whole number"),
        ("restarts = true", "restarts: it takes a number or text"),
        ("restarts = 1\nrestarts = 2", "restarts: this is not valid TOML"),
        ('on-verdict = ["page", "me"]', "on-verdict: it takes one value"),
        ('report-only = "maybe"', "report-only: 'maybe' is neither"),
        ("[oops", "is not valid TOML"),
        ("#" * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda text: text[:24],
)
@pytest.mark.parametrize("name", ["project", "user"])
def test_a_mistake_names_the_file_and_the_key(place, name, lines, words):
    place.write(**{name: f"{TABLE}{lines}\n"})

    line = place.refusal()

    assert str(getattr(place, name)) in line and words in line


@pytest.mark.parametrize(
    ("lines", "is_needed"),
    [
        ("stall_timeout = 5", False),
        ("zzz = 5", False),
        ("stall-timeout = 10m", False),
        ('signature = "ours.toml"', True),
        ('stall-timeout = 10m\nsignatures = "ours.toml"', True),
    ],
)
@pytest.mark.parametrize("name", ["project", "user"])
def test_a_mistake_stops_explain_only_if_it_may_need_that_setting(place, capfd, tmp_path, name, lines, is_needed):
    place.write(**{name: f"{TABLE}{lines}\n"})
    (tmp_path / "job.log").write_text("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")

    status = commands.main(["explain", "--json", str(tmp_path / "job.log")])

    output = capfd.readouterr()
    assert (status, "gpu-oom" in output.out) == ((2, False) if is_needed else (0, True))
    assert str(getattr(place, name)) in output.err


def test_off_takes_back_the_urls_to_notify(place):
    place.write(site='notify = ["ntfy://team"]')

    assert place.options("--notify", "off").notify == ()
    assert place.options("--notify=ntfy://a", "--notify=off", "--notify=ntfy://b").notify == ("ntfy://b",)
    place.write(user='notify = "off"')
    assert place.options().notify == ()


def test_utf_16_is_refused_by_name(place):
    place.write(project=(TABLE + "restarts = 3").encode("utf-16"))

    assert "save it as UTF-8" in place.refusal()


def test_the_variable_names_the_sites_file_or_turns_all_files_off(place, tmp_path):
    place.write(site="restarts = 1", project=TABLE + "grace = 7")
    os.environ["TRAINMEDIC_SETTINGS"] = str(tmp_path / "team.toml")
    assert "team.toml is not a file" in place.refusal()

    (tmp_path / "team.toml").write_text("restarts = 2")
    assert (place.options().restarts, place.options().grace_s) == (2, 7)

    os.environ["TRAINMEDIC_SETTINGS"] = "off"
    assert (place.options().restarts, place.options().grace_s) == (0, 60)


@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda file: file.chmod(0o646), id="anyone"),
        pytest.param(lambda file: (os.chown(file, -1, 4242), file.chmod(0o664)), id="group"),
        pytest.param(lambda file: os.chown(file, 4242, -1), id="owner"),
    ],
)
def test_a_file_that_another_user_can_write_sets_no_command_or_destination(place, capfd, expose):
    sensitive = [key for key, option in KEYS.items() if option.is_sensitive]
    assert {"dir", "notify", "on-verdict", "termination-log", "meet", "secret-file", "history"} <= {*sensitive}
    theirs = "".join(f'{key} = "theirs"\n' for key in sensitive)
    place.write(project=f"{TABLE}restarts = 3\n{theirs}", user='on-verdict = "mine"')
    try:
        expose(place.project)
    except PermissionError:
        pytest.skip("only root can give a file away")

    options = place.options()

    assert (options.restarts, options.on_verdict, options.notify) == (3, "mine", ())
    assert "theirs" not in f"{options} {os.environ}"
    notes = capfd.readouterr().err
    assert all(f"{place.project}: {key} is ignored" in notes for key in sensitive)


@pytest.mark.parametrize(("members", "expected"), [([], "page"), (["colleague"], None)])
def test_a_group_of_the_users_own_is_no_other_writer(place, monkeypatch, members, expected):
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name="me", gr_gid=1000, gr_mem=members))
    place.write(project=TABLE + 'on-verdict = "page"')
    place.project.chmod(0o664)

    assert place.options().on_verdict == expected


@pytest.mark.skipif(not IS_ROOT, reason="only root can give a file away")
def test_a_strangers_file_in_a_folder_for_all_is_not_read(place):
    place.write(project=TABLE + "stall-timeout = 1")
    os.chown(place.project, 4242, -1)
    place.project.parent.chmod(0o1777)

    assert place.options().stall_timeout_s == "auto"


def test_the_secrets_variable_wins_over_a_files_secret(place):
    place.write(user='secret-file = "missing"')
    assert "secret-file: cannot read the file" in place.refusal()

    os.environ["TRAINMEDIC_SECRET"] = "from the variable"
    assert place.options().meeting is None


def test_settings_shows_where_each_value_comes_from_and_no_secret(place, capfd):
    place.write(project=TABLE + 'restarts = 3\ngrace = "2m"', user='notify = "slack://t0ken"\nhistory = "index"')
    os.environ["TRAINMEDIC_RESTARTS"] = "5"

    assert commands.main(["settings", "--json"]) == 0

    assert json.loads(capfd.readouterr().out)["settings"] == {
        "restarts": {"value": "5", "origin": "TRAINMEDIC_RESTARTS"},
        "notify": {"value": "(hidden)", "origin": str(place.user)},
        "grace": {"value": "2m", "origin": str(place.project)},
        "history": {"value": str(place.user.with_name("index")), "origin": str(place.user)},
    }
    assert os.environ["TRAINMEDIC_HISTORY"] == str(place.user.with_name("index"))


@pytest.mark.slow
def test_a_pyproject_without_our_table_is_not_parsed(place):
    place.write(project='[project]\ndependencies = ["trainmedic"]\n[tool.ruff]\n')
    code = "import sys, trainmedic.commands as c; c.setting_files.read_all(); print(*sys.modules)"

    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"tomllib", "tomli", "msgspec", "difflib"} & {*modules}


def test_a_job_runs_under_its_projects_settings(lab):
    lab.write("pyproject.toml", TABLE + 'stall-timeout = 1\non-verdict = "echo $TRAINMEDIC_EVENT >> paged"')
    (lab.folder / "pyproject.toml").chmod(0o644)

    result = lab.plain([TRAINMEDIC, "run", "--", "sleep", "600"])

    assert (result.returncode, (lab.folder / "paged").read_text()) == (124, "verdict\n")
