"""What the benchmarks share."""

import logging
import os
import warnings
from statistics import fmean

from fitprof.render import terminal
from fitprof.render.views import Table

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["KINETO_LOG_LEVEL"] = "6"
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


def show(title, headers, rows):
    print(
        terminal.table(Table(title, headers, [list(map(str, row)) for row in rows])),
        end="\n\n",
        flush=True,
    )


def judge(target, met):
    print(f"{'met' if met else 'MISSED'}: {target}", flush=True)


def mean_with_interval(values, digits=2):
    """With its 95% confidence interval."""
    from scipy import stats  # which `make gpu-check` does without

    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{fmean(values):.{digits}f} ± {half:.{digits}f}"
