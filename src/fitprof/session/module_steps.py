"""Chooses the steps in which modules are timed or annotated, and fills in their table."""

from collections.abc import Callable
from typing import Any

from fitprof.collect.clock import DeviceClock
from fitprof.collect.modules import ModuleAnnotations, ModuleTimer, visible_modules, wrap_modules
from fitprof.collect.timer import BACKWARD, FORWARD, Step
from fitprof.record.parts import Module, StepCost, Steps

TIMED_STEPS = 3
_CLEAN_STEPS_FIRST = 2  # the headline figures matter more than this table


class ModuleSteps:
    def __init__(
        self, model: Any, clock: DeviceClock | None, wanted: bool, fail: Callable[[Exception], None]
    ) -> None:
        self.timing = False
        self.timer = ModuleTimer(clock, fail)
        self.steps_left = TIMED_STEPS if wanted else 0
        self._model = model
        self._unwrap: Callable[[], None] | None = None

    def step_begins(self, step: Step, clean_steps: int, is_last: bool) -> None:
        if not step.index:  # torch.compile would take the wrappers for part of the model
            return
        if step.traced:
            self._unwrap = wrap_modules(
                visible_modules(self._model), ModuleAnnotations(self.timer.fail)
            )
        elif self.steps_left and not step.instrumented:
            # A run of one-step epochs has no clean steps to wait for.
            ready = clean_steps >= _CLEAN_STEPS_FIRST or step.index >= 4 * _CLEAN_STEPS_FIRST
            if ready or (is_last and not self.timer.steps and (clean_steps or step.index < 2)):
                step.instrumented = self.timing = True
                self.timer.begin_step()
                self._unwrap = wrap_modules(visible_modules(self._model), self.timer)

    def slot_begins(self, slot: str) -> None:
        if slot is FORWARD:
            self.timer.resume()
        else:
            self.timer.pause()

    def detach(self, count: bool = False) -> None:
        unwrap, self._unwrap = self._unwrap, None
        if unwrap is not None:
            unwrap()
        if self.timing:
            self.timing = False
            self.steps_left -= count
            (self.timer.end_step if count else self.timer.drop_step)()

    def rows(self, steps: Steps | None, cost: StepCost | None) -> dict[str, Module]:
        rows = self.timer.rows(self._model)
        if not rows:
            return rows
        root = rows[""]
        host = (root.forward_ms, root.backward_ms)
        on_device = (root.device_forward_ms, root.device_backward_ms)
        model_ms = sum(filter(None, on_device if on_device[0] is not None else host))
        # The rest of the step comes from the clean steps: here it would include the hooks' cost.
        rest = (
            (ms for name, ms in steps.phases_ms.items() if name not in (FORWARD, BACKWARD))
            if steps
            else None
        )
        part = model_ms / (model_ms + sum(rest)) if rest and model_ms else None
        for name, row in rows.items():
            row.share, row.self_share = (
                None if part is None or value is None else part * value
                for value in (row.share, row.self_share)
            )
            if cost is not None and name in cost.modules:
                own = cost.modules[name]
                row.forward_flops, row.backward_flops = own.forward_flops, own.backward_flops
                row.activation_bytes = own.activation_bytes
        return rows
