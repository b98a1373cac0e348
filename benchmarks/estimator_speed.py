"""The estimator's speed beside torch's MemTracker, and on a Llama of 7 billion parameters."""

import resource
import time

import psutil
import torch
import torchvision
import transformers

import fitprof
from benchmarks.common import judge, show
from benchmarks.peers import memtracker_peak


def seconds(work, *args, **kwargs):
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def llama():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False))
    ids = torch.zeros(1, 2048, dtype=torch.long, device="meta")
    own = psutil.Process().memory_info()
    inherited, start = own.rss - own.shared, time.perf_counter()  # by the estimate's child
    result = fitprof.estimate(
        model,
        kwargs={"input_ids": ids, "labels": ids},
        loss=lambda out: out.loss,
        optimizer=torch.optim.AdamW,
    )
    took = time.perf_counter() - start
    more_mb = (1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss - inherited) / 1e6
    judge(
        f"{result.parameters / 1e9:.1f} billion parameters in under 15 s ({took:.1f} s)", took < 15
    )
    judge(f"and in under 500 MB more ({more_mb:.0f} MB)", more_mb < 500)


def best_of_three(work, *args, **kwargs):
    return min(seconds(work, *args, **kwargs) for _ in range(3))


if __name__ == "__main__":
    llama()
    rows = []
    for name in ("resnet50", "densenet121"):
        build, shape = getattr(torchvision.models, name), (8, 3, 224, 224)
        step = (build(), torch.empty(shape))
        ours = best_of_three(fitprof.estimate, *step, optimizer=torch.optim.Adam)
        peer = best_of_three(memtracker_peak, build, lambda shape=shape: torch.empty(shape))
        rows.append((name, ours, peer))
    show(
        "Two steps with Adam",
        ["", "fitprof", "MemTracker", "ratio"],
        [[n, f"{a:.2f} s", f"{b:.1f} s", f"{b / a:.0f}"] for n, a, b in rows],
    )
