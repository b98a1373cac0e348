"""The jobs of five public tables of step times, rebuilt on the meta device and recorded as tapes.

docs/planning.md says where the tables come from. Recording them all takes about a quarter of an
hour, so tapes are kept in a folder.
"""

import csv
import zlib
from functools import cache, partial
from pathlib import Path

import msgspec
import timm
import torch
import transformers
from msgspec.structs import replace
from torch.nn import functional as F

from fitprof.estimator.devices import gpu_table
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.planning.model_step import model_step
from fitprof.estimator.planning.recording import Recipe
from fitprof.estimator.planning.setting import Setting, Sharding, usual
from fitprof.estimator.tape import Tape
from tests.decoder import Decoder, EagerBlock, Llama

AMPERE = Gpu("A100", (8, 0), 80 << 30, 108)  # the tables' jobs get the same kernels on their GPUs
FUSED = partial(torch.optim.AdamW, fused=True)


def transformer(family, layers, width, heads, sequence, batch):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"max_position_embeddings": sequence, "attn_implementation": "eager"}
    if family == "bert":
        config = transformers.BertConfig(**sizes, intermediate_size=4 * width)
        model = transformers.BertForPreTraining(config)
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    ids = torch.zeros(batch, sequence, dtype=torch.long)
    return model_step(model, ((ids,), {})), Recipe("32-true", False, None, False)


def image_model(model, channels_last, image, batch, parameters_m):
    timm.layers.set_fused_attn(False)  # torch 1.12 had none
    layout = torch.channels_last if channels_last else torch.contiguous_format
    try:
        net = timm.create_model(model)
    except (NotImplementedError, RuntimeError):  # it reads values as it is built
        with torch.device("cpu"):
            net = timm.create_model(model)
    if abs(sum(weight.numel() for weight in net.parameters()) / 1e6 - parameters_m) > 0.02:
        raise ValueError("today's timm builds another model")
    x, labels = torch.empty(batch, 3, image, image), torch.zeros(batch, dtype=torch.long)

    def loss(out):
        return F.cross_entropy(out[0] if isinstance(out, tuple) else out, labels)

    inputs = ((x.contiguous(memory_format=layout),), {})
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    step = model_step(net.to(memory_format=layout), inputs, loss, optimizer)
    return step, Recipe("16-mixed", False, None, False)


def decoder(layers, width, heads, sequence, batch, checkpointing):
    model, ids = (
        Decoder(layers, width, heads, sequence),
        torch.zeros(batch, sequence, dtype=torch.long),
    )
    step = model_step(model, ((ids,), {}), lambda loss: loss, torch.optim.AdamW)
    return step, Recipe("bf16-mixed", checkpointing, torch.bfloat16, True)


def megatron_gpt(layers, width, heads, sequence, batch):
    model = Decoder(layers, width, heads, sequence, EagerBlock)
    step = model_step(model, (model.batch(batch), {}), lambda loss: loss, FUSED)
    return step, Recipe("16-true", True, None, False)


def nanotron_llama(*sizes):
    model = Llama(*sizes[:-1])
    step = model_step(model, (model.batch(sizes[-1]), {}), lambda loss: loss, FUSED)
    return step, Recipe("bf16-true", False, None, False)


LLAMA = "layers width heads kv_heads feed_forward vocabulary tied sequence batch"
TABLES = {
    "transformers_fp32": (transformer, "family layers width heads sequence batch"),
    "decoders_fsdp": (decoder, "layers width heads sequence batch checkpointing"),
    "images_amp": (image_model, "model channels_last image batch parameters_m"),
    "gpt_3d_a100": (megatron_gpt, "layers width heads sequence batch"),
    "llama_3d_h100": (nanotron_llama, LLAMA),
}


def _value(text):
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return {"True": True, "False": False}.get(text, text)


def rows(folder, table):
    with open(Path(folder, f"{table}.csv")) as file:
        return [{key: _value(text) for key, text in row.items()} for row in csv.DictReader(file)]


def setting(table, row):
    if table == "decoders_fsdp":
        reshards, reduced = row["sharding"] == "FULL_SHARD", getattr(torch, row["reduce_dtype"])
        sharding = Sharding(True, reshards, torch.bfloat16, reduced)  # Composer reduces each batch
        return Setting(row["gpus"], False, sharding, "", False, row["accumulation"])
    if "tp" not in row:
        return Setting(1, False, None, "", False, 1)
    batches = row.get("accumulation") or row["global_batch"] // row["batch"] // row["dp"]
    strategy = "zero1" if row.get("zero") and row["dp"] > 1 else None
    precision = "16-mixed" if table == "gpt_3d_a100" else "bf16-mixed"
    layout = {"tensor_parallel": row["tp"], "pipeline_parallel": row["pp"], "master_weights": True}
    return usual(strategy, row["dp"], precision, False, batches)._replace(**layout)


def gpu(table, row):
    if table == "gpt_3d_a100":  # with 800 Gbit/s between its nodes
        return replace(gpu_table.named("A100-SXM-80GB"), network_gb_per_s=12.5)
    return gpu_table.named(row["gpu"])


def batch_ms(table, row):
    """None for a job that did not run, or whose time its source calls wrong."""
    if table == "decoders_fsdp":
        return 1000 * row["batch"] * row["sequence"] / row["tokens_per_s_per_gpu"]
    if "tp" not in row:
        return row.get("step_ms") or row["forward_ms"] + row["backward_ms"]
    is_valid = row["update_ms"] and (row["pp"] == 1 or row.get("after_pp_fix", True))
    return row["update_ms"] / setting(table, row).accumulation if is_valid else None


def tape(table, row, folder):
    """The row's tape, or the reason why there is none."""
    build, columns = TABLES[table]
    return _tape(build, tuple(row[column] for column in columns.split()), folder)


@cache
def _tape(build, arguments, folder):
    file = Path(folder, "-".join(map(str, arguments)))
    if not file.exists():
        try:
            with torch.device("meta"):
                step, recipe = build(*arguments)
            job = step.job(recipe, AMPERE)
            job.estimate()
            outcome = job.tape
        except (RuntimeError, ValueError) as error:
            outcome = str(error)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(zlib.compress(msgspec.msgpack.encode(outcome), 1))
    return msgspec.msgpack.decode(zlib.decompress(file.read_bytes()), type=Tape | str)
