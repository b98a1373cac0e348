"""Copies a model, a batch or a loader, so that the user's code can run on the copy.

`copy.deepcopy` will not do: it cannot share the weights, fails on cached tensors, locks and open
files, and leaves closures pointing at the original.
"""

import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fitprof.estimator.errors import Obstacle
from fitprof.private import torch_api

MOST_COPIED_BYTES = 1 << 30  # of arrays, and of tensors that are data
_MOST_OBJECTS = 20_000_000
_LONGEST_COPIED_TEXT = 1024
_PLAIN = frozenset((int, float, bool, type(None), list, tuple, dict, set))
_CODE = (type, types.ModuleType, types.CodeType, weakref.ref)
# Their objects belong to the process, or never change.
_SHARED_PACKAGES = (
    *("threading.", "multiprocessing.", "concurrent.", "logging.", "asyncio.", "tempfile."),
    *("pyarrow.", "torch._dynamo.", "torch._inductor.", "torch._ops.", "torch._library."),
)
_MODEL_PARTS = (nn.Module, Tensor, Optimizer)


class UnreadableStream:
    """Replaces a queue or an iterator, so that the copy takes no item from the original."""

    def __init__(self, source: Any) -> None:
        self._kind = type(source).__name__

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Obstacle(f"it reads from a {self._kind}, which cannot be read twice or copied")

    __iter__ = __next__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (lambda *_, **__: None) if name in ("put", "put_nowait") else self._refuse


