"""The run's wall time, split into steps, validation, checkpoints and the rest."""

from fitprof.record.parts import Record


def split(record: Record) -> dict[str, float]:
    """Seconds, the most first. The first release stored only some of them."""
    totals = record.totals
    spent = {
        "steps": totals.steps_s,
        "set-up": totals.setup_s,
        "epoch hooks": totals.epoch_hooks_s,
        "starting loaders": totals.loader_startup_s,
        "validation": totals.validation_s,
        "checkpoints": totals.checkpoint_s,
        "fitprof": totals.profiler_s,
        "unaccounted": totals.unaccounted_s,
    }
    return dict(sorted(((k, s) for k, s in spent.items() if s), key=lambda item: -item[1]))


def share_of_run(record: Record, ms_per_step: float) -> float | None:
    totals = record.totals
    return min(1.0, ms_per_step * totals.steps / 1000 / totals.wall_s) if totals.wall_s else None
