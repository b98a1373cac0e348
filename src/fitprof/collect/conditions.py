"""Reads the flags and facts of a run's set-up that findings use as evidence."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.lines import ownership
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.collect.steps.step import Step
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.private import compiler_api
from fitprof.record.conditions import CompilerEvent, Conditions
from fitprof.record.redact import redact_source

_MOST_EVENTS = 5
_NVIDIAS_GPUS = Path("/proc/driver/nvidia/gpus")


class ConditionCollector(Collector):
    """It calls none of the user's code."""

    part, kind = "reading the set-up", "run"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._found = Conditions(
            length_grouping=self.run.length_grouping, checkpointing=self.run.checkpointing
        )
        self._given_up = compiler_api.frames_given_up()[0]
        self._earlier_failures = Counter({c: n for _, n, c in compiler_api.guard_failures()})
        self._earlier_breaks = len([*compiler_api.graph_breaks()])
        self._trained = False
        if (ddp := self.run.ddp) is not None:
            # torch 2.14 renamed it.
            name = (
                "forward_sync_buffers"
                if "forward_sync_buffers" in vars(ddp)
                else "broadcast_buffers"
            )
            buffers = getattr(ddp, name) and next(ddp.buffers(), None) is not None
            searches = ddp.find_unused_parameters and not ddp.static_graph
            self._found.ddp_options = ["find_unused_parameters"] * bool(searches)
            self._found.ddp_options += [name] * bool(buffers)

    def batch_arrives(self, batch: Any) -> None:
        if self._found.batch_bytes is None:
            dense = (
                t for t in tensors_in(batch, 4) if t.layout == torch.strided and not t.is_nested
            )
            self._found.batch_bytes = sum(t.numel() * t.itemsize for t in dense)
            loader = next(iter(flatten_loaders(self.run.loaders())), None)
            if isinstance(loader, DataLoader):
                self._found.dataset = type(loader.dataset).__name__

    def step_ends(self, step: Step) -> None:
        self._found.cudnn_benchmark = (
            self.run.device.type == "cuda" and torch.backends.cudnn.benchmark
        )
        if self._found.parameter_groups is None:
            groups = [group for each in self.run.optimizers() for group in each.param_groups]
            self._found.parameter_groups = len(groups)
            self._found.optimized_tensors = sum(len(group["params"]) for group in groups)
        if step.backward_passes and not self._trained:
            self._trained = True
            self._found.unused_gpu = _unused_gpu() if self.run.device.type == "cpu" else None

    def result(self) -> Measurements:
        breaks = [*compiler_api.graph_breaks()]
        new, old = Counter(breaks[self._earlier_breaks :]), Counter(reversed(breaks))
        earlier = [replace(each, in_this_run=False) for each in _events(old - new)]
        failures = Counter(
            {e: n - self._earlier_failures[code] for e, n, code in compiler_api.guard_failures()}
        )
        given_up, why = compiler_api.frames_given_up()
        found = replace(self._found, graph_breaks=_events(new) + earlier)
        found.recompilations = _events(failures)
        if given_up > self._given_up:
            found.eager_fallback = _first_line(why or "compiling it failed")
        return Measurements(conditions=found)


def _unused_gpu() -> str | None:
    """After a backward pass, for which autograd has counted the devices anyway."""
    if torch.cuda.is_available():
        return "usable"
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    granted = any(Path("/dev").glob("nvidia[0-9]*")) and any(_NVIDIAS_GPUS.glob("*"))
    return "hidden" if wanted and granted and "SLURM_JOB_ID" not in os.environ else None


def _events(counts: Counter[compiler_api.Event]) -> list[CompilerEvent]:
    return [
        CompilerEvent(
            f"{ownership.text(event.file)}:{event.line}" if _is_users(event.file) else None,
            event.function,
            ownership.source(event.file, event.line),
            _first_line(event.reason),
            count,
        )
        for event, count in (+counts).most_common(_MOST_EVENTS)
    ]


def _is_users(file: str) -> bool:
    """torch.compile begins at a module's wrapper, which may be torch's or fitprof's."""
    ours = (Path(torch.__file__).parent, Path(compiler_api.__file__).parent)
    return not any(Path(file).is_relative_to(folder) for folder in ours)


def _first_line(reason: str) -> str:
    """Without the number of the compilation before it, and the code that torch quotes after it."""
    line = re.sub(r"^\d+/\d+: |\s+# .*", "", reason.strip().partition("\n")[0])
    return ownership.text(redact_source(line.strip())[:200])
