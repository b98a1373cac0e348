"""One job of `fitprof-train`."""

import inspect
import sys
import warnings
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf

from fitprof.app.schema import Task
from fitprof.collect.estimate import estimate_step
from fitprof.loops.lightning.description import describe
from fitprof.record.redact import redact_override, redact_text, without_user
from fitprof.render import terminal
from fitprof.tracking.destination import resolve_uri
from fitprof.tracking.store import StoreError
from fitprof.tracking.writer import experiment_id, open_store

_ONE_STEP = {"max_steps": 1, "limit_val_batches": 0, "enable_checkpointing": False}
_ONE_STEP |= {"enable_progress_bar": False, "enable_model_summary": False}


def run(config: Any) -> None:
    hydra = HydraConfig.get()
    if hydra.runtime.cwd not in sys.path:  # for the user's own `_target_`
        sys.path.append(hydra.runtime.cwd)
    seed_everything(config.seed, workers=True, verbose=False)
    uri = resolve_uri(config.mlflow.tracking_uri or config.profiler.tracking_uri, hydra.runtime.cwd)
    experiment = config.profiler.experiment or config.mlflow.experiment
    only_timing = (
        {"benchmark": True, "trace": False, "modules": False}
        if config.task is Task.benchmark
        else {}
    )
    try:
        profiler = instantiate(
            config.profiler, tracking_uri=uri, experiment=experiment, **only_timing
        )
        data = _build(config, "data")
        model = _build(config, "model", num_classes=getattr(data, "num_classes", 10))
    except InstantiationException as error:
        print(f"fitprof-train: {redact_text(str(error.__cause__ or error))}", file=sys.stderr)
        sys.exit(2)
    if config.task is Task.estimate:
        _print_estimate(config, model, data)
        return
    logger = _logger(uri, experiment, config.mlflow.run_name or _run_name())
    more = _ONE_STEP if config.task is Task.benchmark else {}
    _trainer(config, profiler, logger=logger, **more).fit(model, datamodule=data)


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
    try:
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            experiment_id(open_store(uri), experiment)
    except StoreError as error:
        warnings.warn(
            f"Training without a logger. MLflow at {without_user(uri)}: {error}", stacklevel=1
        )
        return False
    return MLFlowLogger(experiment, run_name, uri)


class _Estimated(Exception):
    """Ends a fit once its estimate is printed."""


class _EstimateOnly(Callback):
    """Prints the estimate of the first batch, and trains nothing."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        outcome = estimate_step(describe(trainer, "fit", None), batch, batch_idx, self._timeout_s)
        if isinstance(outcome, str):
            sys.exit(f"fitprof-train: there is no estimate: {outcome}")
        terminal.emit(terminal.estimate(outcome[1]))
        raise _Estimated


def _print_estimate(config: Any, model: Any, data: Any) -> None:
    callback = _EstimateOnly(config.profiler.estimate_timeout_s)
    alone = {"devices": 1, "num_nodes": 1, "strategy": "auto", "logger": False}
    with suppress(_Estimated):
        _trainer(config, callback, **alone, **_ONE_STEP).fit(model, datamodule=data)
