"""`fitprof tune` against whole fits that a separate stopwatch times. It takes about an hour.

Name `candidates`, `grid`, `tuned` or a project of `tuned_jobs` to run that part alone.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.common import judge, show
from fitprof.record.tuning import spelled

ROUNDS, PAIRS = 3, 4
BIN = Path(sys.executable).parent
PATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
JOBS = [sys.executable, "-m", "benchmarks.tuned_jobs"]
PROJECTS = ("monai", "trl", "forecasting", "lightly")


def run(command, **variables):
    environment = os.environ | {"PYTHONPATH": PATH} | variables
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def stopwatch_s(command, **variables):
    return float(re.search(r"stopwatch (\S+)", run(command, **variables))[1])


def tune(command, *options):
    began = time.perf_counter()
    result = json.loads(run([BIN / "fitprof", "tune", "--json", *options, "--", *command]))
    return result, time.perf_counter() - began


def stated(result):
    if result["interval"] is None:
        return result["status"]
    return "{:.2f} ({:.2f} to {:.2f})".format(result["speedup"], *result["interval"])


def candidates():
    """A candidate is a setting that was tried against another, and won or was decided to lose."""
    result, took_s = tune([*JOBS, "monai"], "--budget", "3m")
    tried = {spelled(row["changes"]) for row in result["trials"] if row["changes"]}
    decided = len(tried) - sum(not each["decided"] for each in result["losers"])
    row = [len(result["trials"]), len(tried), decided, stated(result), round(took_s)]
    show("MONAI in 3 minutes", ["trials", "candidates", "decided", "stated", "took, s"], [row])
    judge("at least six candidates decided", decided >= 6 and took_s <= 180)


def grid():
    def fit_s(workers, threads):
        changes = {"num_workers": workers, "threads": threads}
        return stopwatch_s([*JOBS, "decoding", json.dumps(changes)])

    def medians(cells):
        rounds = [[fit_s(*cell) for cell in cells] for _ in range(ROUNDS)]
        return dict(zip(cells, map(median, zip(*rounds))))

    cores = len(os.sched_getaffinity(0))
    result, tune_s = tune([*JOBS, "decoding"])
    began = time.perf_counter()
    times = medians([(w, t) for w in range(2 * cores + 1) for t in range(1, cores + 1)])
    grid_s, usual, best = time.perf_counter() - began, (0, cores), min(times, key=times.get)
    chosen = result["changes"].get("num_workers", 0), result["changes"].get("threads", cores)
    show("The grid", ["workers, threads", "s"], [[cell, f"{s:.2f}"] for cell, s in times.items()])
    # The grid's best is measured anew, since it is partly the luckiest of its cells.
    fresh = medians(list({usual, best, chosen}))
    ours, theirs = (fresh[usual] / fresh[cell] for cell in (chosen, best))
    show(
        f"A slow loader; tune states {stated(result)} after {len(result['trials'])} trials",
        ["", "workers, threads", "speed-up", "took, s"],
        [
            ["tune", chosen, f"{ours:.2f}", round(tune_s)],
            ["grid", best, f"{theirs:.2f}", round(grid_s)],
        ],
    )
    judge("the grid gains at least 1.3 times", theirs >= 1.3)
    judge("at least 90% of the grid's gain", ours - 1 >= 0.9 * (theirs - 1))
    judge("at most a third of the grid's time", 3 * tune_s <= grid_s)


def project(name):
    result, _ = tune([*JOBS, name])
    changes = json.dumps(result["changes"])
    pairs = [
        (stopwatch_s([*JOBS, name]), stopwatch_s([*JOBS, name, changes]))
        for _ in range(PAIRS if result["changes"] else 0)
    ]
    real = geometric_mean([before / after for before, after in pairs] or [1.0])
    row = [spelled(result["changes"]), stated(result), f"{real:.2f}"]
    row += [f"{result['baseline_s']:.1f}", ", ".join(f"{a:.1f}/{b:.1f}" for a, b in pairs)]
    show(name, ["changes", "stated", "real", "projected s", "real s"], [row])
    low, high = result["interval"] or (1, 1)
    judge(f"{name}: in the interval", result["status"] == "faster" and low <= real <= high)


def tuned():
    results = [tune([*JOBS, "tuned"], "--budget", "75s")[0] for _ in range(10)]
    rows = [[spelled(each["changes"]), each["status"], len(each["trials"])] for each in results]
    show("A script that is already tuned", ["changes", "status", "trials"], rows)
    judge("at most 1 of 10 recommends a change", sum(bool(r["changes"]) for r in results) <= 1)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("candidates", "grid", "tuned", *PROJECTS):
        globals()[part]() if part in globals() else project(part)
