"""Logs a plan as a run of its own."""

from pathlib import Path

from msgspec.structs import asdict

from fitprof.record.parts import Tracking
from fitprof.record.plan import PlanTable
from fitprof.render import markdown, plans
from fitprof.tracking.store import Metric, Store, now_ms
from fitprof.tracking.writer import DESCRIPTION

_SETTINGS = (
    *("gpu", "devices", "strategy", "precision", "checkpointing", "accumulation"),
    *("tensor_parallel", "pipeline_parallel", "master_weights", "quantize", "offload"),
    *("one_unit", "by_deepspeed"),
)


def log_plan(plan: PlanTable, files: list[Path], uri: str, experiment: str, name: str) -> Tracking:
    """Its params and metrics are the recommended option's, or else the first's."""
    store, now = Store(uri), now_ms()
    run = store.create_run(store.open_experiment(experiment).experiment_id, name, now, {})
    figures = asdict(plan.recommended or plan.options[0])
    params = {f"plan.{key}": str(figures.pop(key)) for key in _SETTINGS}
    numbers = {key: value for key, value in figures.items() if isinstance(value, int | float)}
    metrics = [Metric(f"plan/{key}", float(value), now, 0) for key, value in numbers.items()]
    description = f"{markdown.text(plans.recommendation(plan))}\n\nThe plan is `plan/plan.html`."
    store.log(run, metrics, params, {DESCRIPTION: description})
    for file in files:
        store.upload(run, file, "plan")
    store.end_run(run, "FINISHED", now_ms())
    return store.location(run, "plan")
