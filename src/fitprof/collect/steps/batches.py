"""How many samples and tokens a batch holds, from its shapes alone."""

from collections import Counter
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_MOST_KNOWN_SHAPES = 1 << 14
_MOST_ITEMS = 64  # of a longer list, only the length counts
_TOKEN_KEYS = ("input_ids", "token_ids", "tokens")

Shapes = tuple[tuple[int, ...], ...]


class Batch(NamedTuple):
    """What is known of a batch from its shapes."""

    samples: int | None
    tokens: int | None
    shapes: Shapes
    sample_shapes: Shapes  # without the batch dimension, which a short last batch changes
    layout: int  # a hash of the shapes
    sizes: tuple[float, float, float]  # samples, elements, and pairs of elements within a sample

    @classmethod
    def of(cls, samples: int | None, tokens: int | None, shapes: Shapes, rest: Shapes) -> "Batch":
        elements, rows = sum(max(0, prod(shape)) for shape in shapes), samples or 1
        return cls(
            samples, tokens, shapes, rest, hash(shapes), (rows, elements, elements**2 / rows)
        )


class OneLoader:
    """Marks a loader as a single one, though it may be a list of batches."""

    def __init__(self, loader: Any) -> None:
        self.flattened = [loader]


def flatten_loaders(loaders: Any) -> list[Any]:
    """A loop may take one loader, or lists and mappings of them."""
    if hasattr(loaders, "flattened"):
        return list(loaders.flattened)
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for item in loaders for loader in flatten_loaders(item)]
    return [] if loaders is None else [loaders]


def batch_size_of(loader: Any) -> int | None:
    sizes = (
        getattr(owner, "batch_size", None)
        for owner in (loader, getattr(loader, "batch_sampler", None))
    )
    return next((size for size in sizes if isinstance(size, int)), None)


def _shapes(value: Any, found: list[tuple[int, ...]], depth: int = 5) -> None:
    """A tensor gives its shape. A list gives its length, as a negative number."""
    if isinstance(value, torch.Tensor):
        try:
            found.append(value.shape)
        except RuntimeError:  # a nested tensor
            found.append((value.size(0),))
    elif isinstance(value, list | tuple):
        if type(value) is PackedSequence:
            found.append((int(value.batch_sizes[0]), len(value.data)))
            return
        found.append((-len(value),))
        for item in value[:_MOST_ITEMS] if depth else ():
            _shapes(item, found, depth - 1)
    elif isinstance(value, np.ndarray):
        found.append(value.shape)
    elif depth and not isinstance(value, str):
        if isinstance(graphs := getattr(value, "num_graphs", None), int):  # PyTorch Geometric
            found.append((graphs,))
        items = value.values() if isinstance(value, Mapping) else _fields(value)
        for item in items:
            _shapes(item, found, depth - 1)


