"""The CPU allocator's own account of a few training steps: the truth that estimates are held to."""

import gc
import json
import tempfile
from itertools import accumulate
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves


def allocator_peak(work):
    """The highest running sum of torch.profiler's memory events while `work` runs."""
    gc.collect()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    changes = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    return max(accumulate(event["args"]["Bytes"] for event in changes))


def summed(output):
    return sum(t.sum() for t in tree_leaves(output) if torch.is_tensor(t) and t.requires_grad)


def real_peak(build, make_input, optimizer=torch.optim.Adam, loss=summed):
    def work():
        model, x = build(), make_input()
        stepper = optimizer(model.parameters())
        for _ in range(2):
            value = loss(model(x))
            stepper.zero_grad()
            value.backward()
            stepper.step()

    return allocator_peak(work)
