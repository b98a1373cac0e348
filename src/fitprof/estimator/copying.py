"""Copies a model, a batch or a loader, so that the user's code can run on the copy.

`copy.deepcopy` will not do: it cannot share the weights, fails on cached tensors, locks and open
files, and leaves closures pointing at the original.
"""

import io
import os
import pickle
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fitprof.estimator.shadow import Obstacle
from fitprof.private import torch_api

MOST_COPIED_BYTES = 1 << 30  # of arrays, and of tensors that are data
_PLAIN = frozenset((str, bytes, int, float, bool, type(None), list, tuple, dict, set))
_CODE = (type, types.ModuleType, types.CodeType, weakref.ref)
_SHARED_PACKAGES = ("threading", "multiprocessing", "concurrent", "logging", "asyncio")
_MODEL_PARTS = (nn.Module, Tensor, Optimizer)


class Stream:
    """Stands for a queue or an iterator. The copy must not take an item from the original."""

    def __init__(self, source: Any) -> None:
        self._kind = type(source).__name__

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Obstacle(f"it draws from a {self._kind}, which cannot be read twice or copied")

    __iter__ = __next__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (lambda *_, **__: None) if name in ("put", "put_nowait") else self._refuse


class _Kept:
    """A value that goes into the copy as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Copier(pickle.Pickler):
    """Call it to copy. An object that several calls reach is copied once.

    `tensor` gives each tensor's counterpart, and `replaced` has others' by their id. What cannot
    be copied, such as a lock or a database, is shared. Closing it closes the files it opened.
    """

    def __init__(self, tensor: Callable[[Tensor], Any]) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol=4)
        self.replaced: dict[int, Any] = {}
        self.bytes_left = MOST_COPIED_BYTES
        self._tensor = tensor
        self._originals: list[Any] = []  # alive, so that their ids stay theirs
        self._files = ExitStack()
        self._loader = _Loader(self._buffer, self.replaced)

    def __call__(self, value: Any) -> Any:
        self._buffer.seek(0)
        self._buffer.truncate()
        self.dump(value)
        self._buffer.seek(0)
        return self._loader.load()

    def close(self) -> None:
        self._files.close()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _PLAIN:
            return None
        if id(value) not in self.replaced:
            if (counterpart := self._counterpart(value)) is None:
                return None
            self._originals.append(value)
            self.replaced[id(value)] = counterpart.value
        return id(value)

    def _counterpart(self, value: Any) -> _Kept | None:
        """None for what is copied piece by piece."""
        kind = type(value)
        if kind is _Kept:
            return value  # type: ignore[no-any-return]
        if issubclass(kind, Tensor):
            return _Kept(self._tensor(value))
        if kind is np.ndarray:
            return _Kept(self._array(value))
        if issubclass(kind, torch.jit.ScriptModule):
            return _Kept(value)  # its tensors are swapped, and put back, by whoever runs it
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            return _Kept(self._file(value))
        if hasattr(kind, "get_nowait") or hasattr(kind, "recv"):
            return _Kept(Stream(value))
        if kind is types.FunctionType:
            return None if _model_parts(value) else _Kept(value)
        shared = str(kind.__module__).partition(".")[0] in _SHARED_PACKAGES
        return _Kept(value) if shared or issubclass(kind, _CODE) else None

    def _array(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if array.nbytes <= self.bytes_left:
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
            return self._files.enter_context(
                open(path, mode + "b" * (not encoding), encoding=encoding)
            )

        if not file.readable():
            return opened(os.devnull, "w")
        if type(getattr(file, "buffer", file)) in (io.BufferedReader, io.FileIO):
            with suppress(OSError, AttributeError, TypeError):  # a pipe, or a file that has no name
                position, twin = file.tell(), opened(os.fspath(file.name), "r")
                twin.seek(position)
                return twin
        return Stream(file)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType:
            return _new_function, (_Kept(value),), _model_parts(value), None, None, _fill_function
        if isinstance(value, nn.Module | Optimizer | DataLoader):
            # Their own ways of pickling refuse, or leave attributes out.
            state = torch_api.own_attributes(value)
            return _new_object, (type(value),), state, None, None, _fill_object
        with suppress(Exception):  # each type refuses in a way of its own
            if not isinstance(reduced := value.__reduce_ex__(4), str):
                return reduced
        streams = hasattr(type(value), "__next__")
        return _same, (_Kept(Stream(value) if streams else value),)


class _Loader(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, replaced: dict[int, Any]) -> None:
        super().__init__(buffer)
        self._replaced = replaced

    def persistent_load(self, key: int) -> Any:
        return self._replaced[key]


def _same(value: Any) -> Any:
    return value


def _new_object(kind: type) -> Any:
    return object.__new__(kind)


def _fill_object(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _model_parts(function: types.FunctionType, depth: int = 4) -> dict[int | str, Any]:
    """The modules and tensors that a function holds: by a cell's position, or a global's name."""

    def leads_to_model(value: Any) -> bool:
        if type(value) is types.FunctionType:
            return depth > 0 and bool(_model_parts(value, depth - 1))
        if type(value) in (list, tuple):
            return any(issubclass(type(item), _MODEL_PARTS) for item in value[:10])
        owner = value.__self__ if type(value) is types.MethodType else value
        return issubclass(type(owner), _MODEL_PARTS)

    scope = function.__globals__
    held: dict[int | str, Any] = {
        name: scope[name]
        for name in function.__code__.co_names
        if issubclass(type(scope.get(name)), _MODEL_PARTS)
    }
    for position, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            if leads_to_model(cell.cell_contents):
                held[position] = cell.cell_contents
    return held


def _new_function(function: types.FunctionType) -> types.FunctionType:
    parts = _model_parts(function)
    cells = enumerate(function.__closure__ or ())
    twin = types.FunctionType(
        function.__code__,
        dict(function.__globals__) if str in map(type, parts) else function.__globals__,
        function.__name__,
        function.__defaults__,
        tuple(types.CellType() if position in parts else cell for position, cell in cells),
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _fill_function(function: Any, parts: dict[int | str, Any]) -> None:
    for place, value in parts.items():
        if isinstance(place, str):
            function.__globals__[place] = value
        else:
            function.__closure__[place].cell_contents = value
