"""One rank's part of a tape under tensor parallelism with sequence parallelism.

Between a block's split matmuls a rank has its share of the features, and elsewhere its share of
the tokens (Korthikanti et al., 2022). As in torch's DTensor, an input that is gathered for a
matmul is kept whole for the backward pass, and the loss is computed on split logits.
"""

from dataclasses import dataclass
from enum import IntEnum

from msgspec.structs import replace

from fitprof.estimator.planning.layouts.part import Part, first_step
from fitprof.estimator.planning.layouts.splits import (
    EMBEDDING,
    MATMULS,
    Splits,
    Weights,
    operands,
    summed_and_kept,
)
from fitprof.estimator.tape import Event, Flow, KernelCall, Tape

_KEEP_PARTIAL = ("aten.add", "aten.add_", "aten._to_copy")
_EMBEDDING_GRADIENT = "aten.embedding_dense_backward"


class Placement(IntEnum):
    """What a rank has of a tensor. Among an operator's inputs, the last of these decides."""

    WHOLE = 0
    TOKENS = 1
    FEATURES = 2
    PARTIAL = 3  # a summand of the whole tensor


@dataclass
class _Gathered:
    """The whole copy of a tensor whose tokens are divided. The places are among the calls."""

    slot: int
    first: int
    last: int
    shard_is_read: bool = False  # after it was gathered


def divide(tape: Tape, splits: Splits, ranks: int) -> Part:
    """Raises `CannotDivide`."""
    splits.check(ranks)
    return _Division(tape, splits, ranks).part()


