"""Shortens the start and the end of each Python process that a test starts.

Dozens of them import Lightning, which would take most of the suite's time.
"""

import atexit
import gc
import sys

from lightning_utilities.core import imports

# Importing torch makes a million objects, and the collector would go through them again and again.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

# torchmetrics, which Lightning imports, loads these if they are installed. No test needs that.
_SLOW = ("matplotlib", "scipy", "torchvision", "transformers")


def _hidden_from_torchmetrics(check, name_of):
    def checked(subject):
        asks = sys._getframe(1).f_globals.get("__name__", "").startswith("torchmetrics")
        return not (asks and name_of(subject).startswith(_SLOW)) and check(subject)

    return checked


imports.package_available = _hidden_from_torchmetrics(imports.package_available, str)
imports.RequirementCache.__bool__ = _hidden_from_torchmetrics(
    imports.RequirementCache.__bool__, lambda cache: cache.requirement or ""
)
