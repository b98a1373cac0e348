"""Simulated step times in ms, with the kinds of noise that real runs have, and their stretches."""

import numpy as np

from fitprof.session.timing.marks import Mark
from fitprof.session.timing.stretches import Stretches
from tests.records import noise


def _every(period, extra, steps):
    return extra * (np.arange(steps) % period == period - 1)


def _jitter(random, steps, spread=0.05):
    return np.exp(random.normal(0, spread, steps))


# Each gives factors around a level that never changes.
NOISES = {
    "jitter, drift and spikes": lambda r, n: noise(r.integers(1 << 30), n),
    "batches of any length": lambda r, n: _jitter(r, n, 0.5),
    "two sizes of batch": lambda r, n: r.choice([0.5, 2.0], n, p=[0.7, 0.3]),
    "heavy tails": lambda r, n: 0.8 + 0.2 * r.pareto(1.5, n),
    "accumulation": lambda r, n: _jitter(r, n) + _every(16, 6, n),
    "workers that deliver together": lambda r, n: _jitter(r, n) + _every(8, 15, n),
    "a long pause every 200 steps": lambda r, n: _jitter(r, n) + _every(200, 150, n),
    "batches sorted by length, 50 at a time": lambda r, n: (
        _jitter(r, n) * (1.6 - np.arange(n) % 50 / 50)
    ),
}


def steady(kind, seed, steps, step_ms):
    return step_ms * NOISES[kind](np.random.default_rng(seed), steps)


def cut(times_ms, stretches=None):
    """As a run books them: in lots of at least 100 ms."""
    stretches, booked_ns = stretches or Stretches(on_device=False), 0.0
    for count, total_ns in enumerate((1e6 * np.cumsum(times_ms)).tolist(), 1):
        if total_ns - booked_ns >= 1e8 or count == len(times_ms):
            stretches.add(Mark(count, count, count, total_ns, {"forward": total_ns}))
            booked_ns = total_ns
    return stretches
