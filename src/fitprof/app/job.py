"""One job of `fitprof-train`."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf

from fitprof.app.first_batch import ALONE, ONE_STEP, at_first_batch
from fitprof.app.plan import plan_job, request_of
from fitprof.app.schema import Task
from fitprof.collect.estimate import estimate_step
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.isolation.child import ChildFailed, NoChild
from fitprof.estimator.planning.result import Plan
from fitprof.loops.lightning.description import describe
from fitprof.record.redact import hide_keys, redact_override, redact_text, without_user
from fitprof.render import pages, terminal
from fitprof.settings import Settings, SettingsError, unless_none
from fitprof.tracking.destination import DEFAULT_EXPERIMENT, resolve_uri
from fitprof.tracking.errors import StoreError
from fitprof.tracking.plans import log_plan
from fitprof.tracking.store import Store
from fitprof.tune.protocol import trial_folder


def run(config: Any) -> None:
    hydra = HydraConfig.get()
    if hydra.runtime.cwd not in sys.path:  # for the user's own `_target_`
        sys.path.append(hydra.runtime.cwd)
    seed_everything(config.seed, workers=True, verbose=False)
    with _refusing(SettingsError):
        hide_keys(Settings(secret_keys=config.profiler.secret_keys).secret_keys)
    given = unless_none(config.mlflow.tracking_uri) or unless_none(config.profiler.tracking_uri)
    uri = resolve_uri(given, hydra.runtime.cwd)
    named = unless_none(config.profiler.experiment) or unless_none(config.mlflow.experiment)
    experiment = named or DEFAULT_EXPERIMENT
    by_overrides = _run_name() if config.profiler.store_config else "fitprof-train"
    run_name = unless_none(config.mlflow.run_name) or by_overrides
    only_timing = (
        {"benchmark": True, "trace": False, "modules": False}
        if config.task is Task.benchmark
        else {}
    )

    def build() -> Any:
        return _build(config, "model", num_classes=getattr(data, "num_classes", 10))

    def fit(model: Any, callback: Callback, **settings: Any) -> None:
        _trainer(config, callback, **settings).fit(model, datamodule=data)

    with _refusing(InstantiationException):
        profiler = instantiate(
            config.profiler, tracking_uri=uri, experiment=experiment, **only_timing
        )
        data = _build(config, "data")
        if config.task is Task.plan:
            with _refusing(ValueError, Obstacle, NoChild, ChildFailed):
                plan = plan_job(config, request_of(config), build, fit)
            _deliver(plan, uri, experiment, run_name)
            return
        model = build()
    if config.task is Task.estimate:
        _print_estimate(config, partial(fit, model, **ALONE, **ONE_STEP))
        return
    more = ONE_STEP if config.task is Task.benchmark else {}
    fit(model, profiler, logger=_logger(uri, experiment, run_name), **more)


@contextmanager
def _refusing(*kinds: type[Exception]) -> Iterator[None]:
    """These are faults of the config, so a traceback would not help."""
    try:
        yield
    except kinds as error:
        print(f"fitprof-train: {redact_text(str(error.__cause__ or error))}", file=sys.stderr)
        sys.exit(2)


def _trainer(config: Any, callback: Callback, **settings: Any) -> Any:
    """Objects go past `instantiate`, which would copy them."""
    own = (
        instantiate(config.trainer.callbacks, _convert_="all")
        if "callbacks" in config.trainer
        else []
    )
    make = instantiate(config.trainer, _partial_=True, _convert_="all")
    folder = make.keywords.get("default_root_dir", HydraConfig.get().runtime.output_dir)
    return make(callbacks=[callback, *own], default_root_dir=folder, **settings)


def _build(config: Any, group: str, **defaults: Any) -> Any:
    """When only `_target_` is swapped, the sample's keys that the new class lacks are left out."""
    node = config[group]
    overridden = {o.lstrip("+").partition("=")[0] for o in HydraConfig.get().overrides.task}
    values: Any = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    values |= {key: value for key, value in defaults.items() if values.get(key, value) is None}
    if f"{group}._target_" in overridden:
        with suppress(ImportError):  # `instantiate` says it better
            takes = inspect.signature(get_object(node._target_)).parameters
            values = {k: v for k, v in values.items() if k in takes or f"{group}.{k}" in overridden}
    return instantiate(values, _convert_="all")


def _run_name() -> str:
    """In a sweep, only what is swept: MLflow's tables cut long names short."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    typed = {argument.lower() for argument in sys.argv}
    swept = [override for override in overrides if override.lower() not in typed]
    return " ".join(map(redact_override, swept or overrides))[:200] or "default"


def _logger(uri: str, experiment: str, run_name: str) -> MLFlowLogger | bool:
    """Lightning's logger would race other jobs for a new store, and die with a dead server."""
    if trial_folder():  # even a silent one would create the store
        return False
    try:
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            experiment = Store(uri).open_experiment(experiment).name
    except StoreError as error:
        warnings.warn(
            f"Training without a logger. MLflow at {without_user(uri)}: {error}", stacklevel=1
        )
        return False
    return MLFlowLogger(experiment, run_name, uri)


def _print_estimate(config: Any, fit: Callable[[Callback], None]) -> None:
    usual = {key: ALONE[key] for key in ("devices", "num_nodes", "strategy")}
    if ignored := [f"trainer.{key}" for key in usual if config.trainer[key] != usual[key]]:
        message = (
            f"task=estimate is for one device of this machine. It ignores {', '.join(ignored)}"
        )
        print(f"fitprof-train: warning: {message}, which task=plan reads.", file=sys.stderr)
    if any(each.lstrip("+").startswith("plan") for each in HydraConfig.get().overrides.task):
        print("fitprof-train: warning: task=estimate ignores the plan group.", file=sys.stderr)

    def work(trainer: Any, batch: Any) -> Any:
        run = describe(trainer, "fit", None)
        return estimate_step(run, batch, 0, config.profiler.estimate_timeout_s)

    outcome = at_first_batch(fit, work)
    if isinstance(outcome, str):
        sys.exit(f"fitprof-train: there is no estimate: {outcome}")
    terminal.emit(terminal.estimate(outcome[0]))


def _deliver(plan: Plan, uri: str, experiment: str, run_name: str) -> None:
    terminal.emit(str(plan))
    folder = Path(HydraConfig.get().runtime.output_dir)
    files = [folder / "plan.html", folder / "plan.json"]
    files[0].write_text(pages.plan(plan), encoding="utf-8")
    files[1].write_bytes(msgspec.json.encode(plan))
    terminal.emit(f"\nThe plan is in {files[0]}")
    try:
        terminal.emit(
            terminal.location(log_plan(plan, files, uri, experiment, run_name), files[0].name)
        )
    except StoreError as error:
        warnings.warn(f"The plan is not in MLflow at {without_user(uri)}: {error}", stacklevel=1)
