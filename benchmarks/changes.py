"""How often a steady run gets a false change, and how well a true one is found. It is simulated."""

import sys
from itertools import product
from statistics import median

import numpy as np

from benchmarks.common import judge, show
from tests.step_times import NOISES, cut, steady

RUNS = ((10, 3000), (35, 3000), (300, 3000), (5000, 1000))  # ms a step, and steps
FACTORS = (1.2, 1.5, 5.0)


def false_changes(kind, seeds):
    return [
        cut(steady(kind, seed, steps, step_ms)).changes > 0
        for seed, (step_ms, steps) in product(seeds, RUNS)
    ]


def found(kind, seeds, factor):
    """For each run, by how many steps the change is misplaced. None if it is missed."""
    for seed, (step_ms, steps) in product(seeds, RUNS):
        times = steady(kind, seed, 2 * steps, step_ms) * np.repeat([1, factor], steps)
        errors = [abs(each.step - steps) for each in cut(times).result()[1:]]
        yield min(errors) if errors and min(errors) < steps / 10 else None


if __name__ == "__main__":
    first = int(sys.argv[1]) if sys.argv[1:] else 1000  # the limits were set on the seeds below 100
    rows, false = [], []
    for kind in NOISES:
        false += (wrong := false_changes(kind, range(first, first + 10)))
        rows.append([kind, f"{sum(wrong)} of {len(wrong)}"])
        for factor in FACTORS:
            errors = list(found(kind, range(first, first + 3), factor))
            hits = [error for error in errors if error is not None]
            rows[-1].append(f"{len(hits)} of {len(errors)}" + f", {median(hits or [0]):.0f} off")
    show("Changes", ["noise", "false", *(f"found at {each}×" for each in FACTORS)], rows)
    judge(
        f"at most 1 of 20 has a false change ({sum(false)} of {len(false)})", np.mean(false) <= 0.05
    )