class _Division:
    """Follows the placements through the step, and adds the collectives that change them."""

    def __init__(self, tape: Tape, splits: Splits, ranks: int) -> None:
        self._tape, self._splits, self._ranks = tape, splits.of_weight, ranks
        self._part, self._weights = Part.whole(tape).emptied(), Weights(tape)
        self._part.tape.calls = tape.calls[:1]
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._placed: dict[int, Placement] = {}  # by the recorded slot, as the next two
        self._moved: dict[int, int] = {}  # where its share has gone
        self._gathered: dict[int, _Gathered] = {}
        # The events up to each call. Whether a slot can be freed early is known only later.
        self._stretches: list[list[tuple[int, int]]] = [[]]
        self._depth = 0

    def part(self) -> Part:
        part, pending = self._part, list[tuple[int, int]]()
        for event, number, flow in first_step(self._tape):
            self._depth += (event == Event.UNIT_BEGINS) - (event == Event.UNIT_ENDS)
            if flow is not None:
                self._call(number, flow, pending)
                pending = []
            elif event == Event.FREE:
                pending += [(Event.FREE, slot) for slot in self._release(number)]
            else:
                pending.append((event, number))
        for slot in list(self._gathered):
            self._drop_copy(slot)
        part.tape.events = [event for stretch in (*self._stretches, pending) for event in stretch]
        weights = list(self._tape.weights)
        for index, weight in enumerate(weights):
            if index in self._splits:
                whole = self._placed.get(weight.gradient or -1) is Placement.WHOLE
                weights[index] = replace(
                    weight,
                    elements=-(-weight.elements // self._ranks),
                    gradient_elements=weight.elements * whole,
                )
            elif weight.gradient is not None:
                part.shares[weight.gradient] = 1.0
        part.keep_weights(weights)
        return part

    def _call(self, number: int, flow: Flow, pending: list[tuple[int, int]]) -> None:
        """`pending` has the events since the last call, which end with this one's allocations."""
        call, events, shares = self._tape.calls[number], self._stretches[-1], self._part.shares
        begins = max((n + 1 for n, (e, _) in enumerate(pending) if e > Event.FREE), default=0)
        own = {slot for event, slot in pending[begins:] if event == Event.ALLOCATE}
        begins = next(
            (n for n, (_, s) in enumerate(pending) if n >= begins and s in own), len(pending)
        )
        events += pending[:begins]
        placement, gathered = self._place(call, flow)
        reads = [self._read(slot, slot in gathered) for slot in flow.reads]
        events += pending[begins:]
        divided = placement in (Placement.TOKENS, Placement.FEATURES)
        # A tensor that was made empty, or of zeros, is divided as what is written into it.
        filled = [
            s for s in flow.writes if s >= len(self._tape.standing) and not self._placed.get(s)
        ]
        for slot in (*own, *filled) if divided else ():
            shares[slot] = 1 / self._ranks
        for slot in flow.writes:
            self._drop_copy(slot)
            self._placed[slot] = placement
        writes = [self._moved.get(slot, slot) for slot in flow.writes]
        self._part.tape.flows.append(Flow(reads, writes, flow.module))
        events.append((Event.CALL, self._number(number, placement, flow, gathered)))
        if placement is Placement.FEATURES and call.name.startswith("aten._log_softmax"):
            # On split logits it takes several kernels, and a temporary between them.
            temporary = self._part.slot_like(flow.writes[0], 1 / self._ranks)
            events += (Event.ALLOCATE, temporary), (Event.FREE, temporary)
        self._stretches.append([])

    def _place(self, call: KernelCall, flow: Flow) -> tuple[Placement, list[int]]:
        """Where the results lie, and which inputs are needed whole."""
        if (copied := self._weights.copies(call, flow)) is not None:
            return Placement.FEATURES if copied in self._splits else Placement.WHOLE, []
        weights = self._weights.in_slot
        inputs = [slot for slot in flow.reads if slot not in weights]
        partial = [slot for slot in inputs if self._placed.get(slot) is Placement.PARTIAL]
        if partial and partial == inputs and call.name in _KEEP_PARTIAL:
            return Placement.PARTIAL, []
        for slot in dict.fromkeys(partial):
            self._scatter(slot)
        placement = max(
            (self._placed.get(s, Placement.WHOLE) for s in inputs), default=Placement.WHOLE
        )
        tokens = [slot for slot in inputs if self._placed.get(slot) is Placement.TOKENS]
        if found := self._weights.operand(call, flow):
            if (split := self._splits.get(found[0])) is None:
                return Placement(bool(placement or self._depth)), []
            layout = call.inputs[operands(call)[found[1]]]
            if (layout.strides[summed_and_kept(layout, found[1])[0]] == 1) == split.contiguous:
                return Placement.PARTIAL, []
            return Placement.FEATURES, tokens
        if call.name == EMBEDDING and weights.get(flow.reads[0]) in self._splits:
            return Placement.PARTIAL, []
        if call.name == _EMBEDDING_GRADIENT:
            return Placement.WHOLE, tokens  # DTensor computes all its rows on each rank
        if call.name in MATMULS and placement is Placement.FEATURES:  # a weight's gradient
            return placement, tokens
        enters = self._depth and len(inputs) < len(flow.reads)
        return max(placement, Placement(bool(enters))), []

    def _number(self, number: int, placement: Placement, flow: Flow, gathered: list[int]) -> int:
        call, calls = self._tape.calls[number], self._part.tape.calls
        sums = placement is Placement.PARTIAL
        ranks = self._ranks if placement and (not sums or call.name in MATMULS) else 1
        whole = [t for t, slot in zip(call.inputs, flow.reads) if slot in gathered]
        whole_bytes = sum(t.stored_bytes for t in (call.outputs if sums else whole))
        if (key := (number, ranks, whole_bytes)) not in self._numbers:
            self._numbers[key] = len(calls)
            calls.append(replace(call, ranks=ranks, whole_bytes=whole_bytes))
        return self._numbers[key]

    def _scatter(self, slot: int) -> None:
        summand = self._moved.get(slot, slot)
        shard = self._moved[slot] = self._part.slot_like(slot, 1 / self._ranks)
        self._placed[slot] = Placement.TOKENS
        added = (Event.ALLOCATE, shard), (Event.COLLECTIVE, summand), (Event.FREE, summand)
        self._stretches[-1] += added

    def _read(self, slot: int, whole: bool) -> int:
        now, copy = len(self._stretches) - 1, self._gathered.get(slot)
        if not whole:
            if copy:
                copy.shard_is_read = True
            return self._moved.get(slot, slot)
        if copy is None:
            copy = self._gathered[slot] = _Gathered(self._part.slot_like(slot, 1.0), now, now)
            self._stretches[-1] += (Event.ALLOCATE, copy.slot), (Event.COLLECTIVE, copy.slot)
        copy.last = now
        return copy.slot

    def _drop_copy(self, slot: int) -> None:
        if copy := self._gathered.pop(slot, None):
            self._stretches[copy.last].append((Event.FREE, copy.slot))

    def _release(self, slot: int) -> list[int]:
        """What to free in place of a recorded slot. A whole copy may have replaced the shard."""
        shard, copy = self._moved.pop(slot, slot), self._gathered.get(slot)
        if copy is None or copy.shard_is_read:
            self._drop_copy(slot)
            return [shard]
        self._stretches[copy.first].append((Event.FREE, shard))
        return [self._gathered.pop(slot).slot]
