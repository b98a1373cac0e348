"""Silences loggers and experiment trackers, where the user's code runs only to be measured."""

import inspect
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial, wraps
from typing import Any

from fitprof.imports import after_import

# For a new process: the trackers that have a switch of their own.
OFFLINE_VARIABLES = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_MLFLOW = (
    *("log_*", "set_tag*", "set_experiment*", "set_terminated", "create_*", "delete_*", "update_*"),
    *("start_run", "end_run", "autolog", "register_model"),
)
_HUB = ("upload_*", "create_*", "delete_*")
_TENSORBOARD = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
# A module, a class in it or none, and the functions that write.
_TRACKERS = (
    *((module, None, _MLFLOW) for module in ("mlflow", "mlflow.tracking.fluent", "mlflow.pytorch")),
    ("mlflow.tracking.client", "MlflowClient", _MLFLOW),
    ("wandb", None, ("log", "log_*")),
    ("wandb.sdk.wandb_run", "Run", ("log", "log_*")),
    ("huggingface_hub.hf_api", "HfApi", _HUB),
    ("huggingface_hub.hf_api", None, _HUB),
    *((module, "SummaryWriter", ("add_*", "flush")) for module in _TENSORBOARD),
)
_LOGGER = ("log_*", "save", "finalize", "after_save_checkpoint", "watch")


class NullObject:
    """Accepts any call, attribute or item, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *args: Any) -> None:
        return None

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class NullLogger(NullObject):
    """Stands in for a logger or a tracker's run. As a path, it is the scratch folder."""

    scratch: str | None = None

    def __fspath__(self) -> str:
        if self.scratch is None:
            raise TypeError("a logger that fitprof has silenced has no folder")
        return self.scratch

    def __str__(self) -> str:
        return "fitprof-trial"


def _do_nothing(*_: Any, **__: Any) -> NullLogger:
    return NullLogger()


def mute(owner: Any, *patterns: str) -> None:
    """Replaces the matching functions of a module, a class or an object. Nothing puts them back."""
    for name in dir(owner):
        matches = any(fnmatchcase(name, pattern) for pattern in patterns)
        if matches and callable(inspect.getattr_static(owner, name, None)):
            setattr(owner, name, _do_nothing)


def mute_trackers(scratch: str | None = None) -> None:
    """For the rest of this process, also those that it has yet to import."""
    NullLogger.scratch = scratch
    for module, kind, patterns in _TRACKERS:
        after_import(module, partial(_mute_tracker, kind, patterns))
    after_import("wandb", _disable_wandb)
    for module in _TENSORBOARD if scratch else ():
        after_import(module, _redirect_writer)


def _mute_tracker(kind: str | None, patterns: tuple[str, ...], module: Any) -> None:
    mute(getattr(module, kind, None) if kind else module, *patterns)


def _disable_wandb(module: Any) -> None:
    """An argument would outweigh the variable. A folder of old runs also imports as `wandb`."""
    if original := getattr(module, "init", None):
        module.init = wraps(original)(lambda *a, **k: original(*a, **k | {"mode": "disabled"}))


def _redirect_writer(module: Any) -> None:
    """A SummaryWriter creates its file as soon as it is made."""
    original = module.SummaryWriter.__init__

    @wraps(original)
    def start(self: Any, *arguments: Any, **options: Any) -> None:
        others = {key: v for key, v in options.items() if key not in ("log_dir", "logdir")}
        original(self, NullLogger.scratch, *arguments[1:], **others)

    module.SummaryWriter.__init__ = start


def mute_loggers(base: Any) -> None:
    """All subclasses of Lightning's `Logger`, also later ones. Scripts still find their loggers."""
    base.__init_subclass__ = classmethod(lambda kind, **_: _mute_logger(kind))
    kinds = base.__subclasses__()
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        _mute_logger(kind)


def _mute_logger(kind: type[Any]) -> None:
    mute(kind, *_LOGGER)
    kind.experiment = property(_do_nothing, _do_nothing)  # type: ignore[arg-type]
