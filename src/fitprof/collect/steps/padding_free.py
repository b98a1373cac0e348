"""Batches whose texts a padding-free collator has joined into one row."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def is_padding_free(batch: Any) -> bool:
    """Positions that start anew tell its texts apart, in place of a mask."""
    if not isinstance(batch, Mapping) or "position_ids" not in batch or "attention_mask" in batch:
        return False
    positions = batch["position_ids"]
    return type(positions) is Tensor and positions.dim() == 2 and len(positions) == 1


def joined_samples(batch: Mapping[str, Any], batch_size: int | None) -> int | None:
    """A packed sample holds several texts, so there are no more than the loader's batch size.

    Reading the positions on a device would make the host wait for it.
    """
    positions, starts = batch["position_ids"], batch.get("cu_seq_lens_q")
    if isinstance(starts, Tensor):
        texts = starts.numel() - 1
    elif positions.is_cpu:
        values = positions.numpy()[0]
        texts = 1 + int((values[1:] <= values[:-1]).sum())
    else:
        return batch_size
    return min(texts, batch_size or texts)
