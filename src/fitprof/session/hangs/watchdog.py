"""The thread that watches a run's progress.

While steps go on, it only compares a few numbers once a second. It never touches the device, and
runs none of the user's code.
"""

import threading
from collections.abc import Callable

import msgspec

from fitprof.collect.stacks import Stacks
from fitprof.collect.steps import slots
from fitprof.record.parts import WARMUP_STEPS
from fitprof.record.storage import encode
from fitprof.session.hangs import places
from fitprof.session.hangs.pace import Pace
from fitprof.session.hangs.places import Place
from fitprof.session.hangs.reporter import HangReporter
from fitprof.session.rank_store import RankStore
from fitprof.session.recorder import Position
from fitprof.settings import Settings

_LONGEST_TICK_S, _SHORTEST_TICK_S = 1.0, 0.1
_GRACE_TICKS = 8  # for the other ranks, which stall a moment earlier or later
_LONG_WORK = (*slots.APART - {slots.STARTUP}, slots.EPOCH_HOOK)


class Watchdog:
    """Watches one rank. Rank 0 speaks for the job, and another rank only if rank 0 is silent."""

    def __init__(
        self,
        settings: Settings,
        position: Callable[[], Position],
        store: RankStore,
        reporter: HangReporter,
        ranks: tuple[int, int],
    ) -> None:
        self._position, self._store, self._reporter = position, store, reporter
        self._rank, self._world_size = ranks
        self._pace, self._by_pace = Pace(settings.hang_after_s), settings.hang_after_s is None
        self._save_after_s = max(_SHORTEST_TICK_S, settings.save_every_s)
        wanted_s = min(self._pace.limit_s, settings.save_every_s) / 4
        self._tick_s = min(_LONGEST_TICK_S, max(_SHORTEST_TICK_S, wanted_s))
        self._training_thread, self._stop = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="fitprof-watchdog", daemon=True)
        self._posted: Place | None = None
        self._seen = Position(0, "", 0)
        self._stepless_s, self._waited, self._reported = 0.0, 0, False
        self._heard: dict[int, tuple[float, int]] = {}  # each rank's last post, and its age

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(10.0)

    def _run(self) -> None:
        try:
            # Counting ticks leaves out the time in which the process was suspended.
            while not self._stop.wait(self._tick_s):
                self._tick()
            self._post(None)
        except Exception as error:  # noqa: BLE001  # the boundary
            self._reporter.fails(error)

    def _tick(self) -> None:
        earlier, now, pace = self._seen, self._position(), self._pace
        self._seen = now
        self._stepless_s = self._stepless_s + self._tick_s if now.step == earlier.step else 0.0
        if self._rank and now.step and not earlier.step:
            self._store.folder()  # while the store still answers
        stacks = None
        if now != earlier:
            self._reporter.goes_on(pace.quiet_s)
            self._waited, self._reported = 0, False
            pace.progress()
        else:
            if pace.quiet_s >= pace.limit_s / 2 and not self._reported:
                stacks = Stacks(self._training_thread)
            pace.wait(self._tick_s, self._long_work(stacks), stacks and stacks.position())
        if self._reported or pace.quiet_s >= self._save_after_s:
            self._reporter.stalled()
        if not self._reported:
            place = self._place(stacks) if self._stepless_s >= pace.limit_s / 2 else None
            self._post(place)
            if place is not None and not place.working:
                self._judge(place)

    def _long_work(self, stacks: Stacks | None) -> bool:
        step, slot, _ = self._seen
        # Until some steps have run, the run has no pace to go by.
        early = self._by_pace and (step < WARMUP_STEPS - 1 or slot.startswith(slots.STARTUP))
        return (
            early or slot.startswith(_LONG_WORK) or (stacks is not None and stacks.in_long_work())
        )

    def _place(self, stacks: Stacks | None) -> Place:
        (step, slot, _), pace = self._seen, self._pace
        place = Place(
            rank=self._rank,
            quiet_s=pace.quiet_s,
            step=step,
            phase=places.phase_in_words(slot),
        )
        place.beat_s, place.overdue = self._stepless_s, pace.overdue
        place.in_collective = self._world_size > 1 and stacks is not None and stacks.in_collective()
        waits = place.in_collective and pace.quiet_s >= pace.limit_s
        place.working = stacks is None or not (place.overdue or waits)
        if stacks is not None and not place.working:
            place.line, place.stacks = stacks.users_line(), stacks.text()
            place.waits_for_workers = stacks.waits_for_workers()
        return place

    def _judge(self, own: Place) -> None:
        others = self._fresh(self._others(only_first=bool(self._rank)))
        excused = any(place.working or self._rank for place in others)
        due = not excused and any(place.overdue for place in (own, *others))
        self._waited = self._waited + 1 if due else 0
        all_here = len(others) + 1 == self._world_size
        if not (due and (all_here or self._waited >= _GRACE_TICKS * (2 if self._rank else 1))):
            return
        if self._rank:
            others = self._others()
            if any(place.working and place.rank for place in others):
                return
            others = [place for place in others if place.rank]
        self._reported = True
        # The first rank that asks reports, and so does every rank that gets no answer.
        if not self._rank or self._store.ask(lambda: self._store.count("claims")) in (1, None):
            found = sorted((own, *others), key=lambda place: place.rank)
            text = places.message(found, self._world_size, self._store.answers or len(found) > 1)
            self._reporter.hangs(text, places.listing(found))

    def _post(self, place: Place | None) -> None:
        """None takes an earlier one down. So a healthy rank posts nothing."""
        if place is not None or self._posted is not None:
            self._posted = place
            self._store.ask(lambda: self._store.set(f"place/{self._rank}", encode(place)))

    def _others(self, only_first: bool = False) -> list[Place]:
        def read() -> list[Place | None]:
            ranks = sorted(set(range(1 if only_first else self._world_size)) - {self._rank})
            texts = filter(None, (self._store.get(f"place/{rank}") for rank in ranks))
            return [msgspec.json.decode(text, type=Place | None) for text in texts]

        return list(filter(None, self._store.ask(read) or ()))

    def _fresh(self, posted: list[Place]) -> list[Place]:
        """Without the ranks that were working when they fell silent."""
        for place in posted:
            beat_s, age = self._heard.get(place.rank, (0.0, 0))
            self._heard[place.rank] = (place.beat_s, age + 1 if beat_s == place.beat_s else 0)
        return [p for p in posted if not p.working or self._heard[p.rank][1] < 4 * _GRACE_TICKS]
