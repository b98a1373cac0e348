"""`fitprof.timed`."""

import copy
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from fitprof.collect.annotations import decodable
from fitprof.collect.sections import timings


def timed(callable_or_iterable: Any, name: str | None = None) -> Any:
    """Wraps a callable or an iterable, so that each call or item is a section.

    Of a Compose it gives a copy in which each transform is a section. The original is untouched.
    """
    target = callable_or_iterable
    if is_compose(target):
        return _timed_compose(target, f"{name}/" if name else "", Counter())
    name = decodable(name or name_of(target))
    if callable(target):
        return _TimedCall(target, name)
    if isinstance(target, Iterator):
        return TimedIterator(target, name)
    if hasattr(target, "__iter__") or hasattr(target, "__getitem__"):
        return (_TimedSized if hasattr(target, "__len__") else _TimedIterable)(target, name)
    raise TypeError(f"timed takes a callable or an iterable, not {type(target).__name__}")


def is_compose(value: Any) -> bool:
    return callable(value) and isinstance(getattr(value, "transforms", None), list | tuple)


def name_of(value: Any, taken: Counter[str] | None = None) -> str:
    """With `taken`, a name that has come before gets a number."""
    inner = getattr(value, "func", value)  # a partial
    name = str(getattr(inner, "__name__", type(inner).__name__))
    if taken is None:
        return name
    taken[name] += 1
    return name if taken[name] == 1 else f"{name}_{taken[name]}"


def _timed_compose(compose: Any, prefix: str, taken: Counter[str]) -> Any:
    twin = copy.copy(compose)
    twin.transforms = type(compose.transforms)(
        _timed_compose(item, prefix, taken)
        if is_compose(item)
        else timed(item, prefix + name_of(item, taken))
        for item in compose.transforms
    )
    return twin


class _Wrapper:
    """A wrapper that passes attributes on to its target."""

    def __init__(self, target: Any, name: str) -> None:
        self._target, self._name = target, name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_target" not in vars(self):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self._target, name)

    def __repr__(self) -> str:
        return f"timed({self._target!r})"


class _TimedCall(_Wrapper):
    """A callable whose calls are sections."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = timings.begin(self._name)
        try:
            return self._target(*args, **kwargs)
        finally:
            timings.end(self._name, token)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and isinstance(self._target, FunctionType)
        return MethodType(self, instance) if is_method else self


class _TimedIterable(_Wrapper):
    """An iterable whose items are sections."""

    def __iter__(self) -> Iterator[Any]:
        return TimedIterator(iter(self._target), self._name)


class _TimedSized(_TimedIterable):
    """A sequence or a data set whose items are sections."""

    def __len__(self) -> int:
        return len(self._target)

    def __getitem__(self, index: Any) -> Any:
        return _TimedCall(self._target.__getitem__, self._name)(index)


class TimedIterator(_Wrapper):
    """An iterator whose items are sections."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        token, is_item = timings.begin(self._name), True
        try:
            return next(self._target)
        except StopIteration:
            is_item = False
            raise
        finally:
            timings.end(self._name, token, count=is_item)
