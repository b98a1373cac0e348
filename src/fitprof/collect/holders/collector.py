"""The collector of who holds the memory.

torch can record the stack of each allocation, at some microseconds apiece. So it does that only in
steps that are not clean: the first two, and one whose batch is far larger than any before.
"""

import pickle
from typing import Any

import torch

from fitprof import host
from fitprof.analysis.derive.measurements import Measurements
from fitprof.analysis.findings.memory_rules import of_shortage
from fitprof.analysis.memory.history import History, Snapshot, history
from fitprof.collect.holders import failure
from fitprof.collect.holders.advice import Adviser
from fitprof.collect.holders.census import Census, model_state
from fitprof.collect.holders.failed_step import replay_of
from fitprof.collect.holders.growth import Keepers
from fitprof.collect.holders.model_call import ModelCall
from fitprof.collect.holders.recorded import RecordedStep
from fitprof.collect.out_of_memory import is_out_of_memory
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import EPOCH_HOOK, IN_STEP
from fitprof.collect.steps.step import Step
from fitprof.guard import Guard
from fitprof.private import allocator_api
from fitprof.record import memory
from fitprof.record.memory import MemoryUse
from fitprof.record.parts import WARMUP_STEPS
from fitprof.record.storage import write_atomically

_MOST_EVENTS = 60_000  # in a recorded step; reading more would take seconds
_LOOKS_APART, _EPOCHS_LOOKED_AT = 1.5, 3  # times the steps so far
_PHASES = {memory.GRADIENTS: "backward", memory.OPTIMIZER_STATE: "optimizer"}
_PHASES |= {memory.ACTIVATIONS: "forward"}
_GATHERS = "trainer_pt_utils.py"  # where Hugging Face's Trainer joins its predictions
_VALIDATES = {"validation_step", "prediction_step", "evaluation_loop"}


