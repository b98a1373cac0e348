"""Opens a `Profiler` around an unchanged loop, from what the script gave `Accelerator.prepare`."""

import atexit
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

from fitprof.private.transformers_api import TRAINER_MODULE

MODULE = "accelerate.accelerator"
_LOADERS = ("DataLoaderShard", "DataLoaderDispatcher")

ReadSettings = Callable[[], dict[str, Any] | None]


def say_why_not(error: Exception) -> None:
    advice = "Use fitprof.Profiler around the loop"
    print(f"fitprof: FITPROF cannot attach itself ({error!r}). {advice}.", file=sys.stderr)


def attach(module: ModuleType, settings: ReadSettings) -> None:
    loop, kind = _PreparedLoop(settings), module.Accelerator
    loaders = [getattr(sys.modules["accelerate.data_loader"], name) for name in _LOADERS]
    _around(kind, "prepare", loop.prepare)
    for name in ("end_training", "free_memory"):
        _around(kind, name, loop.end)
    for loader in loaders:
        _around(loader, "__iter__", loop.iterate)


def _around(kind: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(kind, name)
    setattr(kind, name, wraps(original)(lambda *args, **more: around(original, *args, **more)))


class _Unwatched:
    """A prepared loader with its own `__iter__`. It shares the loader's attributes."""

    __slots__ = ("__dict__", "_iterate", "_loader")

    def __init__(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> None:
        self.__dict__, self._loader, self._iterate = vars(loader), loader, iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


class _PreparedLoop:
    """The models and optimizers that the script prepared last, and their Profiler."""

    def __init__(self, settings: ReadSettings) -> None:
        self._settings = settings
        self._forget(None)

    def _forget(self, accelerator: Any) -> None:
        self._accelerator = id(accelerator)
        self._models: list[Any] = []
        self._optimizers: list[Any] = []
        self._profiler: Any = None

    def prepare(self, original: Any, accelerator: Any, /, *args: Any, **more: Any) -> Any:
        prepared = original(accelerator, *args, **more)
        each = prepared if len(args) > 1 else [prepared]
        models = [one for one in each if isinstance(one, sys.modules["torch"].nn.Module)]
        if _in_a_trainer():  # which has an adapter of its own
            self._close(None)
            return prepared
        if models and (self._profiler or id(accelerator) != self._accelerator):
            self._close(accelerator)  # another fold, or the next model of a sweep
        self._models += models
        self._optimizers += [one for one in each if hasattr(type(one), "param_groups")]
        return prepared

    def iterate(self, original: Any, loader: Any) -> Iterator[Any]:
        if threading.current_thread() is not threading.main_thread():
            return original(loader)  # type: ignore[no-any-return]
        if self._profiler is None and self._models and self._optimizers:
            self._open()
        unwatched = _Unwatched(loader, original)
        return iter(self._profiler.steps(unwatched) if self._profiler else unwatched)

    def _open(self) -> None:
        from fitprof.settings import SettingsError

        try:
            from fitprof.loops import plain

            if not plain.OPENED and (settings := self._settings()) is not None:
                profiler = plain.Profiler(self._models, self._optimizers, **settings)
                self._profiler = profiler.__enter__()
                plain.OPENED.discard(profiler)
                atexit.register(self._close_at_exit)
        except SettingsError:
            raise
        except Exception as error:  # noqa: BLE001  # the user's loop must not fail
            say_why_not(error)
        self._models, self._optimizers = [], []

    def end(self, original: Any, accelerator: Any, /, *args: Any, **more: Any) -> Any:
        if id(accelerator) == self._accelerator:
            self._close(None, sys.exc_info()[1])
        return original(accelerator, *args, **more)

    def _close_at_exit(self) -> None:
        self._close(None, getattr(sys, "last_value", None))

    def _close(self, following: Any, error: BaseException | None = None) -> None:
        profiler = self._profiler
        self._forget(following)
        if profiler is not None:
            atexit.unregister(self._close_at_exit)
            profiler.__exit__(None, error, None)


def _in_a_trainer() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == TRAINER_MODULE for frame, _ in frames)
