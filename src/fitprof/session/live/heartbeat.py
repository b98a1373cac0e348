"""The thread that tells how a job is, and takes its requests.

It reads only plain data, never touches the device, and runs none of the user's code.
"""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fitprof.collect.workers.link import WorkerLink
from fitprof.guard import Guard
from fitprof.record import live
from fitprof.record.live import HEARTBEAT_S, LIVE_FILE, Live, RankState
from fitprof.record.parts import Line, Record
from fitprof.record.process import Process
from fitprof.record.storage import encode, write_atomically
from fitprof.record.stretches import Change
from fitprof.session.hangs.places import phase_in_words
from fitprof.session.live.captures import Captures
from fitprof.session.live.machine_log import MachineLog
from fitprof.session.live.rank_states import Orders, RankStates
from fitprof.session.live.stack_dumps import StackDumps
from fitprof.session.rank_store import RankStore
from fitprof.session.recorder import StepRecorder

# Often at first: the last beat is all that is known of a killed attempt's steps.
_QUICKEST_S, _SHARE_OF_AGE = 0.1, 1 / 60


class Sources(NamedTuple):
    """What a heartbeat reports on."""

    head: Record
    recorder: StepRecorder
    captures: Captures
    machine: MachineLog
    workers: WorkerLink
    follows_loop: Callable[[], bool]  # not after a fault has switched the profiling off


class Heartbeat:
    """Rank 0 writes to its `folder`. The training thread sets the public attributes."""

    def __init__(
        self, sources: Sources, store: RankStore, rank: int, folder: Path | None, guard: Guard
    ) -> None:
        self.planned_steps: int | None = None
        self.change: Change | None = None
        self.lines: list[Line] = []
        self._sources, self._rank, self._folder, self._guard = sources, rank, folder, guard
        ranks = (rank, sources.head.setup.world_size)
        self._ranks, self._process = RankStates(store, ranks[1]), Process.here()
        self._stacks = StackDumps(sources.recorder.position, sources.workers, store, ranks)
        self._beating, self._ending = threading.Lock(), False
        self._stop, self._posted = threading.Event(), 0
        self._thread = threading.Thread(target=guard, args=(self._run,), name="fitprof-heartbeat")
        self._thread.daemon = True

    def start(self) -> None:
        self._write()
        self._thread.start()
        atexit.register(self._halt)  # a daemon thread inside the store's C++ would abort the exit

    def others_changes(self) -> list[Change]:
        return list(self._ranks.changes.values())

    def neighbours(self) -> dict[str, float]:
        here = (s for s in self._ranks.others.values() if s.process.host == self._process.host)
        return {name: value for state in here for name, value in state.gauges.items()}

    def training_ends(self) -> None:
        """From now on it only shows that the process lives."""
        self._ending = True
        if self._beating.acquire(timeout=10.0):
            self._beating.release()

    def _halt(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(10.0)

    def stop(self, keep_file: bool) -> None:
        """A file that stays has the job's next attempt deliver this one's results."""
        atexit.unregister(self._halt)
        self._halt()
        if not keep_file:
            self._remove_file()

    def _run(self) -> None:
        began, quickest_s = time.monotonic(), HEARTBEAT_S / 2 if self._rank else _QUICKEST_S
        try:
            while self._sources.follows_loop():
                wanted_s = max(quickest_s, _SHARE_OF_AGE * (time.monotonic() - began))
                if self._stop.wait(min(HEARTBEAT_S, wanted_s)):
                    return
                with self._beating:
                    if not self._ending:
                        self._follow() if self._rank else self._lead()
                self._write()
        finally:
            if not self._stop.is_set():  # a file that stands still would tell of a frozen job
                self._remove_file()

    def _lead(self) -> None:
        captures, stacks, folder = self._sources.captures, self._stacks, self._folder
        if self._ranks.due():
            self._ranks.gather()
        self._sources.machine.poll(self.neighbours())
        if folder is None:
            return
        if captures.ready and (request := live.take_request(folder / live.CAPTURE_REQUEST)):
            captures.order(request)
            self._ranks.publish(Orders(captures.ordered, stacks.ordered))
        if stacks.ready and live.take_request(folder / live.STACKS_REQUEST):
            self._ranks.publish(Orders(captures.ordered, stacks.ordered + 1))
            stacks.follow(stacks.ordered + 1)
        with suppress(OSError):
            stacks.gather(folder)

    def _follow(self) -> None:
        captures = self._sources.captures
        self._sources.machine.poll({})
        if orders := self._ranks.orders():
            captures.ordered = orders.capture
            self._stacks.follow(orders.stacks)
        if self._ranks.due() or captures.finished != self._posted:
            state = self._state()
            self._ranks.post(state)
            self._posted = state.captured

    def _state(self) -> RankState:
        recorder, captured = self._sources.recorder, self._sources.captures.finished
        step, slot, since_ns = recorder.position()
        return RankState(
            rank=self._rank,
            at=time.time(),
            process=self._process,
            step=step,
            doing=phase_in_words(slot),
            quiet_s=max(0.0, (recorder.timer.now() - since_ns) / 1e9),
            recent=recorder.recent_steps(),
            change=self.change,
            captured=captured,
            lines=self.lines,
            gauges=self._sources.machine.gpu_gauges,
        )

    def _write(self) -> None:
        if self._rank or self._folder is None:
            return
        head, recorder, captures = self._sources[:3]
        state = Live(
            id=head.id,
            totals=recorder.totals.until_now(),
            completed_s=recorder.totals.completed_s,
            global_step=step.logging_step if (step := recorder.last_step) else None,
            planned_steps=self.planned_steps,
            ranks=[self._state(), *(each for _, each in sorted(self._ranks.others.items()))],
            hang=head.hang,
            ending=self._ending,
            capture=captures.ordered,
            next_capture_at=captures.next_at,
            stacks=self._stacks.ordered,
            stacks_written=self._stacks.written,
        )
        with suppress(OSError):  # the profile's saving warns of a disk that fails
            write_atomically(self._folder / LIVE_FILE, encode(state))

    def _remove_file(self) -> None:
        if self._folder is not None and not self._rank:
            with suppress(OSError):
                (self._folder / LIVE_FILE).unlink()
