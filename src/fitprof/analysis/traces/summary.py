"""The figures of one trace."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces import kernel_names
from fitprof.analysis.traces.durations import cut_impossible_kernels
from fitprof.analysis.traces.events import (
    ANNOTATION,
    COPY,
    KERNEL,
    MEMSET,
    OPERATOR,
    RUNTIME,
    Events,
    Mask,
)
from fitprof.analysis.traces.names import RECORDING_ANNOTATION, STEP_ANNOTATION
from fitprof.analysis.traces.operators import operator_table
from fitprof.analysis.traces.reader import TraceReader
from fitprof.analysis.traces.timeline import step_timeline
from fitprof.record.parts import Kernel, Trace
from fitprof.record.storage import InputError

SHORT_KERNEL_US = 10
TOP_KERNELS = 15


def summarise(reader: TraceReader, events: Events, parent: NDArray[Any]) -> Trace:
    path = reader.path
    if not len(events.kind):
        raise InputError(f"{path} is not a torch.profiler trace: it has no operators or kernels")
    warnings = cut_impossible_kernels(events)
    host = events.of_kind(OPERATOR, ANNOTATION)
    steps = host & events.named(lambda name: name.startswith(STEP_ANNOTATION))
    loader = host & events.named(lambda name: name.startswith("enumerate(DataLoader)"))
    kernels = events.of_kind(KERNEL)
    communication = kernels & events.named(kernel_names.communicates)
    figures: dict[str, float | None] = {
        "steps": int(steps.sum()),
        "step_us": float(events.duration[steps].sum()),
        "loader_us": events.covered(loader),
        "kernels": int(kernels.sum()),
    }
    sync_operators: dict[str, int] = {}
    if events.of_kind(KERNEL, COPY, MEMSET).any():
        syncs = _syncs(events, steps)
        figures |= _device_figures(events, communication, loader, steps)
        figures |= {"syncs": int(syncs.sum()), "sync_us": events.covered(syncs)}
        figures["sync_idle_us"] = _idle_after(events, syncs, loader)
        sync_operators = _callers(events, parent, syncs)
    if not communication.any() and (on_host := host & events.named(kernel_names.on_host)).any():
        figures["communication_us"] = events.covered(on_host)
        figures["exposed_communication_us"] = _exposed_on_host(events, on_host)
    figures["peak_cpu_bytes"] = events.peak_bytes(on_device=False)
    figures["peak_device_bytes"] = events.peak_bytes(on_device=True)
    launches = events.of_kind(RUNTIME) & events.named(lambda name: "Launch" in name)
    major, name = reader.device.get("computeMajor"), reader.device.get("name")
    return Trace(
        file=path.name,
        rank=reader.rank,
        device=name if isinstance(name, str) else None,
        has_tensor_cores=major >= 7 if isinstance(major, int) else None,
        used_gpu=bool(launches.any()) or figures["peak_device_bytes"] is not None,
        figures={key: round(value, 4) for key, value in figures.items() if value is not None},
        operators=operator_table(events, parent),
        top_kernels=_top_kernels(events, kernels),
        sync_operators=sync_operators,
        unmarked_us=None if steps.any() else float(events.end.max()),
        batches=int(loader.sum()),
        warnings=warnings,
        timeline=step_timeline(events, parent, steps, loader, communication),
    )


def _device_figures(
    events: Events, communication: Mask, loader: Mask, steps: Mask
) -> dict[str, float | None]:
    kernels, copies = events.of_kind(KERNEL), events.of_kind(COPY)
    device = events.of_kind(KERNEL, COPY, MEMSET)
    first, last = events.start[device].min(), events.end[device].max()
    span_us, busy_us = float(last - first), events.covered(device)
    if _is_ours(events) and steps.any():  # between its steps, it paused or did work of its own
        starts, ends = events.merged(device | loader | steps)
        span_us = float((ends.clip(first, last) - starts.clip(first, last)).sum())
    kernel_us = float(events.duration[kernels].sum())
    compute_us = events.covered(kernels & ~communication)
    on_tensor_cores = kernels & events.named(kernel_names.on_tensor_cores)
    plain_matrix = kernels & ~on_tensor_cores & events.named(kernel_names.multiplies_matrices)
    short = kernels & (events.duration < SHORT_KERNEL_US)
    starts, ends = events.merged(device | loader)
    busy_or_loading = float((ends.clip(first, last) - starts.clip(first, last)).sum())
    return {
        "kernel_us": kernel_us,
        "device_span_us": span_us,
        "device_busy_us": busy_us,
        "device_idle_share": 1 - busy_us / span_us if span_us else None,
        "host_bound_idle_us": max(0.0, span_us - busy_or_loading),
        "exposed_loader_us": events.covered(device | loader) - busy_us,
        "compute_us": compute_us,
        "communication_us": events.covered(communication),
        "exposed_communication_us": max(0.0, events.covered(kernels) - compute_us),
        "tensor_core_share": (
            float(events.duration[on_tensor_cores].sum()) / kernel_us if kernel_us else None
        ),
        "plain_matrix_us": float(events.duration[plain_matrix].sum()),
        "copies": int(copies.sum()),
        "copy_us": float(events.duration[copies].sum()),
        "short_kernels": int(short.sum()),
        "short_kernel_us": float(events.duration[short].sum()),
    }


def _exposed_on_host(events: Events, collectives: Mask) -> float:
    """gloo's collectives run on threads of the host, beside kernels or else beside operators."""
    compute = events.of_kind(KERNEL)
    if not compute.any():
        compute = events.of_kind(OPERATOR) & events.named(lambda name: name.startswith("aten::"))
        compute &= ~np.isin(events.thread, events.thread[collectives])
    return max(0.0, events.covered(compute | collectives) - events.covered(compute))


