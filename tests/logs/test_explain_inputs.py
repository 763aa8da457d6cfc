"""Logs as they really come: packed, encoded, pasted, spread over files, huge, or no logs at all."""

import bz2
import contextlib
import fcntl
import gzip
import html
import json
import lzma
import os
import pickle
import pty
import random
import struct
import subprocess
import sys
import termios
import threading

import pytest
from harness import TRAINMEDIC, torchrun
from test_explain import CATALOGUE, LOGS, SCENES, explain, explain_text, outcome

from trainmedic import report
from trainmedic.evidence import Ending, Evidence, Process
from trainmedic.logs import catalogue, reader, skim, sources
from trainmedic.report import terminal, verdicts

TEXT = (LOGS / "drills/exception.log").read_text("utf-8")
CAUSE_LINE = next(number for number, line in enumerate(TEXT.split("\n"), 1) if "mat1 and mat2" in line)
OOM = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nRuntimeError: CUDA out of memory.\n'
LOST_PEER = OOM.replace("CUDA out of memory.", "[gloo/transport/tcp/pair.cc:534] Connection closed by peer")


def each_line(change):
    return "".join(change(line) + "\n" for line in TEXT.splitlines()).encode()


def steps(start, stop):
    return "".join(f"epoch 0 step {step} loss {1 / (step + 1):.4f} lr 0.0002\n" for step in range(start, stop))


