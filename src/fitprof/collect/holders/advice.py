"""Names the least intrusive change with which the replay of a failed step fits."""

from bisect import bisect_left
from dataclasses import replace

from fitprof.analysis.findings.memory_rules import place
from fitprof.analysis.findings.options import option
from fitprof.analysis.units import share, size
from fitprof.collect.holders.replay import StepReplay
from fitprof.record.memory import FRAGMENTATION, KEPT, OUTSIDE, MemoryUse, Shortage
from fitprof.record.parts import Setup

_CONTEXT_BYTES = 600 << 20  # about what CUDA's own takes
_MUCH = 0.05  # of the device's memory
_PARTS = 64  # of a batch whose samples are not counted


class Adviser:
    """For one failure."""

    def __init__(
        self, setup: Setup, use: MemoryUse, shortage: Shortage, replay: StepReplay
    ) -> None:
        self._setup, self._use, self._shortage, self._replay = setup, use, shortage, replay
        self._total, self._outside = shortage.total_bytes or 0, shortage.outside_bytes or 0
        self.limit = self._total - self._outside
        self._fits = "By a replay up to the error, it then fits twice over."
        if replay.whole:
            self._fits = "By a replay, the step then fits."

    def of_cause(self) -> tuple[str, str] | None:
        """The kind of memory and its fix, if the step itself is not what is too large."""
        replay, limit, much = self._replay, self.limit, _MUCH * self._total
        accumulates = (self._setup.accumulate_grad_batches or 1) > 1
        if (kept := self._use.by_kind().get(KEPT, 0)) > much:
            keeper = next(each for each in self._use.holders if each.kind == KEPT)
            advice = (
                f"Stop keeping tensors {place(keeper) or 'from step to step'}: keep a number, or "
                "the tensor after .detach().cpu()."
            )
            without = replace(replay, standing_bytes=replay.standing_bytes - kept)
            if without.fits(limit, accumulates=accumulates):
                return KEPT, f"{advice} {self._fits}"
            if kept > limit / 2:
                return KEPT, advice
        others = self._outside - min(_CONTEXT_BYTES, self._total // 10)
        if others > much and replay.fits(limit + others, accumulates=accumulates):
            return OUTSIDE, f"End the other processes on this GPU (see nvidia-smi). {self._fits}"
        fragmented = (self._shortage.fragmented_bytes or 0) > much
        if fragmented and replay.fits(limit, accumulates=accumulates, caching=False):
            advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            return FRAGMENTATION, f"{advice} {self._fits}"
        return None

    def smaller_batch(self, samples: int | None) -> str:
        replay, validating = self._replay, self._shortage.phase == "validation"
        if not (replay.whole or validating):
            return (
                "This step takes memory that the recorded steps did not, so the batch may not be "
                "the cause. Make those tensors smaller, or free them sooner."
            )
        count = samples if samples and not validating else _PARTS
        most = bisect_left(
            range(1, count),
            True,
            key=lambda n: not replay.fits(self.limit, n / count, replay.whole),
        )
        if not most:
            return self._no_batch_fits()
        batches = -(-count // most)
        if validating or not samples:
            part = share(1 / (1 << (batches - 1).bit_length()))
            return (
                f"Make the {'validation ' * validating}batch at most {part} as large. {self._fits}"
            )
        batches = next((n for n in range(batches, 2 * batches) if count % n == 0), batches)
        more = batches * (self._setup.accumulate_grad_batches or 1)
        accumulation = option(self._setup, "accumulate over", more)
        return f"Use a batch of {-(-count // batches)} with {accumulation}. {self._fits}"

    def _no_batch_fits(self) -> str:
        fixed = self._replay.standing_bytes + self._replay.gradient_bytes
        if fixed < self.limit / 2:
            return (
                "By a replay, no smaller batch fits. Use activation checkpointing, mixed precision "
                "or shorter samples."
            )
        return (
            f"By a replay, no batch fits: {size(fixed)} does not depend on it. Shard the model "
            "with FSDP, train fewer weights, or use an optimizer with less state."
        )
