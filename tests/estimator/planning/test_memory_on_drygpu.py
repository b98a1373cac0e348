"""Planned memory against torch's real allocator, DDP and FSDP. The results are simulated."""

import json

import pytest

from tests.decoder import VOCABULARY

QUICK = (5, 6, 13, 14, 24, 26)  # of the jobs: each strategy, both kinds of model, and LoRA


def test_peaks_are_the_allocators_and_the_largest_batch_is_the_limit(on_drygpu):
    results = list(map(json.loads, on_drygpu("-m", "tests.planned_jobs", *QUICK).splitlines()))
    assert len(results) == len(QUICK)
    for result in results:
        assert abs(result["allocated_error"]) < 0.03, result
        assert abs(result["reserved_error"]) < 0.1, result
        assert result["runs"] == [True, False], result


def test_a_printed_set_up_takes_the_planned_memory_in_a_real_trainer(on_drygpu):
    lines = on_drygpu("-m", "tests.planned_setups", *range(4)).splitlines()
    assert len(lines) == 4
    for result in map(json.loads, lines):
        assert abs(result["allocated_error"]) < 0.03, result
        assert abs(result["reserved_error"]) < 0.1, result


def test_a_sharded_trainer_is_estimated_first_and_advice_on_a_shortage_works(on_drygpu):
    lines = on_drygpu("-m", "tests.wrapped_jobs").splitlines()
    *sharded, offloaded, shortage = map(json.loads, lines)
    block = 12 * 512 * 512 + 13 * 512
    assert len(sharded) == 4
    for result in (*sharded, offloaded):
        assert result["parameter_bytes"] == 4 * ((VOCABULARY + 512 + 2) * 512 + 3 * block)
    for result in sharded:
        assert result["peak_bytes"] == pytest.approx(result["allocator"], rel=0.03), result
    assert offloaded["peak_bytes"] is None and "offloads" in offloaded["notes"][-1]
    assert (shortage["ran"], shortage["samples"]) == ([False, True], 24)
