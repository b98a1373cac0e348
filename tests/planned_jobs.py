"""Jobs that are planned, and then run as rank 0 under torch's real DDP, FSDP and allocator.

`tests/drygpu/run python -m tests.planned_jobs [NUMBER...]` prints a line of JSON for each.
"""

import json
import math
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import timm
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.utils import _sync_module_states
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import fitprof
from tests.decoder import Decoder

torch.set_num_threads(1)  # a fork would wait for ever for the other threads
GIB = 1 << 30
DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}


class Text(nn.Module):
    """drygpu reads every value as 0. With a mask of zeros, both sides take the same branches."""

    def __init__(self, net, length, masks=True):
        super().__init__()
        self.net, self.length, self.masks = net, length, masks

    def batch(self, size):
        return (torch.zeros(size, self.length, dtype=torch.long),)

    def forward(self, ids):
        return self.net(input_ids=ids, labels=ids, attention_mask=ids if self.masks else None).loss


class Images(nn.Module):
    def __init__(self, name, side=224, **options):
        super().__init__()
        self.net, self.side = timm.create_model(name, **options), side

    def batch(self, size):
        return torch.empty(size, 3, self.side, self.side), torch.zeros(size, dtype=torch.long)

    def forward(self, images, labels):
        return F.cross_entropy(self.net(images), labels)


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, 16, bias=False)
        self.up = nn.Linear(16, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def llama(layers=4, width=2048, vocabulary=32000, length=1024, lora=False, masks=True):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 512,
        use_cache=False,
    )
    net = transformers.LlamaForCausalLM(config).requires_grad_(not lora)
    for attention in (layer.self_attn for layer in net.model.layers if lora):
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)
    return Text(net, length, masks)


def gpt2(layers=6):
    config = transformers.GPT2Config(n_layer=layers, use_cache=False)
    return Text(transformers.GPT2LMHeadModel(config), 1024)


def bert():
    return Text(transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=6)), 512)


LLAMA_8B = partial(llama, 32, 4096, 128256, 4096, masks=False)
MODELS = {
    "llama": (llama, "LlamaDecoderLayer"),
    "llama-8b": (LLAMA_8B, "LlamaDecoderLayer"),
    "lora": (partial(llama, lora=True), "LlamaDecoderLayer"),
    "gpt2": (gpt2, "GPT2Block"),
    "bert": (bert, "BertLayer"),
    "vit": (partial(Images, "vit_base_patch16_224", depth=6), "Block"),
    "resnet": (partial(Images, "resnet26"), "Bottleneck"),
    "swin": (partial(Images, "swin_tiny_patch4_window7_224"), "SwinTransformerBlock"),
    "decoder": (partial(Decoder, 8, 1536, 12, 1024), "DecoderBlock"),
}
OPTIMIZERS = {"adamw": torch.optim.AdamW, "fused": partial(torch.optim.AdamW, fused=True)}
OPTIMIZERS["sgd"] = partial(torch.optim.SGD, momentum=0.9)


class Job(NamedTuple):
    model: str
    batch: int
    strategy: str | None = None
    devices: int = 1
    precision: str = "32-true"
    checkpointing: bool = False
    accumulation: int = 1
    optimizer: str = "adamw"

    def __str__(self):
        shown = (f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults.get(k))
        return " ".join(shown).removeprefix("model=")


JOBS = [
    Job("llama-8b", 1, "fsdp2", 8, "bf16-mixed", True),
    Job("llama-8b", 1, "fsdp", 8, "bf16-mixed", True),
    Job("decoder", 4, "zero2", 16, "bf16-true"),
    Job("llama", 4),
    Job("llama", 4, None, 1, "bf16-mixed", accumulation=4),
    Job("llama", 2, "ddp", 4, "bf16-true", True, optimizer="fused"),
    Job("llama", 2, "zero2", 4, "bf16-mixed", accumulation=2),
    Job("llama", 2, "fsdp", 6, "32-true"),
    Job("llama", 2, "fsdp2", 6, "32-true", True, 2),
    Job("llama", 2, "fsdp", 1, "bf16-mixed"),
    Job("llama", 2, "fsdp2", 1, "bf16-mixed"),
    Job("lora", 4, None, 1, "bf16-true", True),
    Job("lora", 4, "ddp", 2, "bf16-mixed"),
    Job("lora", 4, "fsdp", 4, "bf16-mixed"),
    Job("lora", 4, "fsdp2", 4, "bf16-mixed", True),
    Job("gpt2", 4, "ddp", 8, "16-mixed", accumulation=2),
    Job("gpt2", 4, "fsdp", 8, "16-true", True),
    Job("gpt2", 1, "fsdp2", 8, "bf16-mixed"),
    Job("bert", 8, "zero2", 2, "32-true", True),
    Job("bert", 16, "fsdp2", 4, "bf16-mixed"),
    Job("bert", 2, None, 1, "64-true"),
    Job("vit", 64, "ddp", 8, "bf16-mixed"),
    Job("vit", 64, "fsdp", 8, "bf16-mixed", True),
    Job("vit", 32, "fsdp2", 4, "bf16-true"),
    Job("resnet", 64, None, 1, "16-mixed", optimizer="sgd"),
    Job("resnet", 64, "ddp", 8, "32-true", True, optimizer="sgd"),
    Job("resnet", 64, "fsdp", 4, "bf16-mixed"),
    Job("resnet", 32, "fsdp2", 4),
    Job("swin", 64, "zero2", 8, "bf16-mixed", True, 2),
    Job("swin", 32, "ddp", 2, "16-true"),
    Job("decoder", 1, "fsdp", 8, "bf16-mixed", accumulation=2),
    Job("decoder", 8, "fsdp2", 64, "16-mixed"),
]


