"""Which loader workers live. Each leaves an empty file that is named by its process id."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fitprof import helpers

TRAINING, VALIDATION = "training", "validation"


class Worker(NamedTuple):
    """One process of a DataLoader."""

    loader: str
    number: int
    pid: int


def register(folder: Path, worker: Worker) -> None:
    living(folder)  # each epoch may start new ones, and the files must not pile up
    (folder / f"{worker.loader}.{worker.number}.{worker.pid}.worker").touch()


def living(folder: Path) -> list[Worker]:
    found = []
    with suppress(OSError):
        for file in folder.glob("*.worker"):
            loader, number, pid = file.stem.split(".")
            if helpers.is_alive(int(pid)):
                found.append(Worker(loader, int(number), int(pid)))
            else:
                file.unlink(missing_ok=True)
    return sorted(found)


def training_workers(folder: Path) -> list[int]:
    return [worker.pid for worker in living(folder) if worker.loader == TRAINING]
