"""How to make each change by hand: an edit at a line, or an override on the command line."""

import os
from collections.abc import Iterator
from typing import Any

import yaml

from fitprof.record.tuning import Changes, Value
from fitprof.tune.arguments import CHECKPOINTING, MIXED_PRECISION, NAMES, OF_DDP, arguments_for
from fitprof.tune.protocol import FitFacts
from fitprof.tune.runner import Overrides

_THREADS = "OMP_NUM_THREADS"
# What Hydra configs call each setting.
_KEYS = {
    "num_workers": ("num_workers", "workers", "n_workers"),
    "persistent_workers": ("persistent_workers",),
    "prefetch_factor": ("prefetch_factor",),
    "pin_memory": ("pin_memory",),
    "threads": ("threads", "num_threads"),
    "fused_optimizer": ("fused",),
    "compile": ("compile",),
    "matmul_precision": ("matmul_precision", "float32_matmul_precision"),
    "precision": ("precision",),
    "checkpointing": CHECKPOINTING,
    "detect_anomaly": ("detect_anomaly",),
    "find_unused_parameters": ("find_unused_parameters",),
    "batch_size": ("batch_size", "train_batch_size"),
}
_NO_SYNC = {
    None: "self.trainer.model.no_sync()",
    "plain": "model.no_sync()",
    "accelerate": "accelerator.no_sync(model)",
}
_BEFORE_FIT = {
    "threads": "Call torch.set_num_threads({!r})",
    "matmul_precision": "Call torch.set_float32_matmul_precision({!r})",
    "cudnn_benchmark": "Set torch.backends.cudnn.benchmark = {!r}",
    "attention": "Call the transformers model's set_attn_implementation({!r})",
    "channels_last": "Call model.to(memory_format=torch.channels_last)",
    "compile": "Write model = torch.compile(model)",
}


def edit(workload: FitFacts, name: str, value: Value) -> str:
    def at(kind: str) -> str:
        places = " and ".join(map(_short, workload.places.get(kind, [])))
        return places and f" at {places}"

    loop = workload.setup.loop
    if loop == "hugging_face" and (arguments := _training_arguments(workload, name, value)):
        words = ", ".join(f"{key}={each!r}" for key, each in arguments.items())
        return f"Set {words} in TrainingArguments{at('TrainingArguments')}"
    if name in OF_DDP:
        if loop == "accelerate":
            handler = f"DistributedDataParallelKwargs({name}={value})"
            return f"Pass kwargs_handlers=[{handler}] to the Accelerator{at('Accelerator')}"
        if loop is None:
            return f"Pass strategy=DDPStrategy({name}={value}) to the Trainer{at('Trainer')}"
        return f"Pass {name}={value} to DistributedDataParallel{at('DDP')}"
    if name == "no_sync":
        return (
            f"Of each update's {workload.accumulation} batches, run the forward and backward "
            f"passes of all but the last inside `with {_NO_SYNC[loop]}:`{at('fit')}"
        )
    if name == "checkpointing":
        return f"Switch off the activation checkpointing{at('checkpointing')}"
    if name == "empty_cache":
        return f"Remove the call of torch.cuda.empty_cache(){at('empty_cache')}"
    if name == "detect_anomaly":
        if loop is None:
            return f"Pass detect_anomaly=False to the Trainer{at('Trainer')}"
        return "Remove torch.autograd.set_detect_anomaly(True)"
    if name == "compile" and loop is not None:
        return f"Call model.compile() before the fit{at('fit')}"
    if name == "gc" and loop is not None:
        return f"Call gc.freeze() before the fit{at('fit')}"
    if name == "precision" and loop == "accelerate":
        mixed = MIXED_PRECISION[str(value)]
        return f"Pass mixed_precision={mixed!r} to the Accelerator{at('Accelerator')}"
    if name in _BEFORE_FIT:
        return f"{_BEFORE_FIT[name].format(value)} before the fit{at('fit')}"
    if name == "gc":
        return "Call gc.freeze() in the module's on_train_start"
    if name == "precision":
        return f"Pass precision={value!r} to the Trainer{at('Trainer')}"
    if name == "fused_optimizer":
        return f"Pass fused=True to {workload.setup.optimizer}{at('optimizer')}"
    if name == "batch_size":
        return f"Set batch_size={value} for the training DataLoader{at('training loader')}"
    idle = name == "num_workers" and not value and workload.settings.get("persistent_workers")
    also = ", with no persistent_workers or prefetch_factor," if idle else ""
    return f"Pass {name}={value}{also} to each DataLoader{at('loader')}"


def _training_arguments(workload: FitFacts, name: str, value: Value) -> dict[str, Any]:
    if name == "checkpointing" and workload.checkpointing_option:
        return {workload.checkpointing_option: False}
    arguments: dict[str, Any] = dict(arguments_for(name, value))
    if name == "num_workers" and not value:  # it refuses these two without workers
        idle = {"persistent_workers": False, "prefetch_factor": None}
        arguments |= {NAMES[key]: off for key, off in idle.items() if workload.settings.get(key)}
    return arguments


def _short(place: str) -> str:
    _, library, inside = place.rpartition(f"site-packages{os.sep}")
    if library:
        return f"{inside} (a library's line, so use its own option)"
    return place.removeprefix(os.getcwd() + os.sep)


def overrides(workload: FitFacts, changes: Changes) -> dict[str, list[str]]:
    """For a Hydra app, the keys that look like each change. A trial has to verify them."""
    if workload.hydra_config is None:
        return {}
    leaves = list(_leaves(yaml.safe_load(workload.hydra_config), ()))
    found = {}
    for name, value in changes.items():
        before = _plain(workload.settings.get(name))
        keys = (*_KEYS.get(name, ()), NAMES.get(name))
        paths = [p for p, held in leaves if p[-1] in keys and _plain(held) == before]
        if name == "batch_size":
            paths = [p for p in paths if not {"val", "valid", "validation", "test"} & set(p)]
        written = str(value).lower() if isinstance(value, bool) else value
        if paths:
            found[name] = [f"{'.'.join(path)}={written}" for path in paths]
        elif name == "threads":
            found[name] = [f"{_THREADS}={value}"]
    return found


def on_command_line(chosen: dict[str, list[str]]) -> Overrides:
    words = [word for each in chosen.values() for word in each]
    variables = [word for word in words if word.startswith(f"{_THREADS}=")]
    return Overrides(
        tuple(word for word in words if word not in variables),
        tuple((_THREADS, word.partition("=")[2]) for word in variables),
    )


def _plain(value: object) -> str:
    return str(value).removesuffix("-true")


def _leaves(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _leaves(child, (*path, str(key)))
    elif path:
        yield path, node
