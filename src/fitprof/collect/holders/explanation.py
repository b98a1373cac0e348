"""Explains an out-of-memory error: who held the memory, and what would fit."""

from typing import NamedTuple

from fitprof.analysis.memory.history import History
from fitprof.collect.holders import failure
from fitprof.collect.holders.advice import Adviser
from fitprof.collect.holders.census import Census
from fitprof.collect.holders.failed_step import replay_of
from fitprof.collect.holders.model_call import ModelCall
from fitprof.collect.holders.recorded import RecordedStep
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.step import Step
from fitprof.record import memory
from fitprof.record.memory import MemoryUse
from fitprof.settings import Settings

_PHASES = {
    memory.ACTIVATIONS: "forward",
    memory.GRADIENTS: "backward",
    memory.OPTIMIZER_STATE: "optimizer",
}
_VALIDATES = {"validation_step", "prediction_step", "evaluation_loop"}
_GATHERS = "trainer_pt_utils.py"  # where Hugging Face's Trainer joins its predictions
_NO_GRAD = "Validate inside torch.no_grad(), so that no activations are kept for backward."
_ON_THE_CPU = "Set eval_accumulation_steps=1, so that the Trainer gathers predictions on the CPU."


class Earlier(NamedTuple):
    """What the steps before the error have shown."""

    recorded: RecordedStep | None = None
    standing: frozenset[tuple[int, int]] = frozenset()  # blocks after the warm-up, with their sizes
    trained: bool = False  # with the model in training mode


class Explanation:
    """Of one error, in or after that `step`."""

    def __init__(
        self, run: RunInfo, error: BaseException, step: Step | None, earlier: Earlier
    ) -> None:
        self._run, self._error, self._step, self._earlier = run, error, step, earlier
        self._census = census = Census(run, error)
        self._blocks: failure.DeviceFailure | None = None
        named = any(frame.f_code.co_name in _VALIDATES for frame in census.frames)
        evaluates = run.stage != "fit" or (earlier.trained and not run.model.training)
        self.validating = named or evaluates

    def use(self, history: History | None) -> MemoryUse:
        """Without the allocator's blocks, it has only what the variables refer to."""
        run, census, earlier = self._run, self._census, self._earlier
        if history is None:
            use = failure.on_host(census, self._error)
        else:
            self._blocks = failure.DeviceFailure(census, history, earlier.recorded, self._error)
            use = self._blocks.use(run.device, earlier.standing, self.validating)
        assert use.shortage is not None
        phase = _PHASES.get(census.origin.kind or "")
        use.shortage.phase = "validation" if self.validating else phase
        use.shortage.step = self._step.index if self._step else None
        use.shortage.rank = run.rank if run.setup.world_size > 1 else None
        return use

    def advise(self, use: MemoryUse, settings: Settings) -> None:
        if use.shortage is not None and self._blocks is not None:
            use.shortage.advice = self._of_validation(use) or self._replayed(use, settings)

    def _of_validation(self, use: MemoryUse) -> str | None:
        kept = (each.where for each in use.holders[:1] if each.kind == memory.KEPT)
        gathers = any(_GATHERS in (where or "") for where in (self._census.origin.where, *kept))
        if not self.validating:
            return None
        return _NO_GRAD if self._census.has_graph else _ON_THE_CPU if gathers else None

    def _replayed(self, use: MemoryUse, settings: Settings) -> str | None:
        assert use.shortage is not None and self._blocks is not None
        run, batch = self._run, self._step.batch if self._step else None
        replay = replay_of(run, self._blocks, use, use.shortage.phase, batch)
        adviser = Adviser(run.setup, use, use.shortage, replay)
        if found := adviser.of_cause():
            use.shortage.cause, advice = found
            return advice
        call = ModelCall(run, self._census.frames, settings.estimate_timeout_s)
        forks = settings.estimate and not run.rank  # another rank may soon be killed
        room = adviser.limit - replay.standing_bytes
        if self.validating and forks and (told := call.validation(room)):
            return told
        if replay.whole or self.validating or self._earlier.recorded:
            in_pass = self._census.origin.kind == memory.ACTIVATIONS
            return adviser.smaller_batch(batch.samples if batch else None, in_pass)
        if run.side_steps or not forks:
            return None  # the estimate has the advice
        return call.first_step(adviser.limit - use.by_kind().get(memory.OTHER, 0))
