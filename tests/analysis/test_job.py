"""The ranks of a job together, against a simulation that knows each wait."""

import json
import random
from pathlib import Path
from statistics import median_low

import numpy as np
import pytest

from fitprof.analysis.job.straggling import in_clean_steps
from fitprof.record.job import RankStep, Straggling
from tests.cli.test_commands import call
from tests.job_traces import ELEMENTS, Job, collective, work
from tests.records import simulated

ALL_REDUCE = collective("allreduce", 2000)
PAIRS, HALVES = [[0, 1], [2, 3]], [[0, 2], [1, 3]]


def read(folder):
    return json.loads(call("trace", folder, "--job", "--json"))


def in_turn(us, ranks=4):
    return lambda rank, step: us * (rank == step % ranks)


@pytest.mark.parametrize("seed", range(6))
def test_waits_and_transfers_are_the_simulations_whatever_the_clocks(seed):
    chance = random.Random(seed)
    program = []
    for name, groups in (("allreduce", None), ("all_gather", PAIRS), ("all_to_all", HALVES)) * 2:
        lags = np.random.default_rng(chance.randrange(99)).uniform(0, 9000, (4, 4))
        program.append(work(5000, lambda rank, step, lags=lags: lags[rank, step]))
        program.append(collective(name, chance.uniform(500, 4000), groups, chance.random() < 0.7))
    job = Job(4, program)
    found = read(job.write(seed=seed))
    assert (found["ranks"], found["notes"]) == ([0, 1, 2, 3], [])
    rows = {row["name"].replace("all_r", "allr"): row for row in found["collectives"]}
    for name, factor in (("allreduce", 2 * 3 / 4), ("all_gather", 1 / 2), ("all_to_all", 1 / 2)):
        row, moved = rows[name], 8 * 4 * ELEMENTS
        assert (row["count"], row["bytes"], row["link_gb_per_s"]) == (8, moved, 300)
        assert row["wait_us"] == pytest.approx(job.wait_us[name], abs=1)
        assert row["transfer_us"] == pytest.approx(job.transfer_us[name], abs=1)
        expected = factor * moved / job.transfer_us[name] / 1000
        assert row["bus_gb_per_s"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("lag", [lambda rank, step: 30_000 * (rank == 2), in_turn(30_000)])
def test_the_replay_gives_the_step_of_ranks_that_never_wait(lag):
    bucket = [work(8000), collective("allreduce", 3000, blocks=False)]
    program = [work(20_000, lag), *bucket * 3]
    alone_us = median_low(Job(4, program, waits=False).now) / 4
    found = read(Job(4, program).write())
    assert found["step_us"] == pytest.approx(77_000, rel=0.01)
    assert found["replayed_us"] == pytest.approx(alone_us, rel=0.01)
    assert [each["id"] for each in found["findings"]] == ["straggler"]


@pytest.mark.parametrize(
    ("kind", "lag", "words", "saves_ms"),
    [
        ("larger", in_turn(20_000), ["changes from step to step", "1.9 times", "length"], 15),
        ("kernel", lambda rank, _: 20_000 * (rank == 3), ["Rank 3 is the last", "throttled"], 20),
        ("Python GC", in_turn(20_000), ["changes from step", "garbage collection", "gc."], 20),
        ("enumerate(DataLoader)#x", in_turn(20_000), ["its data loader"], 20),
        ("aten::slow", in_turn(20_000), ["pauses in aten::slow"], 20),
    ],
)
def test_a_straggler_gets_its_cause(kind, lag, words, saves_ms):
    on_device = kind in ("kernel", "larger")
    program = [work(20_000 * on_device, lag, kind), work(1000 if on_device else 20_000), ALL_REDUCE]
    first = read(Job(4, program).write())["findings"][0]
    assert [word for word in words if word not in first["evidence"] + first["advice"]] == []
    assert (first["id"], first["expected_ms"]) == ("straggler", pytest.approx(saves_ms, rel=0.02))


def test_even_ranks_have_no_straggler_and_a_slow_link_is_shown():
    jitter = np.random.default_rng(0).uniform(0, 1000, (16, 4))
    program = [work(20_000, lambda r, s: jitter[r, s]), collective("allreduce", 30_000)]
    [finding] = read(Job(16, program).write())["findings"]
    # Two nodes, whose eight cards of 25 GB/s each carry a ring.
    assert (
        finding["id"] == "exposed_communication" and "6.25 of the link's 200" in finding["evidence"]
    )


def test_missing_ranks_are_named_and_leave_no_bandwidth():
    found = read(Job(8, [work(9000), ALL_REDUCE]).write(ranks=[0, 1, 3]))
    assert "Ranks 2, 4 to 7 of 8 are missing" in found["notes"][0]
    assert found["collectives"][0]["bus_gb_per_s"] is None


@pytest.mark.parametrize(
    ("program", "header"),
    [
        ([work(9000), ALL_REDUCE], {"world_size": 16}),
        ([work(9000), collective("all_gather", 2000)], {}),
        ([work(30_000), ALL_REDUCE], {}),
    ],
)
def test_a_rank_of_another_job_is_named_and_left_out(program, header):
    job = Job(4, [work(9000, in_turn(4000)), ALL_REDUCE], steps=8)
    job.write(ranks=[0, 1, 2])
    found = read(Job(4, program, steps=8).write(ranks=[3], prefix="other", **header))
    assert found["ranks"] == [0, 1, 2]
    assert "different job" in found["notes"][0] and "other3.json (rank 3)" in found["notes"][0]
    assert found["collectives"][0]["transfer_us"] == pytest.approx(
        8 * 2000 + 2 * 4000
    )  # 3 was late twice


def test_a_collective_that_one_trace_lacks_shifts_no_other():
    program = [work(9000, in_turn(3000, 2)), ALL_REDUCE, work(9000), collective("allreduce", 700)]
    job = Job(2, program)
    job.events[1].remove(next(e for e in job.events[1] if e["name"].startswith("nccl")))
    [row] = read(job.write())["collectives"]
    assert row["transfer_us"] == pytest.approx(3 * 2000 + 4 * 700, abs=1)
    assert row["unmatched_us"] == pytest.approx(2000 / 2, abs=1)


def test_a_folder_keeps_its_list_and_a_damaged_rank_is_refused():
    folder = Job(2, [work(9000), ALL_REDUCE]).write()
    assert [each["rank"] for each in json.loads(call("trace", folder, "--json"))] == [0, 1]
    assert call("trace", folder).startswith("The job: 2 ranks, 4 steps")
    Path(folder, "rank1.json").write_text('{"traceEvents": [{"ph"')
    assert "rank1.json is truncated" in call("trace", folder, "--job", code=2)


def test_two_real_ranks_of_128(corpus):
    found = read(corpus / "two-ranks")
    assert "Ranks 2 to 127 of 128 are missing" in found["notes"][0]
    assert found["replayed_us"] is None  # the traces were thinned


def clean_steps(own_ms, hidden=False, sizes=None, garbage_ms=None, batches=1):
    """A row for each step. Waits that are `hidden` count as a rank's own time."""
    zeros = 0 * own_ms
    sizes, garbage_ms = (
        zeros + 1 if sizes is None else sizes,
        zeros if garbage_ms is None else garbage_ms,
    )
    return {
        rank: [
            RankStep(
                *(n, (n + 1) % batches == 0, row.max(), row.max() if hidden else row[rank], 1.0),
                *(0.0, garbage_ms[n, rank], sizes[n, rank]),
            )
            for n, row in enumerate(own_ms)
        ]
        for rank in range(own_ms.shape[1])
    }


def finding_of(straggling: Straggling):
    run = simulated()
    run.straggling = straggling
    return next((each for each in run.findings() if each.id == "straggler"), None)


@pytest.mark.parametrize("hidden", [False, True])
def test_unequal_lengths_and_garbage_collection_in_untraced_steps(hidden):
    chance = np.random.default_rng(0)
    lengths = chance.uniform(100, 500, (200, 8))
    own_ms = 10 + 0.2 * lengths
    found = finding_of(in_clean_steps(clean_steps(own_ms, hidden, sizes=lengths)))
    assert "unequal sequence lengths" in found.evidence
    assert found.expected_ms == pytest.approx((own_ms.max(1) - own_ms.mean(1)).mean(), rel=0.02)
    pauses = 300.0 * (chance.random((200, 8)) < 0.02)
    found = finding_of(in_clean_steps(clean_steps(100 + pauses, hidden, garbage_ms=pauses)))
    assert "garbage collection" in found.evidence
    assert found.expected_ms == pytest.approx(pauses.max(1).mean(), rel=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_jitter_and_one_pause_are_no_straggler(seed):
    own_ms = np.random.default_rng(seed).normal(100, 4, (30, 2 + 3 * seed))
    own_ms[7, 1] += 2000
    assert finding_of(in_clean_steps(clean_steps(own_ms))) is None


def test_lengths_that_even_out_before_the_update_cost_nothing():
    own_ms = np.tile([[50.0, 100], [100, 50]], (20, 1))
    assert in_clean_steps(clean_steps(own_ms, batches=2)) is None
    assert in_clean_steps(clean_steps(own_ms)).lag_ms == 50


def test_a_slow_group_is_no_pause_and_one_late_step_is_a_tip():
    groups = [collective("all_gather", 500, [[0, 1]]), collective("all_gather", 20_500, [[2, 3]])]
    first = read(Job(4, [work(9000), *groups, ALL_REDUCE]).write("slow"))["findings"][0]
    assert "its own group transfer for longer" in first["evidence"]
    once = work(20_000, lambda rank, step: 300_000 * ((rank, step) == (1, 4)))
    first = read(Job(4, [once, ALL_REDUCE], steps=10).write("once"))["findings"][0]
    assert (first["id"], first["kind"], first["expected_ms"]) == ("straggler", "tip", None)
