"""Answers `fitprof capture --stacks`, without the training thread, which may be stuck."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from fitprof import host
from fitprof.collect.stacks import Stacks
from fitprof.collect.workers.link import WorkerLink
from fitprof.record.live import STACKS_FILE
from fitprof.record.storage import encode, write_atomically
from fitprof.session.hangs.places import Place, phase_in_words, ranks_in_words
from fitprof.session.live.captures import pause_after
from fitprof.session.rank_store import RankStore
from fitprof.session.recorder import Position

_RANKS_ANSWER_S = 5.0
_SILENT = "no answer: ended, cut off, or native code holds Python's lock"


class _Dump(msgspec.Struct):
    """One rank's answer."""

    number: int
    words: str
    stacks: str
    workers: dict[str, str]  # their stacks, by their names


class StackDumps:
    """It is made on the training thread, and used on the heartbeat's."""

    def __init__(
        self,
        position: Callable[[], Position],
        workers: WorkerLink,
        store: RankStore,
        ranks: tuple[int, int],
    ) -> None:
        self.ordered = self.written = 0
        self._position, self._workers, self._store = position, workers, store
        self._rank, self._world_size = ranks
        self._training_thread = threading.get_ident()
        self._found: dict[int, _Dump] = {}
        self._give_up_at = self._next_at = 0.0

    @property
    def ready(self) -> bool:
        return self.ordered == self.written and time.monotonic() >= self._next_at

    def follow(self, number: int) -> None:
        """Takes this rank's, once for each order."""
        if number <= self.ordered:
            return
        self.ordered, began_s = number, time.thread_time()
        stacks, (step, slot, _) = Stacks(self._training_thread), self._position()
        place = Place(rank=self._rank, quiet_s=0.0, step=step, phase=phase_in_words(slot))
        place.line, place.waits_for_workers = stacks.users_line(), stacks.waits_for_workers()
        workers = {
            f"{worker.loader} loader's worker {worker.number} (pid {worker.pid})": text
            for worker, text in self._workers.stacks()
        }
        dump = _Dump(number, place.words(), stacks.text(), workers)
        if self._rank:
            self._store.ask(lambda: self._store.set(f"stacks/{self._rank}", encode(dump)))
        else:
            self._found, self._give_up_at = {0: dump}, time.monotonic() + _RANKS_ANSWER_S
            self._next_at = time.monotonic() + pause_after(time.thread_time() - began_s)

    def gather(self, folder: Path) -> None:
        """On rank 0: writes the file once all ranks have answered, or have had their time."""
        if self.written == self.ordered:
            return
        missing = set(range(self._world_size)) - self._found.keys()
        for rank, text in self._store.ask(lambda: self._answers(missing)) or ():
            if (dump := msgspec.json.decode(text, type=_Dump)).number == self.ordered:
                self._found[rank] = dump
        if len(self._found) == self._world_size or time.monotonic() > self._give_up_at:
            try:
                content = self._listing().encode(errors="replace")
                host.require_room(folder, len(content))
                write_atomically(folder / STACKS_FILE, content)
            finally:
                self._found, self.written = {}, self.ordered

    def _answers(self, ranks: set[int]) -> list[tuple[int, bytes]]:
        return [(rank, text) for rank in ranks if (text := self._store.get(f"stacks/{rank}"))]

    def _listing(self) -> str:
        """Ranks and workers whose stacks are the same share an entry."""
        ranks, workers = defaultdict(list), defaultdict(list)
        for rank in range(self._world_size):
            dump = self._found.get(rank) or _Dump(0, _SILENT, "", {})
            ranks[dump.words, dump.stacks].append(rank)
            for name, text in dump.workers.items():
                workers[text].append(f"Rank {rank}, {name}")
        entries = [
            (f"{ranks_in_words(alike)}: {words}", text) for (words, text), alike in ranks.items()
        ]
        entries += [("\n== ".join(names), text) for text, names in workers.items()]
        blocks = (f"== {title}\n\n{text}".rstrip() for title, text in entries)
        return "\n\n".join([time.strftime("Stacks at %Y-%m-%d %H:%M:%S"), *blocks]) + "\n"
