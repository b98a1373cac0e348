"""Passes each rank's state to rank 0, and rank 0's orders to each rank. None waits for another."""

import time

import msgspec

from fitprof.record.live import Capture, RankState
from fitprof.record.storage import encode
from fitprof.record.stretches import Change
from fitprof.session.rank_store import RankStore
from fitprof.session.timing.stretches import MOST_STRETCHES

_EVERY_S, _RANKS_A_SECOND = 2.0, 64  # the store serves them one by one
_TIMEOUT_S = 1.0


class Orders(msgspec.Struct):
    """The latest of each kind."""

    capture: Capture | None = None
    stacks: int = 0


class RankStates:
    """For the heartbeat's thread. `others` has the last that rank 0 has heard of each."""

    def __init__(self, store: RankStore, world_size: int) -> None:
        self.others: dict[int, RankState] = {}
        self.changes: dict[tuple[int, int], Change] = {}  # by rank and step, the earlier ones too
        self._store, self._world_size = store, world_size
        self._every_s, self._due_at = max(_EVERY_S, world_size / _RANKS_A_SECOND), 0.0

    def due(self) -> bool:
        if due := (now := time.monotonic()) >= self._due_at:
            self._due_at = now + self._every_s
        return due and self._world_size > 1

    def post(self, state: RankState) -> None:
        self._store.ask(lambda: self._store.set(f"state/{state.rank}", encode(state)), _TIMEOUT_S)

    def gather(self) -> None:
        def read() -> list[RankState]:
            texts = (self._store.get(f"state/{rank}") for rank in range(1, self._world_size))
            return [msgspec.json.decode(text, type=RankState) for text in texts if text]

        self.others = self.others | {s.rank: s for s in self._store.ask(read, _TIMEOUT_S) or ()}
        told = self.changes | {
            (s.rank, s.change.step): s.change for s in self.others.values() if s.change
        }
        self.changes = dict(list(told.items())[-MOST_STRETCHES * self._world_size :])

    def publish(self, orders: Orders) -> None:
        self._store.ask(lambda: self._store.set("orders", encode(orders)), _TIMEOUT_S)

    def orders(self) -> Orders | None:
        text = self._store.ask(lambda: self._store.get("orders"), _TIMEOUT_S)
        return msgspec.json.decode(text, type=Orders) if text else None
