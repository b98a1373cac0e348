"""Times a training set's `__getitem__`, transforms and collation, in place and for a while.

A copy of the data set would miss what the user's code changes in it during the fit.
"""

import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from multiprocessing.context import get_spawning_popen
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fitprof.collect.sections import timings
from fitprof.collect.sections.timed import TimedIterator, is_compose, name_of
from fitprof.private import torch_api
from fitprof.record.parts import COLLATE, GETITEM, TRANSFORM

_PROTOCOLS = ["__len__", "__iter__", "__contains__", "__getitem__", "__setitem__", "__delitem__"]
_PROTOCOLS += ["__bool__", "__eq__", "__hash__", "__add__"]
_WORDS = ("transform", "augment", "tfm", "preprocess")


class _Local(threading.local):
    """Whether this thread is loading a training sample."""

    loading = False  # validation may share a transform with training, and must not count


_local = _Local()


class _Proxy:
    """Passes for its target, also to `isinstance`, and is saved as its target."""

    __slots__ = ("_name", "_target")
    _name: str
    _target: Any

    def __init__(self, target: Any, name: str) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_name", name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __repr__(self) -> str:
        return repr(self._target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is not None:  # on its way to a worker
            return _proxy, (type(self).__mro__[1], self._target, self._name)
        if isinstance(self._target, FunctionType | MethodType | type):
            return operator.getitem, ([self._target], 0)
        return self._target.__reduce_ex__(protocol)

    def _timed(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = timings.begin(self._name)
        try:
            return call(*args, **kwargs)
        finally:
            timings.end(self._name, token)


def _proxy(kind: Any, target: Any, name: str) -> Any:
    methods = tuple(method for method in _PROTOCOLS if getattr(target.__class__, method, None))
    return _forwarding(kind, methods)(target, name)


@functools.cache
def _forwarding(kind: Any, methods: tuple[str, ...]) -> Any:
    """Python looks such methods up on the type, so `__getattr__` cannot pass them on."""

    def passed_on(method: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self._target, method)(*args)

    missing = {method: passed_on(method) for method in methods if method not in vars(kind)}
    return type(kind.__name__, (kind,), {"__slots__": (), **missing})


def _loading(call: Callable[..., Any], *args: Any) -> Any:
    before, _local.loading = _local.loading, True
    try:
        return call(*args)
    finally:
        _local.loading = before


class _Transform(_Proxy):
    """A transform that is timed while a training sample loads."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _local.loading:
            return self._target(*args, **kwargs)
        return self._timed(self._target, *args, **kwargs)


class _Collate(_Proxy):
    """A timed collate function."""

    __slots__ = ()

    def __call__(self, samples: Any) -> Any:
        return self._timed(self._target, samples)


class _Dataset(_Proxy):
    """A map-style data set whose samples are timed."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return self._timed(_loading, self._target.__getitem__, index)

    def __getitems__(self, indices: list[Any]) -> Any:
        if _fetches_batches(self._target):
            return self._timed(_loading, self._target.__getitems__, indices)
        return [self[index] for index in indices]


class _IterableDataset(_Proxy):
    """An iterable data set whose samples are timed."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return _StreamItems(iter(self._target), self._name)


class _StreamItems(TimedIterator):
    """The iterator of such a data set."""

    def __next__(self) -> Any:
        return _loading(super().__next__)


def _parts(dataset: Any) -> list[Any]:
    """The data sets inside a Subset, a ConcatDataset, or a wrapper like them."""
    values = list(getattr(dataset, "__dict__", {}).values())
    values += [item for value in values if isinstance(value, list | tuple) for item in value[:1000]]
    return [value for value in values if isinstance(value, Dataset) and value is not dataset]


def _fetches_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # which only passes the request on
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class TransformWatch:
    """Puts timed proxies into loaders and their data sets, and takes them out again."""

    def __init__(self, wanted: Callable[[Any], bool] | None) -> None:
        self.found = 0
        self._wanted = wanted
        self._undo = ExitStack()
        self._names: Counter[str] = Counter()
        self._proxies: dict[int, Any] = {}
        self._seen: set[int] = set()

    def attach(self, loaders: list[Any]) -> None:
        self.detach()
        for loader in loaders:
            if isinstance(loader, DataLoader):
                self._look_into(loader.dataset)
                kind = _IterableDataset if isinstance(loader.dataset, IterableDataset) else _Dataset
                self._swap(vars(loader), "dataset", _proxy(kind, loader.dataset, GETITEM))
                self._swap(vars(loader), "collate_fn", _proxy(_Collate, loader.collate_fn, COLLATE))

    def detach(self) -> None:
        self._undo.close()
        self._names, self._proxies, self._seen = Counter(), {}, set()

    def _swap(self, holder: Any, key: Any, proxy: Any) -> None:
        def undo(original: Any = holder[key]) -> None:
            keys = range(len(holder)) if isinstance(holder, list) else list(holder)
            for place in keys:  # the user may have moved or replaced it since
                if holder[place] is proxy:
                    holder[place] = original

        holder[key] = proxy
        self._undo.callback(undo)

    def _look_into(self, owner: Any) -> None:
        if id(owner) in self._seen:
            return
        self._seen.add(id(owner))
        attributes = getattr(owner, "__dict__", {})
        for name, value in list(attributes.items()):
            named = any(word in str(name).lower() for word in _WORDS)
            if is_compose(value) or (named and callable(value)):
                self._time(attributes, name)
            elif named and isinstance(value, list) and all(map(callable, value)):
                self._time_each(value)
            elif named and isinstance(value, tuple) and value and all(map(callable, value)):
                self._time_each(items := list(value))
                self._swap(attributes, name, tuple(items))
        for part in _parts(owner):
            self._look_into(part)

    def _time_each(self, holder: Any) -> None:
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            self._time(holder, key)

    def _time(self, holder: Any, key: Any) -> None:
        transform = holder[key]
        if issubclass(type(transform), _Transform):
            return
        if type(transform) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
            self._time_each(torch_api.children_of(transform))
        elif is_compose(transform) or type(transform).__name__ == "StandardTransform":
            self._look_into(transform)
        elif self._wanted is None or self._wanted(transform):
            if id(transform) not in self._proxies:
                name = TRANSFORM + name_of(transform, self._names)
                self._proxies[id(transform)] = _proxy(_Transform, transform, name)
                self.found += 1
            self._swap(holder, key, self._proxies[id(transform)])
