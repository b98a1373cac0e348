"""How often `--fail-over` fails a build, on simulated runs whose true slowdown is known."""

import numpy as np

from fitprof.analysis.gate import parse_fail_over
from fitprof.analysis.ranking import compare_all
from tests.records import noise, simulated


def failure_rates(slowdowns, trials, runs_per_side=1, run_to_run=0.0):
    """For each slowdown, the share of trials in which `--fail-over 5%` exits with 1.

    `run_to_run` is the standard deviation of a factor that all steps of one run share.
    """
    limits, failed = [parse_fail_over("5%")], dict.fromkeys(slowdowns, 0)
    levels = np.random.default_rng(0)
    for trial in range(trials):
        seeds = range(2 * runs_per_side * trial, 2 * runs_per_side * (trial + 1))
        runs = [levels.lognormal(0, run_to_run) * noise(seed) for seed in seeds]
        baseline = [simulated(steps) for steps in runs[:runs_per_side]]
        for slowdown in slowdowns:
            candidate = [simulated((1 + slowdown) * steps) for steps in runs[runs_per_side:]]
            failed[slowdown] += compare_all([baseline, candidate], [], limits).regression
    return [count / trials for count in failed.values()]


def test_false_alarms_are_rare_and_real_slowdowns_are_caught():
    equal, at_the_limit, slow = failure_rates((0, 0.05, 0.15), 200)
    assert equal < 0.05 and at_the_limit < 0.05 and slow > 0.9
