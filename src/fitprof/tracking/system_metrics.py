"""MLflow's conventions for system metrics, and whether someone else logs them."""

import math
import os
import threading
from contextlib import suppress

PREFIX = "system/"
_MONITOR_THREAD = "SystemMetricsMonitor"  # tests/tracking pins it
_INTERVAL_S = 10.0


def interval_s() -> float:
    with suppress(ValueError):
        given = float(os.environ.get("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", ""))
        return given if 0 < given < math.inf else _INTERVAL_S
    return _INTERVAL_S


def are_logged() -> bool:
    """By MLflow's own monitor, in this process."""
    return any(thread.name == _MONITOR_THREAD for thread in threading.enumerate())


def are_refused() -> bool:
    """As by `mlflow.disable_system_metrics_logging()`."""
    return os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("false", "0")


def named(gauges: dict[str, float]) -> dict[str, float]:
    node = os.environ.get("MLFLOW_SYSTEM_METRICS_NODE_ID")
    return {f"{PREFIX}{node + '/' if node else ''}{name}": v for name, v in gauges.items()}
