"""Runs the set-up that a plan prints, as rank 0 of a real Trainer, and compares the peaks.

`tests/drygpu/run python -m tests.planned_setups [NUMBER...]` prints a line of JSON for each job.
"""

import json
import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from functools import partial
from typing import NamedTuple

# Before transformers is imported, which would fetch kernels for a quantized model.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")

import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.utils import _sync_module_states
from torch.testing._internal.distributed.fake_pg import FakeStore

import fitprof
from fitprof.loops.planning.config import plan_config
from tests import decoder, planned_jobs
from tests.planned_jobs import GIB, apart, materialise

UPDATES, SEQUENCE, GPU = 3, 1024, "A100-SXM-80GB"
LLAMA = {"hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000}
QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
CONFIGS = {
    "llama": partial(transformers.LlamaConfig, **LLAMA, use_cache=False),
    "qwen2-1.5b": partial(transformers.Qwen2Config, **QWEN, use_cache=False),
}


def _text(name):
    net = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
    return planned_jobs.Text(net, SEQUENCE)


MODELS = {name: build for name, (build, _) in planned_jobs.MODELS.items()} | {
    "qwen2-1.5b": partial(_text, "qwen2-1.5b"),
    "llama-8b": partial(planned_jobs.LLAMA_8B, masks=True),
    "tied gpt": partial(decoder.Decoder, 2, 1536, 12, 64),
    "plain llama": partial(decoder.Llama, 6, 2048, 16, 8, 5632, 32000, False, 2048),
    "tied llama": partial(decoder.Llama, 4, 3072, 24, 8, 8192, 128256, True, 1024),
}


class Job(NamedTuple):
    loop: str
    model: str
    batch: int
    options: dict

    def __str__(self):
        settings = " ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.loop} {self.model} batch={self.batch} {settings}"


def _job(loop, model, batch, devices=1, strategy=None, precision="bf16-mixed", **options):
    options = {"devices": devices, "strategy": strategy, "precision": precision} | options
    return Job(loop, model, batch, options)


in_lightning, in_hugging_face = partial(_job, "lightning"), partial(_job, "hugging_face")
JOBS = [
    in_lightning("llama", 2, 8, "fsdp", accumulation=2),
    in_lightning("plain llama", 2, 8, "fsdp2", tensor_parallel=4),
    in_hugging_face("llama", 2, 8, "fsdp", accumulation=2),
    in_lightning("tied gpt", 1, 4, "fsdp2", "bf16-true"),
    in_lightning("llama-8b", 1, 8, "fsdp", checkpointing=True, accumulation=4),
    in_lightning("qwen2-1.5b", 2, 4, "fsdp2"),
    in_lightning("llama", 2, accumulation=2),
    in_lightning("llama", 2, 4, "ddp", checkpointing=True, accumulation=2),
    in_lightning("llama", 2, 4, "zero1"),
    in_lightning("gpt2", 4, 4, "zero2", accumulation=2),
    in_lightning("llama", 2, 8, "zero3", accumulation=2, checkpointing=True),
    in_lightning("llama", 2, 16, "hsdp"),
    in_lightning("llama", 2, 4, "zero3", master_weights=True),
    in_lightning("llama", 2, 4, "fsdp", offload="all"),
    in_hugging_face("llama", 2, 4, "fsdp2", offload="all"),
    in_lightning("vit", 64, 8, "fsdp", "bf16-true", checkpointing=True),
    in_lightning("plain llama", 2, 2, None, "bf16-true", tensor_parallel=2),
    in_lightning("plain llama", 1, 8, None, "32-true", tensor_parallel=8, checkpointing=True),
    in_lightning("tied llama", 2, 4, None, "bf16-true", tensor_parallel=4, accumulation=2),
    in_lightning("llama", 2, 4, None, "bf16-true", tensor_parallel=4),
    in_lightning("llama-8b", 1, 16, "fsdp2", tensor_parallel=8),
    in_hugging_face("llama", 2, accumulation=2),
    in_hugging_face("llama", 2, 4, "ddp", checkpointing=True),
    in_hugging_face("llama", 2, 4, "zero2", accumulation=2),
    in_hugging_face("qwen2-1.5b", 2, 4, "fsdp2"),
    in_hugging_face("llama", 2, 8, "fsdp2", accumulation=2, checkpointing=True),
    in_hugging_face("llama", 2, 8, "zero3", accumulation=2),
    in_hugging_face("llama", 2, lora=16),
    in_hugging_face("llama", 2, 4, "fsdp", lora=16),
    in_hugging_face("llama", 2, 4, "fsdp2", lora=16, checkpointing=True),
    in_hugging_face("llama", 2, lora=16, quantize="4bit", checkpointing=True),
    in_lightning("qwen2-1.5b", 1, 4, "fsdp2", checkpointing=True),
    in_lightning("qwen2-1.5b", 1, 4, "fsdp2", "bf16-true", checkpointing=True),
]


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.setup_names = net, {}

    def configure_model(self):
        if parallelize := self.setup_names.get("parallelize"):
            parallelize(self)

    def training_step(self, batch, index):
        return self.net(*batch)

    def configure_optimizers(self):
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        shard = self.setup_names.get("shard")
        return shard(torch.optim.AdamW, weights) if shard else torch.optim.AdamW(weights)


class _Ranks(LightningEnvironment):
    creates_processes_externally = True

    def world_size(self):
        return dist.get_world_size()

    def set_world_size(self, size):
        pass


class _Ddp(nn.parallel.DistributedDataParallel):
    """The fake group fails DDP's check of the ranks' models, and gives no result of a reduction."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options | {"init_sync": False})
        _sync_module_states(self.module, self.process_group, self.broadcast_bucket_size, 0, ())
        self.register_comm_hook(None, noop_hook)


def _join(job):
    devices = job.options["devices"]
    if job.options["strategy"] in ("ddp", "zero1"):
        os.environ["DRYGPU_COPIES"] = "1"  # DDP sends its buckets' layout through the device
        nn.parallel.DistributedDataParallel = _Ddp
        lightning.pytorch.strategies.ddp.DistributedDataParallel = _Ddp
    if devices > 1:
        dist.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())


def _trainer(devices, num_nodes=1, **options):
    """One process stands for each node, so that none is started."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "use_distributed_sampler": False}
    plugins = [_Ranks()] if devices * num_nodes > 1 else None
    return lightning.Trainer(
        devices=1,
        num_nodes=devices * num_nodes,
        plugins=plugins,
        max_steps=UPDATES,
        **quiet | options,
    )


def _fit_in_lightning(job, setup):
    with torch.device("meta"):
        model = Module(MODELS[job.model]())
    lightning.pytorch.Trainer = _trainer
    exec(setup, names := {"model": model})
    if "parallelize" not in names:  # whose strategy takes a model on the meta device
        materialise(model, "cpu")  # which is never written, and so takes no room
    model.setup_names = names
    names["trainer"].fit(model, iter(lambda: model.net.batch(job.batch), None))


def _train_in_hugging_face(job, setup):
    if (devices := job.options["devices"]) > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(devices))
    quiet = {"max_steps": UPDATES, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = partial(transformers.TrainingArguments, "out", dataloader_pin_memory=False, **quiet)
    sys.modules["transformers"].TrainingArguments = arguments
    exec(setup, names := {})
    dtype = getattr(torch, setup.partition("dtype=torch.")[2].split(".")[0].split(",")[0])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[job.model](), dtype=dtype)
    materialise(model, "cpu")
    if "quantization" in names:
        model.save_pretrained("model")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "model", dtype=dtype, quantization_config=names["quantization"], device_map=0
        )
    if rank := job.options.get("lora"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    ids = torch.zeros(SEQUENCE, dtype=torch.long)
    texts = [{"input_ids": ids, "labels": ids}] * 1024
    torch.cuda.reset_peak_memory_stats()
    transformers.Trainer(model, names["args"], train_dataset=texts).train()


def real_peaks(job, setup):
    _join(job)
    with redirect_stdout(sys.stderr):
        (_fit_in_lightning if job.loop == "lightning" else _train_in_hugging_face)(job, setup)
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def planned(job):
    if job.loop == "hugging_face":
        CONFIGS[job.model]().save_pretrained("config")
        return plan_config("config", SEQUENCE, job.batch, gpu=GPU, **job.options).options[0]
    with torch.device("meta"):
        model = Module(MODELS[job.model]())
        return fitprof.plan(model, model.net.batch(job.batch), gpu=GPU, **job.options).options[0]


def check(job):
    option = apart(planned, job)
    peak, reserved = apart(real_peaks, job, option.setup)
    return {
        "job": str(job),
        "gib": [round(peak / GIB, 2), round(reserved / GIB, 2)],
        "allocated_error": round(option.peak_bytes / peak - 1, 4),
        "reserved_error": round(option.reserved_bytes / reserved - 1, 4),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for number in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(JOBS)):
            print(json.dumps(check(JOBS[number])), flush=True)
