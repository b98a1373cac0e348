"""A part: what one rank of a model-parallel job has of a tape."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat

from msgspec.structs import replace

from fitprof.estimator.tape import Event, Flow, Phase, Tape, TapedWeight

UPDATES = (Phase.FIRST_UPDATE, Phase.UPDATE)


class CannotDivide(Exception):
    """The model has no such layout. The message is a clause that says why."""


@dataclass
class Part:
    """A tape of its own. Each slot is a share of a recorded one, so it follows the batch size."""

    tape: Tape
    sources: list[int]
    shares: list[float]
    update_share: float = 1.0  # of the recorded update's memory and work
    held: list[int] = field(default_factory=list)  # what other micro-batches keep in a pipeline

    @classmethod
    def whole(cls, tape: Tape) -> "Part":
        return cls(tape, list(range(len(tape.sizes))), [1.0] * len(tape.sizes))

    def emptied(self) -> "Part":
        """With the same slots, and no events yet."""
        tape = self.tape
        own = replace(tape, events=[], flows=[], sizes=list(tape.sizes), kinds=list(tape.kinds))
        return Part(own, list(self.sources), list(self.shares), self.update_share)

    def slot_like(self, slot: int, share: float) -> int:
        """A new slot for that share of what was recorded in another."""
        self.tape.sizes.append(self.tape.sizes[slot])
        self.tape.kinds.append(self.tape.kinds[slot])
        self.sources.append(self.sources[slot])
        self.shares.append(share)
        return len(self.sources) - 1

    def bytes_in(self, slot: int) -> int:
        return int(self.tape.sizes[slot] * self.shares[slot])

    def keep_weights(self, weights: list[TapedWeight]) -> None:
        self.update_share *= _trained_bytes(weights) / max(1, _trained_bytes(self.tape.weights))
        self.tape.weights = weights


def _trained_bytes(weights: list[TapedWeight]) -> int:
    return sum(w.elements * w.itemsize for w in weights if w.gradient is not None)


def first_step(tape: Tape) -> Iterator[tuple[int, int, Flow | None]]:
    """Its events, each with the flow of a call that launches kernels."""
    flows = iter(tape.flows) if tape.flows else repeat(None)
    for event, number in tape.events:
        if event == Event.STEP_ENDS:
            return
        yield event, number, next(flows) if event == Event.CALL and number else None
