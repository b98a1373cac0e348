import random

import numpy as np
import pytest
from hypothesis import given, strategies

from fitprof.collect.steps.step import Step, StepKind
from fitprof.collect.traces.slowdown import SlowdownWatch
from fitprof.record.parts import WARMUP_STEPS
from fitprof.session.timing.statistics import MAX_POINTS, StepStatistics


@given(strategies.integers(0, 1000), strategies.integers(3, 3000))
def test_totals_are_exact_and_the_series_is_bounded(seed, steps):
    times = np.random.default_rng(seed).lognormal(15, 1, steps)
    ledger = StepStatistics()
    for index, ns in enumerate(times):
        step = Step(index)
        step.spent = {"forward": ns}
        step.kind = StepKind.WARMUP if index < WARMUP_STEPS else StepKind.CLEAN
        ledger.add(step)
    clean_ms, result, series = times[WARMUP_STEPS:] / 1e6, ledger.result(False), ledger.series()
    assert result.total_ms == pytest.approx(clean_ms.mean())
    assert result.p95_ms == pytest.approx(
        np.quantile(clean_ms, 0.95, method="inverted_cdf"), rel=0.002
    )
    assert len(series) <= MAX_POINTS
    assert sum(point.steps for point in series) == steps
    assert sum(p.clean * (p.total_ms or 0) for p in series) == pytest.approx(
        clean_ms.sum(), rel=1e-4
    )


def alarms(levels):
    watch, noise = SlowdownWatch(2.0), random.Random(0)
    return [
        index for index, level in enumerate(levels) if watch.add(level * noise.uniform(0.9, 1.1))
    ]


def test_spikes_are_no_slowdown():
    assert alarms([50 if index % 7 == 6 else 1 for index in range(500)]) == []


def test_each_lasting_slowdown_is_reported_once():
    first, second = alarms([1] * 30 + [3] * 200 + [1] * 30 + [3] * 30)
    assert 33 <= first <= 40
    assert 263 <= second <= 270
