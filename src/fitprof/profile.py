"""`Profile`: the public view of a run's record."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fitprof.analysis.findings import Finding, findings
from fitprof.analysis.metrics import metrics
from fitprof.record import storage
from fitprof.record.parts import Record
from fitprof.render import frames

if TYPE_CHECKING:
    import pandas


class Profile(Record, kw_only=True):
    """One profiled run. Get one from `callback.profile` or `fitprof.load`."""

    def metrics(self) -> dict[str, float]:
        """The run's metrics, with the names and values that MLflow gets."""
        return metrics(self)

    def findings(self) -> list[Finding]:
        """The causes and their fixes, faults before tips. A healthy run has no fault."""
        return findings(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON to a file, or to `profile.json` in an existing folder."""
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        storage.write(self, target / storage.PROFILE_FILE if target.is_dir() else target)

    def to_dataframe(self, table: str) -> "pandas.DataFrame":
        """metrics, steps, modules, lines, sections, operators, estimate, ranks or findings."""
        return frames.dataframe(frames.table(self, table))

    def __repr__(self) -> str:
        return f"<Profile {self.name}: {self.stage}, {self.totals.steps} steps, {self.status}>"

    def __str__(self) -> str:
        from fitprof.render import terminal

        return terminal.summary(self)

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.profile_fragment(self)
