"""`fitprof-train task=plan`: the plan that a config asks for."""

from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from omegaconf import OmegaConf

from fitprof.app.first_batch import ALONE, ONE_STEP, OnMeta, at_first_batch
from fitprof.estimator.planning import blocks
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.result import Plan, make_plan
from fitprof.loops.lightning.planning import count_devices, planned_step

_CLASSES = {"DDPStrategy": "ddp", "FSDPStrategy": "fsdp", "ModelParallelStrategy": "fsdp2"}


def _devices(trainer: Mapping[str, Any]) -> int:
    if count := count_devices(trainer["devices"], trainer["num_nodes"]):
        return count
    raise ValueError(f"a plan needs a number of devices, not trainer.devices={trainer['devices']}")


def _strategy(given: Any) -> Any:
    """By the plan's name for it. An unknown one stays as it is, and is refused."""
    if isinstance(given, Mapping):
        name = str(given.get("_target_")).rpartition(".")[2]
        sharding = given.get("sharding_strategy", "FULL_SHARD")
        if name == "DeepSpeedStrategy":
            offloads = "_offload" * bool(given.get("offload_optimizer"))
            return f"deepspeed_stage_{given.get('stage', 2)}{offloads}"
        by_sharding = {"FULL_SHARD": _CLASSES.get(name, name), "SHARD_GRAD_OP": "zero2"}
        return by_sharding.get(sharding, sharding)
    return given


def request_of(config: Any) -> Request:
    own: Any = OmegaConf.to_container(config.plan, resolve=True)
    trainer: Any = OmegaConf.to_container(config.trainer, resolve=True)
    trainers: dict[str, Callable[[], Any]] = {
        "devices": lambda: _devices(trainer),
        "strategy": lambda: _strategy(trainer["strategy"]),
        "precision": lambda: trainer["precision"],
        "accumulation": lambda: trainer["accumulate_grad_batches"],
    }
    given = trainer["strategy"] if own["strategy"] is None else None
    if isinstance(given, Mapping):
        own["offload"] = own["offload"] or ("all" if given.get("cpu_offload") else None)
        own["tensor_parallel"] = own["tensor_parallel"] or given.get("tensor_parallel_size")
    own |= {key: read() for key, read in trainers.items() if own[key] is None}
    del own["block"]
    request = Request(**own | {"tensor_parallel": own["tensor_parallel"] or 1})
    if _is_one_unit(given):
        request.shard_as({"in_blocks": False})
    return request


def _is_one_unit(strategy: Any) -> bool:
    if not isinstance(strategy, Mapping):
        return str(strategy).startswith("fsdp")
    is_fsdp = str(strategy.get("_target_")).endswith("FSDPStrategy")
    return is_fsdp and not strategy.get("auto_wrap_policy")


def _samples(config: Any, loader: Any) -> int | None:
    """Those of the whole job, where its epochs alone say how long it is."""
    trainer, dataset = config.trainer, getattr(loader, "dataset", None)
    whole_epochs = trainer.max_steps == -1 and trainer.limit_train_batches is None
    if whole_epochs and (trainer.max_epochs or 0) > 0 and isinstance(dataset, Sized):
        return int(trainer.max_epochs * len(dataset))
    return None


def plan_job(
    config: Any, request: Request, build: Callable[[], Any], fit: Callable[..., None]
) -> Plan:
    """`build` makes the model. `fit` takes that, a callback, and arguments for the Trainer."""
    block = config.plan.block  # a name, or a list of names

    def work(trainer: Any, batch: Any) -> Plan:
        blocks.find(trainer.lightning_module, block)  # a wrong name is no fault of the step's
        if request.samples is None and request.tokens is None:
            request.samples = _samples(config, trainer.train_dataloader)
        step = planned_step(trainer, batch, 0, block)
        step.device = torch.device("cuda", 0)
        return make_plan(Planner(step, may_copy=False), request)

    def plan(model: Any, strategy: Any) -> Plan:
        settings = {**ALONE, **ONE_STEP, "strategy": strategy}
        settings |= {"accelerator": "cpu", "precision": "32-true", "accumulate_grad_batches": 1}
        return at_first_batch(partial(fit, model, **settings), work)

    with suppress(Exception):  # a model may need its weights, to be built or to be set up
        with torch.device("meta"):
            model = build()
        return plan(model, OnMeta())
    return plan(build(), "auto")
