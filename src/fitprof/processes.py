"""Defers SIGTERM until a process has written its files, and lowers a process's priority."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def terminating_later(wanted: bool) -> Iterator[None]:
    """Puts SIGTERM off until the block ends. A launcher sends it as soon as one rank has failed."""
    received: list[int] = []
    handler = signal.getsignal(signal.SIGTERM)
    if not wanted or handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if received:
            with suppress(RuntimeError):  # Lightning's handler tells the ranks that are gone
                signal.raise_signal(signal.SIGTERM)


def give_way(task: int, niceness: int) -> None:
    """Lowers a process's priority for good, or on Linux a single thread's."""
    with suppress(OSError, AttributeError):
        os.setpriority(os.PRIO_PROCESS, task, os.getpriority(os.PRIO_PROCESS, 0) + niceness)
