"""Hashes of samples, batches and a dataset's attributes, alike in every process."""

import zlib
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import islice
from typing import Any

import numpy as np
import torch

_DEEPEST = 4
_MOST_ITEMS = 256
_MOST_STATE_BYTES = 8 << 20
_PLAIN = (str, bytes, int, float, bool, np.generic, type(None))


def _content(value: Any) -> bytes | None:
    """None for what has parts."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().as_subclass(torch.Tensor).cpu().to_dense().contiguous()
        return bytes(dense.reshape(-1).view(torch.uint8).numpy().data)
    if hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype != object:
        return array.tobytes()
    if isinstance(value, list | tuple) and all(isinstance(each, _PLAIN) for each in value):
        return repr(value).encode()
    return repr(value).encode() if isinstance(value, _PLAIN) else None


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, list | tuple | np.ndarray):
        return islice(enumerate(value), _MOST_ITEMS)
    named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return islice(named.items(), _MOST_ITEMS)


def fields(value: Any, path: str = "", depth: int = _DEEPEST) -> dict[str, int]:
    """A hash of each array, text and number in it."""
    if (content := _content(value)) is not None:
        return {path: zlib.crc32(content)}
    parts = (fields(part, f"{path}.{key}", depth - 1) for key, part in _parts(value) if depth)
    return {name: number for part in parts for name, number in part.items()}


def whole(value: Any) -> int:
    return int.from_bytes(blake2b(repr(fields(value)).encode(), digest_size=7).digest(), "big")


def attributes(value: Any, path: str = "", depth: int = _DEEPEST) -> dict[str, int]:
    """Like `fields`, without what is large, shared with workers, or a part of the training."""
    if isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None:
        return {}
    if isinstance(value, torch.Tensor | np.ndarray):
        shared = isinstance(value, torch.Tensor) and value.is_shared()
        return {} if shared or value.nbytes > _MOST_STATE_BYTES else fields(value, path)
    if (content := _content(value)) is not None:
        return {path: zlib.crc32(content)}
    kept = ((key, part) for key, part in _parts(value) if depth and "trainer" not in str(key))
    parts = (attributes(part, f"{path}.{key}", depth - 1) for key, part in kept)
    return {name: number for part in parts for name, number in part.items()}


def stored_arrays(value: Any, path: str, depth: int = 2) -> dict[str, int]:
    """For each dict or list among its attributes, how many entries hold an array or an image."""
    found = {}
    for name, part in getattr(value, "__dict__", {}).items() if depth else ():
        if isinstance(part, dict | list):
            entries = part.values() if isinstance(part, dict) else part
            found[f"{path}.{name}"] = sum(map(_holds_an_array, entries))
        else:
            found |= stored_arrays(part, f"{path}.{name}", depth - 1)
    return found


def _holds_an_array(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value
    arrays = parts if isinstance(value, dict | list | tuple) else [value]
    return any(
        isinstance(each, torch.Tensor)
        or (hasattr(type(each), "__array_interface__") and not isinstance(each, np.memmap))
        for each in islice(arrays, 4)
    )
