"""Imports MLflow and creates a store in the helper process, at the least cost to the training."""

import gc
import os
import site
import sys
import threading
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

from fitprof import processes
from fitprof.tracking.destination import sqlite_file
from fitprof.tracking.store import Store

_LOWEST_PRIORITY = 19
# MLflow imports these if it finds them, and its client works without them, as in mlflow-skinny.
_OPTIONAL = ("numpy", "pandas", "pyarrow", "scipy")


def start(uri: str, low_priority: bool) -> None:
    """Spends the seconds that a run's start may need, on a thread that ends afterwards.

    A thread's priority cannot be raised again, and a starved one must never hold a store's lock.
    """
    is_first, database = "mlflow" not in sys.modules, sqlite_file(uri)
    if not is_first and (database is None or os.path.exists(database)):
        return  # what is left is quick, and on busy cores it would starve for nothing
    gc.disable()  # the collector would take a quarter of the time
    thread = threading.Thread(target=_prepare, args=(uri, low_priority))
    thread.start()
    thread.join()
    if is_first:
        gc.freeze()
    gc.enable()


def _prepare(uri: str, low_priority: bool) -> None:
    if low_priority and sys.platform == "linux":
        processes.give_way(threading.get_native_id(), _LOWEST_PRIORITY)
        with suppress(OSError):  # the nicest thread still makes a waking training thread wait
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with suppress(Exception):  # the run meets the same fault, and reports it
        if "mlflow" not in sys.modules:
            _import_mlflow()
        # This thread may be killed, so it must not start a migration in the store itself.
        database = sqlite_file(uri)
        if database is not None and (not database.exists() or database.stat().st_size):
            Store(uri)


def _import_mlflow() -> None:
    plugins = _plugins()
    for plugin in plugins:
        _make_importable(plugin)
    hidden = [] if plugins else [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import mlflow  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]


def _plugins() -> list[metadata.EntryPoint]:
    found = metadata.entry_points()
    groups = (name for name in found.groups if name.startswith("mlflow."))
    points = (point for group in groups for point in found.select(group=group))
    return [point for point in points if _package(point) != "mlflow" or not find_spec("mlflow")]


def _package(plugin: metadata.EntryPoint) -> str:
    return plugin.module.partition(".")[0]


def _make_importable(plugin: metadata.EntryPoint) -> None:
    """The helper has read no .pth file, and only those lead to what is installed for editing."""
    if plugin.dist is not None and find_spec(_package(plugin)) is None:
        for file in plugin.dist.files or ():
            if file.suffix == ".pth":
                site.addpackage(str(plugin.dist.locate_file("")), str(file), set())
