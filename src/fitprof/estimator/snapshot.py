"""Lets the user's code run on the user's objects, and puts them back as they were.

A deep copy will not do: it copies weights, fails on cached tensors, and leaves closures and
hooks pointing at the original.
"""

import functools
import io
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

_DEPTH = 8  # below a module; modules themselves are followed to any depth
_MOST_ITEMS = 2000  # of a longer container, only the container is put back
_LARGEST_ARRAY_BYTES = 64 << 20
_ATOMS = (str, bytes, int, float, bool, complex, type(None), torch.dtype, torch.device, range)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Other threads change these, and putting them back would undo that.
_SHARED = {
    "threading",
    "queue",
    "multiprocessing",
    "concurrent",
    "asyncio",
    "logging",
    "tqdm",
    "rich",
}
_SHARED |= {"fitprof", "_pytest", "socket", "subprocess", "weakref"}
_MODEL_PARTS = (torch.nn.Module, torch.nn.Parameter)
_MISSING = object()


class Snapshot:
    """`replace` gives a stand-in for an object, or the object itself to have it looked into."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self._replace = replace
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._undo = ExitStack()

    def restore(self) -> None:
        self._undo.close()
        self._seen.clear()

    def visit(self, value: Any, depth: int = _DEPTH) -> Any:
        """Remembers `value` and what it holds. Returns what to use in its place."""
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._seen:
            stand_in = self._replace(value)
            depth = _DEPTH if isinstance(value, torch.nn.Module) else depth
            if stand_in is value and depth <= 0:  # a shorter way may yet lead to it
                return value
            self._seen[id(value)] = (value, stand_in)
            if stand_in is value:
                self._seen[id(value)] = (value, self._look_into(value, depth - 1))
        return self._seen[id(value)][1]

    def _look_into(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self.visit(item, depth) for item in value[:_MOST_ITEMS]]
            if len(items) < len(value) or _same(items, value):
                return value
            make = getattr(value, "_make", type(value))
            return make(items)
        if isinstance(value, dict):
            self._mapping(value, depth)
        elif isinstance(value, list | deque | set):
            self._collection(value, depth)
        elif isinstance(value, types.MethodType):
            self.visit(value.__self__, depth)
            self.visit(value.__func__, depth)
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, value.keywords), depth)
        elif isinstance(value, types.FunctionType):
            self._function(value, depth)
        elif isinstance(value, type):
            self._class(value, depth)
        elif not self._stateful(value) and _is_plain_object(value):
            self._object(value, depth)
        if isinstance(value, dict | list) and type(value).__module__ not in (
            "builtins",
            "collections",
        ):
            self._object(value, depth)
        return value

    def _mapping(self, mapping: dict[Any, Any], depth: int) -> None:
        saved = list(mapping.items())
        self._undo.callback(_restore_mapping, mapping, saved)
        for key, item in saved:
            wanted = len(saved) <= _MOST_ITEMS or isinstance(item, _MODEL_PARTS)
            if wanted and (stand_in := self.visit(item, depth)) is not item:
                dict.__setitem__(mapping, key, stand_in)

    def _collection(self, items: Any, depth: int) -> None:
        saved = list(items)
        self._undo.callback(_restore_collection, items, saved)
        for index, item in enumerate(saved if len(saved) <= _MOST_ITEMS else ()):
            if (stand_in := self.visit(item, depth)) is not item and not isinstance(items, set):
                items[index] = stand_in

    def _object(self, value: Any, depth: int) -> None:
        self.visit(getattr(value, "__dict__", None), depth + 1)
        self.visit(type(value), depth)
        for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
            for slot in vars(kind).values():
                if isinstance(slot, types.MemberDescriptorType) and _is_users(kind):
                    with suppress(AttributeError):
                        self._binding(
                            slot.__get__(value), functools.partial(slot.__set__, value), depth
                        )

    def _binding(self, value: Any, bind: Callable[[Any], None], depth: int) -> None:
        self._undo.callback(bind, value)
        if (stand_in := self.visit(value, depth)) is not value:
            bind(stand_in)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        """The variables that the user's own code closes over or names."""
        self.visit(vars(function).get("__wrapped__"), depth)
        if function.__code__.co_filename.startswith(_LIBRARIES) or _package(function) in _SHARED:
            return
        self.visit(function.__defaults__, depth)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                bind = functools.partial(setattr, cell, "cell_contents")
                self._binding(cell.cell_contents, bind, depth)
        names = _names(function.__code__)
        self._namespace(function.__globals__, names, depth)
        for name in names:
            module = function.__globals__.get(name)
            if isinstance(module, types.ModuleType) and _is_users_module(module):
                self._namespace(vars(module), names, depth)

    def _namespace(self, scope: dict[str, Any], names: set[str], depth: int) -> None:
        for name in names:
            if name in scope:
                self._binding(scope[name], functools.partial(scope.__setitem__, name), depth)
            else:
                self._undo.callback(_forget, scope, name)

    def _class(self, kind: type, depth: int) -> None:
        if not _is_users(kind):
            return
        self._undo.callback(_restore_class, kind, dict(vars(kind)))
        for name, member in list(vars(kind).items()):
            if not name.startswith("__") or isinstance(member, types.FunctionType):
                wraps = isinstance(member, staticmethod | classmethod)
                self.visit(
                    member.fget
                    if isinstance(member, property)
                    else member.__func__
                    if wraps
                    else member,
                    depth,
                )
        self.visit(kind.__bases__, depth)

    def _stateful(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            plain = type(value) is np.ndarray and value.flags.writeable
            if plain and value.nbytes <= _LARGEST_ARRAY_BYTES:
                self._undo.callback(np.copyto, value, value.copy())
            elif plain:  # too large to copy, so a write to it fails instead
                value.flags.writeable = False
                self._undo.callback(setattr, value.flags, "writeable", True)
        elif isinstance(value, io.IOBase) and not value.closed and value.seekable():
            self._undo.callback(value.seek, value.tell())
            self._undo.callback(value.seek, 0, io.SEEK_END)  # empties its buffer
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            self._undo.callback(value.setstate, value.getstate())
        else:
            return False
        return True


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or _is_users_module(module)


def _is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    if file is None:
        return module.__name__ == "__main__"
    return not file.startswith(_LIBRARIES) and module.__name__.partition(".")[0] not in _SHARED


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return True
    shared = any(_package(k) in _SHARED or k.__name__ == "Trainer" for k in type(value).__mro__)
    return not shared and not isinstance(value, types.ModuleType | io.IOBase | torch.Tensor)


def _names(code: types.CodeType) -> set[str]:
    inner = (
        _names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)
    )
    return set(code.co_names).union(*inner)


def _same(items: Any, others: Any) -> bool:
    return len(items) == len(others) and all(a is b for a, b in zip(items, others))


def _restore_mapping(mapping: dict[Any, Any], saved: list[tuple[Any, Any]]) -> None:
    if _same(mapping, [key for key, _ in saved]):
        dict.update(mapping, saved)
        return
    mapping.clear()
    for key, item in saved:
        mapping[key] = item


def _restore_collection(items: Any, saved: list[Any]) -> None:
    if not _same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() - saved.keys():
        delattr(kind, name)
    for name, value in saved.items():
        if vars(kind).get(name, _MISSING) is not value:
            setattr(kind, name, value)


def _forget(scope: dict[str, Any], name: str) -> None:
    if not isinstance(scope.get(name), types.ModuleType):  # an import stays
        scope.pop(name, None)


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
