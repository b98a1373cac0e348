"""A script's job as an adapter has found it, and its plan, with which the trial ends."""

import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn

import torch

from fitprof.estimator.errors import Obstacle
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.result import Plan, make_plan
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.loops.planning import weightless
from fitprof.loops.trial import updates
from fitprof.tune import protocol
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure

_MOST_BATCHES, _ALIKE, _READING_S = 64, 8, 10.0
_SIZES_VARY = (
    "Batches differ in size, and the plan is for the largest of the first {}. A larger one needs "
    "more memory, and smaller ones take less time."
)
_ALL_GPUS = "The script takes every GPU that it finds, and is planned on one. Give --devices."


@dataclass
class ScriptJob:
    """What the script has set. `settings` are arguments of `fitprof.plan`."""

    loop: str
    settings: dict[str, Any] = field(default_factory=dict)
    sharding: dict[str, Any] = field(default_factory=dict)  # fields of its own `Sharding`
    block: Any = None
    samples: float | None = None
    notes: list[str] = field(default_factory=list)

    def largest_batch(self, first: Any, later: Iterable[Any]) -> Any:
        began, largest, sizes = time.monotonic(), first, [_elements(first)]
        for batch in islice(later, _MOST_BATCHES - 1):
            sizes.append(_elements(batch))
            largest = batch if sizes[-1] > _elements(largest) else largest
            if sizes == sizes[:1] * _ALIKE or time.monotonic() - began > _READING_S:
                break
        if len(set(sizes[:-1])) > 1:  # an epoch's last batch may be short
            self.notes.append(_SIZES_VARY.format(len(sizes)))
        return largest

    def deliver(self, step_of: Callable[[Any], PlannedStep]) -> NoReturn:
        """`step_of` takes the name of the block."""
        trial = running_trial()
        weightless.undo.close()
        updates.follow()
        try:
            protocol.send(
                trial.folder / protocol.PLAN, self._plan(step_of, trial.config.plan or {})
            )
        except Obstacle as obstacle:  # which real weights may overcome
            trial.fail(Failure(str(obstacle)))
        except ValueError as error:
            traceback.print_exception(error)
            trial.fail(Failure(str(error), "stopped"))
        trial.fail(Failure("it was planned", "ended"))

    def _plan(self, step_of: Callable[[Any], PlannedStep], given: dict[str, Any]) -> Plan:
        step = step_of(given.pop("block", None) or self.block)
        step.device = torch.device("cuda", 0)
        own = {name: value for name, value in self.settings.items() if value is not None}
        if "devices" not in own | given:
            self.notes.append(_ALL_GPUS)
        if "global_batch" in given:
            own.pop("accumulation", None)
        if "strategy" in given:
            own.pop("offload", None)
        if not given.keys() & {"samples", "tokens"}:
            own["samples"] = self.samples
        request = Request(**own | given)
        request.loop = self.loop
        if self.sharding and "strategy" not in given:
            request.shard_as(self.sharding)
        made = make_plan(Planner(step, may_copy=False), request)
        flash = [
            f"{name} is planned as torch's own flash kernel."
            for name in weightless.replaced_attention
        ]
        made.notes[:0] = [*self.notes, *flash]
        return made


def _elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))