FORMS = {
    "CRLF": lambda: TEXT.replace("\n", "\r\n").encode(),
    "CR": lambda: TEXT.replace("\n", "\r").encode(),
    "BOM": lambda: TEXT.encode("utf-8-sig"),
    "UTF-16": lambda: TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda: TEXT.encode("utf-16-be"),
    "UTF-32": lambda: TEXT.encode("utf-32"),
    "invalid bytes": lambda: TEXT.encode().replace(b"loss", b"l\xf6ss\xff"),
    "NULs from a truncation": lambda: b"\0" * 20_000 + TEXT.encode(),
    "cut off": lambda: TEXT.encode()[: TEXT.index("Connection")],
    "gzip": lambda: gzip.compress(TEXT.encode()),
    "gzip, cut off": lambda: gzip.compress(TEXT.encode())[:-40],
    "gzip of UTF-16": lambda: gzip.compress(TEXT.encode("utf-16")),
    "bzip2": lambda: bz2.compress(TEXT.encode()),
    "xz": lambda: lzma.compress(TEXT.encode()),
    "colours": lambda: each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "quoted": lambda: each_line(lambda line: f"> {line}"),
    "quoted twice": lambda: each_line(lambda line: f">> {line}"),
    "indented": lambda: each_line(lambda line: f"    {line}"),
    "HTML": lambda: html.escape(TEXT).encode(),
    "curly quotes": lambda: TEXT.replace('File "', "File \u201c").replace('", line', "\u201d, line").encode(),
    "Kubernetes": lambda: each_line(lambda line: f"2024-03-01T10:00:00.123456789Z stderr F {line}"),
    "Compose": lambda: each_line(lambda line: f"trainer-1  | {line}"),
    "journal": lambda: each_line(lambda line: f"Mar 01 10:00:00 node01 train.sh[4410]: {line}"),
    "line numbers": lambda: "".join(f"{at:6}\t{line}\n" for at, line in enumerate(TEXT.splitlines(), 1)).encode(),
    "pdsh": lambda: each_line(lambda line: f"node01: {line}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_verdict(form, tmp_path):
    (tmp_path / "job.log").write_bytes(FORMS[form]())

    verdict = explain(tmp_path / "job.log")

    assert outcome(verdict) == ("python-exception", [1])
    assert (verdict.quotes[0].line, verdict.locations[0].function) == (CAUSE_LINE, "train")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_log_for_each_rank(tmp_path):
    files = {"rank0.log": steps(0, 9) + LOST_PEER, "rank1.log": LOST_PEER, "rank10.log": steps(0, 9) + OOM}

    verdict = explain(write(tmp_path, files))

    assert outcome(verdict) == ("gpu-oom", [10])
    assert (verdict.quotes[0].file, verdict.quotes[0].line) == (str(tmp_path / "rank10.log"), 12)


def test_torchruns_folders_are_judged_by_their_last_attempt(tmp_path):
    error = {
        "message": {
            "message": "KeyError: 'x'",
            "extraInfo": {"py_callstack": OOM.replace("RuntimeError: CUDA out of memory.", "KeyError: 'x'")},
        }
    }
    files = {
        "none_ab/attempt_0/0/stderr.log": OOM,
        "none_ab/attempt_1/0/stderr.log": LOST_PEER,
        "none_ab/attempt_1/0/stdout.log": "",
        "none_ab/attempt_1/1/error.json": json.dumps(error),
    }

    verdict = explain(write(tmp_path, files))

    assert (outcome(verdict), verdict.attempts) == (("python-exception", [1]), 2)


def test_code_and_checkpoints_in_a_folder_are_not_read_as_logs(tmp_path):
    write(tmp_path, {"train.log": steps(0, 9), "train.py": OOM, "config.json": OOM, ".git/ORIG": OOM})
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(9000))

    assert explain(tmp_path).cause == "none"


CAUGHT = OOM.replace("<module>", "step")


@pytest.mark.parametrize(
    ("out", "err", "cause"),
    [
        (steps(0, 9) + "Training finished.\n", CAUGHT, "none"),
        (steps(0, 9) + "Training finished.\n", OOM, "gpu-oom"),
        (steps(0, 9), CAUGHT, "gpu-oom"),
        ("2024-03-01 12:00:00 step 9 loss 1.0\n", "2024-03-01 10:00:00 ERROR batch failed\n" + CAUGHT, "none"),
    ],
)
def test_stdout_beside_stderr(tmp_path, out, err, cause):
    assert explain(write(tmp_path, {"job.out": out, "job.err": err})).cause == cause


@pytest.fixture(params=["hyperscan", "plain search"])
def small_budget(request, monkeypatch):
    """So that a log of a few megabytes is skimmed as a huge one is."""
    monkeypatch.setattr(reader, "PARSED_BYTES_OF_ONE", 2**18)
    monkeypatch.setattr(sources, "BLOCK_BYTES", 2**16)
    if request.param != "hyperscan":
        monkeypatch.setitem(sys.modules, "hyperscan", None)
    skim._compile_search.cache_clear()


def test_a_cause_deep_in_a_flood_of_errors_is_found_with_its_line(tmp_path, small_budget):
    before = steps(0, 2000) + OOM + steps(2000, 9000) + LOST_PEER * 1500
    (tmp_path / "job.log").write_text(
        before + OOM.replace("RuntimeError: CUDA out of memory.", "KeyError: 7") + LOST_PEER * 3000
    )

    verdict = explain(tmp_path / "job.log")

    assert (verdict.cause, verdict.quotes[0].line) == ("python-exception", before.count("\n") + 3)


@pytest.mark.parametrize("shift", [-9000, -8200, -40, -10, 0, 20, 8200])
def test_skimming_keeps_a_keyword_at_the_edge_of_a_block_with_its_surroundings(shift):
    line = b"x" * 39 + b"\n"
    data = bytearray(line * 20_000)
    at = (5 * 2**16 + shift) // 40 * 40
    data[at : at + 39] = b"a needle".center(39)
    blocks = [bytes(data[start : start + 2**16]) for start in range(0, len(data), 2**16)]

    excerpts = skim.skim(blocks, lambda: ("needle",), 2**17)

    (hit,) = (excerpt for excerpt in excerpts if b"needle" in excerpt.data)
    before, _, after = hit.data.partition(b"needle")
    assert hit.line + before.count(b"\n") == at // 40 + 1
    assert min(len(before), len(after)) > skim.CONTEXT_BYTES - 100
    assert all(data[excerpt.offset : excerpt.end] == excerpt.data for excerpt in excerpts)


@pytest.mark.parametrize("separator", ["\r", " "])
def test_an_error_at_the_end_of_one_endless_line(tmp_path, small_budget, separator):
    (tmp_path / "job.log").write_text(steps(0, 20_000).replace("\n", separator) + "RuntimeError: CUDA out of memory.")

    assert explain(tmp_path / "job.log").cause == "gpu-oom"


def recorded(*operations):
    entries = [
        {
            "profiling_name": f"nccl:{kind}",
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number,
            "state": state,
            "input_sizes": [[4, 8]],
            "frames": [{"filename": "train.py", "line": 10 + len(kind), "name": "main"}],
        }
        for number, (kind, state) in enumerate(operations, 1)
    ]
    return {"version": "2.10", "entries": entries, "pg_config": {"0": {"ranks": "[0, 1, 2]"}}}


@pytest.mark.parametrize("encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "JSON"])
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ([("broadcast", "scheduled")], ("collective-mismatch", [1])),
        ([], ("collective-timeout", [1])),
        ([("all_reduce", "scheduled"), ("broadcast", "scheduled")], ("collective-timeout", [])),
        ([("all_reduce", "scheduled")], ("collective-timeout", [])),
    ],
)
def test_nccls_flight_recorder_dumps_are_compared(tmp_path, encode, last, expected):
    for rank in range(3):
        own = last if rank == 1 else [("all_reduce", "scheduled")]
        (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(encode(recorded(("all_reduce", "completed"), *own)))

    assert outcome(explain(tmp_path)) == expected


def test_real_flight_recorder_dumps_name_the_rank_and_the_line(lab):
    lab.write(
        "job.py",
        """\
import os, pathlib, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
dist.all_reduce(torch.ones(4))
if rank == 1:
    work = dist.barrier(async_op=True)
else:
    work = dist.all_reduce(torch.ones(4), async_op=True)
pathlib.Path(f"dumps/trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace(True, True, False))
store.set(f"dumped{rank}", "")
store.wait([f"dumped{other}" for other in range(3)])
os._exit(0)
""",
    )
    (lab.folder / "dumps").mkdir()
    lab.plain(torchrun(lab.folder / "job.py", 3), env={"TORCH_FR_BUFFER_SIZE": "100"})

    verdict = explain(lab.folder / "dumps")

    assert outcome(verdict) == ("collective-mismatch", [1])
    assert verdict.locations[0].line == 6


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_pickle_is_run(tmp_path):
    dump = {**recorded(("all_reduce", "scheduled")), "extra": MakesAFolder(tmp_path / "ran")}
    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump))

    with pytest.raises(sources.LogError, match="more than plain data"):
        explain(tmp_path / "trace_0")
    assert not (tmp_path / "ran").exists()