def _is_ours(events: Events) -> bool:
    return RECORDING_ANNOTATION in events.names


def _syncs(events: Events, steps: Mask) -> Mask:
    syncs = events.of_kind(RUNTIME) & events.named(kernel_names.synchronises)
    if steps.any():  # the profiler itself synchronises when it stops
        starts, ends = events.merged(steps)
        if not _is_ours(events):
            starts, ends = np.zeros(1), ends[-1:]
        places = np.searchsorted(starts, events.start, side="right") - 1
        syncs &= (places >= 0) & (events.start < ends[places])
    return syncs


def _idle_after(events: Events, syncs: Mask, loader: Mask) -> float:
    """The device's idle gaps that a synchronisation ends in, loading aside."""
    starts, ends = events.merged(events.of_kind(KERNEL, COPY, MEMSET) | loader)
    gaps = np.flatnonzero(np.bincount(np.searchsorted(starts, events.end[syncs], side="right")))
    gaps = gaps[(gaps > 0) & (gaps < len(starts))]
    return float((starts[gaps] - ends[gaps - 1]).sum())


def _callers(events: Events, parent: NDArray[Any], syncs: Mask) -> dict[str, int]:
    """The outermost `aten::` operator around each synchronisation: the one that the user wrote."""
    callers: Counter[str] = Counter()
    for row in np.flatnonzero(syncs):
        caller = events.names[events.name[row]]
        while (row := parent[row]) >= 0:
            name = events.names[events.name[row]]
            caller = name if name.startswith("aten::") else caller
        callers[caller] += 1
    return dict(callers.most_common(5))


def _top_kernels(events: Events, kernels: Mask) -> list[Kernel]:
    totals = np.bincount(events.name[kernels], events.duration[kernels], len(events.names))
    counts = np.bincount(events.name[kernels], minlength=len(events.names))
    longest = sorted(np.flatnonzero(counts), key=lambda name: (-totals[name], events.names[name]))
    return [
        Kernel(
            name=events.names[name][:200],
            count=int(counts[name]),
            total_us=round(float(totals[name]), 3),
            tensor_cores=kernel_names.on_tensor_cores(events.names[name]),
        )
        for name in longest[:TOP_KERNELS]
    ]
