"""Getting ready for a verdict leaves no trace, as the job may yet turn out to be healthy."""

import asyncio
from pathlib import Path

import pytest

from trainmedic.storage.run_folder import RunFolder, encode_evidence
from trainmedic.supervise.evidence_writer import EvidenceWriter
from trainmedic.supervise.warm_up import WarmUp

RUNS = Path(__file__).parents[1] / "saved_runs"


@pytest.mark.parametrize(
    ("run", "expect", "cause"),
    [
        ("format-2/nan_skip", WarmUp.expect_stop, "collective-mismatch"),
        ("format-1/segv_helper_eof", lambda warm_up: warm_up.expect_failure([]), "native-crash"),
    ],
)
def test_a_verdict_is_rehearsed_once_and_changes_nothing(tmp_path, run, expect, cause):
    evidence = RunFolder(RUNS / run).read_evidence()
    evidence.stop = evidence.exit_status = evidence.conclusion = None
    evidence.sources = {}
    before, judged = encode_evidence(evidence), []

    class Writer(EvidenceWriter):
        async def with_sources(self, report, evidence):
            judged.append((await super().with_sources(report, evidence)).cause)

    async def prepare_twice():
        warm_up = WarmUp(Writer(tmp_path, evidence))
        expect(warm_up)
        expect(warm_up)
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(prepare_twice())

    assert judged == [cause]
    assert (encode_evidence(evidence), list(tmp_path.iterdir())) == (before, [])
