"""How one tuning keeps the user's files, and what it may therefore say of them."""

import errno
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fitprof.analysis.units import plural
from fitprof.tune.files.comparison import Comparison
from fitprof.tune.files.overlay import Overlay, Unavailable

_LISTED_FILES = 5
_ON_AN_OVERLAY = (
    "Each trial ran on an overlay of the file system, and all that it wrote was discarded, "
    "downloads included. An overlay does not cover what a script asks of a server."
)
_OVERLAYS_OWN_ERRORS = (errno.EOVERFLOW, errno.EROFS, errno.EXDEV, errno.ELOOP)


class Protection:
    """An overlay where the system gives one, and else a comparison of the files."""

    def __init__(self, command: Sequence[str], trials: Path, say: Callable[[str], None]) -> None:
        trials.mkdir(parents=True, exist_ok=True)
        self._command, self._trials, self._say = command, trials, say
        self._overlay: Overlay | None = None
        self._comparison: Comparison | None = None
        self.began = 0.0
        try:
            self._overlay = Overlay(command, trials)
        except Unavailable as error:
            self.give_up_overlay(str(error))

    def give_up_overlay(self, reason: str) -> None:
        self.close()
        # The tuning's own folder is left out.
        self._comparison, self.began = Comparison(self._command, self._trials.parent), time.time()
        self._say(
            f"Warning: trials get no overlay of the file system here ({reason}), so they can "
            f"change your files. fitprof compares {self._compared()} before and after each trial, "
            "and stops at the first change."
        )

    def _compared(self) -> str:
        assert self._comparison is not None
        which = "the" if self._comparison.complete else "the first"
        roots = " and ".join(map(str, self._comparison.roots))
        return f"{which} {plural(self._comparison.files, 'file')} in {roots}"

    @property
    def marker(self) -> str | None:
        return str(self._overlay.marker) if self._overlay else None

    def around(self, command: list[str], shared: Path) -> list[str]:
        return self._overlay.around(command, shared) if self._overlay else command

    def fills_the_disk(self) -> bool:
        return self._overlay is not None and self._overlay.fills_the_disk()

    def discard(self, set_up_until: float | None) -> None:
        if self._overlay:
            self._overlay.discard(set_up_until)

    def forget_downloads(self) -> bool:
        return self._overlay is not None and self._overlay.forget_downloads()

    def changed(self) -> list[str]:
        return self._comparison.changed() if self._comparison else []

    def leftovers(self) -> str:
        """Follows the reason for which a later set-up failed."""
        if self._comparison is None:
            return ""
        return "; without an overlay, the script finds what earlier trials left"

    def hint(self, reason: str) -> str | None:
        """For a failure of the first trial."""
        if self._comparison:
            return self.note()
        if any(os.strerror(number) in reason for number in _OVERLAYS_OWN_ERRORS):
            return "That error may come from the overlay: see its limits in docs/tuning.md."
        return None

    def note(self) -> str:
        if self._comparison is None:
            return _ON_AN_OVERLAY
        outcome = f"{listed(changed)} changed" if (changed := self.changed()) else "none differs"
        text = (
            f"The trials ran without an overlay. Of {self._compared()}, {outcome} in size, time or "
            "mode. Files elsewhere were not compared."
        )
        if new := self._comparison.new_files():
            text += f" These files are new, and were left in place: {listed(new)}."
            text += " Remove those that your real run should not find."
        return text

    def close(self) -> None:
        if self._overlay:
            self._overlay.close()
        self._overlay = None


def listed(files: Sequence[str]) -> str:
    names = ", ".join(file.removeprefix(os.getcwd() + os.sep) for file in files[:_LISTED_FILES])
    return names + f" and {len(files) - _LISTED_FILES:,} more" * (len(files) > _LISTED_FILES)
