"""The history of torch's CUDA allocator."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from fitprof.private.methods import wrap_method
from fitprof.private.names import Needs, Private

snapshot = Private("torch.cuda.memory:_snapshot")
_record = Private("torch.cuda.memory:_record_memory_history")
_is_recorded = Private("torch._C:_cuda_isHistoryEnabled")
_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")  # in torch._C
HISTORY = Needs(snapshot, _record, _is_recorded)


class HistoryRecording:
    """There is one history in a process. This gives way as soon as anyone else switches it."""

    def __init__(self) -> None:
        self.on, self._wrappers = False, ExitStack()

    def start(self, most_events: int) -> None:
        """It does nothing if the user records."""
        if self.on or _is_recorded():
            return
        for name in _SWITCHES:  # before, so that a missing one leaves the history off
            self._wrappers.callback(wrap_method(torch._C, name, self._switched))
        _record("all", context="alloc", stacks="python", max_entries=most_events)
        self.on = True

    def _switched(self, switch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.on:
            self.stop()
        return switch(*args, **kwargs)

    def stop(self) -> None:
        """The events are gone then. Blocks keep their stacks."""
        was_on, self.on = self.on, False
        self._wrappers.close()
        if was_on:
            _record(None)
