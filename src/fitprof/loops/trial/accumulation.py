"""Gradient accumulation that a loop does by hand: how it goes, and `no_sync` for it."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

from fitprof.loops.phase_hooks import hook_optimizers

_MOST_BATCHES = 128  # to wait for two updates


class AccumulationByHand:
    """Counts the batches between updates, and notes whether DDP reduces after each of them."""

    def __init__(self, optimizers: list[Any], ddp: Any) -> None:
        self._ddp, self._has_optimizers = ddp, bool(optimizers)
        self._gaps: Counter[int] = Counter()
        self._since_update = self._batches = self.updates = 0
        self._updated = self._reduced = self._skipping = False
        self.reduces_needlessly = False
        hook_optimizers(optimizers, lambda: None, self._update_ends, ExitStack())
        for weight in [w for w in ddp.parameters() if w.requires_grad][-1:] if ddp else ():
            weight.register_hook(self._gradient_arrives)

    def _update_ends(self) -> None:
        self._updated, self.updates = True, self.updates + 1

    def _gradient_arrives(self, _: Any) -> None:
        self._reduced |= self._ddp.require_backward_grad_sync

    def batch_begins(self, no_sync_of: int | None) -> None:
        """With the batches of an update, all but the last of them run as inside `no_sync()`."""
        if self._ddp is not None and (no_sync_of or self._skipping):
            self._skipping = self._since_update + 1 < (no_sync_of or 0)
            self._ddp.require_backward_grad_sync = not self._skipping

    def batch_ends(self) -> None:
        self._batches, self._since_update = self._batches + 1, self._since_update + 1
        self.reduces_needlessly |= self._reduced and not self._updated
        if self._updated:
            self._gaps[self._since_update] += 1
            self._since_update = 0
        self._updated = self._reduced = False

    @property
    def is_known(self) -> bool:
        return self._gaps.total() > 1 or self._batches > _MOST_BATCHES or not self._has_optimizers

    @property
    def batches(self) -> int:
        """Of an update. A loop's first and an epoch's last update may have fewer."""
        return max(self._gaps, key=lambda gap: (self._gaps[gap] * gap, gap), default=1)