class HolderCollector(Collector):
    """Records a few steps' allocations, looks for what keeps tensors, and explains a shortage."""

    part, kind, keeps_results = "finding who holds the memory", "memory", True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        device, self._folder, self._last_step = self.run.device, context.folder, context.last_step
        self._on_cuda = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        self._records = self._on_cuda and self.settings.profile_memory
        if self._on_cuda:
            allocator_api.HISTORY.check()
        if self._records:
            self.scheduler.request_larger_batches(self)
        self._recording, self._keepers = allocator_api.HistoryRecording(), Keepers(self.run)
        self._looking = Guard("finding what keeps tensors", self.notifier, kind=self.kind)
        self._looking.on = not self.run.rank
        self._recorded: RecordedStep | None = None
        self._failed: tuple[Step, Any] | None = None  # a recorded step's snapshot, with a failure
        self._standing: set[tuple[int, int]] = set()
        self._use: MemoryUse | None = None
        self._look_at, self._epochs, self._trained = float(WARMUP_STEPS), 0, False

    def step_begins(self, step: Step) -> None:
        if self._records and (step.index < WARMUP_STEPS or step.outgrows):
            self._recording.start(_MOST_EVENTS)

    def step_ends(self, step: Step) -> None:
        self._trained |= step.complete and self.run.model.training
        if not self._recording.on:
            return
        snapshot = allocator_api.snapshot()
        self._recording.stop()
        found = self._history(snapshot)
        self._failed = (step, snapshot) if found.failure else None
        if step.complete and not found.failure and found.events < _MOST_EVENTS:
            self._recorded = RecordedStep(step.index, step.batch, found, model_state(self.run))
            self._use = self._recorded.use()
        if step.complete and not found.failure and step.index < WARMUP_STEPS:
            self._standing = {(each.address, each.size) for each in found.alive(found.events)}

    def steps_timed(self, steps: list[Step]) -> None:
        if steps and steps[-1].index >= self._look_at:
            self._look_at = _LOOKS_APART * steps[-1].index + 1
            self._looking(self._keepers.look)

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is IN_STEP:
            self._recording.stop()
        elif stretch is EPOCH_HOOK and self._epochs < _EPOCHS_LOOKED_AT:
            self._epochs += 1
            self._looking(self._keepers.look)

    def finish(self, error: BaseException | None) -> None:
        if error is not None and is_out_of_memory(error):
            self._use = self._explained(error)
            if self.run.rank and self.settings.verbose and (found := of_shortage(self._use)):
                told = f"{found.evidence} {found.advice}"  # rank 0 may be stuck in a collective
                self.notifier.alert(f"fitprof: rank {self.run.rank} is out of memory. {told}")
        self._looking(self._keepers.look)

    def _history(self, snapshot: Any) -> History:
        return history(Snapshot.of(snapshot), self.run.device.index or 0, in_loop=True)

    def _explained(self, error: BaseException) -> MemoryUse:
        run, step, census = self.run, self._last_step(), Census(self.run, error)
        named = any(frame.f_code.co_name in _VALIDATES for frame in census.frames)
        validating = named or run.stage != "fit" or (self._trained and not run.model.training)
        on_device = self._on_cuda and isinstance(error, torch.OutOfMemoryError)
        if on_device:
            # A loop of the user's own has ended the step by now.
            ended = self._failed and self._failed[0] is step and not validating
            snapshot = self._failed[1] if self._failed and ended else allocator_api.snapshot()
            Guard("the allocator's snapshot", self.notifier)(self._save, snapshot)
            blocks = failure.DeviceFailure(census, self._history(snapshot), self._recorded, error)
        use = (
            blocks.use(run.device, self._standing, validating)
            if on_device
            else failure.on_host(census, error)
        )
        assert use.shortage is not None
        use.shortage.phase = "validation" if validating else _PHASES.get(census.origin.kind or "")
        use.shortage.step = step.index if step else None
        use.shortage.rank = run.rank if run.setup.world_size > 1 else None
        if on_device:
            advising = Guard("finding a change that fits", self.notifier, kind=self.kind)
            use.shortage.advice = advising(self._advice, census, blocks, use, step)
        return use

    def _advice(
        self, census: Census, blocks: failure.DeviceFailure, use: MemoryUse, step: Step | None
    ) -> str | None:
        assert use.shortage is not None
        phase, batch = use.shortage.phase, step.batch if step else None
        validating, in_pass = phase == "validation", census.origin.kind == memory.ACTIVATIONS
        if validating and census.has_graph:
            return "Validate inside torch.no_grad(), so that no activations are kept for backward."
        first = use.holders[0] if use.holders and use.holders[0].kind == memory.KEPT else None
        if validating and any(
            _GATHERS in f"{w}" for w in (census.origin.where, first and first.where)
        ):
            return (
                "Set eval_accumulation_steps=1, so that the Trainer gathers predictions on the CPU."
            )
        replay = replay_of(self.run, blocks, use, phase, batch)
        adviser = Adviser(self.run.setup, use, use.shortage, replay)
        if found := adviser.of_cause():
            use.shortage.cause, advice = found
            return advice
        call = ModelCall(self.run, census.frames, self.settings.estimate_timeout_s)
        forks = self.settings.estimate and not self.run.rank  # another rank may soon be killed
        if (
            validating
            and forks
            and (told := call.validation(adviser.limit - replay.standing_bytes))
        ):
            return told
        if replay.whole or validating or blocks.recorded:
            return adviser.smaller_batch(batch.samples if batch else None, in_pass)
        if self.run.side_steps or not forks:
            return None  # Lightning's estimate has the advice
        return call.first_step(adviser.limit - use.by_kind().get(memory.OTHER, 0))

    def _save(self, snapshot: Any) -> None:
        if folder := self._folder():
            content = pickle.dumps(snapshot)
            host.require_room(folder, len(content))
            write_atomically(folder / f"allocator_snapshot.rank{self.run.rank}.pickle", content)

    def result(self) -> Measurements:
        return Measurements(memory_use=self._use, keepers=self._looking(self._keepers.result))

    def detach(self) -> None:
        self._recording.stop()
        self._failed = None
