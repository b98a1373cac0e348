"""Finds the variables that keep more and more tensors."""

import psutil
import torch
from msgspec.structs import replace

from fitprof.collect.holders.references import Held, Search, Variable, lasting_roots, running_frames
from fitprof.collect.holders.sources import Sources
from fitprof.collect.run import RunInfo
from fitprof.record.memory import KEPT, Holder

_LEAST_BYTES, _LEAST_COUNT = 16 << 20, 3
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 8  # a search then takes some milliseconds
_MOST_KEEPERS = 3


class Keepers:
    """Compares what the variables hold at the first look, and at those where memory has grown."""

    def __init__(self, run: RunInfo) -> None:
        self._run, self._process, self._sources = run, psutil.Process(), Sources()
        self._least_bytes: list[int] = []  # of the process, and on the device
        self._fewest: dict[tuple[str, ...], float] | None = None
        self._grown: dict[tuple[str, ...], tuple[Variable, Held]] = {}

    def look(self) -> None:
        run = self._run
        on_device = torch.cuda.memory_allocated(run.device) if run.device.type == "cuda" else 0
        used = (self._process.memory_info().rss, on_device)
        self._least_bytes = list(map(min, used, self._least_bytes or used))
        grew = any(now - then >= _LEAST_BYTES for now, then in zip(used, self._least_bytes))
        if not (grew or self._fewest is None):
            return
        search = Search(run.device, _MOST_OBJECTS, _MOST_ITEMS)
        found = search.held(lasting_roots(run.model, running_frames(), run.owner))
        counts = {variable.names: held.count for variable, held in found.items()}
        before = counts if self._fewest is None else self._fewest
        self._fewest = {names: min(count, before.get(names, 0)) for names, count in counts.items()}
        for variable, held in found.items():
            most = self._grown[variable.names][1].count if variable.names in self._grown else 0
            if held.count >= max(most, before.get(variable.names, 0) + _LEAST_COUNT):
                self._grown[variable.names] = (variable, held)

    def result(self) -> list[Holder]:
        """A graph's size is unknown, so it comes after large tensors and before small ones."""
        found = []
        for variable, held in self._grown.values():
            weight = max(held.bytes, _LEAST_BYTES * held.has_graph)
            if weight >= _LEAST_BYTES and (keeper := self._sources.keeper(variable, KEPT)):
                found.append((weight, replace(keeper, bytes=round(held.bytes))))
        return [keeper for _, keeper in sorted(found, key=lambda pair: -pair[0])[:_MOST_KEEPERS]]
