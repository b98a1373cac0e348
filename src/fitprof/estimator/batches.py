"""A step's tape at any batch size, from recordings at a few."""

from fitprof.estimator.routes import EstimateJob
from fitprof.estimator.tape import Tape

_REACH = 4  # sizes are extrapolated no further than this factor from a recording
_MOST_ADDED_EVENTS = 100_000  # some seconds of recording


class Recordings:
    """The tapes of one job at several batch sizes. The job has made its estimate.

    Where two tapes have the same events, the allocations' sizes are interpolated between and
    near them. Otherwise, as for a loop over the samples, each batch size is recorded.
    """

    def __init__(self, job: EstimateJob, dim: int = 0) -> None:
        self.given, self._job, self._dim = job.batch_size(dim), job, dim
        self._tapes = {self.given or 0: job.tape} if job.tape else {}

    @property
    def first(self) -> Tape:
        """At the given batch size."""
        return self.exact(self.given or 0)

    def exact(self, batch: int) -> Tape:
        """Raises what the step raises at that size."""
        if batch not in self._tapes:
            self._refuse_endless(batch)
            tape = self._job.tape_at(batch, self._dim)
            for other in self._tapes.values():
                if other.events == tape.events:
                    tape.events, tape.flows = other.events, other.flows
            self._tapes[batch] = tape
        return self._tapes[batch]

    def sizes(self, batch: int) -> tuple[Tape, list[int]]:
        """A tape with the events of that batch, and that batch's sizes for them."""
        # A batch of one needs fewer copies than others, and batch norm may refuse it.
        if batch in self._tapes or batch == 1:
            return self.exact(batch), self.exact(batch).sizes
        for _ in range(2):
            if len(nearest := self._nearest(batch)) < 2:
                self.exact(_REACH * nearest[0] if nearest else 2)
        low, high = sorted(self._nearest(batch)[:2])
        alike = self._tapes[low].events is self._tapes[high].events
        if batch in self._tapes or not (alike and low <= _REACH * batch and batch <= _REACH * high):
            return self.exact(batch), self.exact(batch).sizes
        linear, square = (batch - low) / (high - low), (batch**2 - low**2) / (high**2 - low**2)
        steepest = 1.01 * high / low  # what grows faster, such as a contrastive loss, is a square
        return self._tapes[low], [
            max(0, round(a + (b - a) * (square if b > steepest * a > 0 else linear)))
            for a, b in zip(self._tapes[low].sizes, self._tapes[high].sizes)
        ]

    def _refuse_endless(self, batch: int) -> None:
        if len(nearest := sorted(self._nearest(batch)[:2])) < 2:
            return
        low, high = (len(self._tapes[size].events) for size in nearest)
        added = (high - low) * (batch - nearest[1]) / (nearest[1] - nearest[0])
        if high > 1.5 * low and added > _MOST_ADDED_EVENTS:
            raise ValueError(
                "too many operators to follow. The step loops over the inputs' first dimension, "
                "as a recurrent layer does without batch_first=True"
            )

    def _nearest(self, batch: int) -> list[int]:
        sizes = (size for size in self._tapes if size > 1)
        return sorted(sizes, key=lambda size: max(size / batch, batch / size))
