"""The stages of a pipeline, each a part of a tape with a run of the model's blocks.

The first stage also has what comes before the blocks, and the last one what follows them. Under
the 1F1B schedule, a stage holds the activations of one micro-batch for each stage from it on.
"""

from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from fitprof.estimator.planning.layouts.part import UPDATES, CannotDivide, Part, first_step
from fitprof.estimator.tape import ROOT, WORKSPACES, Event, Flow, Phase, TapedWeight

Events = list[tuple[int, int, Flow | None]]


class Stage(NamedTuple):
    """One stage, which stands for the later ones that are like it."""

    part: Part
    copies: int = 1
    sent_bytes: int = 0  # to or from a neighbour, in one pass of a micro-batch
    tied_bytes: int = 0  # of the weights that another stage has too


class Chain:
    """A part's passes, cut at its blocks. Raises `CannotDivide`."""

    def __init__(self, part: Part) -> None:
        self._part = part
        # By position: 0 is before the blocks, then come the blocks, and then the rest.
        self._forward: list[Events] = [[]]
        self._backward: defaultdict[int, Events] = defaultdict(list)
        self._updates: Events = []
        self._position: dict[int, int] = {}  # by unit
        self._cut(list(first_step(part.tape)))
        self.blocks = len(self._position)

    def _cut(self, events: Events) -> None:
        phases = [n for n, (event, _, _) in enumerate(events) if event == Event.PHASE]
        backward = [n for n in phases if events[n][1] == Phase.BACKWARD]
        if len(backward) != 1:
            raise CannotDivide(f"its step has {len(backward)} backward passes, and not one")
        update = next((n for n in phases if events[n][1] in UPDATES), len(events))
        self._updates, depth, last_end = events[update:], 0, 0
        for each in events[: backward[0]]:
            event, unit, _ = each
            if event == Event.UNIT_BEGINS and not depth:
                if unit in self._position:
                    raise CannotDivide("it calls a block more than once in a step")
                self._position[unit] = len(self._forward)
                self._forward.append([])
            depth += (event == Event.UNIT_BEGINS) - (event == Event.UNIT_ENDS)
            self._forward[-1].append(each)
            last_end = len(self._forward[-1]) if event == Event.UNIT_ENDS else last_end
        if not self._position:
            raise CannotDivide("it has no repeated block; `block` names one")
        self._forward[-1:] = self._forward[-1][:last_end], self._forward[-1][last_end:]
        position, passed = len(self._forward) - 1, events[backward[0] + 1 : update]
        ends = [n for n, (event, _, _) in enumerate(passed) if event == Event.UNIT_ENDS]
        for n, each in enumerate(passed):
            if each[0] == Event.UNIT_BEGINS:
                position = self._position.get(each[1], position)
            self._backward[0 if ends and n > ends[-1] else position].append(each)

    @cached_property
    def _work(self) -> list[int]:
        calls = self._part.tape.calls
        return [
            sum(calls[n].macs or 0 for _, n, flow in (*events, *self._backward[position]) if flow)
            for position, events in enumerate(self._forward)
        ]

    def split(self, stages: int) -> list[int]:
        """Each stage's number of blocks, so that the slowest has the least work."""
        if stages > self.blocks:
            raise CannotDivide(f"its {self.blocks} blocks cannot fill {stages} stages")
        first, *blocks, last = self._work
        each = sum(blocks) / len(blocks) or 1
        ends = [first, *[0] * (stages - 2), last]
        counts = [1] * (stages - 1) + [0]
        for _ in range(self.blocks - sum(counts)):
            # Later stages hold fewer micro-batches, so they have more room.
            counts[min(range(stages), key=lambda n: (ends[n] + counts[n] * each, -n))] += 1
        return counts

    def stages(self, counts: list[int], micro_batches: int) -> list[Stage]:
        bounds = [0, *(1 + total for total in accumulate(counts[:-1])), len(self._forward)]
        owners = self._owners(bounds)
        alike: dict[object, list[int]] = {}
        for number, (begin, end) in enumerate(pairwise(bounds)):
            is_end = number in (0, len(counts) - 1)
            alike.setdefault(number if is_end else tuple(self._work[begin:end]), []).append(number)
        return [
            self._stage(
                range(bounds[first], bounds[first + 1]),
                {index: len(stages) > 1 for index, stages in owners.items() if first in stages},
                min(micro_batches, len(counts) - first),
            )._replace(copies=1 + len(others))
            for first, *others in alike.values()
        ]

    @cached_property
    def _uses(self) -> defaultdict[int, set[int]]:
        """The positions whose forward pass reads each weight."""
        weights = self._part.tape.weights
        indices, uses = {w.slot: n for n, w in enumerate(weights)}, defaultdict[int, set[int]](set)
        for position, events in enumerate(self._forward):
            for slot in (slot for _, _, flow in events if flow for slot in flow.reads):
                if slot in indices:
                    uses[indices[slot]].add(position)
        for index, weight in enumerate(weights):
            uses[index] = uses[index] or {self._position.get(weight.unit, 0)}
        return uses

    def _owners(self, bounds: list[int]) -> dict[int, set[int]]:
        return {n: {bisect_right(bounds, p) - 1 for p in uses} for n, uses in self._uses.items()}

    def _stage(self, positions: range, tied: dict[int, bool], in_flight: int) -> Stage:
        """`tied` has the stage's weights, and whether another has them too."""
        part, recorded = self._part.emptied(), self._part.tape
        builder = _StageBuilder(part, sorted(tied))
        builder.add([each for position in positions for each in self._forward[position]])
        if not any(event == Event.PHASE for event, _ in part.tape.events):
            part.tape.events.append((Event.PHASE, Phase.LOSS))
        kept, received = list(builder.alive), builder.received_bytes
        part.tape.events.append((Event.PHASE, Phase.BACKWARD))
        builder.add([each for position in positions[::-1] for each in self._backward[position]])
        weights = builder.finish()
        part.tape.events += [(event, number) for event, number, _ in self._updates]
        part.keep_weights(weights)
        part.held = [part.slot_like(s, part.shares[s]) for _ in range(in_flight - 1) for s in kept]
        shared = [recorded.weights[index] for index in tied if tied[index]]
        tied_bytes = sum(w.elements * w.itemsize for w in shared if w.gradient is not None)
        return Stage(part, 1, max(received, builder.received_bytes - received), tied_bytes)


