"""Fits the time model's constants, and measures its error on models that the fit has not seen.

python -m benchmarks.step_time FOLDER_OF_THE_TABLES FOLDER_FOR_TAPES

It takes about an hour. The rows of timm's table for which today's timm builds another model are
left out.
"""

import random
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks import gpu_times
from benchmarks.common import judge, show
from fitprof.estimator import memory
from fitprof.estimator.devices.allocator import OutOfMemory
from fitprof.estimator.planning.constants import Constants
from fitprof.estimator.planning.layouts.divider import Divider
from fitprof.estimator.planning.layouts.part import CannotDivide
from fitprof.estimator.planning.links import Links
from fitprof.estimator.planning.rank import programs_of, timeline_of
from fitprof.estimator.planning.rows import available_bytes
from fitprof.estimator.planning.timing import JobTimeline

NOT_FITTED = ("attention", "hopper_attention", "streaming", "kernel_us")
NOT_FITTED += ("host_gb_per_s", "pcie_gb_per_s")
FITTED = [name for name in Constants._fields if name not in NOT_FITTED]
FOLDS, STEPS_OF_A_PART = 4, 400
# The fit starts from no knowledge of the answer: half of every limit, and 20 µs for each delay.
# A shorter one would leave the host's time hidden behind the device's, without a gradient.
START = np.log([20 if name.endswith("_us") else 0.5 for name in FITTED])
LIMITS = np.log([1000 if name.endswith("_us") else 1 for name in FITTED])
LLAMA = "llama_3d_h100"
TARGETS = {"gpt_3d_a100, one node": 0.084, "gpt_3d_a100, several nodes": 0.147, LLAMA: 0.15}


class Timed(NamedTuple):
    part: str  # of a table
    family: str
    timeline: JobTimeline
    ms: float
    row: dict


def _family(table, model):
    """An image model's variants, such as resnet50 and tf_resnet101d, are held out together."""
    if table != "images_amp":
        return model
    return re.match(
        "[a-z]+?(?=v\\d|[^a-z]|$)", re.sub("^(tf|legacy|dm|nf|eca|ese|gc)_", "", model)
    )[0]


def programs(table, row, tape, divider):
    setting = gpu_times.setting(table, row)
    stages = divider.stages(tape, setting, divider.blocks_of_stages(tape, setting))
    return programs_of(stages, setting)


def _rows(folder, table):
    for row in gpu_times.rows(folder, table):
        nodes = ", one node" if row.get("gpus", 1) <= 8 else ", several nodes"
        yield table + nodes * (table == "gpt_3d_a100"), row
    if Path(folder, "unfitted", f"{table}.csv").exists():
        yield from (
            (f"unfitted/{table}", row) for row in gpu_times.rows(f"{folder}/unfitted", table)
        )


def timed_steps(folder, cache, tables=gpu_times.TABLES):
    divider = Divider()
    for table in tables:
        for part, row in _rows(folder, table):
            if (ms := gpu_times.batch_ms(table, row)) is None:
                continue
            model = row.get("model") or f"{row['layers']} × {row['width']}"
            if isinstance(tape := gpu_times.tape(table, row, cache), str):
                print(f"left out: {model}, since {tape}")
                continue
            links = Links(gpu_times.gpu(table, row), gpu_times.setting(table, row))
            timeline = timeline_of(programs(table, row, tape, divider), links, lambda _: False)
            yield Timed(part, _family(table, model), timeline, ms, row)


def errors(constants, steps):
    return np.array([sum(step.timeline.times(constants)) / step.ms - 1 for step in steps])


def _constants(logarithms):
    return Constants(**dict(zip(FITTED, np.exp(logarithms).tolist())))


def _by(key, items):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def target(part):
    return TARGETS.get(part, 0.1)


