"""Finds the variables that refer to tensors. It calls no code of the user's."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from fitprof.collect.lines import ownership
from fitprof.private import python_api

_DEEPEST, _FEW, _LONGEST_CHAIN = 8, 32, 10_000
_MODULES_OWN = vars(torch.nn.Module()).keys()
_FROM_THE_END: dict[Any, Callable[[Any], Iterator[Any]]] = {
    list: list.__reversed__,
    deque: deque.__reversed__,
    dict: lambda value: reversed(dict.values(value)),
    tuple: tuple.__iter__,  # which does not grow
}
_LEAVES = (str, bytes, int, float, type, ModuleType, FunctionType, FrameType, torch.optim.Optimizer)


class Variable(NamedTuple):
    """A way to some tensors. All the items of a list are reached by the same one."""

    names: tuple[str, ...]  # such as ("self", "outputs")
    files: tuple[str, ...]  # of the code that may fill it
    function: str | None = None  # whose local variable it begins with
    line: int = 0  # at which that function is


@dataclass
class Held:
    """What a variable refers to. Of a long list, the counts are scaled up from its last items."""

    count: float = 0.0  # of tensors, or of the terms of a sum that has its graph
    bytes: float = 0.0
    has_graph: bool = False
    storages: dict[int, int] = field(default_factory=dict)  # the bytes at each address


def storage_of(tensor: Any) -> tuple[int, int, torch.device] | None:
    """The address, the bytes and the device of a plain tensor's memory."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        with suppress(RuntimeError):  # a sparse one has no single storage
            storage = tensor.untyped_storage()
            return storage.data_ptr(), storage.nbytes(), storage.device
    return None


def users_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    return [
        frame
        for frame in frames
        if ownership.is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)
    ]


def running_frames() -> list[FrameType]:
    """The user's. A frame of ours in the list would make a cycle."""
    found, frame = list[FrameType](), sys._getframe().f_back
    while frame is not None:
        found, frame = found + users_frames([frame]), frame.f_back
    return found


def local_variables(frame: FrameType) -> Iterator[tuple[Variable, Any]]:
    code = frame.f_code
    for name, value in python_api.local_variables(frame) if code.co_flags & CO_OPTIMIZED else ():
        yield Variable((name,), (code.co_filename,), code.co_name, frame.f_lineno or 0), value


def lasting_roots(
    model: torch.nn.Module, frames: list[FrameType], owner: Any
) -> list[tuple[Variable, Any]]:
    """What outlives a step: the model, these frames' variables, the globals and the loop."""
    spaces = [(frame.f_globals, frame.f_code.co_filename) for frame in frames]
    spaces += [
        (method.__globals__, method.__code__.co_filename) for method in _methods(type(model))
    ]
    files = tuple(dict.fromkeys(file for _, file in spaces))
    roots: list[tuple[Variable, Any]] = [(Variable(("self",), files), model)]
    roots += [each for frame in frames for each in local_variables(frame)]
    for space in {id(space): space for space, _ in spaces}.values():
        roots += [(Variable((str(name),), files), value) for name, value in list(space.items())]
    return [*roots, (Variable(("trainer",), files), owner)]


def _methods(kind: type) -> list[FunctionType]:
    """One of each class that is no framework's."""
    found = (
        next((value for value in list(vars(base).values()) if type(value) is FunctionType), None)
        for base in kind.__mro__
    )
    return [
        f
        for f in found
        if f and not ownership.is_framework(str(f.__module__), f.__code__.co_filename)
    ]


class Search:
    """Goes outwards from roots, so that each object gets its shortest name."""

    def __init__(self, device: torch.device, most_objects: int, most_items: int) -> None:
        self._device, self._left, self._most_items = device, most_objects, most_items
        self._seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used twice
        self._files: dict[type, tuple[str, ...]] = {}

    def held(self, roots: Iterable[tuple[Variable, Any]]) -> dict[Variable, Held]:
        found: dict[Variable, Held] = {}
        queue = deque((variable, value, 1.0, 0, False) for variable, value in roots)
        while queue and self._left > 0:
            variable, value, times, depth, in_list = queue.popleft()
            kind, self._left = type(value), self._left - 1
            if kind is np.ndarray or storage_of(value):
                self._add(found.setdefault(variable, Held()), value, times)
            elif depth < _DEEPEST and id(value) not in self._seen and not issubclass(kind, _LEAVES):
                self._seen[id(value)] = value
                items, count = self._items(value)
                for item in items:
                    queue.append((variable, item, times * count / len(items), depth + 1, True))
                for name, item in self._named(value):
                    of_record = in_list and issubclass(kind, dict)  # its keys are no variables
                    inner = variable if of_record else self._inside(variable, name, kind)
                    queue.append((inner, item, times, depth + 1, of_record))
        return found

    def _add(self, held: Held, value: Any, times: float) -> None:
        held.count += times
        if (storage := storage_of(value)) is None:
            held.bytes += times * value.nbytes
            return
        held.bytes += times * storage[1]
        if storage[2] == self._device:
            held.storages[storage[0]] = storage[1]
        with suppress(RuntimeError):  # torch refuses for some views
            node, terms = value.grad_fn, 0
            held.has_graph |= node is not None
            while node is not None and node.name() == "AddBackward0" and terms < _LONGEST_CHAIN:
                node, terms = node.next_functions[0][0], terms + 1
            held.count += times * terms

    def _items(self, value: Any) -> tuple[list[Any], int]:
        """By the built-in types' own methods, and at once, since another thread may add to it."""
        kind = next((kind for kind in _FROM_THE_END if issubclass(type(value), kind)), None)
        count = kind.__len__(value) if kind else 0
        if not kind or (kind is dict and count <= _FEW):
            return [], 0
        last = _FROM_THE_END[kind](value)
        return list(islice(last, count if count <= _FEW else self._most_items)), count

    def _named(self, value: Any) -> list[tuple[Any, Any]]:
        kind = type(value)
        if issubclass(kind, dict):
            return list(dict.items(value)) if dict.__len__(value) <= _FEW else []
        module = str(kind.__module__)
        if not kind.__dictoffset__ or (module.startswith("fitprof.") and ".app." not in module):
            return []
        try:
            own = dict(object.__getattribute__(value, "__dict__"))
        except (AttributeError, TypeError):
            return []
        if issubclass(kind, torch.nn.Module):
            own = {name: item for name, item in own.items() if name not in _MODULES_OWN}
            own |= dict(torch.nn.Module.named_children(value))
        if self._of(kind):
            own = {
                name: item for name, item in vars(kind).items() if type(item) in (list, dict)
            } | own
        return list(own.items())

    def _of(self, kind: type) -> tuple[str, ...]:
        if kind not in self._files:
            self._files[kind] = tuple(method.__code__.co_filename for method in _methods(kind))
        return self._files[kind]

    def _inside(self, variable: Variable, name: Any, kind: type) -> Variable:
        if type(name) is not str:
            return variable
        files = tuple(dict.fromkeys((*self._of(kind), *variable.files)))
        return variable._replace(names=(*variable.names, name), files=files)
