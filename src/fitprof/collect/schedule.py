"""Which steps to trace."""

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


def lead(settings: Settings) -> int:
    """How many positions pass before the first is recorded."""
    return settings.skip_first + settings.wait + settings.warmup


def shortfall(settings: Settings, positions: float) -> str | None:
    """Why a run of this length cannot fill its windows, if it cannot."""
    cycle = settings.wait + settings.warmup + settings.active
    needed = settings.skip_first + cycle * max(1, settings.repeat)
    if positions >= needed:
        return None
    return (
        f"the schedule needs {needed} {'epochs' if settings.by_epoch else 'batches'} "
        f"(skip_first={settings.skip_first}, wait={settings.wait}, warmup={settings.warmup}, "
        f"active={settings.active}, repeat={settings.repeat}), "
        f"and the run is too short, with {positions:.0f}"
    )
