"""How often `fitprof compare --fail-over 5%` fails, on seeded, simulated runs."""

from benchmarks.common import show
from tests.analysis.test_gate import failure_rates

SLOWDOWNS, TRIALS = (0, 0.05, 0.10, 0.15, 0.30), 1000


def main():
    rows = []
    for run_to_run in (0, 0.05):
        for runs in (1, 3):
            rates = failure_rates(SLOWDOWNS, TRIALS, runs, run_to_run)
            rows.append([f"{run_to_run:.0%}", runs, *(f"{rate:.1%}" for rate in rates)])
    headers = ["run-to-run noise", "runs per side", *(f"{each:.0%} slower" for each in SLOWDOWNS)]
    show(f"Failed builds, of {TRIALS:,} trials", headers, rows)


if __name__ == "__main__":
    main()
