"""Formats figures with their units."""

ABSENT = "n/a"


def ms(value: float | None) -> str:
    if value is None:
        return ABSENT
    size, value = abs(value), value + 0.0  # which makes -0.0 plain
    if size >= 7_200_000:
        return f"{value / 3_600_000:,.1f} h"
    if size >= 120_000:
        return f"{value / 60_000:,.1f} min"
    if size >= 999.5:
        return f"{value / 1000:.3g} s"
    if size >= 0.1 or size == 0:
        return f"{value:.3g} ms"
    return f"{value * 1000:.3g} µs"


def us(value: float | None) -> str:
    return ms(None if value is None else value / 1000)


def seconds(value: float | None) -> str:
    return ms(None if value is None else value * 1000)


def size(value: float | None) -> str:
    if value is None:
        return ABSENT
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(value) < 1024:
            return f"{value:.0f} B" if unit == "B" else f"{value:.1f} {unit}"
        value /= 1024
    return f"{value:.1f} TiB"


def count(value: float | None, unit: str = "") -> str:
    if value is None:
        return ABSENT
    for prefix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.95:
            return f"{value:.4g} {prefix}{unit}".strip()
        value /= 1000
    return f"{value:.4g} P{unit}"


def share(value: float | None) -> str:
    if value is None:
        return ABSENT
    return (
        f"{value:.1%}".replace("-0.0", "0.0") if 0 < abs(value) < 0.0995 else f"{value + 0.0:.0%}"
    )


def signed(change: float | None, digits: int = 1) -> str:
    """A relative change. One that rounds to nothing has no sign."""
    if change is None:
        return ABSENT
    return f"{change:+.{digits}%}" if round(100 * change, digits) else f"{0:.{digits}%}"


def plural(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def by_name(name: str, value: float) -> str:
    """Formats a figure by the unit that its name ends in."""
    if name.endswith("_per_s"):
        return count(value)
    for ending, formatter in (("_ms", ms), ("_us", us), ("_s", seconds), ("_bytes", size)):
        if name.endswith(ending):
            return formatter(value)
    if name.endswith(
        ("share", "overhead", "error", "mfu", "hfu", "imbalance", "utilization", "goodput")
    ):
        return share(value)
    if name.endswith(("power_w", "energy_j")):
        return count(value, name[-1].upper())
    return f"{value:,.0f}"
