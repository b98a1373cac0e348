"""How long fitprof's own work holds up `make run`'s training: the profile's `profiler_s`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import fitprof
from benchmarks.common import judge, mean_with_interval, show

ROUNDS, MOST_S = 10, 0.65


def one_run():
    with tempfile.TemporaryDirectory() as folder:
        code = "from fitprof.app.main import main; main()"
        subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, check=True)
        (file,) = Path(folder).glob("outputs/*/*/*/profile.json")
        totals = fitprof.load(file).totals
    return totals.profiler_s, totals.profiler_s / totals.wall_s


if __name__ == "__main__":
    seconds, shares = zip(*(one_run() for _ in range(ROUNDS)))
    row = [mean_with_interval(seconds), mean_with_interval(shares, 3)]
    show(f"fitprof's own work, over {ROUNDS} runs", ["s", "share of the fit"], [row])
    judge(f"it takes at most {MOST_S} s", sum(seconds) / ROUNDS <= MOST_S)