ENTRY = recorded(("all_reduce", "scheduled"))["entries"][0]
CONFIG = {"ranks": "1 " * 5000}
ENDLESS_LIST = []
ENDLESS_LIST.append(ENDLESS_LIST)


@pytest.mark.parametrize(
    ("dump", "words"),
    [
        ({"entries": [{**ENTRY, "input_sizes": [[1] * 100] * 100}] * 100}, "repeats its own parts"),
        ({"entries": [ENTRY], "pg_config": {str(group): CONFIG for group in range(500)}}, "repeats"),
        ({"entries": [ENTRY, ENDLESS_LIST]}, "repeats its own parts"),
        ({"entries": [{**ENTRY, "process_group": (str(group), "")} for group in range(1001)]}, "1,000 process groups"),
    ],
    ids=["sizes", "ranks", "cycle", "groups"],
)
def test_a_small_pickle_that_stands_for_a_huge_dump_is_refused(tmp_path, dump, words):
    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump))

    with pytest.raises(sources.LogError, match=words):
        explain(tmp_path / "trace_0")


def test_a_dump_whose_entries_share_a_deep_stack_is_read(tmp_path):
    frames = ENTRY["frames"] * 300
    entries = [{**ENTRY, "collective_seq_id": number, "frames": frames} for number in range(300)]
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": entries}))

    assert explain(tmp_path / "trace_0").cause == "collective-timeout"


