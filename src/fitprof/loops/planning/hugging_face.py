"""Plans the first training of a Hugging Face script."""

import json
import os
from collections.abc import Sized
from functools import wraps
from pathlib import Path
from typing import Any

import yaml

from fitprof.collect.steps.padding_free import is_padding_free, joined_samples
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.setting import HUGGING_FACE
from fitprof.loops.hugging_face_step import planned_step, precision_of, syncs_each_batch
from fitprof.loops.planning import script
from fitprof.loops.planning.deepspeed import zero_settings
from fitprof.loops.planning.job import ScriptJob
from fitprof.loops.trial import failures
from fitprof.private.methods import wrap_method

_ALONE: dict[str, Any] = {"use_cpu": True, "fp16": False, "fp16_full_eval": False, "tf32": None}
_ALONE |= {"fsdp": "", "fsdp_config": None, "deepspeed": None, "ddp_backend": None}
_ALONE |= {"torch_compile": False, "torch_compile_backend": None, "torch_compile_mode": None}
_ALONE |= {"report_to": "none", "push_to_hub": False, "eval_on_start": False}
_COMPILED = "The plan is of the eager model. Compiled code often needs less memory and time."
_jobs: dict[int, ScriptJob] = {}  # by the id of their arguments


def attach_to_arguments(module: Any) -> None:
    original = module.TrainingArguments.__post_init__

    @wraps(original)
    def finish(args: Any) -> None:
        job = _jobs[id(args)] = _job_of(args)
        vars(args).update({name: value for name, value in _ALONE.items() if hasattr(args, name)})
        rank = os.environ.pop("LOCAL_RANK", None)  # with it, Accelerate would set up DDP
        original(args)
        os.environ.update({} if rank is None else {"LOCAL_RANK": rank})
        job.sharding |= {"skips_sync": not syncs_each_batch(args)} if job.sharding else {}

    module.TrainingArguments.__post_init__ = finish


def attach(module: Any) -> None:
    original = module.Trainer.train

    @wraps(original)
    def train(trainer: Any, *_: Any, **__: Any) -> None:
        trainer.callback_handler.callbacks = [module.DefaultFlowCallback()]
        wrap_method(trainer, "training_step", lambda _, __, batch, *___: _plan(trainer, batch))
        with failures.ending_the_trial():
            original(trainer)

    module.Trainer.train = train
    module.Trainer.evaluate = lambda *_, **__: {}  # without weights, there is nothing to evaluate


def _read(config: Any) -> dict[str, Any]:
    """A setting that may be a mapping, JSON or a file's name."""
    if isinstance(config, str) and config.lstrip().startswith("{"):
        return dict(json.loads(config))
    return dict(
        yaml.safe_load(Path(config).read_text()) if isinstance(config, str) else config or {}
    )


def _job_of(args: Any) -> ScriptJob:
    job, launched = ScriptJob(HUGGING_FACE), script.launched
    mixed = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(
        launched.get("ACCELERATE_MIXED_PRECISION", "")
    )
    own = precision_of(args)
    job.settings = {
        "devices": script.launched_ranks(),
        "precision": mixed if own == "32-true" else own,
    }
    if 0 < (local := int(launched.get("LOCAL_WORLD_SIZE", 0))) < (job.settings["devices"] or 0):
        job.gpus_per_node = local
    job.notes += [_COMPILED] * bool(args.torch_compile)
    file = launched.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    if args.deepspeed or launched.get("ACCELERATE_USE_DEEPSPEED") == "true":
        zero: dict[str, Any] = {"stage": launched.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2)}
        for part in ("optimizer", "param"):
            device = launched.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE", "none")
            zero[f"offload_{part}"] = {"device": device}
        job.settings |= zero_settings(_read(args.deepspeed or file) or {"zero_optimization": zero})
    elif args.fsdp or launched.get("ACCELERATE_USE_FSDP") == "true":
        _add_fsdp(job, args)
    return job


def _add_fsdp(job: ScriptJob, args: Any) -> None:
    """From the old words in `fsdp`, from `fsdp_config`, and from Accelerate's own config."""
    config = {k.removeprefix("fsdp_"): v for k, v in _read(args.fsdp_config).items()}
    config |= {k[5:].lower(): v for k, v in script.launched.items() if k.startswith("FSDP_")}
    text = {key: str(value).lower() for key, value in config.items()}
    words = (
        f"{args.fsdp} {text.get('reshard_after_forward')} {text.get('sharding_strategy')}".lower()
    )
    flat = text.get("version", "2" if args.fsdp is True else "1") == "1"
    reshards = "shard_grad_op" not in words and text.get("reshard_after_forward") != "false"
    offloads = "offload" in words or "true" in (text.get("cpu_offload"), text.get("offload_params"))
    strategy = "fsdp2" if not flat else "fsdp" if reshards else "zero2"
    job.settings |= {
        "strategy": "ddp" if "no_shard" in words else "hsdp" if "hybrid" in words else strategy,
        "offload": "all" if offloads else None,
        "checkpointing": text.get("activation_checkpointing") == "true",
    }
    wraps_blocks = args.fsdp is True or "auto_wrap" in words or "auto_wrap_policy" in text
    in_blocks = wraps_blocks and text.get("auto_wrap_policy") != "no_wrap"
    job.sharding = {"flat": flat, "reshards": reshards, "in_blocks": in_blocks}
    names = config.get("transformer_layer_cls_to_wrap") or config.get("transformer_cls_to_wrap")
    job.block = names.split(",") if isinstance(names, str) else names


def _plan(trainer: Any, batch: Any) -> None:
    args = trainer.args
    job = _jobs.get(id(args)) or list(_jobs.values())[-1]  # a Trainer may copy its arguments
    size, batches = args.per_device_train_batch_size, args.gradient_accumulation_steps
    job.settings["accumulation"] = batches
    if args.max_steps > 0:
        job.samples = args.max_steps * batches * size * (job.settings["devices"] or 1)
    elif isinstance(trainer.train_dataset, Sized):
        job.samples = args.num_train_epochs * len(trainer.train_dataset)
    batch = job.largest_batch(batch, trainer.get_train_dataloader(), lambda each: each)

    def step_of(block: Any) -> PlannedStep:
        step = planned_step(trainer, batch, block)
        if is_padding_free(batch):
            step.samples = joined_samples(batch, size)
        return step

    job.deliver(step_of)
