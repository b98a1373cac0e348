"""Silences experiment trackers in the child.

The child cannot reach them in any case. Their failing would only cost the estimate.
"""

import sys
from collections.abc import Iterator
from typing import Any

# A module, a class in it or none, and how the names of its logging functions begin.
_TRACKERS = (
    ("mlflow", None, ("log_", "set_tag")),
    ("mlflow.tracking.client", "MlflowClient", ("log_", "set_tag")),
    ("wandb", None, ("log",)),
    ("wandb.sdk.wandb_run", "Run", ("log",)),
    ("torch.utils.tensorboard.writer", "SummaryWriter", ("add_", "flush")),
    ("tensorboardX.writer", "SummaryWriter", ("add_", "flush")),
)


class Sink:
    """Takes any call and does nothing."""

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


def mute_trackers() -> None:
    """For the child only: nothing puts these back."""
    for module, kind, beginnings in _TRACKERS:
        owner = sys.modules.get(module)
        owner = getattr(owner, kind, None) if kind else owner
        for name in list(vars(owner)) if owner is not None else ():
            if name.startswith(beginnings):
                setattr(owner, name, Sink())
