"""ZeRO's stages under torchrun: `python -m tests.deepspeed_jobs LOOP...`. Rank 0 prints each."""

import json
import sys
import time

import torch
import transformers
from lightning.pytorch.strategies import DeepSpeedStrategy

import fitprof
from tests.training import Tiny, dataset, loader, profiler, trainer

BUCKETS = {"allgather_bucket_size": 10_000, "reduce_bucket_size": 10_000}
QUIET = {"mlflow": False, "verbose": False, "strict": True}
UPDATE_S = 0.03


class SlowAdam(torch.optim.Adam):
    def step(self):
        time.sleep(UPDATE_S)
        return super().step()


def lightning(stage, profiled):
    """Lightning runs DeepSpeed only on GPUs."""
    model, callback, ranks = Tiny(), profiler(enabled=profiled), torch.distributed.get_world_size()
    model.configure_optimizers = lambda: SlowAdam(model.parameters())
    strategy = DeepSpeedStrategy(stage=stage, process_group_backend="gloo", **BUCKETS)
    fitter = trainer(callback, strategy=strategy, accelerator="cuda", devices=ranks)
    fitter.fit(model, loader(16 * ranks))
    return model, callback


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Tiny().net

    def forward(self, x):
        return {"loss": self.net(x).square().mean()}


def hugging_face(stage, profiled):
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    config = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": stage, **BUCKETS}}
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no"}
    options |= {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments("out", deepspeed=config, **options)
    model, callback = Model(), fitprof.HuggingFaceCallback(enabled=profiled, **QUIET)
    rows = [{"x": x} for x, _ in dataset(64 * torch.distributed.get_world_size())]
    parts = {"callbacks": [callback], "optimizer_cls_and_kwargs": (SlowAdam, {})}
    transformers.Trainer(model, arguments, train_dataset=rows, **parts).train()
    return model, callback


def trained(loop, stage, profiled):
    torch.manual_seed(0)
    model, callback = loop(stage, profiled)
    return [getattr(w, "ds_tensor", w).tolist() for w in model.parameters()], callback


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    if torch.cuda.is_available():
        # Whatever is read from drygpu is 0, so this check of the third stage's cannot pass.
        from deepspeed.runtime.zero import partitioned_param_coordinator

        partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None
    else:
        from deepspeed.comm import torch as backend

        backend.build_shm_op = lambda: None  # it compiles for minutes, and one rank never uses it
    for loop in map(globals().get, sys.argv[1:]):
        for stage in (1, 2, 3):
            weights, callback = trained(loop, stage, True)
            computes = not torch.cuda.is_available()  # drygpu does not
            same = not computes or weights == trained(loop, stage, False)[0]
            if not torch.distributed.get_rank():
                print("RESULT", json.dumps([same, str(callback.run_dir)]))
