"""A run's counts, and its seconds, each of which has one owner."""

from collections import defaultdict
from copy import copy

from fitprof.collect.steps import slots
from fitprof.collect.steps.step import Step
from fitprof.record.parts import REST, Totals
from fitprof.session.timing.timer import SlotTimer


class RunTotals:
    """`counts` has what the events count. The run's set-up began at `began_ns`."""

    def __init__(self, timer: SlotTimer, began_ns: int) -> None:
        self.counts = Totals(samples=0, tokens=0)
        self._timer, self._began_ns, self._steps_ns = timer, began_ns, 0.0
        self.completed_s = 0.0  # of the steps that ran to their end, as one that hangs does not
        self._first_epoch_ns: tuple[float, float] | None = None  # of starting, and of rebuilding
        timer.apart[slots.SETUP] += timer.since - began_ns

    def add(self, step: Step) -> None:
        self._steps_ns += (spent_ns := sum(step.spent.values()))
        if step.complete:
            self.completed_s += spent_ns / 1e9
            counts, (samples, tokens) = self.counts, step.batch[:2] if step.batch else (None, None)
            if not counts.steps:
                counts.first_step_s = spent_ns / 1e9
            counts.steps += 1
            counts.samples = _plus(counts.samples, samples)
            counts.tokens = _plus(counts.tokens, tokens)

    def epoch_ends(self) -> None:
        if self._first_epoch_ns is None and self.counts.epochs:
            apart = self._timer.apart
            self._first_epoch_ns = (apart[slots.STARTUP], apart[slots.REBUILDING])

    def until_now(self) -> Totals:
        """It reads copies of the timer's sums, so that the watchdog's thread may call it too."""
        totals, timer = copy(self.counts), self._timer
        step, apart, steps_ns = timer.step, timer.apart.copy(), self._steps_ns
        since, now = timer.since, timer.now()
        for slot, ns in (*(dict(step.spent) if step else {}).items(), (timer.slot, now - since)):
            if step is None or slot in slots.APART:
                apart[slot] += ns
            else:
                steps_ns += ns
        totals.tokens = totals.tokens or None
        _share_out(totals, apart, steps_ns, now - self._began_ns)
        if self._first_epoch_ns is not None:
            starting_ns, rebuilding_ns = self._first_epoch_ns
            totals.loader_rebuild_s = (apart[slots.REBUILDING] - rebuilding_ns) / 1e9
            totals.loader_restart_s = (apart[slots.STARTUP] - starting_ns) / 1e9
            totals.loader_restart_s += totals.loader_rebuild_s
        return totals


def _plus(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more


def _share_out(totals: Totals, apart_ns: dict[str, float], steps_ns: float, wall_ns: float) -> None:
    """`apart_ns` is by slot. What neither it nor the steps hold is unaccounted."""
    parts: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for slot, ns in apart_ns.items():
        stretch, name = slots.stretch_and_name(slot)
        if ns:
            parts[stretch][name] = ns / 1e9
    owned = (slots.SETUP, slots.EPOCH_HOOK, slots.STARTUP, slots.VALIDATION, slots.CHECKPOINT)
    spent = [sum(parts[stretch].values()) for stretch in (*owned, slots.PROFILER)]
    totals.setup_s, totals.epoch_hooks_s, totals.loader_startup_s = spent[:3]
    totals.validation_s, totals.checkpoint_s, totals.profiler_s = spent[3:]
    totals.wall_s, totals.steps_s = wall_ns / 1e9, steps_ns / 1e9
    totals.unaccounted_s = max(0.0, totals.wall_s - totals.steps_s - sum(spent))
    totals.epoch_hooks = parts[slots.EPOCH_HOOK]
    if any(validation := parts[slots.VALIDATION]):  # a loop may not show its parts
        totals.validation_parts = {name or REST: s for name, s in validation.items()}
