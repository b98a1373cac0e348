"""Which steps the settings have traced. It depends on nothing that differs among ranks."""

from fitprof.collect.steps.step import TraceWindow
from fitprof.settings import Settings

WAIT, WARMUP, RECORD, RECORD_LAST = "wait", "warmup", "record", "record last"


def action(settings: Settings, position: int) -> str:
    """As `torch.profiler.schedule`, which cannot be pickled. A position is a batch or an epoch."""
    length = settings.wait + settings.warmup + settings.active
    cycle, offset = divmod(position - settings.skip_first, length)
    if cycle < 0 or 0 < settings.repeat <= cycle or offset < settings.wait:
        return WAIT
    if offset < settings.wait + settings.warmup:
        return WARMUP
    return RECORD_LAST if offset == length - 1 else RECORD


class TraceSchedule:
    """A run's place in its schedule. The scheduler moves it, and the trace collector reads it."""

    def __init__(self, settings: Settings, on: bool) -> None:
        self.on, self.action = on, WAIT
        self.window: TraceWindow | None = None  # of this cycle, once it has begun
        self._settings = settings
        self._length = settings.wait + settings.warmup + settings.active
        self._windows = self._cycle = 0

    def advance(self, step: int, epoch: int) -> None:
        settings = self._settings
        position = epoch if settings.by_epoch else step
        cycle = (position - settings.skip_first) // self._length
        if cycle != self._cycle:
            self._cycle, self.window = cycle, None
        ended = not self.on or (self.at_limit and self.window is None)
        self.action = WAIT if ended else action(settings, position)
        if self.window is None and self.action in (RECORD, RECORD_LAST):
            capped = settings.by_epoch or settings.active > settings.max_trace_steps
            steps = settings.max_trace_steps if capped else settings.active
            self.window, self._windows = TraceWindow("schedule", steps, capped), self._windows + 1

    def stop(self) -> None:
        self.on, self.window = False, None

    def epoch_ends(self) -> None:
        if self._settings.by_epoch and self.window and self.action is RECORD_LAST:
            self.window.steps_left = 0

    @property
    def warming_up(self) -> bool:
        return self.action is WARMUP and not self._settings.by_epoch

    @property
    def at_limit(self) -> bool:
        return not self._settings.repeat and self._windows >= self._settings.max_traces

    @property
    def more_windows(self) -> bool:
        """Whether one is still to begin."""
        cycles_used = self._cycle + (self.window is not None)
        return self.on and not (self.at_limit or 0 < self._settings.repeat <= cycles_used)

    def shortfall(self, steps: float, epochs: float) -> tuple[str, str] | None:
        """What a run of this length records and why, if it cannot fill its windows."""
        settings = self._settings
        length, unit = (epochs, "epochs") if settings.by_epoch else (steps, "batches")
        needed = settings.skip_first + self._length * max(1, settings.repeat)
        if length >= needed:
            return None
        lead = settings.skip_first + settings.wait + settings.warmup
        return "no trace" if length <= lead else "less than planned in its trace", (
            f"the schedule needs {needed} {unit} "
            f"(skip_first={settings.skip_first}, wait={settings.wait}, warmup={settings.warmup}, "
            f"active={settings.active}, repeat={settings.repeat}), "
            f"and the run is too short, with {length:.0f}"
        )
