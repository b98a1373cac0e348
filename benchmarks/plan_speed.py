"""The time and memory of two plans: 24 options for an 8B Llama, and all layouts of a 70B one."""

import resource
import time

import torch

import fitprof
from benchmarks.common import judge
from tests.planned_jobs import LLAMA_8B, llama


def timed_plan(model, most_s, most_mb, **options):
    start = time.perf_counter()
    plan = fitprof.plan(
        model, *model.batch(1), optimizer=torch.optim.AdamW, precision="bf16-mixed", **options
    )
    took = time.perf_counter() - start
    print(plan)
    # A child shares most of its pages with its parent, so the larger of the two stands for both.
    users = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak_mb = max(resource.getrusage(user).ru_maxrss for user in users) * 1024 / 1e6
    judge(f"{len(plan.options)} options in under {most_s} s ({took:.1f} s)", took < most_s)
    judge(f"and in {most_mb:,} MB, with torch and transformers ({peak_mb:.0f})", peak_mb < most_mb)


if __name__ == "__main__":
    with torch.device("meta"):
        small, large = LLAMA_8B(), llama(80, 8192, 128256, 4096, masks=False)
    sizes = {"gpu": ["A100-SXM-80GB", "H100-SXM-80GB"], "devices": [8, 16, 64]}
    timed_plan(small, 30, 1000, strategy=["fsdp", "fsdp2"], checkpointing=[False, True], **sizes)
    layouts = {"tensor_parallel": "auto", "pipeline_parallel": "auto", "global_batch": 512}
    timed_plan(large, 60, 1500, devices=64, strategy="zero1", master_weights=True, **layouts)

    cost = fitprof.estimate(small, *small.batch(1), optimizer=torch.optim.AdamW)
    start, largest = time.perf_counter(), cost.max_batch_size(400 << 30)
    print(f"an estimate's max_batch_size ({largest}): {time.perf_counter() - start:.1f} s")
