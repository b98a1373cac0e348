"""Connects each run to this process's MLflow helper, which is started once and then reused."""

import atexit
import os
import threading
import weakref
from contextlib import suppress

from fitprof import helpers
from fitprof.tracking import mlflow_internals

# MLflow and the clouds' SDKs read some of these only once, so a change takes a new helper.
_READ_ONCE = ("MLFLOW_", "DATABRICKS_", "AWS_", "AZURE", "GOOGLE_", "FITPROF_HELPER_PATH")
_NAME_THE_RUN = ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_")
_DEFAULTS = {"MLFLOW_DISABLE_TELEMETRY": "true"}  # a local run must not use the network


class _SharedHelper(helpers.ListeningHelper):
    """The helper, with the runs that use it."""

    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__("fitprof.tracking.helper", os.getpid(), variables=variables)
        self.connections = weakref.WeakSet["Connection"]()
        self.failed = False
        self._configuration = _configuration(variables)

    def can_serve(self, run: "Connection") -> bool:
        """Runs that overlap share one working folder."""
        return (
            self.control.open
            and not self.failed
            and self._configuration == _configuration(run.variables)
            and all(other.folder == run.folder for other in self.connections)
            and self.running()
        )

    def end_if_unused(self) -> None:
        if self.control.open and not self.connections and (self.failed or self is not _current):
            self.control.close()
            if self.failed:
                self.kill()


_current: _SharedHelper | None = None
_lock = threading.RLock()


def _configuration(variables: dict[str, str]) -> dict[str, str]:
    names = (n for n in variables if n.startswith(_READ_ONCE) and not n.startswith(_NAME_THE_RUN))
    return {name: variables[name] for name in names}


class Connection:
    """One run's socket to the helper."""

    def __init__(self, uri: str) -> None:
        global _current
        self.variables = _DEFAULTS | helpers.environment()
        self.variables |= mlflow_internals.variables_for_child(uri)
        self.folder = b""
        with suppress(OSError):  # it has been deleted
            self.folder = os.getcwdb()
        self.in_use = False  # the helper has started, and may be writing to the store
        with _lock:
            earlier = _current
            if _current is None or not _current.can_serve(self):
                _current = _SharedHelper(self.variables)
            self.helper, self.channel = _current, _current.connect()
            self.helper.connections.add(self)
            if earlier is not None:
                earlier.end_if_unused()

    def kill_starting_helper(self) -> None:
        """Unless a run has had an answer from it. The runs that wait then start another."""
        with _lock:
            if not any(each.in_use for each in self.helper.connections):
                self.helper.kill()

    def close(self, failed: bool) -> None:
        """After a failure the helper may be stuck, or hold stale credentials. It is replaced."""
        with _lock:
            if self.channel.open:
                self.channel.close()
                self.helper.connections.discard(self)
                self.helper.failed |= failed
                self.helper.end_if_unused()


@atexit.register
def _let_go() -> None:
    global _current
    earlier, _current = _current, None
    if earlier is not None:
        earlier.end_if_unused()


def _reset_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
