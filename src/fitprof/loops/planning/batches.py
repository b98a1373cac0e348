"""The batch that a script's plan is for: the largest that its loader can give."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from math import prod
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from fitprof.analysis.units import share
from fitprof.estimator.shapes.inputs import tensors_in

_MOST_BATCHES, _MOST_SAMPLES, _ALIKE, _READING_S = 64, 1_000_000, 8, 10.0
_DRAWN = " among {:,} drawn from all {:,}; others may need more memory"
_SIZES_VARY = (
    "Batches differ in size, and the plan is for {}. A usual batch has {} of its size, to which "
    "the job's hours and cost are scaled."
)


class Largest(NamedTuple):
    """The batch, and the share of its size that a usual one has."""

    batch: Any
    mean_share: float
    notes: list[str]


def largest(first: Any, loader: Any, prepare: Callable[[Any], Any]) -> Largest:
    """`prepare` makes of the loader's batch what the step gets."""
    batch, sizes = first, [_elements(first)]
    for later in _for_a_while(map(prepare, islice(loader, _MOST_BATCHES - 1))):
        sizes.append(_elements(later))
        batch = max(batch, later, key=_elements)
        if sizes == sizes[:1] * _ALIKE:
            break
    if len(set(sizes[:-1])) <= 1:  # an epoch's last batch may be short
        return Largest(batch, 1.0, [])
    which = f"the largest of the first {len(sizes)}; a later one may need more memory"
    data = loader.dataset
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if size and isinstance(data, Sized) and not isinstance(data, IterableDataset):
        # At random, since a data set may be sorted by length or by source.
        drawn = Random(0).sample(range(len(data)), min(len(data), _MOST_SAMPLES))
        lengths = dict(_for_a_while((n, _length(loader.dataset[n])) for n in drawn))
        longest = heapq.nlargest(size, lengths, key=lengths.__getitem__)
        worst = prepare(loader.collate_fn([loader.dataset[n] for n in longest]))
        batch, which = max(batch, worst, key=_elements), "the longest samples"
        if len(lengths) < len(data):
            which += _DRAWN.format(len(lengths), len(data))
    mean_share = fmean(sizes) / _elements(batch)
    return Largest(batch, mean_share, [_SIZES_VARY.format(which, share(mean_share))])


def _for_a_while(items: Iterator[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + _READING_S
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


def _elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def _length(sample: Any) -> int:
    """Before it is collated, a sample may hold lists of tokens, or text."""
    if isinstance(sample, Mapping | tuple):
        return sum(map(_length, sample.values() if isinstance(sample, Mapping) else sample))
    if isinstance(sample, list) and sample and not isinstance(sample[0], int):
        return sum(map(_length, sample))
    if hasattr(sample, "shape"):
        return prod(sample.shape)
    return len(sample) if isinstance(sample, Sized) else 1
