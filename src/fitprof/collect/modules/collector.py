"""The collector of module times."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from fitprof.collect.modules.timer import (
    ModuleAnnotations,
    ModuleTimer,
    visible_modules,
    wrap_modules,
)
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import BACKWARD, FORWARD
from fitprof.collect.steps.timer import Step
from fitprof.private import autograd_api, torch_api
from fitprof.record.parts import Record

_TIMED_STEPS = 3
_CLEAN_STEPS_FIRST = 2  # the headline figures matter more than this table


class ModuleCollector(Collector):
    """Times every module for a few steps, and names the modules in traced steps."""

    part, kind = "module timing", "modules"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._timer, self._timing = ModuleTimer(context.clock, self.guard.fail), False
        self._steps_left = _TIMED_STEPS if self.settings.modules else 0
        self._clean_steps, self._planned_steps, self._chosen = 0, math.inf, False
        self._unwrap: Callable[[], None] | None = None

    def attach(self) -> None:
        if self.settings.modules:
            autograd_api.NODES.check()
            torch_api.CALLS.check()

    def wants_steps(self) -> bool:
        return self._steps_left > 0

    def loop_starts(self, steps: float, epochs: float) -> None:
        self._planned_steps = steps

    def step_begins(self, step: Step) -> None:
        if not step.index:  # torch.compile would take the wrappers for part of the model
            return
        # Rank 0 alone times modules. The others wait for it, so they choose the same steps.
        taken = step.planned if self.run.setup.world_size > 1 else step.instrumented
        if self._steps_left and not taken and self._can_spare(step):
            step.instrumented = step.planned = self._chosen = True
        if step.traced:
            annotations = ModuleAnnotations(self.guard.fail)
            self._unwrap = wrap_modules(visible_modules(self.run.model), annotations)
        elif self._chosen and not self.run.rank:
            self._timing = True
            self._timer.begin_step()
            self._unwrap = wrap_modules(visible_modules(self.run.model), self._timer)

    def _can_spare(self, step: Step) -> bool:
        # A run of one-step epochs has no clean steps to wait for.
        if self._clean_steps >= _CLEAN_STEPS_FIRST or step.index >= 4 * _CLEAN_STEPS_FIRST:
            return True
        last_chance = step.index + 1 >= self._planned_steps and self._steps_left == _TIMED_STEPS
        return last_chance and (self._clean_steps > 0 or step.index < 2)

    def batch_arrives(self, batch: Any) -> None:
        if self._timing:
            self._timer.note_inputs("", batch)

    def slot_begins(self, slot: str) -> None:
        if self._timing:
            (self._timer.resume if slot is FORWARD else self._timer.pause)()

    def loss_ready(self, loss: Any) -> None:
        if self._timing:
            self._timer.claim_for_root(loss)

    def step_ends(self, step: Step) -> None:
        if step.ran and not step.cut_short:
            self._clean_steps += step.clean
            self._steps_left -= self._chosen
            if self._timing:
                self._timer.end_step()
                self._timing = False
        self._chosen = False
        self.detach()

    def detach(self) -> None:
        unwrap, timing, self._unwrap, self._timing = self._unwrap, self._timing, None, False
        if unwrap is not None:
            unwrap()
        if timing:
            self._timer.drop_step()

    def fill(self, record: Record) -> None:
        rows = self._timer.rows(self.run.model, self.run.weights(), record.estimate)
        if not rows:
            return
        root, phases = rows[""], record.steps.phases_ms if record.steps else None
        host = (root.forward_ms, root.backward_ms)
        on_device = (root.device_forward_ms, root.device_backward_ms)
        model_ms = sum(filter(None, on_device if on_device[0] is not None else host))
        # The rest of the step comes from the clean steps: here it would include the hooks' cost.
        rest_ms = sum(ms for name, ms in (phases or {}).items() if name not in (FORWARD, BACKWARD))
        part = model_ms / (model_ms + rest_ms) if phases and model_ms else None
        for row in rows.values():
            row.share, row.self_share = (
                None if part is None or value is None else part * value
                for value in (row.share, row.self_share)
            )
        record.modules = rows

    def notes(self, record: Record) -> Iterator[str]:
        if not record.modules:
            why = "rank 0 has them" if self.run.rank else "the run was too short to spare a step"
            yield f"There are no module times: {why if self.settings.modules else 'modules=False'}."
        elif record.stage == "fit" and self._timer.backward_is_compiled():
            yield "Modules have no backward times: compiled autograd runs the pass as one graph."
