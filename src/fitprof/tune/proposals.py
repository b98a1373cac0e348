"""What to try next, the most promising first. Each is ranked by the share of time it may save."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fitprof.analysis.findings import options
from fitprof.record.tuning import Changes
from fitprof.tune.protocol import FitFacts, Measurement

_WAITS = 0.08  # of a step: less is Lightning's own work between two batches
_MOST_WORKERS = 64
_MOST_WORKERS_A_CORE = 8  # workers that wait for storage need no core
_LEAST_BATCHES = 4  # an epoch

Proposals = Iterator[tuple[float, Changes]]


@dataclass
class BestSoFar:
    """The best changes so far, and what is known of the fit."""

    workload: FitFacts  # the baseline's
    findings: Mapping[str, float]  # each one's share of a step
    changes: Changes
    measurement: Measurement
    repeats_data: bool = False  # with some workers that were tried

    def value(self, name: str) -> Any:
        return self.changes.get(name, self.workload.settings.get(name))

    def found(self, *findings: str) -> float:
        return max(self.findings.get(name, 0.0) for name in findings)

    @property
    def on_cpu(self) -> bool:
        return self.workload.setup.device_type == "cpu"

    @property
    def cores(self) -> int:
        return self.workload.setup.cpu_cores or 1


def combined(workload: FitFacts, changes: Changes) -> Changes:
    """Without what the script has already, and what means nothing without workers."""
    idle = not changes.get("num_workers", workload.settings.get("num_workers"))
    return {
        name: value
        for name, value in changes.items()
        if value != workload.settings.get(name)
        and not (idle and name in ("persistent_workers", "prefetch_factor"))
    }


def proposals(now: BestSoFar, allowed: Collection[str]) -> list[Changes]:
    """Each is to be made on top of the best changes so far."""
    found = [*_workers(now), *_loader(now), *_process(now), *_needless(now), *_ddp(now)]
    found += _rounding(now) if "rounding" in allowed else ()
    found += _batch(now) if "batch" in allowed else ()
    return [changes for _, changes in sorted(found, key=lambda each: -each[0])]


def _workers(now: BestSoFar) -> Proposals:
    if not now.workload.loader_is_plain:
        return
    workers, threads, waits = (
        now.value("num_workers"),
        now.value("threads"),
        now.measurement.wait_share,
    )
    crowded = workers + (threads if now.on_cpu else 1) > now.cores
    if waits >= _WAITS:
        needed = math.ceil(1.25 * (workers or waits) / max(1 - waits, 0.01))
        most = min(_MOST_WORKERS, _MOST_WORKERS_A_CORE * now.cores)
        more = min(max(min(needed, now.cores), 2 * workers, 1), most)
        lasting = not workers and now.workload.loader_starts > 1
        change: Changes = {"num_workers": more} | ({"persistent_workers": True} if lasting else {})
        free_cores = max(1, now.cores - more)
        if now.on_cpu and free_cores < threads:
            yield waits * (1.1 if waits > 0.3 else 0.9), change | {"threads": free_cores}
        yield waits * (0.3 if crowded and "num_workers" not in now.changes else 1), change
        if now.repeats_data and not workers:  # one worker has no other to repeat
            yield waits / 2, change | {"num_workers": 1}
            yield waits / 3, {"num_workers": more}
    if "num_workers" in now.changes and 1 < workers <= 2 * now.cores and not now.repeats_data:
        yield 0.02, {"num_workers": workers - 1}
    if workers > 1 and crowded:
        yield (
            0.06 + now.found("cpu_contention"),
            {"num_workers": max(1, min(workers // 2, now.cores))},
        )
    if workers and "num_workers" not in now.changes:
        # Small samples take longer to send from a worker than to make.
        yield 0.04 + 0.5 * now.found("loader_startup", "cpu_contention"), {"num_workers": 0}


def _loader(now: BestSoFar) -> Proposals:
    if now.value("num_workers"):
        if now.workload.loader_starts > 1:
            yield 0.1 + now.found("loader_startup"), {"persistent_workers": True}
        if now.measurement.wait_share >= _WAITS and (now.value("prefetch_factor") or 2) < 8:
            yield 0.02 + 0.5 * now.found("stalls"), {"prefetch_factor": 8}
    if now.workload.setup.device_type == "cuda" and now.value("pin_memory") is not None:
        yield 0.05 + now.found("slow_transfer"), {"pin_memory": True}


def _process(now: BestSoFar) -> Proposals:
    threads, crowding = now.value("threads"), now.found("cpu_contention")
    free = max(1, now.cores - (now.value("num_workers") or 0))
    if now.on_cpu:
        yield 0.08 + crowding, {"threads": free}
        yield 0.05 + crowding / 2, {"threads": max(1, threads // 2)}
        yield 0.03, {"threads": now.cores}
    elif crowding or not now.value("num_workers"):
        yield 0.02 + crowding, {"threads": 1}
    if pauses := now.found("gc_pauses"):
        yield pauses, {"gc": "freeze"}


def _needless(now: BestSoFar) -> Proposals:
    """Work that the same results do without."""
    computes = 1 - now.measurement.wait_share
    for name, share in (("detect_anomaly", 0.5), ("checkpointing", 0.25), ("empty_cache", 0.1)):
        if now.value(name) and not (name == "empty_cache" and now.on_cpu):
            yield share * computes, {name: False}


def _ddp(now: BestSoFar) -> Proposals:
    if now.value("no_sync") is False and now.workload.accumulation > 1:
        yield 0.2, {"no_sync": True}
    # Each of these needs fresh processes, so they come late.
    if now.value("find_unused_parameters"):
        yield 0.015, {"find_unused_parameters": False}
    if now.value("broadcast_buffers"):
        yield 0.012, {"broadcast_buffers": False}
    if now.value("gradient_as_bucket_view") is False:
        yield 0.01, {"gradient_as_bucket_view": True}


def _rounding(now: BestSoFar) -> Proposals:
    setup, computes = now.workload.setup, 1 - now.measurement.wait_share
    precision, cuda = str(now.value("precision")), setup.device_type == "cuda"
    mixed = options.mixed_precision(setup)
    # Lightning refuses to clip a fused optimizer's gradients under mixed precision.
    clips = setup.gradient_clipping
    # A plain loop's autocast is its own code.
    if "precision" not in now.changes and setup.loop != "plain":
        if precision.startswith("32") and mixed and not (clips and now.value("fused_optimizer")):
            short = "bf16-mixed" if "bf16" in mixed or "bfloat16" in mixed else "16-mixed"
            yield 0.4 * computes if cuda else 0.04, {"precision": short}
        elif "mixed" in precision:
            promise = now.found("slow_precision") or (0.1 if now.on_cpu else 0.01)
            yield promise, {"precision": "32-true"}
    if cuda and precision.startswith("32") and now.value("matmul_precision") == "highest":
        yield 0.2 * computes + now.found("no_tensor_cores") / 2, {"matmul_precision": "high"}
    if options.can_fuse(setup) and not (clips and "mixed" in precision):
        yield 0.05 + now.found("slow_optimizer"), {"fused_optimizer": True}
    if now.value("attention") == "eager":
        yield 0.15 * computes, {"attention": "sdpa"}
    if cuda and now.workload.has_convolutions:
        yield (
            0.05 + now.found("cudnn_benchmark"),
            {"cudnn_benchmark": not now.value("cudnn_benchmark")},
        )
    if now.workload.has_convolutions:
        yield 0.1 * computes, {"channels_last": True}
    if not setup.compiled:  # its trials are the longest by far, so it comes last
        yield 0.001, {"compile": True}


def _batch(now: BestSoFar) -> Proposals:
    size, batches = now.value("batch_size"), now.measurement.workload.epoch_batches or 0
    if now.workload.batch_is_plain and size and batches >= 2 * _LEAST_BATCHES:
        yield 0.09 + now.found("small_batch", "device_idle"), {"batch_size": 2 * size}
