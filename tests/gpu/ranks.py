"""Two ranks on two devices, under each way of dividing a model: `python -m tests.gpu.ranks`."""

import os
from pathlib import Path

import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from tests.fake_time import InBackward
from tests.gpu.device import launch
from tests.sharding import Block, Sharded
from tests.training import loader, profiler, trainer

BACKEND = {"process_group_backend": "gloo" if "DRYGPU" in os.environ else "nccl"}
STRATEGIES = {
    "ddp": lambda: DDPStrategy(**BACKEND),
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={Block}, **BACKEND),
    "flat": lambda: FSDPStrategy(auto_wrap_policy={Block}, use_orig_params=False, **BACKEND),
    "fsdp2": lambda: ModelParallelStrategy(2, 1, **BACKEND),
}
if "DRYGPU" in os.environ and torch.__version__ < "2.14.0a0":  # it cannot split a group on gloo
    del STRATEGIES["fsdp2"]


def slow_backward(module, inputs, output):
    estimated = type(output) is not torch.Tensor  # that step cannot use the device
    return output if estimated else InBackward.apply(output, lambda: launch(40))


if __name__ == "__main__":
    for name, strategy in STRATEGIES.items():
        model, callback = Sharded(name), profiler(wait=3, warmup=0, active=1)
        for block in model.net[1:3]:
            # Inside the block, it runs between nodes that FSDP has put on a side stream.
            block.out.register_forward_hook(slow_backward)
        options = {"accelerator": "cuda", "devices": 2, "limit_train_batches": 11}
        fitter = trainer(callback, strategy=strategy(), **options)
        fitter.fit(model, loader(24))
        if fitter.is_global_zero:
            callback.profile.save(Path(f"{name}.json"))
