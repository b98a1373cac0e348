"""Takes shadows out of places that no snapshot reached, such as a library's cache.

One that stayed would be used by the real training in place of a tensor.
"""

import functools
import gc
import types
from collections import deque
from contextlib import suppress
from typing import Any

import torch

from fitprof.estimator.ledger import Ledger
from fitprof.estimator.shadow import Shadow

_DEPTH = 4
_CACHE = type(functools.cache(int))
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, torch.nn.Module, _CACHE)


def sweep(ledger: Ledger) -> None:
    """Each remedy is slower or rougher than the last. Mostly, none is needed."""
    for remedy in (gc.collect, _clear_caches, _make_real, _evict):
        if ledger.blocks:
            remedy()


def _clear_caches() -> None:
    for cache in [found for found in gc.get_objects() if type(found) is _CACHE]:
        level = gc.get_referents(cache)
        for _ in range(_DEPTH):
            if any(type(item) is Shadow for item in level):
                cache.cache_clear()
                break
            level = gc.get_referents(
                *(item for item in level if not issubclass(type(item), _OPAQUE))
            )


def _survivors() -> list[Shadow]:
    return [
        found for found in gc.get_objects() if type(found) is Shadow and found.block.machine.closed
    ]


def _make_real() -> None:
    """A constant becomes what the real step would have stored."""
    for survivor in _survivors():
        if survivor.block.values is not None and not survivor.requires_grad:
            with suppress(RuntimeError):  # something else holds on to it
                torch.utils.swap_tensors(survivor, survivor.known(to_write=True))


def _evict() -> None:
    """A mapping or a list loses the entry. A variable becomes None, as before it was first set."""
    doomed: tuple[Any, ...] = tuple(_survivors())
    for _ in range(_DEPTH):
        ids = set(map(id, doomed))
        holders = (
            [holder for holder in gc.get_referrers(*doomed) if holder is not doomed] if ids else []
        )
        for holder in holders:
            with suppress(AttributeError, TypeError):
                _remove(holder, ids)
        doomed = tuple(holder for holder in holders if isinstance(holder, tuple))
        del holders


def _remove(holder: Any, ids: set[int]) -> None:
    if isinstance(holder, dict):
        owner = _owner(holder)
        for key in [key for key, value in holder.items() if id(value) in ids]:
            if owner is not None:
                setattr(owner, key, None)
            elif "__builtins__" in holder:
                holder[key] = None
            else:
                del holder[key]
    elif isinstance(holder, list | deque):
        kept = [item for item in holder if id(item) not in ids]
        holder.clear()
        holder.extend(kept)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = None
    elif not isinstance(holder, tuple | torch.Tensor):
        for name in [name for name, value in vars(holder).items() if id(value) in ids]:
            setattr(holder, name, None)


def _owner(namespace: dict[Any, Any]) -> Any:
    """The module, class or object whose attributes these are."""
    for found in gc.get_referrers(namespace):
        is_class = isinstance(found, type) and "__module__" in namespace
        if is_class or getattr(found, "__dict__", None) is namespace:
            return found
    return None
