"""The run's wall time, split into steps, validation, checkpoints and the rest."""

import math

from fitprof.record.parts import Record


def split(record: Record) -> dict[str, float]:
    """Seconds, the most first. The first release stored only some of them."""
    totals = record.totals
    spent = {
        "steps": totals.steps_s and totals.steps_s - slow_start_s(record),
        "warm-up": slow_start_s(record),
        "set-up": totals.setup_s,
        "epoch hooks": totals.epoch_hooks_s,
        "starting loaders": totals.loader_startup_s,
        "validation": totals.validation_s,
        "checkpoints": totals.checkpoint_s,
        "fitprof": totals.profiler_s,
        "unaccounted": totals.unaccounted_s,
    }
    return dict(sorted(((k, s) for k, s in spent.items() if s), key=lambda item: -item[1]))


def slow_start_s(record: Record) -> float:
    """The first step's seconds if it takes a tenth of the run and five steps' time, else 0."""
    first_s, steps = record.totals.first_step_s or 0.0, record.steps
    usual_s = steps.total_ms / 1000 if steps else math.inf
    return first_s if first_s >= max(1.0, 0.1 * record.totals.wall_s, 5 * usual_s) else 0.0


def share_of_run(record: Record, ms_per_step: float) -> float | None:
    """The clean steps may be slower than the others, so it is at most the run's largest part."""
    totals, spent_s = record.totals, ms_per_step * record.totals.steps / 1000
    if totals.steps_s:
        spent_s = min(spent_s, max(split(record).values()))
        if record.steps and ms_per_step <= record.steps.total_ms:
            spent_s = min(spent_s, totals.steps_s * ms_per_step / record.steps.total_ms)
    return min(1.0, spent_s / totals.wall_s) if totals.wall_s else None
