"""The result of `fitprof.estimate`."""

from fitprof.record.parts import StepCost

SEARCH = "_search"  # the attribute with the search for the largest batch, which copies lack


class Estimate(StepCost, kw_only=True, dict=True):
    """What one training step costs. Get one from `fitprof.estimate`; print it for a table."""

    def max_batch_size(self, limit_bytes: float, dim: int = 0) -> int:
        """The largest batch that fits in `limit_bytes`, or 0. `dim` is the batch dimension."""
        search = vars(self).get(SEARCH)
        if self.peak_bytes is None or search is None:
            raise ValueError("this estimate has no peak, or is a copy that has lost its model")
        return int(search(limit_bytes, dim))

    def __str__(self) -> str:
        from fitprof.render import terminal

        return terminal.estimate(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.estimate_fragment(self)
