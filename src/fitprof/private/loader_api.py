"""The private names of a DataLoader's iterator that a trial needs. tests/private has its probe."""

import weakref
from functools import cache, wraps
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

_iterators: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@cache
def watch_iterators() -> None:
    """For a trial only: nothing puts this back."""
    if original := getattr(DataLoader, "_get_iterator", None):

        @wraps(original)
        def make(loader: Any) -> Any:
            _iterators[loader] = weakref.ref(iterator := original(loader))
            return iterator

        DataLoader._get_iterator = make  # type: ignore[method-assign,assignment]


def _iterator(loader: Any) -> Any:
    return _iterators[loader]() if isinstance(loader, DataLoader) and loader in _iterators else None


def batches_ordered(loader: Any) -> int:
    """Those that its workers were asked for, and that it has not given yet."""
    state = getattr(_iterator(loader), "__dict__", {})
    return max(0, int(state.get("_send_idx", 0) - state.get("_num_yielded", 0)))


def end_after(loader: Any, batches: int) -> None:
    """Its running pass gives so many more batches, and its workers make no others."""
    if ordered := batches_ordered(loader):
        iterator = _iterator(loader)
        iterator._sampler_iter = islice(iterator._sampler_iter, max(0, batches - ordered))
