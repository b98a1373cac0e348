"""The collector of module times."""

from collections.abc import Callable
from typing import Any

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.modules.timer import (
    ModuleAnnotations,
    ModuleTimer,
    visible_modules,
    wrap_modules,
)
from fitprof.collect.protocol import Collector, Context, Request
from fitprof.collect.steps.slots import FORWARD
from fitprof.collect.steps.step import Step
from fitprof.private import autograd_api, torch_api
from fitprof.record.notes import RoutineNote

_REQUEST = Request(
    most_steps=3, least_steps=3, after_clean_steps=2, latest_start=8, takes_last_step=True
)
_COMPILED = "Modules have no backward times: compiled autograd runs the pass as one graph."


class ModuleCollector(Collector):
    """Times every module for a few steps on rank 0, and names the modules in traced steps."""

    part, kind = "module timing", "modules"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._timer, self._timing = ModuleTimer(context.clock, self.guard.fail), False
        self._unwrap: Callable[[], None] | None = None
        if self.settings.modules:
            autograd_api.NODES.check()
            torch_api.CALLS.check()
            self.scheduler.request(self, _REQUEST)

    def step_begins(self, step: Step) -> None:
        # In the first step, torch.compile would take the wrappers for part of the model.
        if step.window is not None and step.index:
            annotations = ModuleAnnotations(self.guard.fail)
            self._unwrap = wrap_modules(visible_modules(self.run.model), annotations)
        elif step.owner is self and not self.run.rank:
            self._timing = True
            self._timer.begin_step()
            self._unwrap = wrap_modules(visible_modules(self.run.model), self._timer)

    def batch_arrives(self, batch: Any) -> None:
        if self._timing:
            self._timer.note_inputs("", batch)

    def slot_begins(self, slot: str) -> None:
        if self._timing:
            (self._timer.resume if slot is FORWARD else self._timer.pause)()

    def slot_ended(self, at_ns: int) -> None:
        if self._timing:
            self._timer.pause(at_ns)

    def loss_ready(self, loss: Any) -> None:
        if self._timing:
            self._timer.claim_for_root(loss)

    def step_ends(self, step: Step) -> None:
        if step.complete and self._timing:
            self._timer.end_step()
            self._timing = False
        self.detach()

    def detach(self) -> None:
        unwrap, timing, self._unwrap, self._timing = self._unwrap, self._timing, None, False
        if unwrap is not None:
            unwrap()
        if timing:
            self._timer.drop_step()

    def result(self) -> Measurements:
        if rows := self._timer.rows(self.run.model, self.run.weights()):
            compiled = self.run.stage == "fit" and self._timer.backward_is_compiled()
            return Measurements(modules=rows, notes=[_COMPILED] * compiled)
        if not self.settings.modules:
            return Measurements(notes=[RoutineNote("There are no module times: modules=False.")])
        why = "rank 0 has them" if self.run.rank else "the run was too short to time them"
        return Measurements(notes=[f"There are no module times: {why}."])
