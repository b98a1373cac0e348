"""What a trial step meets in place of things whose use cannot be undone."""

import io
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from fitprof.estimator.shadow import Obstacle

_TRACKERS = ("mlflow", "wandb", "tensorboardX", "comet_ml", "neptune", "clearml", "aim")
_TRACKERS += ("torch.utils.tensorboard", "lightning.fabric.loggers", "lightning_fabric.loggers")  # type: ignore[assignment]


Stop = Callable[[Obstacle], NoReturn]
_STREAMS = ("__next__", "get_nowait")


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


class Untouchable:
    """A stream of data: a trial step must not take an item that the real one would then miss."""

    def __init__(self, source: Any, stop: Stop, protect: Callable[[Any], Any]) -> None:
        self._source, self._stop, self._protect = source, stop, protect

    def __iter__(self) -> NoReturn:
        self._stop(Obstacle("the step draws from an iterator or a loader of its own"))

    __next__ = __iter__

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("put", "put_nowait"):
            return Sink()
        takes = name.startswith(("send", "read", "get")) and callable(getattr(self._source, name))
        return self.__iter__() if takes else self._protect(getattr(self._source, name))


def stand_in(value: Any, stop: Stop, protect: Callable[[Any], Any]) -> Any:
    if _writes_elsewhere(value):
        return Sink()
    if isinstance(value, DataLoader) or any(hasattr(type(value), way) for way in _STREAMS):
        return Untouchable(value, stop, protect)
    return value


def _writes_elsewhere(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.writable()
    if isinstance(value, types.ModuleType):
        homes = [value.__name__]
    elif isinstance(value, types.FunctionType):
        homes = [value.__module__]
    else:
        homes = [kind.__module__ for kind in type(value).__mro__]
    return any(f"{home}.".startswith(f"{tracker}.") for home in homes for tracker in _TRACKERS)