def test_a_lone_surrogate_in_a_dump_or_in_error_json_does_not_reach_the_report(tmp_path):
    for rank, kind in enumerate(["all_reduce", "broadcast", "all_reduce"]):
        dump = recorded((kind, "scheduled"))
        dump["entries"][0]["frames"][0]["filename"] = "tr\udcffin.py"
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    assert b"tr?in.py" in report.to_json(explain(tmp_path))

    error = {"message": {"extraInfo": {"py_callstack": OOM.replace("train", "tr\udcffin")}}}
    (tmp_path / "error.json").write_text(json.dumps(error))
    assert b"tr?in.py" in report.to_json(explain(tmp_path / "error.json"))

    (tmp_path / "trace_0").write_text(json.dumps(dump))
    with pytest.raises(sources.LogError, match="damaged"):
        explain(tmp_path / "trace_0")


def mutate(rng, data, others):
    for _ in range(rng.randint(1, 8)):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 3, 20, 200])
        other = rng.choice(others)
        start = rng.randrange(len(other))
        noise = rng.choice(
            [b"\n", b"\r", b" ", b"(", b"[rank1]:", b"\x1b[", b"\xff", b"0x", b"> ", b"9" * 25, "٣²".encode()]
        )
        insert = rng.choice([b"", other[start : start + 5 * length], data[at : at + length] * 30, noise * length])
        data = data[:at] + insert + data[at + rng.choice([0, length]) :]
    return data


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "3"))))
def test_no_mangled_log_breaks_the_parsers(tmp_path, seed):
    rng = random.Random(seed)
    samples = [text.encode() for text, _ in SCENES.values()] + [
        log.read_bytes() for log in sorted(LOGS.glob("*/*.log"))
    ]
    dump = recorded(("all_reduce", "completed"), ("barrier", "scheduled"))
    samples += [pickle.dumps(dump), pickle.dumps(dump, 2), json.dumps(dump).encode()]
    verdicts = 0
    for sample in samples:
        (tmp_path / "rank0.log").write_bytes(mutate(rng, sample, samples))
        (tmp_path / "other.log").write_bytes(rng.choice([b"", rng.choice(samples)]))
        try:
            verdict = explain(tmp_path)
        except sources.LogError:
            continue
        verdicts += 1
        assert json.loads(report.to_json(verdict))["cause"] == verdict.cause
        assert all(map(str.isprintable, terminal.render(verdict, terminal.Style()).split("\n")[:-1]))

    assert verdicts > len(samples) / 2


def test_stdin_and_json(lab):
    result = lab.plain([TRAINMEDIC, "explain", "--json", "-"], input=gzip.compress(TEXT.encode()))

    verdict = json.loads(result.stdout)
    assert (result.returncode, result.stderr, verdict["cause"]) == (0, b"", "python-exception")
    assert (verdict["quotes"][0]["file"], verdict["quotes"][0]["line"]) == ("stdin", CAUSE_LINE)


def test_a_users_own_signature(lab):
    lab.write("job.log", "step 1 loss 2.0\nlustre: quota of project 7 is used up\n")
    lab.write(
        "site.toml",
        '[[signature]]\nid = "q"\ncause = "disk-full"\npattern = "quota of project"\n'
        'example = "quota of project 1"\nadvice = "Mail hpc."\n',
    )

    screen = lab.plain([TRAINMEDIC, "explain", "--signatures", "site.toml", "job.log"], text=True).stdout

    assert "Disk full" in screen
    assert "Mail hpc." in screen


