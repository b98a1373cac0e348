"""A script's job as an adapter has found it, and its plan, with which the trial ends."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from fitprof.estimator.errors import Obstacle
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.recording import PlannedStep
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.result import Plan, make_plan
from fitprof.loops.planning import batches, weightless
from fitprof.loops.trial import updates
from fitprof.tune import protocol
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure

_ALL_GPUS = (
    "The script does not say how many GPUs it takes, so it is planned on one: give --devices."
)


@dataclass
class ScriptJob:
    """What the script has set. `settings` are arguments of `fitprof.plan`."""

    loop: str
    settings: dict[str, Any] = field(default_factory=dict)
    sharding: dict[str, Any] = field(default_factory=dict)  # fields of its own `Sharding`
    block: Any = None
    samples: float | None = None
    gpus_per_node: int | None = None
    mean_share: float = 1.0  # of the planned batch's size, what a usual one has
    notes: list[str] = field(default_factory=list)

    def largest_batch(self, first: Any, loader: Any, prepare: Callable[[Any], Any]) -> Any:
        found = batches.largest(first, loader, prepare)
        self.notes += found.notes
        self.mean_share = found.mean_share
        return found.batch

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
        if self.gpus_per_node and "devices" not in given:
            request.place_on_nodes_of(self.gpus_per_node)
        made = make_plan(Planner(step, may_copy=False), request)
        for option in made.options if request.samples else ():
            option.hours = option.hours and option.hours * self.mean_share
            option.cost = option.cost and option.cost * self.mean_share
        flash = [
            f"{name} is planned as torch's own flash kernel."
            for name in weightless.replaced_attention
        ]
        made.notes[:0] = [*self.notes, *flash]
        return made