def fit(steps):
    """Each part's errors count against its target, and a row over 5% off less than squared."""
    # That cluster's network scaled badly, and stands for no other.
    steps = [step for step in steps if step.part != LLAMA or step.row["gpus"] <= 8]
    parts = _by(lambda step: step.part, steps).values()
    drawn = [random.Random(0).sample(part, min(len(part), STEPS_OF_A_PART)) for part in parts]
    weights = np.array([len(part) ** -0.5 * 0.1 / target(s.part) for part in drawn for s in part])
    steps = [step for part in drawn for step in part]

    def residuals(logarithms):
        off = np.log1p(errors(_constants(logarithms), steps))
        robust = off / (1 + (off / 0.05) ** 2) ** 0.25
        return np.r_[weights * robust, 0.003 * (logarithms - START)]

    return _constants(least_squares(residuals, START, ftol=1e-4, bounds=(-np.inf, LIMITS)).x)


def held_out_errors(steps):
    """Each step's error, by constants that were fitted without its model."""
    tables = _by(lambda step: step.part.removeprefix("unfitted/").split(",")[0], steps).values()
    fold_of = {}
    for table in tables:
        families = sorted({step.family for step in table})
        fold_of |= {id(step): families.index(step.family) % FOLDS for step in table}
    found, folds = np.zeros(len(steps)), np.array([fold_of[id(step)] for step in steps])
    for fold in range(FOLDS):
        constants = fit([step for step, own in zip(steps, folds) if own != fold])
        found[folds == fold] = errors(constants, [s for s, own in zip(steps, folds) if own == fold])
    return found


def fits(row, cache, divider):
    limit = available_bytes(gpu_times.gpu(LLAMA, row), row["gpus"])
    tape = gpu_times.tape(LLAMA, row, cache)
    try:
        for _, program in programs(LLAMA, row, tape, divider):
            memory.replay(program, program.sizes(tape.sizes), True, limit)
    except (OutOfMemory, CannotDivide):
        return False
    return True


def show_errors(steps, unseen):
    parts, shipped, rows = np.array([s.part for s in steps]), abs(errors(Constants(), steps)), []
    for part in dict.fromkeys(parts):
        own = abs(unseen[parts == part])
        figures = (shipped[parts == part].mean(), own.mean(), *np.quantile(own, (0.5, 0.9)))
        rows.append([part, len(own), *(f"{figure:.1%}" for figure in figures)])
        kind, error = ("median", figures[2]) if part == LLAMA else ("mean", figures[1])
        most = target(part)
        judge(f"{part}: a {kind} error of at most {most:.1%} on models left out", error <= most)
    headers = ["", "steps", "mean, shipped", "mean, held out", "median", "90th percentile"]
    show("Absolute error", headers, rows)


def show_choices(folder, cache, steps, unseen):
    """What fits, and how much slower than the best layout the first choice was."""
    divider, rows = Divider(), gpu_times.rows(folder, LLAMA)
    fitting = {row["job"]: fits(row, cache, divider) for row in rows}
    for outcome, jobs in _by(lambda row: row["outcome"], rows).items():
        right = np.mean([fitting[row["job"]] == (outcome == "ran") for row in jobs])
        judge(f"the right call for 90% of the jobs marked {outcome}: {right:.1%}", right >= 0.9)
    timed = [(s.row, error) for s, error in zip(steps, unseen) if s.part == LLAMA]
    losses = []
    for (model, gpus), jobs in _by(lambda job: (job[0]["model"], job[0]["gpus"]), timed).items():
        first, _ = max(
            jobs,
            key=lambda job: (fitting[job[0]["job"]], job[0]["tokens_per_s_per_gpu"] / (1 + job[1])),
        )
        best = max(row["tokens_per_s_per_gpu"] for row, _ in jobs)
        losses.append((model, gpus, len(jobs), 1 - first["tokens_per_s_per_gpu"] / best))
    headers = ["model", "GPUs", "layouts", "behind the best"]
    show("The first choice", headers, [(*row, f"{loss:.1%}") for *row, loss in losses])
    judge("every first choice within 10% of the best", max(row[-1] for row in losses) <= 0.1)


if __name__ == "__main__":
    steps = list(timed_steps(*sys.argv[1:3]))
    fitted = fit(steps)
    rows = [(name, getattr(Constants(), name), f"{getattr(fitted, name):.3g}") for name in FITTED]
    show("Constants", ["", "shipped", "fitted on all"], rows)
    unseen = held_out_errors(steps)
    show_errors(steps, unseen)
    show_choices(*sys.argv[1:3], steps, unseen)
