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
from fitprof.collect.holders.census import model_state
from fitprof.collect.holders.explanation import Earlier, Explanation
from fitprof.collect.holders.growth import Keepers
from fitprof.collect.holders.recorded import RecordedStep
from fitprof.collect.out_of_memory import is_out_of_memory
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import EPOCH_HOOK, IN_STEP
from fitprof.collect.steps.step import Step
from fitprof.guard import Guard
from fitprof.private import allocator_api
from fitprof.record.memory import MemoryUse
from fitprof.record.parts import WARMUP_STEPS
from fitprof.record.storage import write_atomically

_MOST_EVENTS = 60_000  # in a recorded step; reading more would take seconds
_LOOKS_APART, _EPOCHS_LOOKED_AT = 1.5, 3  # times the steps so far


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
        self._earlier = Earlier()
        self._failed: tuple[Step, Any] | None = None  # a recorded step's snapshot, with a failure
        self._use: MemoryUse | None = None
        self._look_at, self._epochs = float(WARMUP_STEPS), 0

    def step_begins(self, step: Step) -> None:
        if self._records and (step.index < WARMUP_STEPS or step.outgrows):
            self._recording.start(_MOST_EVENTS)

    def step_ends(self, step: Step) -> None:
        if step.complete and self.run.model.training:
            self._earlier = self._earlier._replace(trained=True)
        if not self._recording.on:
            return
        snapshot = allocator_api.snapshot()
        self._recording.stop()
        found = self._history(snapshot)
        self._failed = (step, snapshot) if found.failure else None
        if found.failure or not step.complete:
            return
        if found.events < _MOST_EVENTS:
            recorded = RecordedStep(step.index, step.batch, found, model_state(self.run))
            self._earlier, self._use = self._earlier._replace(recorded=recorded), recorded.use()
        if step.index < WARMUP_STEPS:
            standing = frozenset((each.address, each.size) for each in found.alive(found.events))
            self._earlier = self._earlier._replace(standing=standing)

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
        step, blocks = self._last_step(), None
        explanation = Explanation(self.run, error, step, self._earlier)
        if self._on_cuda:
            # A loop of the user's own has ended the step by now.
            ended = self._failed and self._failed[0] is step and not explanation.validating
            snapshot = self._failed[1] if self._failed and ended else allocator_api.snapshot()
            Guard("the allocator's snapshot", self.notifier)(self._save, snapshot)
            blocks = self._history(snapshot) if isinstance(error, torch.OutOfMemoryError) else None
        use = explanation.use(blocks)
        advising = Guard("finding a change that fits", self.notifier, kind=self.kind)
        advising(explanation.advise, use, self.settings)
        return use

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
