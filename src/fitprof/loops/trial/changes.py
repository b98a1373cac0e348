"""Reads and changes the settings of the process, the model and the loaders, as edits would."""

import gc
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from fitprof.private import transformers_api
from fitprof.private.torch_api import reconfigure_loader
from fitprof.record.tuning import Changes

OF_A_LOADER = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
# Each loader's own settings, and the changes that it has now.
_loaders: WeakKeyDictionary[Any, tuple[dict[str, Any], Changes]] = WeakKeyDictionary()


def process_settings() -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "detect_anomaly": torch.is_anomaly_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }


def change_process(earlier: Changes, changes: Changes, found: dict[str, Any]) -> None:
    """Takes the earlier turn's changes back, to the settings that were `found`."""
    touched = earlier.keys() | changes.keys()
    wanted: dict[str, Any] = found | changes
    if "threads" in touched and torch.get_num_threads() != wanted["threads"]:
        torch.set_num_threads(wanted["threads"])
    if "detect_anomaly" in touched:
        torch.set_anomaly_enabled(wanted["detect_anomaly"], torch.is_anomaly_check_nan_enabled())
    if "cudnn_benchmark" in touched:
        torch.backends.cudnn.benchmark = wanted["cudnn_benchmark"]
    if "matmul_precision" in changes:
        torch.set_float32_matmul_precision(wanted["matmul_precision"])
    if "gc" in touched:
        (gc.freeze if "gc" in changes else gc.unfreeze)()


def eager_attention(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if transformers_api.attention_of(each) == "eager"]


def change_model(model: Any, changes: Changes) -> None:
    if changes.get("channels_last"):
        model.to(memory_format=torch.channels_last)
    for part in eager_attention(model) if "attention" in changes else ():
        part.set_attn_implementation(changes["attention"])


def ddp_settings(ddp: Any) -> dict[str, Any]:
    if ddp is None:
        return {}
    return {
        "find_unused_parameters": bool(ddp.find_unused_parameters and not ddp.static_graph),
        "broadcast_buffers": bool(ddp.broadcast_buffers) and next(ddp.buffers(), None) is not None,
        "gradient_as_bucket_view": bool(ddp.gradient_as_bucket_view),
    }


def has_plain_batches(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader.batch_sampler) is BatchSampler


def loader_settings(loader: Any) -> dict[str, Any]:
    """As the script set them."""
    if not isinstance(loader, DataLoader):
        return {}
    own = {name: getattr(loader, name) for name in (*OF_A_LOADER, "timeout")}
    return _loaders.setdefault(loader, (own, {}))[0]


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def change_loader(loader: Any, changes: Changes, trains: bool = False) -> None:
    """A validation's stream keeps its workers, since no check shows whether it splits itself."""
    if not (own := loader_settings(loader)) or (is_stream(loader) and not trains):
        return
    if trains and "batch_size" in changes and has_plain_batches(loader):
        loader.batch_sampler.batch_size = changes["batch_size"]
        vars(loader)["batch_size"] = loader.batch_size and changes["batch_size"]
    ours = {name: changes[name] for name in OF_A_LOADER if name in changes}
    if ours != _loaders[loader][1]:
        wanted, _loaders[loader] = own | ours, (own, ours)
        if wanted["num_workers"]:
            wanted["prefetch_factor"] = wanted["prefetch_factor"] or 2
        else:
            wanted |= {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
        reconfigure_loader(loader, wanted)


def stop_workers(loader: Any) -> None:
    """Between turns, so that none pays for another's workers, or finds its own started."""
    if isinstance(loader, DataLoader):
        reconfigure_loader(loader, {})