class _Shared:
    """A value that goes into the copy as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Copier(pickle.Pickler):
    """Copies what it is called with. An object that several calls reach is copied once.

    `tensor` gives each tensor's counterpart, and `replaced` has others' by their id. What cannot
    be copied, such as a lock or a database, is shared. Closing it closes the files that it opened,
    and keeps the copies' finalizers from closing what they share with the originals.
    """

    def __init__(self, tensor: Callable[[Tensor], Any]) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol=4)
        self.replaced: dict[int, Any] = {}
        self.bytes_left = MOST_COPIED_BYTES
        self._tensor, self._objects_left = tensor, _MOST_OBJECTS
        self._originals: list[Any] = []  # alive, so that their ids stay theirs
        self._closing = ExitStack()
        self._loader = _Loader(self._buffer, self.replaced)

    def __call__(self, value: Any) -> Any:
        self._buffer.seek(0)
        self._buffer.truncate()
        self.dump(value)
        self._buffer.seek(0)
        return self._loader.load()

    def close(self) -> None:
        self._closing.close()

    def persistent_id(self, value: Any) -> int | None:
        self._objects_left -= 1
        if self._objects_left < 0:
            raise Obstacle("it holds too many objects to be copied")
        kind = type(value)
        if kind in _PLAIN or (kind in (str, bytes) and len(value) <= _LONGEST_COPIED_TEXT):
            return None
        if id(value) not in self.replaced:
            if (counterpart := self._counterpart(value)) is None:
                return None
            self._originals.append(value)
            self.replaced[id(value)] = counterpart.value
        return id(value)

    def _counterpart(self, value: Any) -> _Shared | None:
        """None for what is copied piece by piece."""
        kind = type(value)
        if kind is _Shared:
            return value  # type: ignore[no-any-return]
        if issubclass(kind, Tensor):
            return _Shared(self._tensor(value))
        if issubclass(kind, np.ndarray):
            return _Shared(self._array(value))
        if issubclass(kind, torch.jit.ScriptModule):
            return _Shared(value)  # its tensors are swapped, and put back, by whoever runs it
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            return _Shared(self._file(value))
        if hasattr(kind, "get_nowait") or hasattr(kind, "recv"):
            return _Shared(UnreadableStream(value))
        if kind is types.FunctionType:
            return None if _is_local(value) or _named_globals(value) else _Shared(value)
        if kind is types.BuiltinFunctionType and not hasattr(value.__self__, value.__name__):
            return _Shared(value)  # an extension's function, and no object's method
        shared = any(f"{base.__module__}.".startswith(_SHARED_PACKAGES) for base in kind.__mro__)
        shared = shared and not issubclass(kind, nn.Module)  # as what torch.compile returns
        return _Shared(value) if shared or issubclass(kind, (str, bytes, *_CODE)) else None

    def _array(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if array.nbytes <= self.bytes_left and not isinstance(array, np.memmap):
            self.bytes_left -= array.nbytes
            return array.copy(order="K")
        view = array.view()
        view.flags.writeable = False
        return view

    def _file(self, file: Any) -> Any:
        if file.closed:
            return file
        encoding = getattr(file, "encoding", None)

        def opened(path: str, mode: str) -> Any:
            return self._closing.enter_context(
                open(path, mode + "b" * (not encoding), encoding=encoding)
            )

        if not file.readable():
            return opened(os.devnull, "w")
        if type(getattr(file, "buffer", file)) in (io.BufferedReader, io.FileIO):
            with suppress(OSError, AttributeError, TypeError):  # a pipe, or a file that has no name
                position, twin = file.tell(), opened(os.fspath(file.name), "r")
                twin.seek(position)
                return twin
        return UnreadableStream(file)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            defaults = (value.__defaults__, value.__kwdefaults__)
            state: Any = (_named_globals(value), *defaults, vars(value))
            parts = (_Shared(value), value.__closure__)
            return _new_function, parts, state, None, None, _fill_function
        if kind is types.CellType:
            with suppress(ValueError):  # it is empty
                return kind, (), (value.cell_contents,), None, None, _fill_cell
            return kind, ()
        if kind is types.MethodType:  # by its name, a copy might give another or none yet
            return kind, (value.__func__, value.__self__)
        reduced = _reduced(value)
        if reduced is None:
            return _same, (
                _Shared(UnreadableStream(value) if hasattr(kind, "__next__") else value),
            )
        make, arguments, state, items, entries, fill = (*reduced, None, None, None, None)[:6]
        if fill is None and not hasattr(kind, "__setstate__"):
            fill = _fill_object  # pickle would ask the empty object, and meet its `__getattr__`
        if isinstance(getattr(kind, "__del__", None), types.FunctionType):
            make, arguments = _made_for, (_Shared(self._closing), make, arguments)
        return make, arguments, state, items, entries, fill


def _reduced(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, nn.Module | Optimizer | DataLoader):
        # Their own ways of pickling refuse, or leave attributes out.
        state = torch_api.own_attributes(value)
        return _new_object, (type(value),), state, None, None, _fill_object
    with suppress(Exception):  # each type refuses in a way of its own
        if isinstance(reduced := value.__reduce_ex__(4), tuple):
            return reduced
    return None


class _Loader(pickle.Unpickler):
    """The half of a copier that builds the copies."""

    def __init__(self, buffer: io.BytesIO, replaced: dict[int, Any]) -> None:
        super().__init__(buffer)
        self._replaced = replaced

    def persistent_load(self, key: int) -> Any:
        return self._replaced[key]


def _same(value: Any) -> Any:
    return value


def _new_object(kind: type) -> Any:
    return object.__new__(kind)


def _fill_object(value: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)


def _made_for(closing: ExitStack, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    twin = make(*arguments)
    closing.callback(object.__setattr__, twin, "__class__", _without_finalizer(twin.__class__))
    return twin


@cache
def _without_finalizer(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})


def _is_local(function: types.FunctionType) -> bool:
    """Whether it was made on the spot, as a closure or a lambda is, and so may hold state."""
    owner: Any = sys.modules.get(function.__module__ or "")
    for name in function.__qualname__.split("."):
        owner = getattr(owner, "__dict__", {}).get(name)
    if getattr(owner, "__func__", owner) is function:
        return False
    return bool(function.__closure__ or function.__defaults__ or function.__name__ == "<lambda>")


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that go into the copy: modules and tensors, and whatever a lambda names."""
    scope, is_lambda = function.__globals__, function.__name__ == "<lambda>"
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    return {
        name: value
        for name, value in named.items()
        if issubclass(type(value), _MODEL_PARTS) or (is_lambda and not isinstance(value, _CODE))
    }


def _new_function(function: types.FunctionType, cells: Any) -> types.FunctionType:
    scope = dict(function.__globals__) if _named_globals(function) else function.__globals__
    return types.FunctionType(function.__code__, scope, function.__name__, None, cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    named, function.__defaults__, function.__kwdefaults__, attributes = state
    function.__globals__.update(named)
    vars(function).update(attributes)


def _fill_cell(cell: types.CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state
