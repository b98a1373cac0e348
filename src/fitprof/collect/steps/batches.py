"""How many samples and tokens a batch holds, from its shapes alone."""

from collections.abc import Callable, Mapping
from operator import index as whole_number
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from fitprof.analysis.derive.measurements import Batch, Shapes
from fitprof.collect.steps.padding_free import is_padding_free, joined_samples
from fitprof.collect.steps.samples import DEEPEST, MOST_ITEMS, SampleCounter, members

_MOST_KNOWN_SHAPES = 1 << 14
_TOKEN_KEYS = ("input_ids", "token_ids", "tokens")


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


def _shapes(value: Any, found: list[tuple[int, ...]], depth: int = DEEPEST) -> None:
    """A tensor gives its shape. A list gives its length, as a negative number."""
    if isinstance(value, torch.Tensor):
        found.append((value.size(0),) if value.is_nested else value.shape)
    elif isinstance(value, list | tuple):
        if type(value) is PackedSequence:
            found.append((int(value.batch_sizes[0]), len(value.data)))
            return
        found.append((-len(value),))
        for item in value[:MOST_ITEMS] if depth else ():
            _shapes(item, found, depth - 1)
    elif isinstance(value, np.ndarray):
        found.append(value.shape)
    elif depth and not isinstance(value, str):
        if isinstance(graphs := getattr(value, "num_graphs", None), int):  # PyTorch Geometric
            found.append((graphs,))
        for item in members(value):
            _shapes(item, found, depth - 1)


def _reader_of(loader: Any, embeds: bool) -> "BatchReader":
    stacks = getattr(loader, "collate_fn", None) is default_collate
    return BatchReader(batch_size_of(loader), embeds, stacks)


class BatchReader:
    """Reads the batches of one loader."""

    def __init__(self, batch_size: int | None, embeds: bool, stacks: bool = False) -> None:
        self._counter, self._embeds = SampleCounter(batch_size, stacks), embeds
        self._batch_size = batch_size
        self._known: dict[Shapes, Batch] = {}

    def read(self, batch: Any) -> Batch:
        found: list[tuple[int, ...]] = []
        _shapes(batch, found)
        shapes = tuple(found)
        if (known := self._known.get(shapes)) is None:
            if len(self._known) * max(1, len(shapes)) >= _MOST_KNOWN_SHAPES:
                self._known.clear()
            samples = self._counter.count(batch)
            rest = tuple(shape[1:] if shape[:1] == (samples,) else shape for shape in shapes)
            rest = tuple(shape for shape in rest if shape != (-(samples or 0),))
            known = self._known[shapes] = Batch.of(samples, self._tokens(batch), shapes, rest)
        if known.samples == 1 and self._batch_size != 1 and is_padding_free(batch):
            return known._replace(samples=joined_samples(batch, self._batch_size))
        return known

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
        self._readers = {id(one): _reader_of(one, embeds) for one in flatten_loaders(loaders)}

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

    def __init__(
        self,
        model: torch.nn.Module,
        loaders: Callable[[], Any],
        combined: bool,
        count_samples: Callable[[Any], int] | None,
    ) -> None:
        self._model, self._loaders, self._combined = model, loaders, combined
        self._count_samples = count_samples
        self._last: Batch | None = None
        self._logged: set[int] = set()  # the batch sizes that the step has given to `self.log`
        self._agreed = 0  # the last of those that the shapes bore out

    def read(self, batch: Any, loader_index: int) -> Batch:
        read = self[loader_index].read(batch)
        if self._count_samples is not None:
            if (samples := whole_number(self._count_samples(batch))) < 0:
                raise ValueError(f"count_samples gave {samples}")
            return read._replace(samples=samples)
        self._logged.clear()
        self._last = read
        return read

    def logged(self, batch_size: int) -> Batch | None:
        """The last batch by the size that `self.log` was given, if that is news."""
        last = self._last
        if last is None or batch_size in self._logged:
            return None
        if batch_size == 1 and last.samples:  # the usual way to quiet Lightning's warning
            return None
        self._logged.add(batch_size)
        if len(self._logged) > 1:  # its calls disagree, so the shapes decide
            return last
        if last.samples == batch_size:
            self._agreed = batch_size
        # Many scripts give one constant, which an epoch's short last batch belies.
        if batch_size == self._agreed and 0 < (last.samples or 0) <= batch_size:
            return None
        return last._replace(samples=batch_size)

    def __missing__(self, index: int) -> BatchReader | CombinedReader:
        loaders = self._loaders()
        embeds = any(isinstance(module, torch.nn.Embedding) for module in self._model.modules())
        if self._combined and isinstance(loaders, dict | list | tuple):
            return self.setdefault(index, CombinedReader(loaders, embeds))
        loader = next(iter(flatten_loaders(loaders)[index:]), None)
        return self.setdefault(index, _reader_of(loader, embeds))