def test_a_slow_input_shows_a_progress_bar_on_a_terminal(lab):
    reading_end, tty = pty.openpty()
    fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    os.set_blocking(reading_end, False)
    block, shown = steps(0, 30_000).encode(), b""
    with subprocess.Popen(
        [TRAINMEDIC, "explain", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=tty
    ) as process:
        while b"reading" not in shown:
            process.stdin.write(block)
            with contextlib.suppress(BlockingIOError):
                shown += os.read(reading_end, 4096)
        screen, _ = process.communicate(OOM.encode())
    os.close(reading_end)
    os.close(tty)

    assert b"Out of GPU memory" in screen


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\n \r\n", "is empty"),
        (b"\0" * 5000, "is empty"),
        (random.Random(0).randbytes(5000), "not text"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0>\0\x01\0", "not text"),
        (b"\x1f\x8b not gzip at all", "damaged archive"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_log_is_refused(tmp_path, content, words):
    (tmp_path / "job.log").write_bytes(content)

    with pytest.raises(sources.LogError, match=f"job.log.* {words}; "):
        explain(tmp_path / "job.log")


def test_an_empty_folder_gets_one_line(lab):
    (lab.folder / "logs").mkdir()

    result = lab.plain([TRAINMEDIC, "explain", "logs"], text=True)

    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


def test_explain_needs_nothing_that_only_unix_has(lab):
    lab.write("job.log", (LOGS / "failures/e_hidden_segfault.log").read_text())
    as_on_windows = """\
import os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "termios", "resource", "pwd", "grp", "pty", "hyperscan"]))
for name in dir(signal):
    if name.startswith("SIG") and name not in ("SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"):
        delattr(signal, name)
del os.geteuid, os.getuid, os.sysconf, os.killpg
from trainmedic.commands import main
sys.exit(main(["explain", "job.log"]))
"""

    result = lab.plain(lab.python(as_on_windows), text=True)

    assert "cufftXtMakePlanMany" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("status", "output", "expected"),
    [
        (1, "CUDA error: no kernel image is available for execution on the device\n", ("cuda-arch-mismatch", "likely")),
        (1, "step 1 loss 2.0\n", ("unknown", "unknown")),
        (0, OOM, ("none", "proven")),
    ],
)
def test_a_runs_output_speaks_only_where_its_processes_do_not(status, output, expected):
    process = Process(7, 1, 0.0, ("./train",), ending=Ending(1.0, status))
    transcript = reader.read_text(output, "output", CATALOGUE)
    evidence = Evidence(command=("./train",), root=7, processes={7: process}, exit_status=status, transcript=transcript)

    verdict = verdicts.judge(evidence, catalogue.load())

    assert (verdict.cause, verdict.certainty) == expected
    assert [culprit.pid for culprit in verdict.culprits] == ([7] if status else [])


def test_a_logs_text_stays_text_on_screen():
    screen = terminal.render(explain_text(OOM.replace("memory.", "memory.\x07\x1bc\u202e")), terminal.Style())

    assert "\\x07\\x1bc\\u202e" in screen


def test_a_command_in_advice_stays_on_one_line():
    verdict = explain_text(OOM)
    verdict.advice = ["Run this:\n" + "torchrun --flag " * 12]

    assert terminal.render(verdict, terminal.Style()).splitlines()[-1].lstrip() == "torchrun --flag " * 12


def test_a_rank_is_not_silent_because_its_line_was_skimmed_over(tmp_path, small_budget):
    watchdog = SCENES["most of the job is out of sight, so nobody is blamed"][0]
    lines = [watchdog.replace("ank8", f"ank{rank}").replace("ank 8", f"ank {rank}") for rank in (0, 1, 3)]
    (tmp_path / "job.log").write_text(steps(0, 9000) + "".join(lines) + "waiting\n" * 9000 + "Aborted\n")

    verdict = explain(tmp_path / "job.log")

    assert outcome(verdict) == ("collective-timeout", [])
    assert "only searched" in verdict.not_collected[-1]


def test_a_keyword_is_found_during_a_flood_of_it_and_after():
    search = skim.KeywordFinder(["flood", "rare"])
    blocks = [b"a flood flood"] * 40 + [b"rare flood", b"calm", b"flood"]

    assert [search.find(block) for block in blocks][-4:] == [
        {b"flood": 7},
        {b"rare": 4, b"flood": 10},
        {},
        {b"flood": 5},
    ]


def test_a_long_log_is_skimmed_alike_where_no_thread_can_start(monkeypatch):
    blocks = [b"calm\n" * 2**14 + b"needle %d\n" % number * (number % 3) for number in range(12)]
    expected = skim.skim(blocks, lambda: ("needle",), 2**17)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)

    assert skim.skim(blocks, lambda: ("needle",), 2**17) == expected
    assert any(b"needle 10" in excerpt.data for excerpt in expected)