def _fields(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return [getattr(value, name, None) for name in value.__dataclass_fields__]
    return getattr(value, "__dict__", {}).values()


class BatchReader:
    """Reads the batches of one loader."""

    def __init__(self, batch_size: int | None, embeds: bool) -> None:
        self._batch_size, self._embeds = batch_size, embeds
        self._places: list[tuple[int, int]] = []  # the entries and dimensions that count samples
        self._known: dict[Shapes, Batch] = {}

    def read(self, batch: Any) -> Batch:
        found: list[tuple[int, ...]] = []
        _shapes(batch, found)
        shapes = tuple(found)
        if (known := self._known.get(shapes)) is None:
            if len(self._known) * max(1, len(shapes)) >= _MOST_KNOWN_SHAPES:
                self._known.clear()
            samples = self._samples(shapes)
            rest = tuple(shape[1:] if shape[:1] == (samples,) else shape for shape in shapes)
            rest = tuple(shape for shape in rest if shape != (-(samples or 0),))
            known = self._known[shapes] = Batch.of(samples, self._tokens(batch), shapes, rest)
        return known

    def _samples(self, shapes: Shapes) -> int | None:
        """Several sizes may equal the batch size by chance. A short batch tells which is real."""
        size = self._batch_size
        leading = Counter(shape[0] for shape in shapes if shape and shape[0] > 0)
        if size and not self._places:
            self._places = [
                (entry, dim)
                for entry, shape in enumerate(shapes)
                for dim, length in enumerate(shape[:2])
                # The second dimension is for sequence-first tensors, not for a short batch's width.
                if abs(length) == size
                and (not dim or len(shape) > 2 or shape[0] > size or len(leading) > 1)
            ]
        seen = [
            (dim, shapes[i][dim])
            for i, dim in self._places
            if i < len(shapes) and dim < len(shapes[i])
        ]
        lists = [-length for _, length in seen if length < 0]
        if size and lists:
            rows = {length for dim, length in seen if length > 0 and not dim}
            return min(lists[:2] + (list(rows) if len(rows) == 1 else []))
        if size and seen:
            return min(length for _, length in seen)
        if leading:
            return leading.most_common(1)[0][0]
        return -shapes[0][0] if shapes and shapes[0] else None

    def _tokens(self, batch: Any) -> int | None:
        """Positions, padding included: reading a mask would make the host wait for the device."""
        while isinstance(batch, list | tuple) and batch:
            batch = batch[0]
        named = isinstance(batch, Mapping)
        ids = next((batch[key] for key in _TOKEN_KEYS if key in batch), None) if named else batch
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
            return None
        return ids.numel() if named or (self._embeds and ids.dim() == 2) else None


class CombinedReader:
    """Reads batches that hold one part from each of several loaders."""

    def __init__(self, loaders: Any, embeds: bool) -> None:
        self._loaders = loaders
        self._readers = {
            id(one): BatchReader(batch_size_of(one), embeds) for one in flatten_loaders(loaders)
        }

    def read(self, batch: Any) -> Batch:
        parts = self._parts(self._loaders, batch)
        samples, tokens = [part.samples for part in parts], [part.tokens for part in parts]
        return Batch.of(
            None if None in samples else sum(filter(None, samples)),
            sum(filter(None, tokens)) or None,
            sum((part.shapes for part in parts), ()),
            sum((part.sample_shapes for part in parts), ()),
        )

    def _parts(self, loaders: Any, batch: Any) -> list[Batch]:
        if batch is None:  # that loader is exhausted
            return []
        if id(loaders) in self._readers:
            return [self._readers[id(loaders)].read(batch)]
        keys = loaders.keys() if isinstance(loaders, Mapping) else range(len(loaders))
        if not isinstance(batch, Mapping | list | tuple) or len(batch) != len(loaders):
            return [next(iter(self._readers.values())).read(batch)]  # a transfer hook merged them
        items = batch.values() if isinstance(batch, Mapping) else batch
        return [part for key, item in zip(keys, items) for part in self._parts(loaders[key], item)]


class BatchReaders(dict[int, BatchReader | CombinedReader]):
    """A reader for each of a run's loaders, or with `combined` one for all of them together."""

    def __init__(self, model: torch.nn.Module, loaders: Callable[[], Any], combined: bool) -> None:
        self._model, self._loaders, self._combined = model, loaders, combined

    def read(self, batch: Any, loader_index: int) -> Batch:
        return self[loader_index].read(batch)

    def __missing__(self, index: int) -> BatchReader | CombinedReader:
        loaders = self._loaders()
        embeds = any(isinstance(module, torch.nn.Embedding) for module in self._model.modules())
        if self._combined and isinstance(loaders, dict | list | tuple):
            return self.setdefault(index, CombinedReader(loaders, embeds))
        loader = next(iter(flatten_loaders(loaders)[index:]), None)
        return self.setdefault(index, BatchReader(batch_size_of(loader), embeds))
