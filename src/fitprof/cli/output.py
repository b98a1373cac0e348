"""What the commands print besides tables."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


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
