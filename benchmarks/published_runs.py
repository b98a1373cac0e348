"""Plans against the eager runs that torchtitan and torchtune publish, which no fit has seen.

python -m benchmarks.published_runs FOLDER_OF_THE_TABLES
"""

import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch.utils import checkpoint

import fitprof
from benchmarks import gpu_times
from benchmarks.common import show
from tests.decoder import Llama

GIB, aten = 1 << 30, torch.ops.aten
# torchtitan's H100 has slower memory. What its cap of 500 W costs is not known, and is left out.
TITANS_GPU = """\
name,memory_gib,capability,multiprocessors,float32_tflops,half_tflops,measured_half_tflops,\
memory_gb_per_s,link_gb_per_s,network_gb_per_s
H100-96GB-HBM2e-500W,95,9.0,132,66.9,989.4,735,2400,450,50
"""


def _selectively(forward, *inputs):
    """As torchtitan's selective checkpointing, which keeps attention and every other matmul."""
    matmuls = Counter()

    def is_kept(context, operator, *_, **__):
        matmuls[context.is_recompute] += operator is aten.mm.default
        kept = operator is aten.mm.default and matmuls[context.is_recompute] % 2
        return bool(kept) or "scaled_dot_product" in str(operator)

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, is_kept)
    return checkpoint.checkpoint(forward, *inputs, use_reentrant=False, context_fn=contexts)


def _planned(sizes, batch, wrap=None, **options):
    with torch.device("meta"):
        model = Llama(*sizes)
    for block in model.blocks if wrap else ():
        block.forward = partial(wrap, block.forward)
    return fitprof.plan(model, *model.batch(batch), optimizer=gpu_times.FUSED, **options).options[0]


def _compared(name, tokens_per_s, gib, option, planned_bytes):
    pairs = ((tokens_per_s, option.tokens_per_s / option.devices), (gib, planned_bytes / GIB))
    return [name, *(f"{real:,} → {plan:,.1f} ({plan / real - 1:+.0%})" for real, plan in pairs)]


def torchtitan(folder):
    for row in gpu_times.rows(folder, "llama_fsdp2_h100"):
        if not row["compile"]:
            sizes = [row[name] for name in ("layers", "width", "heads", "kv_heads", "feed_forward")]
            job = {"gpu": row["gpu"], "devices": row["gpus"], "strategy": "fsdp2"}
            sizes += 128256, False, row["sequence"]
            option = _planned(sizes, row["batch"], _selectively, precision="bf16-mixed", **job)
            figures = row["tokens_per_s_per_gpu"], row["reserved_gib"]
            name = f"torchtitan, {row['gpus']} GPUs"
            yield _compared(name, *figures, option, option.reserved_bytes)


def torchtune(folder):
    for row in gpu_times.rows(folder, "llama3b_remedies_a100"):
        if row["packed"] and not row["compile"]:
            sizes = 28, 3072, 24, 8, 8192, 128256, True, row["max_sequence"]
            option = _planned(sizes, row["batch"], gpu="A100-SXM-80GB", precision="bf16-true")
            figures = row["tokens_per_s"], row["peak_active_gib"]
            yield _compared("torchtune, packed", *figures, option, option.peak_bytes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as own:
        (file := Path(own, "gpus.csv")).write_text(TITANS_GPU)
        os.environ["FITPROF_GPUS"] = str(file)
        rows = [*torchtitan(sys.argv[1]), *torchtune(sys.argv[1])]
    show("Published → planned", ["", "tokens/s of a GPU", "GiB"], rows)
