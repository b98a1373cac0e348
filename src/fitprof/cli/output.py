"""What the commands print besides tables, and how they are stopped."""

import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from fitprof.render import terminal


def print_json(value: object, one_line: bool = False) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=None if one_line else 2), flush=True)


@contextmanager
def progress_bar(label: str, wanted: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the bytes done and in all. The bar goes to stderr."""
    if not wanted:
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn(label, markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(file=sys.stderr)) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def say(text: str) -> None:
    try:
        terminal.emit(terminal.inert(text), sys.stderr)
    except OSError:  # the terminal has gone, and the result is still to be saved
        return


@contextmanager
def stopping() -> Iterator[threading.Event]:
    """A signal only sets the event, so that it cannot cut the ending of a trial short."""
    stop = threading.Event()
    numbers = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
    # Under nohup, the hang-up is ignored, and stays so.
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    before = [signal.signal(number, lambda *_: stop.set()) for number in numbers]
    try:
        yield stop
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)
