"""How a job is run, apart from its GPU: the strategy, the precision and the rest."""

from typing import NamedTuple

import torch

STRATEGIES = (None, "ddp", "zero2", "fsdp", "fsdp2", "zero1", "zero3", "hsdp")
LIGHTNING, HUGGING_FACE, PLAIN = "lightning", "hugging_face", "plain"  # the loops


class Precision(NamedTuple):
    """What one of Lightning's precisions does. None leaves things as they are."""

    stored: torch.dtype | None  # of weights, buffers and inputs
    autocast: torch.dtype | None


PRECISIONS = {
    "32-true": Precision(None, None),
    "16-mixed": Precision(None, torch.float16),
    "bf16-mixed": Precision(None, torch.bfloat16),
    "16-true": Precision(torch.float16, None),
    "bf16-true": Precision(torch.bfloat16, None),
    "64-true": Precision(torch.float64, None),
}


class Sharding(NamedTuple):
    """FSDP's or FSDP2's own settings."""

    flat: bool  # FSDP keeps a unit's weights in one tensor, and FSDP2 does not
    reshards: bool  # after the forward pass
    gathered: torch.dtype | None  # the type of the whole weights, if not the shards'
    reduced: torch.dtype | None  # that of the gradients as they travel, if not the whole weights'
    as_wrapped: bool = False  # the units are those of a running job, not the repeated blocks
    irregular: str | None = None  # what such a job does that a replay does not model
    skips_sync: bool = False  # under accumulation, so that each rank keeps whole gradients
    in_blocks: bool = True  # else the whole model is one unit
    ranks: int | None = None  # under HSDP, the data-parallel ranks that share one copy
    upcasts: bool = False  # the shards that train to float32, as Accelerate does


class Setting(NamedTuple):
    """One way to run a step."""

    devices: int  # the data-parallel ones
    replicated: bool  # by DDP
    sharding: Sharding | None
    precision: str
    checkpointing: bool
    accumulation: int
    bucket_views: bool = False  # DDP's gradients live in its buckets
    shards_state: bool = False  # the optimizer's, among DDP's ranks
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    master_weights: bool = False
    quantize: str | None = None
    offload: str | None = None
    loop: str = LIGHTNING

    @property
    def computed_in(self) -> str:
        """The precision of the passes. Beside master weights, they need no autocast."""
        return self.precision.replace("mixed", "true") if self.master_weights else self.precision


def precision_named(name: str) -> Precision:
    """One of a plugin's own is left to the plugin."""
    return PRECISIONS.get(name, PRECISIONS["32-true"])


def usual_sharding(strategy: str | None, precision: str, loop: str = LIGHTNING) -> Sharding | None:
    """As the loop sets FSDP up. Lightning has no default for FSDP2, which gets torchtitan's."""
    half = precision_named(precision).autocast
    upcasts = loop == HUGGING_FACE and half is not None
    if strategy in ("fsdp", "zero2"):
        return Sharding(True, strategy == "fsdp", half, None, skips_sync=True, upcasts=upcasts)
    if strategy not in ("fsdp2", "zero3", "hsdp"):
        return None
    if loop == HUGGING_FACE:
        return Sharding(False, True, half, None, skips_sync=strategy != "zero3", upcasts=upcasts)
    return Sharding(False, True, half, half and torch.float32)


def usual(
    strategy: str | None,
    devices: int,
    precision: str,
    checkpointing: bool,
    accumulation: int,
    loop: str = LIGHTNING,
) -> Setting:
    """Several devices without a strategy get DDP, as they do in Lightning."""
    return Setting(
        devices,
        strategy in ("ddp", "zero1") or (strategy is None and devices > 1),
        usual_sharding(strategy, precision, loop),
        precision,
        checkpointing,
        accumulation,
        shards_state=strategy == "zero1",
        loop=loop,
    )
