"""Names the least intrusive change with which the replay of a failed step fits."""

from bisect import bisect_left
from dataclasses import replace

from fitprof.analysis.findings.memory_rules import place
from fitprof.analysis.findings.options import option
from fitprof.analysis.units import share, size
from fitprof.collect.holders.replay import StepReplay
from fitprof.record.memory import FRAGMENTATION, KEPT, OTHER, OUTSIDE, MemoryUse, Shortage
from fitprof.record.parts import Setup

_CONTEXT_BYTES = 600 << 20  # about what CUDA's own takes
_MUCH = 0.05  # of the device's memory
_FIXES = {
    OUTSIDE: "End the other processes on this GPU (see nvidia-smi).",
    FRAGMENTATION: "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
}
_PARTS = 64  # of a batch whose samples are not counted


class Adviser:
    """For one failure."""

    def __init__(
        self, setup: Setup, use: MemoryUse, shortage: Shortage, replay: StepReplay
    ) -> None:
        self._setup, self._use, self._shortage, self._replay = setup, use, shortage, replay
        self._total, self._outside = shortage.total_bytes or 0, shortage.outside_bytes or 0
        self.limit = self._total - self._outside
        self._fits = "What it took until the error then fits twice; the rest is unknown."
        if replay.whole:
            self._fits = "By a replay, the step then fits."

    def of_cause(self) -> tuple[str, str] | None:
        """The largest kind of memory without which the step fits, and its fix."""
        replay, limit, kept = self._replay, self.limit, self._use.by_kind().get(KEPT, 0)
        others = self._outside - min(_CONTEXT_BYTES, self._total // 10)
        without = replace(replay, standing_bytes=replay.standing_bytes - kept)
        accumulates = (self._setup.accumulate_grad_batches or 1) > 1
        changes = (
            (kept, KEPT, without, limit),
            (others, OUTSIDE, replay, limit + others),
            (self._shortage.fragmented_bytes or 0, FRAGMENTATION, replay, limit),
        )
        for count, kind, changed, room in sorted(changes, key=lambda change: -change[0]):
            if count > _MUCH * self._total:
                if changed.fits(room, accumulates=accumulates, caching=kind != FRAGMENTATION):
                    return kind, f"{self._fix(kind)} {self._fits}"
                if kind == KEPT and kept > limit / 3:
                    return kind, self._fix(kind)
        return None

    def _fix(self, kind: str) -> str:
        if kind != KEPT:
            return _FIXES[kind]
        keeper = next(each for each in self._use.holders if each.kind == KEPT)
        how = "keep a number, or the tensor after .detach().cpu()"
        if keeper.has_graph and self._shortage.phase != "validation":
            how = "keep them after .detach(), or call backward() on a loss in its own step"
        return f"Stop keeping tensors {place(keeper) or 'from step to step'}: {how}."

    def smaller_batch(self, samples: int | None, in_pass: bool) -> str:
        """`in_pass` says whether the model was running."""
        replay, validating = self._replay, self._shortage.phase == "validation"
        if not (replay.whole or (validating and in_pass)):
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
        advice = f"Use a batch of {-(-count // batches)} with {accumulation}. {self._fits}"
        first = self._use.holders[0]
        if (
            first.kind == OTHER
            and first.name not in (None, "batch")
            and first.bytes > self.limit / 3
        ):
            advice += f" Or move the tensors {place(first)} to the CPU."
        return advice

    def _no_batch_fits(self) -> str:
        fixed = self._replay.standing_bytes + self._replay.gradient_bytes
        if fixed < self.limit / 2:
            return (
                "By a replay, no smaller batch fits. Use activation checkpointing, mixed precision "
                "or shorter samples."
            )
        if self._shortage.capped:
            return (
                f"By a replay, no batch fits: {size(fixed)} does not depend on it. Raise the cap."
            )
        return (
            f"By a replay, no batch fits: {size(fixed)} does not depend on it. Shard the model "
            "with FSDP, train fewer weights, or use an optimizer with less state."
        )
