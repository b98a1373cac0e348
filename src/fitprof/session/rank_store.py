"""The one channel among ranks: the key-value store that they met through. It is no collective."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch

from fitprof.private import distributed_api

T = TypeVar("T")
_TIMEOUT_S = 5.0


class RankStore:
    """This run's keys in that store. Without other ranks, it is empty and nothing is asked."""

    def __init__(self, store: Any = None, prefix: str = "", for_thread: bool = False) -> None:
        self.answers = store is not None  # its last question
        self._store, self._prefix, self._for_thread = store, prefix, for_thread
        self._cloned = not (for_thread and hasattr(store, "clone"))
        self._call: threading.Thread | None = None
        self._folder: Path | None = None
        self.moved_at = 0.0  # when a value last came or went

    @classmethod
    def join(cls, rank: int, world_size: int) -> "RankStore":
        distributed = torch.distributed
        if not (world_size > 1 and distributed.is_available() and distributed.is_initialized()):
            return cls()
        store = distributed_api.default_store()
        joined = cls(store, f"fitprof/{store.add(f'fitprof/runs/{rank}', 1)}/")
        joined.set(f"joined/{rank}", b"")
        return joined

    def for_thread(self) -> "RankStore":
        """With a connection of its own, since the training thread may be waiting on this one."""
        return RankStore(self._store, self._prefix, for_thread=True)

    def ask(self, question: Callable[[], T], timeout_s: float = _TIMEOUT_S) -> T | None:
        """Runs that on a thread, and gives up once no value has come or gone for `timeout_s`.

        The store's host may be stuck or gone, and its own time limit is half an hour.
        """
        answers = []

        def call() -> None:
            # torch's fake store answers with nothing, which cannot be decoded.
            with suppress(RuntimeError, OSError, msgspec.DecodeError):
                if not self._cloned:
                    self._store, self._cloned = self._store.clone(), True
                answers.append(question())

        still_waits = self._for_thread and self._call and self._call.is_alive()
        if self._store is not None and not still_waits:
            self.moved_at = time.monotonic()
            self._call = threading.Thread(target=call, name="fitprof-ranks", daemon=True)
            self._call.start()
            while self._call.is_alive() and time.monotonic() - self.moved_at < timeout_s:
                self._call.join(0.05)
        self.answers = bool(answers)
        return answers[0] if answers else None

    def folder(self) -> Path | None:
        """Rank 0's, if this rank can see it. Its name is unique."""
        if self._folder is None and (name := self.ask(lambda: self.get("folder"))):
            self._folder = Path(name.decode())
        return self._folder if self._folder and self._folder.is_dir() else None

    # These may block, so they belong inside a question. Those that only write seldom do.

    def has(self, key: str) -> bool:
        return bool(self._store.check([self._prefix + key]))

    def get(self, key: str) -> bytes:
        """Empty if there is no such key."""
        if not self.has(key):
            return b""
        value: bytes = self._store.get(self._prefix + key)
        self.moved_at = time.monotonic()
        return value

    def pop(self, key: str) -> bytes:
        value = self.get(key)
        self._store.delete_key(self._prefix + key)
        return value

    def count(self, key: str) -> int:
        """How often that has been called, by all ranks."""
        return int(self._store.add(self._prefix + key, 1))

    def set(self, key: str, value: bytes) -> None:
        if self._store is not None:
            self._store.set(self._prefix + key, value)
            self.moved_at = time.monotonic()

    def append(self, key: str, text: str) -> None:
        if self._store is not None:
            with suppress(RuntimeError):  # its host is gone, and the job with it
                self._store.append(self._prefix + key, text)
