"""Functions that cannot run on fake tensors, and their replacements, which do the same work."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_INDEX_BYTES = 8
Call = tuple[Callable[..., Any], Any, dict[str, Any]]


class Substitutes:
    """Replaces such calls, and keeps what the estimate must know of them."""

    def __init__(self) -> None:
        self.sparse_gradients: Counter[int] = Counter()  # bytes, by the weight's id
        self.flex_attention = self.unread_mask = False

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        if kwargs.get("sparse") and func in (functional.embedding, functional.embedding_bag):
            ids, weight = args[:2]
            if weight.requires_grad:
                row_bytes = weight.shape[1] * weight.itemsize + _INDEX_BYTES
                self.sparse_gradients[id(weight)] += ids.numel() * row_bytes
            return func, args, kwargs | {"sparse": False}
        if func is functional.ctc_loss:  # given lists, its C++ fills a tensor by address
            return func, (*args[:2], *map(torch.as_tensor, args[2:4]), *args[4:]), kwargs
        if getattr(func, "namespace", "") == "higher_order" and func.name() == "flex_attention":
            keys = _visited_keys(args[4])
            self.flex_attention, self.unread_mask = True, self.unread_mask or keys is None
            return _attention, (*args[:3], keys), {}
        return func, args, kwargs


def _visited_keys(block_mask: tuple[Any, ...]) -> float | None:
    """By a query on average, in the tiles that the kernel does not skip."""
    _, _, partial, _, full, *_, keys_of_a_tile, _ = block_mask
    counts = [tiles for tiles in (partial, full) if tiles is not None]
    if any(tiles.memory.values is None for tiles in counts):
        return None
    return float(sum(np.mean(tiles.tolist()) for tiles in counts) * keys_of_a_tile)


def _attention(query: Tensor, key: Tensor, value: Tensor, keys: float | None) -> tuple[Tensor, ...]:
    """The result, the log-sum-exp and the highest score, as the fused operator gives them."""
    if keys is not None and keys < key.shape[-2]:
        key, value = (each.narrow(-2, 0, max(1, round(keys))) for each in (key, value))
    grouped = query.shape[1] != key.shape[1]
    out = functional.scaled_dot_product_attention(query, key, value, enable_gqa=grouped)
    statistic = out.new_empty(out.shape[:-1], dtype=torch.float32)
    from torch.nn.attention import flex_attention

    has_highest = hasattr(flex_attention, "AuxRequest")  # from torch 2.9
    return (out, statistic, statistic) if has_highest else (out, statistic)
