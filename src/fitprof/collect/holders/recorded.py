"""A whole step whose allocations were recorded."""

from typing import NamedTuple

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import Batch
from fitprof.analysis.memory import holders
from fitprof.analysis.memory.history import NEVER, Allocation, History
from fitprof.record import memory
from fitprof.record.memory import Holder, MemoryUse


class RecordedStep(NamedTuple):
    """`state` has the kinds of the model's own blocks at the step's end, by address."""

    step: int
    batch: Batch | None
    history: History
    state: dict[int, Holder]

    def use(self) -> MemoryUse:
        """At its peak."""
        gradients = {each.bytes for each in self.state.values() if each.kind == memory.GRADIENTS}

        def holder(allocation: Allocation, kind: str) -> Holder:
            if allocation.freed == NEVER and allocation.address in self.state:
                return replace(self.state[allocation.address], bytes=allocation.size)
            if allocation.born < 0:  # the last step's gradients are freed in this one
                earlier = allocation.freed != NEVER and allocation.size in gradients
                kind = memory.GRADIENTS if earlier else memory.OTHER
            return holders.holder(allocation, kind)

        use = holders.at_peak(self.history, holder)
        use.notes.append(f"This is the peak of step {self.step}, whose allocations were recorded.")
        return use

    def activations(self) -> list[Allocation]:
        """Those that are alive together when there are most, in the order of their making."""
        kinds = (memory.ACTIVATIONS, memory.OTHER)
        made = [a for a in self.history.allocations if a.born >= 0 and a.origin.kind in kinds]
        own = History(made, self.history.events)
        return own.alive(holders.peak_event(own))
