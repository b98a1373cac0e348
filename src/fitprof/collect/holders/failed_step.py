"""Makes the replay of a step that failed, from what it had done and from a recorded whole step."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

from fitprof.analysis.derive.measurements import Batch
from fitprof.analysis.memory.history import NEVER, Allocation
from fitprof.collect.holders.census import model_state
from fitprof.collect.holders.failure import DeviceFailure
from fitprof.collect.holders.replay import Demand, StepReplay
from fitprof.collect.run import RunInfo
from fitprof.record import memory
from fitprof.record.memory import MemoryUse


def replay_of(
    run: RunInfo, failure: DeviceFailure, use: MemoryUse, phase: str | None, batch: Batch | None
) -> StepReplay:
    """Of a whole step, if one is known that is like the failed one. Else of that one, twice."""
    own, asked = [block.size for block in failure.of_step], failure.requested or 0
    standing, kinds, step = use.peak_bytes - sum(own), use.by_kind(), _WholeStep(run, failure)
    found = None if phase == "validation" else step.demands(phase, batch)
    if found and asked <= 1.01 * max(each.size for each in found):
        made = sum(block.size for block in failure.of_step if block.origin.kind == memory.GRADIENTS)
        whole = standing - max(0, kinds.get(memory.GRADIENTS, 0) - made)  # the step makes them anew
        if failure.recorded is None:
            whole += max(0, step.state_bytes - kinds.get(memory.OPTIMIZER_STATE, 0))
        replay = StepReplay(found, whole, step.gradient_bytes, whole=True)
        if sum(own) <= 1.1 * replay.peak_bytes():
            return replay
    so_far = [Demand(each, n, NEVER, 0, True) for n, each in enumerate([*own, asked] * 2)]
    return StepReplay(so_far, standing, 0, whole=False)


class _WholeStep:
    """What the failed step would have asked for."""

    def __init__(self, run: RunInfo, failure: DeviceFailure) -> None:
        self._failure, self._autocast = failure, "mixed" in (run.setup.precision or "")
        trained = (weight for weight in run.model.parameters() if weight.requires_grad)
        self._weights = [weight.numel() * weight.element_size() for weight in trained]
        held = sum(h.bytes for h in model_state(run).values() if h.kind == memory.WEIGHTS)
        self.gradient_bytes = min(sum(self._weights), held)  # a rank may hold only a part
        groups = [group for optimizer in run.optimizers() for group in optimizer.param_groups]
        copies = (2 if "betas" in g else bool(g.get("momentum") or "eps" in g) for g in groups)
        self.state_bytes = max(copies, default=0) * self.gradient_bytes

    def demands(self, phase: str | None, batch: Batch | None) -> list[Demand] | None:
        history, recorded, made = self._failure.history, self._failure.recorded, list[Allocation]()
        if failure := history.failure:  # what the unwinding freed, the step still needed
            made = [each for each in history.allocations if each.born < failure.event]
            made = [a if a.freed < failure.event else replace(a, freed=NEVER) for a in made]
            request = (failure.size, 0, failure.origin, failure.event, failure.event + 1)
            made.append(Allocation(0, *request))
        if recorded is None:
            ended = made and phase in ("backward", "optimizer")
            return self._completed(self._of(made), history.events, phase) if ended else None
        whole = self._of(recorded.history.allocations)
        if made:
            return _resized(whole, recorded.history.allocations, made)
        sizes = zip(batch.sizes, recorded.batch.sizes) if batch and recorded.batch else ()
        factor = max([1.0, *(now / then for now, then in sizes if then)])
        return [d._replace(size=round(factor * d.size)) if d.by_sample else d for d in whole]

    def _of(self, allocations: list[Allocation]) -> list[Demand]:
        """What has a weight's size is its gradient, or its copy in 16 bits."""
        copies, found = Counter(size // 2 for size in self._weights * self._autocast), []
        sizes, in_forward = {*self._weights, *copies}, set[int]()
        for each in (each for each in allocations if each.born >= 0):
            kind, lasts = each.origin.kind, each.freed == NEVER
            by_sample = kind not in (memory.OPTIMIZER_STATE, memory.WEIGHTS)
            if lasts and not by_sample:
                continue  # it is among the standing bytes
            if kind == memory.GRADIENTS:
                by_sample = each.size not in sizes or (each.size in in_forward and not lasts)
            elif by_sample and copies[each.size] > 0:
                copies[each.size], by_sample = copies[each.size] - 1, False
            elif by_sample:
                in_forward.add(each.size)
            is_gradient = lasts and kind == memory.GRADIENTS and not by_sample
            found.append(
                Demand(each.size, each.born, each.freed, each.stream, by_sample, is_gradient)
            )
        return found

    def _completed(self, begun: list[Demand], end: int, phase: str | None) -> list[Demand]:
        """A first step that failed after its forward pass, with an upper bound for its rest.

        That is the gradients which it lacks, two large temporaries, and those of the update.
        """
        gradients = [d for d in begun if d.is_gradient]
        alive = [d for d in begun if d.by_sample and d.freed == NEVER]
        begun = [d if d.is_gradient else d._replace(freed=min(d.freed, end + 2)) for d in begun]
        largest = max((d.size for d in begun if d.by_sample), default=0)
        rest = [Demand(largest, end + 1, end + 2, 0, True)] * 2
        if phase == "optimizer":  # the loop's variables keep these through the next forward pass
            rest = [d._replace(born=-1) for d in alive]
        lacking = max(0, self.gradient_bytes - sum(d.size for d in gradients))
        most = max(self._weights, default=1)
        sizes = [most] * (lacking // most) + [lacking % most]
        rest += [
            Demand(size, end + n / len(sizes), NEVER, 0, False, True)
            for n, size in enumerate(sizes)
        ]
        return [*begun, *rest, Demand(self.state_bytes // 2, end + 3, NEVER, 0, False)]


def _resized(
    whole: list[Demand], recorded: list[Allocation], failed: list[Allocation]
) -> list[Demand]:
    """A whole step's demands at the sizes of one that failed, as far as that one came.

    The two steps' allocations are paired line by line. A size that the failed step did not reach
    grows as the nearest one did.
    """
    by_line: defaultdict[object, list[int]] = defaultdict(list)
    for each in reversed(failed):
        by_line[each.origin] += [each.size] * (each.born >= 0)
    exact, by_size = dict[float, int](), dict[int, int]()
    for each in (each for each in recorded if each.born >= 0 and by_line[each.origin]):
        exact[each.born] = size = by_line[each.origin].pop()
        by_size[each.size] = max(size, by_size.get(each.size, 0))

    @cache
    def grown(size: int) -> int:
        nearest = min(by_size, key=lambda old: abs(math.log((old + 1) / (size + 1))), default=0)
        return round(size * by_size[nearest] / nearest) if nearest else size

    def size_of(demand: Demand) -> int:
        return exact.get(demand.born) or grown(demand.size)

    return [each._replace(size=size_of(each)) if each.by_sample else each for each in whole]
