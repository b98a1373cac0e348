"""What two real ranks report. One test runs all the jobs, since starting ranks is slow."""

import re
from pathlib import Path

import pytest

import fitprof
from tests.rank_jobs import JOBS
from tests.sharding import check_whole_model
from tests.training import has_note, python


def identical_ranks_agree(name):
    profile = fitprof.load(f"{name}.json")
    first, second = (rank.steps for rank in profile.ranks)
    assert first.count == second.count > 8, name
    # A clean step that had waited for the export would add a second to some 20 steps of 35 ms.
    assert first.total_ms == pytest.approx(second.total_ms, rel=0.2), name
    assert len(profile.traces) == 1, name
    assert "straggler" not in [finding.id for finding in profile.findings()], name


def the_slow_rank_is_named(phase):
    (first,) = (f for f in fitprof.load(f"slow_{phase}.json").findings() if f.id == "straggler")
    assert re.match(rf"Rank 1 spends .* in {phase},", first.evidence)
    assert first.saving_ms == pytest.approx(60, rel=0.25)


def a_changing_straggler_is_found():
    profile = fitprof.load("unequal_lengths.json")
    first = profile.findings()[0]
    assert "changes from step to step" in first.evidence and "sequence lengths" in first.evidence
    assert first.expected_ms == pytest.approx(30, rel=0.25)
    job = profile.traced_job
    assert job.collectives[0].wait_us / job.steps == pytest.approx(30_000, rel=0.35)
    assert [trace.rank_times for trace in profile.traces] == [None, None]


def hang(name):
    said = [Path(f"{name}.said{rank}").read_text() for rank in range(2)]
    (file,) = Path(name).glob("*/hang.txt")
    assert (len(said[0].splitlines()), said[1]) == (1, "")
    assert re.findall(r"== Rank (\d): in \w+ at step 5", file.read_text()) == ["0", "1"]
    profile = fitprof.load(f"{name}.json")
    assert (profile.status, profile.totals.steps, profile.hang) == ("finished", 8, None)
    return said[0]


def test_two_ranks():
    python("-m", "tests.rank_jobs")
    for name in ("identical", "accumulating", "by_hand", "asked_on_one_rank"):
        identical_ranks_agree(name)
    for phase in ("transfer", "forward", "backward"):
        the_slow_rank_is_named(phase)
    a_changing_straggler_is_found()
    for name in JOBS.keys() & {"fsdp2", "tensor", "tensor_in_a_plain_loop"}:
        check_whole_model(fitprof.load(f"{name}.json"), replicas=2 if name == "fsdp2" else 1)
    assert has_note(fitprof.load("tensor.json"), "a rank of a sharded model")
    assert re.search(
        r"Rank 1 is in forward at step 5, .* Rank 0 waits in backward", hang("sleeping_rank")
    )
    skipped = hang("skipped_collective")
    assert re.search(
        r"Rank 1 is in backward .* skipped .* Rank 0 waits .*rank 0 waits here", skipped
    )
    assert not list(Path("one_rank_saves").glob("*/hang.txt"))