def planned(job, gpu="A100-SXM-80GB"):
    with torch.device("meta"):
        model = MODELS[job.model][0]()
    settings = {key: getattr(job, key) for key in Job._fields[2:]}
    settings["optimizer"] = OPTIMIZERS[job.optimizer]
    return fitprof.plan(model, *model.batch(job.batch), gpu=gpu, **settings).options[0]


def materialise(model, device):
    """As `to_empty`, which would untie shared weights."""
    for tensor in [*model.parameters(), *model.buffers()]:
        twin = torch.empty_like(tensor, device=device)
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(
            tensor, nn.Parameter(twin, tensor.requires_grad) if is_weight else twin
        )


def _wrapped(model, job, dtype, mixed):
    """As Lightning's strategies do it."""
    blocks = [each for each in model.modules() if type(each).__name__ == MODELS[job.model][1]]
    if job.strategy in ("fsdp", "zero2"):
        shards = (
            fsdp.ShardingStrategy.FULL_SHARD
            if job.strategy == "fsdp"
            else fsdp.ShardingStrategy.SHARD_GRAD_OP
        )
        materialise(model, "cpu")  # which is never written, and so takes no room
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({type(blocks[0])}),
            sharding_strategy=shards,
            mixed_precision=fsdp.MixedPrecision(dtype, dtype, dtype) if mixed else None,
            device_id=0,
            use_orig_params=True,
        )
    if job.checkpointing:
        apply_activation_checkpointing(model, check_fn=lambda module: module in blocks)
    if job.strategy == "fsdp2":
        mesh = init_device_mesh("cuda", (job.devices,))
        policy = fsdp.MixedPrecisionPolicy(
            dtype if mixed else None, torch.float32 if mixed else None
        )
        wrappers = [m for m in model.modules() if any(c in blocks for c in m.children())]
        for unit in [*(wrappers if job.checkpointing else blocks), model]:
            fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
        model.to_empty(device="cuda")
    elif job.strategy in (None, "ddp"):
        materialise(model, "cuda")
    if job.strategy == "ddp":
        os.environ["DRYGPU_COPIES"] = "1"  # DDP sends its buckets' layout through the device
        model = nn.parallel.DistributedDataParallel(model, device_ids=[0], init_sync=False)
        # The fake group fails DDP's check of the ranks' models, and gives no result of a reduction.
        with torch.cuda.stream(torch.cuda.Stream()):
            group, size = model.process_group, model.broadcast_bucket_size
            _sync_module_states(model.module, group, size, 0, ())
        model.register_comm_hook(None, noop_hook)
    return model


def apart(work, *args):
    """In a forked process, whose allocator is empty: FSDP never lets go of all its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *args).result()


def real_peaks(job, steps=3):
    """The allocator's most allocated and most reserved bytes, in Lightning's order of a step."""
    bits, kind = job.precision.split("-")
    dtype, mixed = DTYPES[bits], kind == "mixed"
    dist.init_process_group("fake", rank=0, world_size=job.devices, store=FakeStore())
    with torch.device("meta"):
        plain = MODELS[job.model][0]()
    model = _wrapped(plain if mixed else plain.to(dtype), job, dtype, mixed)
    optimizer = OPTIMIZERS[job.optimizer]([w for w in model.parameters() if w.requires_grad])
    stored = torch.float32 if mixed else dtype
    batch = [
        t.to("cuda", stored if t.is_floating_point() else None) for t in plain.batch(job.batch)
    ]
    for index in range(steps * job.accumulation):
        updates = (index + 1) % job.accumulation == 0
        skips = job.strategy in ("ddp", "fsdp", "zero2") and not updates
        with model.no_sync() if skips else nullcontext():
            with torch.autocast("cuda", dtype, enabled=mixed):
                loss = model(*batch)
            if index % job.accumulation == 0:
                optimizer.zero_grad()
            loss.backward()
        del loss
        if updates:
            optimizer.step()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def _runs(job, available_bytes):
    os.environ["DRYGPU_MIB"] = str(available_bytes >> 20)
    try:
        real_peaks(job, steps=5)
    except torch.OutOfMemoryError:
        return False
    return True


def check(job):
    """The plan's errors, and whether its largest batch runs, and one that is 15% larger."""
    option, (peak, reserved) = planned(job), apart(real_peaks, job)
    sizes = (option.max_batch_size, math.ceil(1.15 * option.max_batch_size))
    return {
        "job": str(job),
        "gib": [round(peak / GIB, 2), round(reserved / GIB, 2)],
        "allocated_error": round(option.peak_bytes / peak - 1, 4),
        "reserved_error": round(option.reserved_bytes / reserved - 1, 4),
        "largest": sizes[0],
        "runs": [apart(_runs, job._replace(batch=n), option.available_bytes) for n in sizes],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for number in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(JOBS)):
        print(json.dumps(check(JOBS[number])), flush=True)
