"""Count, mean, spread and range of any number of durations, in fixed memory."""

import math

from fitprof.record.parts import Section

MOST_NAMES = 10_000
OVERFLOW = "(further names)"


class Durations:
    """The running statistics of one section, in nanoseconds."""

    __slots__ = ("count", "longest", "mean", "shortest", "squares")

    def __init__(
        self,
        count: float = 0,
        mean: float = 0,
        squares: float = 0,
        shortest: float = math.inf,
        longest: float = 0,
    ) -> None:
        self.count, self.mean, self.squares = int(count), mean, squares
        self.shortest, self.longest = shortest, longest

    def values(self) -> tuple[float, ...]:
        return self.count, self.mean, self.squares, self.shortest, self.longest

    def add(self, ns: float) -> None:
        """Welford's update, which loses no precision over a long run."""
        self.count += 1
        gap = ns - self.mean
        self.mean += gap / self.count
        self.squares += gap * (ns - self.mean)
        self.shortest, self.longest = min(self.shortest, ns), max(self.longest, ns)

    def merge(self, other: "Durations") -> None:
        count, gap = self.count + other.count, other.mean - self.mean
        self.squares += other.squares + gap * gap * self.count * other.count / count
        self.mean += gap * other.count / count
        self.count = count
        self.shortest = min(self.shortest, other.shortest)
        self.longest = max(self.longest, other.longest)

    def section(self) -> Section:
        return Section(
            count=self.count,
            total_ms=self.count * self.mean / 1e6,
            mean_ms=self.mean / 1e6,
            std_ms=math.sqrt(max(0.0, self.squares) / self.count) / 1e6,
            min_ms=self.shortest / 1e6,
            max_ms=self.longest / 1e6,
        )


class DurationsByName(dict[str, Durations]):
    """Each section's statistics, for a bounded number of names."""

    def row(self, name: str) -> Durations:
        if name not in self:
            return self.setdefault(name if len(self) < MOST_NAMES else OVERFLOW, Durations())
        return self[name]

    def merge(self, other: "DurationsByName") -> None:
        for name, durations in other.items():
            self.row(name).merge(durations)
