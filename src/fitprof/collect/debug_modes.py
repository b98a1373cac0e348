"""torch's debug modes, which make every step slow."""

import os

import torch

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import BACKWARD, EPOCH_HOOK
from fitprof.collect.steps.step import Step
from fitprof.record.parts import ANOMALY, DETERMINISTIC, LAUNCH_BLOCKING

_OFF_IN_STEPS = (
    "Anomaly detection was on before the run and off in its steps, so it cost them "
    "nothing. In a fit, Lightning goes by Trainer(detect_anomaly=...) alone."
)


class DebugModeCollector(Collector):
    """Looks between steps, and in the backward pass of a few, for a mode that a `with` sets."""

    part, kind = "looking for debug modes", "steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._found: set[str] = set()
        self._looked, self._anomaly_before = False, torch.is_anomaly_enabled()
        blocking = (os.environ.get(f"{name}_LAUNCH_BLOCKING") for name in ("CUDA", "HIP"))
        if self.run.device.type == "cuda" and "1" in blocking:
            self._found.add(LAUNCH_BLOCKING)

    def slot_begins(self, slot: str) -> None:
        if slot is BACKWARD:
            self._look()

    def step_ends(self, step: Step) -> None:
        self._look()

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is EPOCH_HOOK:
            self._look()

    def _look(self) -> None:
        self._looked = True
        cudnn = self.run.device.type == "cuda" and torch.backends.cudnn.deterministic
        self._found.update([ANOMALY] * torch.is_anomaly_enabled())
        self._found.update(
            [DETERMINISTIC] * (cudnn or torch.are_deterministic_algorithms_enabled())
        )

    def result(self) -> Measurements:
        went_off = self._anomaly_before and self._looked and ANOMALY not in self._found
        return Measurements(debug_modes=sorted(self._found), notes=[_OFF_IN_STEPS] * went_off)
