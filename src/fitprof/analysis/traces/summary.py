"""The figures of one trace."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprof.analysis.traces import kernel_names
from fitprof.analysis.traces.events import COPY, KERNEL, MEMSET, RUNTIME, UNKNOWN, Events, Mask
from fitprof.analysis.traces.lanes import Lanes
from fitprof.analysis.traces.names import RECORDING_ANNOTATION
from fitprof.analysis.traces.operators import launchers, operator_table
from fitprof.analysis.traces.reader import TraceReader
from fitprof.analysis.units import share
from fitprof.record.parts import Kernel, Trace

SHORT_KERNEL_US = 10
TOP_KERNELS = 15
_WORTH_TELLING = 0.01


def summarise(reader: TraceReader, lanes: Lanes) -> Trace:
    events, found = lanes.events, figures(lanes)
    launches = events.of_kind(RUNTIME) & events.named(lambda name: "Launch" in name)
    major, name = reader.device.get("computeMajor"), reader.device.get("name")
    syncs = _syncs(events, _step_mask(lanes)) & lanes.device.any()
    unread, whole_us = events.of_kind(UNKNOWN), float(events.end.max()) or 1.0
    return Trace(
        file=reader.path.name,
        rank=reader.rank,
        device=name if isinstance(name, str) else None,
        has_tensor_cores=major >= 7 if isinstance(major, int) else None,
        used_gpu=bool(launches.any()) or "peak_device_bytes" in found,
        figures=found,
        operators=operator_table(events, lanes.parent),
        top_kernels=_top_kernels(events, events.of_kind(KERNEL)),
        sync_operators=_callers(events, lanes.parent, syncs),
        warnings=_without_operator(lanes),
        unread={
            events.names[name][:80]: events.covered(unread & (events.name == name)) / whole_us
            for name in np.unique(events.name[unread])[:TOP_KERNELS].tolist()
        },
    )


def figures(lanes: Lanes) -> dict[str, float]:
    events, steps, loader = lanes.events, _step_mask(lanes), lanes.loader
    found: dict[str, float | None] = {
        "steps": int(steps.sum()),
        "step_us": float(events.duration[steps].sum()),
        "loader_us": events.covered(loader),
        "kernels": int(events.of_kind(KERNEL).sum()),
    }
    if lanes.device.any():
        syncs = _syncs(events, steps)
        found |= _device_figures(events, lanes.communication & lanes.device, loader, steps)
        found |= {"syncs": int(syncs.sum()), "sync_us": events.covered(syncs)}
        found["sync_idle_us"] = _idle_after(events, syncs, loader)
    if lanes.communication.any():
        both_us = events.covered(lanes.compute | lanes.communication)
        found["communication_us"] = events.covered(lanes.communication)
        found["exposed_communication_us"] = max(0.0, both_us - events.covered(lanes.compute))
    found["peak_cpu_bytes"] = events.peak_bytes(on_device=False)
    found["peak_device_bytes"] = events.peak_bytes(on_device=True)
    return {key: round(value, 4) for key, value in found.items() if value is not None}


def _step_mask(lanes: Lanes) -> Mask:
    mask = np.zeros(len(lanes.parent), bool)
    mask[lanes.steps] = True
    return mask


def _without_operator(lanes: Lanes) -> list[str]:
    events = lanes.events
    device_us = events.duration[lanes.device]
    lost_us = device_us[launchers(events, lanes.parent)[lanes.device] < 0].sum()
    if not lanes.operators.any() or lost_us <= _WORTH_TELLING * device_us.sum():
        return []
    return [
        f"No operator has {share(lost_us / device_us.sum())} of the device's time: that work was "
        "launched before the trace began or outside any operator, or its launch was not recorded."
    ]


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
    plain_matrix = kernels & events.named(kernel_names.multiplies_without_tensor_cores)
    unknown = kernels & events.named(lambda name: kernel_names.on_tensor_cores(name) is None)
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
        "communication_us": 0.0,
        "exposed_communication_us": 0.0,
        "tensor_core_share": (
            float(events.duration[on_tensor_cores].sum()) / kernel_us if kernel_us else None
        ),
        "unknown_kernel_share": (
            float(events.duration[unknown].sum()) / kernel_us if kernel_us else None
        ),
        "plain_matrix_us": float(events.duration[plain_matrix].sum()),
        "copies": int(copies.sum()),
        "copy_us": float(events.duration[copies].sum()),
        "short_kernels": int(short.sum()),
        "short_kernel_us": float(events.duration[short].sum()),
    }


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
