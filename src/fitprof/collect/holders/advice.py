"""Names the least intrusive change with which the replay of a failed step fits."""

from bisect import bisect_left
from dataclasses import replace

from fitprof.analysis.derive.measurements import Batch
from fitprof.analysis.findings.memory_rules import place
from fitprof.analysis.findings.options import option
from fitprof.analysis.memory.history import NEVER, Allocation
from fitprof.analysis.units import share, size
from fitprof.collect.holders.census import model_state
from fitprof.collect.holders.failure import DeviceFailure
from fitprof.collect.holders.replay import Demand, StepReplay, demands, resized
from fitprof.collect.run import RunInfo
from fitprof.record import memory
from fitprof.record.memory import MemoryUse

_CONTEXT_BYTES = 600 << 20  # about what CUDA's own takes
_MUCH = 0.05  # of the device's memory
_FITS = "By a replay, the step then fits."
_FITS_SO_FAR = "By a replay up to the error, it then fits twice over."


class Adviser:
    """For one failure. `whole` says whether the replay is of a whole step."""

    def __init__(
        self, run: RunInfo, failure: DeviceFailure, use: MemoryUse, batch: Batch | None
    ) -> None:
        assert use.shortage is not None
        self._run, self._use, self._shortage, self._batch = run, use, use.shortage, batch
        self._validating = use.shortage.phase == "validation"
        self._kinds = use.by_kind()
        self._total = use.shortage.total_bytes or 0
        self.limit = self._total - (use.shortage.outside_bytes or 0)
        self._weights = [
            w.numel() * w.element_size() for w in run.model.parameters() if w.requires_grad
        ]
        state = model_state(run).values()
        in_weights = sum(each.bytes for each in state if each.kind == memory.WEIGHTS)
        self._gradient_bytes = min(sum(self._weights), in_weights)  # a rank may hold only a part
        self._replay, self.whole = self._step(failure)

    def _step(self, failure: DeviceFailure) -> tuple[StepReplay, bool]:
        own = [block.size for block in failure.of_step]
        asked = failure.requested or 0
        standing = self._use.peak_bytes - sum(own)
        found = None if self._validating else self._whole_step(failure, asked)
        if found and asked <= 1.01 * max(each.size for each in found):
            gradients = self._kinds.get(memory.GRADIENTS, 0) - sum(
                block.size for block in failure.of_step if block.origin.kind == memory.GRADIENTS
            )
            lacking = self._state_bytes() - self._kinds.get(memory.OPTIMIZER_STATE, 0)
            standing += lacking * (lacking > 0 and failure.recorded is None) - gradients
            replay = StepReplay(found, standing, self._gradient_bytes)
            if sum(own) <= 1.1 * replay.peak_bytes():
                return replay, True
        so_far = [Demand(each, n, NEVER, 0, True) for n, each in enumerate([*own, asked] * 2)]
        return StepReplay(so_far, self._use.peak_bytes - sum(own), 0), False

    def _whole_step(self, failure: DeviceFailure, asked: int) -> list[Demand] | None:
        history, recorded = failure.history, failure.recorded
        autocast = "mixed" in (self._run.setup.precision or "")
        made = history.allocations
        if history.failure:  # what the unwinding freed, the step still needed
            event, origin = history.failure.event, history.failure.origin
            made = [
                a if a.freed < event else replace(a, freed=NEVER) for a in made if a.born < event
            ]
            made.append(Allocation(0, asked, 0, origin, event, event + 1))
        if recorded:
            whole = demands(recorded.history.allocations, self._weights, autocast)
            if history.failure:
                return resized(whole, recorded.history.allocations, made)
            sizes = (
                (self._batch.sizes, recorded.batch.sizes)
                if self._batch and recorded.batch
                else ((), ())
            )
            factor = max([1.0, *(now / then for now, then in zip(*sizes) if then)])
            return [d._replace(size=round(factor * d.size)) if d.by_sample else d for d in whole]
        if history.failure and self._shortage.phase in ("backward", "optimizer"):
            return self._completed(demands(made, self._weights, autocast), history.events)
        return None

    def _completed(self, begun: list[Demand], end: int) -> list[Demand]:
        """A first step that failed after its forward pass, with an upper bound for its rest."""
        begun = [d._replace(freed=min(d.freed, end + 2)) for d in begun if not d.is_gradient]
        largest = max((d.size for d in begun if d.by_sample), default=0)
        backward = (
            [Demand(largest, end + 1, end + 2, 0, True)] * 2 * (self._shortage.phase == "backward")
        )
        gradients = Demand(self._gradient_bytes, end + 1, NEVER, 0, False, True)
        update = Demand(self._state_bytes() // 2, end + 3, NEVER, 0, False)  # its temporaries
        return [*begun, *backward, gradients, update]

    def _state_bytes(self) -> int:
        """What the optimizers will keep, by their settings."""
        groups = [group for each in self._run.optimizers() for group in each.param_groups]
        copies = (2 if "betas" in g else bool(g.get("momentum") or "eps" in g) for g in groups)
        return max(copies, default=0) * self._gradient_bytes

    def of_cause(self) -> str | None:
        """If the step itself is not what is too large."""
        replay, limit, much = self._replay, self.limit, _MUCH * self._total
        fits = _FITS if self.whole else _FITS_SO_FAR
        accumulates = (self._run.setup.accumulate_grad_batches or 1) > 1
        kept, outside = self._kinds.get(memory.KEPT, 0), self._shortage.outside_bytes or 0
        if kept > much:
            keeper = next(each for each in self._use.holders if each.kind == memory.KEPT)
            advice = (
                f"Stop keeping tensors {place(keeper) or 'from step to step'}: keep a number, or "
                "the tensor after .detach().cpu()."
            )
            without = replace(replay, standing_bytes=replay.standing_bytes - kept)
            if without.fits(limit, accumulates=accumulates):
                return f"{advice} {fits}"
            if kept > self._use.peak_bytes / 2:
                return advice
        others = outside - min(_CONTEXT_BYTES, self._total // 10)
        if others > much and replay.fits(limit + others, accumulates=accumulates):
            return (
                f"End the other processes on this GPU (see nvidia-smi), or use a free one. {fits}"
            )
        if (
            (self._shortage.fragmented_bytes or 0) > much
            and self.whole
            and replay.fits(limit, caching=False)
        ):
            return f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {fits}"
        return None

    def smaller_batch(self) -> str | None:
        replay, samples = self._replay, self._batch.samples if self._batch else None
        count = samples if samples and not self._validating else 64
        misses = bisect_left(
            range(1, count), True, key=lambda n: not replay.fits(self.limit, n / count, self.whole)
        )
        if not misses:
            return self._too_large()
        if self._validating or not samples:
            batch = "validation batch" if self._validating else "batch"
            part = share(1 / 2 ** (-(-count // misses) - 1).bit_length())
            fits = _FITS if self.whole else _FITS_SO_FAR
            return f"Make the {batch} at most {part} as large. {fits}"
        batches = next(
            n
            for n in range(-(-count // misses), count + 1)
            if count % n == 0 or n > 2 * count / misses
        )
        setup = self._run.setup
        more = option(setup, "accumulate", batches * (setup.accumulate_grad_batches or 1))
        times = f" ({batches} times as many batches)" * ("=" not in more)
        fits = _FITS if self.whole else _FITS_SO_FAR
        return f"Use a batch of {-(-count // batches)} with {more}{times}. {fits}"

    def _too_large(self) -> str:
        replay = self._replay
        if not (self.whole and replay.standing_bytes + replay.gradient_bytes > self.limit / 2):
            return "By a replay, no smaller batch fits. Allocate less there, or shorten samples."
        fixed = size(replay.standing_bytes + replay.gradient_bytes)
        return (
            f"By a replay, no batch fits: {fixed} does not depend on it. Shard the model with "
            "FSDP, train fewer weights, or use an optimizer with less state."
        )
