"""The entry points for FITPROF. An install records these names, so they never move."""

from fitprof.loops.autoattach import at_start, callbacks

__all__ = ["at_start", "callbacks"]
