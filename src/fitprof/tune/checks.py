"""What a change must pass besides being faster: the same data, the same losses, and memory."""

import math
from collections.abc import Callable
from functools import partial

from fitprof.analysis.units import share
from fitprof.record.tuning import Changes, spelled
from fitprof.tune import data, losses
from fitprof.tune.history import TrialEntry, TrialHistory
from fitprof.tune.losses import Losses
from fitprof.tune.protocol import DataFacts

_MOST_MEMORY = 0.8  # later batches may be larger than a trial's
_WITH_EPOCHS_IN_TURNS = (None, "hugging_face")


class TrialFailed(Exception):
    """A check's trial gave nothing to judge by."""

    def __init__(self, entry: TrialEntry) -> None:
        self.entry = entry


class Checks:
    """Each returns why the change is rejected, or None."""

    def __init__(self, history: TrialHistory, kept_s: Callable[[], float]) -> None:
        self._history, self._workload, self._kept_s = history, history.baseline.workload, kept_s
        self._data: dict[str, list[DataFacts]] = {}
        self.caveats: list[tuple[Changes, str]] = []  # each holds while its change is kept
        self.remedies: dict[str, str] = {}  # by the reason for a rejection

    def memory(self, changes: Changes) -> str | None:
        figures = (each.attempt.measurement for each in self._history.measured(changes))
        used = max((each.memory_share for each in figures if each), default=0.0)
        if "checkpointing" in changes and used > _MOST_MEMORY:
            return (
                f"it takes {share(used)} of the memory, which leaves too little for later batches"
            )
        return None

    def data(self, changes: Changes) -> str | None:
        workers = (self._workload.settings | changes).get("num_workers")
        if not (
            changes.keys() & data.CHANGES and (workers or self._workload.setup.iterable_dataset)
        ):
            return None
        for index, seen in enumerate(self._seen(changes)):
            if found := data.fault(seen, partial(self._usual, changes, index)):
                self.remedies[found.what] = found.remedy
                return found.what
        return None

    def data_caveats(self, changes: Changes) -> list[str]:
        seen = self._data.get(self._key(changes), []) if changes.keys() & data.CHANGES else []
        return [*dict.fromkeys(filter(None, map(data.caveat, seen)))]

    def _key(self, changes: Changes) -> str:
        return spelled({name: changes[name] for name in data.CHANGES if name in changes})

    def _usual(self, changes: Changes, index: int) -> DataFacts:
        loader = (*data.CHANGES, "prefetch_factor")
        return self._seen({name: v for name, v in changes.items() if name not in loader})[index]

    def _seen(self, changes: Changes) -> list[DataFacts]:
        history, key = self._history, self._key(changes)
        if key not in self._data:
            # The turns of a plain loop skip its code between epochs, such as `set_epoch`.
            in_turn = self._workload.setup.loop in _WITH_EPOCHS_IN_TURNS
            run = history.turn if in_turn and history.can_switch({}, {}) else history.run
            if (entry := run(changes, "data")).attempt.measurement is None:
                raise TrialFailed(entry)
            self._data[key] = entry.attempt.measurement.data
        return self._data[key]

    def losses(self, changes: Changes, change: Changes) -> str | None:
        """Compares the first losses of fresh trials under the same seeds."""
        if not change.keys() & losses.CHECKED:
            return None
        plain = {name: value for name, value in changes.items() if name not in losses.CHECKED}
        reference = self._losses(self._fresh(plain, self._with_same_batches(plain)), changes)
        entry = self._fresh(changes, self._history.measured(changes))
        moved = losses.distance(reference, self._losses(entry, changes))
        if moved is None:
            return "it was not checked, since the trial saw no loss"
        if moved <= losses.tolerance(self._workload, changes):
            return None
        if math.isinf(moved):
            return "it makes a loss infinite or NaN"
        # Dropout draws differently once it is compiled, or laid out anew.
        redrawn = [e for e in self._history.measured(plain) if e.row.purpose == "losses"]
        other = redrawn[0] if redrawn else self._history.run(plain, "losses", self._kept_s(), 1)
        spread = losses.distance(reference, self._losses(other, changes)) or 0.0
        if moved > 2 * spread:
            return (
                f"it moves the first losses by {share(moved)}, which is more than rounding explains"
            )
        caveat = (
            f"With {spelled(change)}, the first losses move by {share(moved)}. Other random "
            f"draws alone move them by {share(spread)}, so a smaller error would go unnoticed."
        )
        self.caveats.append((change, caveat))
        return None

    def _with_same_batches(self, plain: Changes) -> list[TrialEntry]:
        return [
            each
            for each in self._history.entries
            if each.row.training_s and each.row.purpose != "losses"
            if not each.row.changes.keys() & losses.CHECKED
            # Of the rest, only these two change what the batches hold.
            if all(each.row.changes.get(k) == plain.get(k) for k in ("num_workers", "batch_size"))
        ]

    def _fresh(self, changes: Changes, entries: list[TrialEntry]) -> TrialEntry:
        entry = next((each for each in entries if not each.row.in_turn), None)
        entry = entry or self._history.run(changes, "search", self._kept_s())
        if entry.attempt.measurement is None:
            raise TrialFailed(entry)
        return entry

    def _losses(self, entry: TrialEntry, changes: Changes) -> Losses:
        seen = entry.attempt.measurement.losses if entry.attempt.measurement else []
        return losses.compared(self._workload, changes, seen)
