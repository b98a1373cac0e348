"""The planner, which records a step once for each recipe and replays it for each setting."""

import math

from fitprof.estimator.batches import Recordings
from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import Obstacle
from fitprof.estimator.isolation.child import KilledForMemory
from fitprof.estimator.planning.layouts.divider import Divider
from fitprof.estimator.planning.rank import PlannedRank
from fitprof.estimator.planning.recording import PlannedStep, Recipe
from fitprof.estimator.planning.setting import Setting
from fitprof.estimator.result import Estimate
from fitprof.estimator.routes import EstimateJob

# Attention that no flash kernel takes gets one of these, by the GPU's generation.
_BY_GENERATION = ("aten._safe_softmax", "aten._scaled_dot_product_cudnn_attention")


class Planner:
    """Keeps a step's tapes. With `may_copy`, a step that fails in a child runs on a copy."""

    def __init__(self, step: PlannedStep, may_copy: bool) -> None:
        self.deadline = math.inf
        self.estimates: dict[Recordings, Estimate] = {}
        self.step, self._may_copy = step, may_copy
        self._recordings: dict[tuple[Recipe, int], Recordings] = {}
        self._dividers: dict[Recordings, Divider] = {}

    def blocks(self) -> str:
        """Such as "32 × LlamaDecoderLayer", once there is a rank."""
        return next(iter(self.estimates)).first.blocks

    def rank(self, setting: Setting, gpu: Gpu | None) -> PlannedRank:
        recordings = self._recorded(self.step.recipe(setting), gpu)
        divider = self._dividers.setdefault(recordings, Divider())
        return PlannedRank(recordings, setting, divider)

    def _recorded(self, recipe: Recipe, gpu: Gpu | None) -> Recordings:
        generation = min(max(gpu.capability[0], 7), 9) if gpu else 0
        if (recipe, generation) not in self._recordings:
            other = self._recordings.get((recipe, {8: 9, 9: 8}.get(generation, -1)))
            if other is None or any(call.name in _BY_GENERATION for call in other.first.calls):
                other = self._record(self.step.job(recipe, gpu))
            self._recordings[recipe, generation] = other
        return self._recordings[recipe, generation]

    def _record(self, job: EstimateJob) -> Recordings:
        job.deadline, job.gpu_is_absent = self.deadline, True
        try:
            estimate = job.estimate_with_fallback() if self._may_copy else job.estimate()
        except KilledForMemory as error:
            raise Obstacle(str(error)) from None
        if job.tape is None:
            raise Obstacle(job.why_no_tape)
        recordings = Recordings(job)
        self.estimates[recordings] = estimate
        return recordings
