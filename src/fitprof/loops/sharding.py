"""How a running job divides its model among ranks, as a plan's setting."""

from torch import nn

from fitprof.estimator.planning.setting import Setting, Sharding
from fitprof.private import fsdp_api
from fitprof.private.distributed_api import WholeWeights

_NEGLIGIBLE = 0.01  # of the weights


def as_wrapped(setting: Setting, wrapper: nn.Module, model: nn.Module, skips_sync: bool) -> Setting:
    """`skips_sync` says that the loop enters `no_sync` while it accumulates gradients."""
    setting = setting._replace(
        replicated=isinstance(wrapper, nn.parallel.DistributedDataParallel),
        bucket_views=getattr(wrapper, "gradient_as_bucket_view", False),
    )
    units = fsdp_api.units(wrapper)
    if not units:
        return setting
    whole = WholeWeights(wrapper)
    sizes = {unit: sum(weight.elements for weight in whole.of(unit)) for unit in units}
    root, *inner = units
    usual = units[max(inner, key=sizes.__getitem__, default=root)]
    others = sum(sizes[unit] for unit in inner if units[unit] != usual and units[unit].ranks)
    total = sum(weight.elements for weight in whole.of(model))
    irregular = (
        "FSDP offloads weights to the CPU"
        if usual.offloads
        else "no single FSDP unit holds the whole model"
        if sizes[root] < (1 - _NEGLIGIBLE) * total
        else "FSDP's units differ in their settings"
        if others > _NEGLIGIBLE * total
        else None
    )
    stored = next(root.parameters()).dtype
    gathered = None if usual.gathered == stored else usual.gathered
    sharding = Sharding(
        usual.flat, usual.reshards, gathered, usual.reduced, True, irregular, skips_sync
    )
    return setting._replace(devices=max(1, usual.ranks), sharding=sharding)
