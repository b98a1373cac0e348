"""Simulated runs."""

import numpy as np

from fitprof.profile import Profile
from fitprof.record.parts import PHASES, Point, Setup, Steps, Totals

HEALTHY = {"loader": 1, "transfer": 1, "forward": 30, "backward": 60, "optimizer": 7, "other": 1}


def simulated(factors=None, batch_size=32, name="run", **phases_ms):
    """A run whose n-th step takes `factors[n]` times the given phases."""
    factors = np.ones(200) if factors is None else np.asarray(factors, dtype=float)
    phases = HEALTHY | phases_ms
    total, mean = sum(phases.values()), float(factors.mean())
    series = [
        Point(
            step=n,
            steps=1,
            global_step=n,
            clean=1,
            total_ms=total * f,
            samples=batch_size,
            phases_ms=[phases[p] * f for p in PHASES],
        )
        for n, f in enumerate(factors.tolist())
    ]
    means = {phase: ms * mean for phase, ms in phases.items()}
    return Profile(
        id="0" * 32,
        name=name,
        status="finished",
        setup=Setup(model="Net", device="cpu", batch_size=batch_size, num_workers=0, cpu_cores=8),
        totals=Totals(
            steps=len(series),
            samples=batch_size * len(series),
            epochs=1,
            wall_s=total * mean * len(series) / 1000,
        ),
        steps=Steps(
            count=len(series),
            total_ms=total * mean,
            phases_ms=means,
            p50_ms=total,
            p95_ms=total,
            samples=batch_size,
        ),
        series=series,
    )


def noise(seed, steps=300):
    """Jitter, a wandering drift, and spikes."""
    random = np.random.default_rng(seed)
    drift = np.zeros(steps)
    for n in range(1, steps):
        drift[n] = 0.97 * drift[n - 1] + random.normal(0, 0.008)
    spikes = np.where(random.random(steps) < 0.01, random.uniform(1, 3, steps), 0)
    return np.exp(drift + random.normal(0, 0.05, steps)) + spikes
