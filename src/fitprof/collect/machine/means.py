"""Means over time, kept as integrals, so that those of any stretch are a difference of two."""

from msgspec import Struct

from fitprof.record.machine import HARDWARE, HEAT, POWER_CAP, GpuUse, MachineUse

DISK = "disk "  # and its name: the share of the time in which it is busy


class Integrals(Struct):
    """Each figure's integral over time, and the seconds for which it was known."""

    seconds: float = 0.0
    figures: dict[str, tuple[float, float]] = {}
    gpu: tuple[str, int] | None = None  # its UUID and its index

    def add(self, levels: dict[str, float], seconds: float) -> None:
        self.seconds += seconds
        for name, level in levels.items():
            integral, known_s = self.figures.get(name, (0.0, 0.0))
            self.figures[name] = (integral + level * seconds, known_s + seconds)


class Reading(Struct):
    """One line from the helper process."""

    at: float
    integrals: Integrals
    host: dict[str, float]  # by MLflow's names; empty if it is not yet time to log them
    gpu: dict[str, float]
    problem: str | None = None  # why the GPU cannot be read


def means(first: Integrals, last: Integrals) -> dict[str, float]:
    found = {}
    for name, (integral, known_s) in last.figures.items():
        earlier, earlier_s = first.figures.get(name, (0.0, 0.0))
        if known_s > earlier_s:
            found[name] = (integral - earlier) / (known_s - earlier_s)
    return found


def machine_use(first: Integrals | None, last: Integrals | None) -> MachineUse | None:
    first = first or Integrals()
    if last is None or (seconds := last.seconds - first.seconds) <= 0:
        return None
    found = means(first, last)
    own = {name: found.get(name) for name in ("core_wait", "storage_wait", "read_bytes_per_s")}
    use = MachineUse(seconds=seconds, **own)  # type: ignore[arg-type]
    if disks := [name for name in found if name.startswith(DISK)]:
        busiest = max(disks, key=found.__getitem__)
        use.disk, use.disk_busy = busiest.removeprefix(DISK), min(1.0, found[busiest])
    if last.gpu is not None:
        of_gpu = {name: found[name] for name in GpuUse.__struct_fields__ if name in found}
        gpu = use.gpu = GpuUse(uuid=last.gpu[0], index=last.gpu[1], **of_gpu)  # type: ignore[arg-type]
        gpu.energy_j = gpu.power_w and gpu.power_w * seconds
        if gpu.throttled_share:  # a GPU that is too hot is mostly at its power cap as well
            gpu.throttled_by = max((HEAT, HARDWARE, POWER_CAP), key=lambda why: found.get(why, 0.0))
    return use
