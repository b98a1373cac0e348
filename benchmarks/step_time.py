"""Fits the time model's constants, and measures its error on models that the fit has not seen.

python -m benchmarks.step_time FOLDER_OF_THE_TABLES FOLDER_FOR_TAPES

Nine rows of timm's table are left out, since today's timm builds other models under their names.
With a whole GPU left out of the fit, the mean error is 5% for an A100 SXM, and 15% to 16% for a
V100, an A100 PCIe and an H100.
"""

import re
import sys
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from benchmarks import gpu_times
from benchmarks.common import judge, show
from fitprof.estimator.devices import gpu_table
from fitprof.estimator.planning.constants import Constants
from fitprof.estimator.planning.rank import program_of
from fitprof.estimator.planning.setting import Setting, Sharding
from fitprof.estimator.planning.timing import Timeline

ASSUMED = ("operator_us", "link", "hop_us")  # the tables' jobs are too large to tell these
FITTED = [name for name in Constants._fields if name not in ASSUMED]
FOLDS = 6
# The fit starts from no knowledge of the answer: half of every limit, and 3 µs a kernel.
START = np.log([3 if name.endswith("_us") else 0.5 for name in FITTED])


class Timed(NamedTuple):
    table: str
    family: str
    gpu: str
    timeline: Timeline
    ms: float


def _family(table, model):
    """An image model's variants, such as resnet50 and tf_resnet101d, are held out together."""
    if table != "images_amp":
        return model
    return re.match(
        "[a-z]+?(?=v\\d|[^a-z]|$)", re.sub("^(tf|legacy|dm|nf|eca|ese|gc)_", "", model)
    )[0]


def timed_steps(folder, cache):
    for table in gpu_times.TABLES:
        for row in gpu_times.rows(folder, table):
            tape = gpu_times.tape(table, row, cache)
            if isinstance(tape, str):
                print(f"left out: {row['model']}, since {tape}")
                continue
            sharding, ms = (
                None,
                row.get("step_ms") or row.get("forward_ms", 0) + row.get("backward_ms", 0),
            )
            if table == "decoders_fsdp":
                reduced = getattr(torch, row["reduce_dtype"])
                sharding = Sharding(True, row["sharding"] == "FULL_SHARD", torch.bfloat16, reduced)
                ms = 1000 * row["batch"] * row["sequence"] / row["tokens_per_s_per_gpu"]
            devices, accumulation = row.get("gpus", 1), row.get("accumulation", 1)
            program = program_of(tape, Setting(devices, False, sharding, "", False, accumulation))
            gpu = gpu_table.named(row["gpu"])
            timeline = Timeline(tape.calls, program, gpu, devices, accumulation, lambda _: False)
            yield Timed(table, _family(table, row["model"]), gpu.name, timeline, ms)


def errors(constants, steps):
    return np.array([sum(step.timeline.times(constants)) / step.ms - 1 for step in steps])


def _constants(logarithms):
    return Constants(**dict(zip(FITTED, np.exp(logarithms).tolist())))


def fit(steps):
    """Each table weighs the same, and a row that is over a tenth off counts less than squared."""
    tables = [step.table for step in steps]
    weights = np.array([tables.count(table) ** -0.5 for table in tables])

    def residuals(logarithms):
        off = np.log1p(errors(_constants(logarithms), steps))
        robust = off / (1 + (off / 0.1) ** 2) ** 0.25
        return np.r_[weights * robust, 0.003 * (logarithms - START)]

    return _constants(least_squares(residuals, START, ftol=1e-3).x)


def held_out_errors(steps, groups):
    """Each step's error, by constants that were fitted without its group."""
    found, groups = np.zeros(len(steps)), np.array(groups)
    for group in set(groups):
        constants = fit([step for step, own in zip(steps, groups) if own != group])
        found[groups == group] = errors(constants, [s for s, g in zip(steps, groups) if g == group])
    return abs(found)


def _folds(steps):
    families = {
        table: sorted({s.family for s in steps if s.table == table}) for table in gpu_times.TABLES
    }
    return [families[step.table].index(step.family) % FOLDS for step in steps]


if __name__ == "__main__":
    steps = list(timed_steps(*sys.argv[1:3]))
    fitted = fit(steps)
    rows = [(name, getattr(Constants(), name), f"{getattr(fitted, name):.3g}") for name in FITTED]
    show("Constants", ["", "shipped", "fitted on all"], rows)

    tables, gpus = (np.array([getattr(step, key) for step in steps]) for key in ("table", "gpu"))
    shipped, unseen = abs(errors(Constants(), steps)), held_out_errors(steps, _folds(steps))
    rows = []
    for table in gpu_times.TABLES:
        own = tables == table
        figures = (
            shipped[own].mean(),
            unseen[own].mean(),
            np.quantile(unseen[own], 0.9),
            unseen[own].max(),
        )
        rows.append([table, own.sum(), *(f"{figure:.1%}" for figure in figures)])
    show(
        "Absolute error",
        ["", "steps", "mean, shipped", "mean, held out", "90th percentile", "largest"],
        rows,
    )
    means = [unseen[tables == table].mean() for table in gpu_times.TABLES]
    judge("a mean error of at most 10% on each table, on models left out", max(means) <= 0.1)

    # The image models ran on one GPU, and no other row tells of convolutions.
    others = [step for step in steps if step.table != "images_amp"]
    gpus = gpus[tables != "images_amp"]
    unseen = held_out_errors(others, gpus)
    show(
        "A GPU left out",
        ["", "mean"],
        [(g, f"{unseen[gpus == g].mean():.1%}") for g in sorted(set(gpus))],
    )