class _StageBuilder:
    """Copies events into a stage. What another stage has made arrives when it is first read."""

    def __init__(self, part: Part, weights: list[int]) -> None:
        self.alive: dict[int, None] = {}
        self.received_bytes = 0
        self._part, self._standing = part, {-1, *part.tape.standing}
        self._weights = {index: part.tape.weights[index] for index in weights}
        self._places = {index: place for place, index in enumerate(weights)}
        self._complete: set[int] = set()

    def add(self, events: Events) -> None:
        own = self._part.tape.events
        for event, number, flow in events:
            for slot in flow.reads if flow else [number] * (event == Event.COLLECTIVE):
                if slot not in self.alive and slot not in self._standing:
                    self.alive[slot] = None
                    self.received_bytes += self._part.bytes_in(slot) * self._travels(slot)
                    own.append((Event.ALLOCATE, slot))
            if event == Event.ALLOCATE:
                self.alive[number] = None
            elif event == Event.FREE:
                self.alive.pop(number, None)
            elif event == Event.GRADIENT:
                if number not in self._places:
                    continue
                self._complete.add(number)
                self.alive.pop(self._weights[number].gradient or -1, None)
                number = self._places[number]
            own.append((event, number))

    def _travels(self, slot: int) -> bool:
        return not any(self._is_gradient(slot, w) for w in self._weights.values() if w.summed)

    def _is_gradient(self, slot: int, weight: TapedWeight) -> bool:
        sizes = self._part.tape.sizes
        return weight.gradient is not None and sizes[slot] == sizes[weight.gradient]

    def finish(self) -> list[TapedWeight]:
        """A tied weight's gradient is complete here, though the recorded one went on."""
        events, weights = self._part.tape.events, dict(self._weights)
        for index, weight in self._weights.items():
            own = [
                s
                for s in self.alive
                if index not in self._complete and self._is_gradient(s, weight)
            ]
            if own:
                del self.alive[own[-1]]
                weights[index] = replace(weight, gradient=own[-1], summed=False, unit=ROOT)
                events.append((Event.GRADIENT, self._places[index]))
        kinds = self._part.tape.kinds
        events += [(Event.FREE, slot) for slot in self.alive if kinds[slot] != WORKSPACES]
        return list(weights.values())
