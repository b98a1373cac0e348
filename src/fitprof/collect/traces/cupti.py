"""Has Kineto detach CUPTI, NVIDIA's tracing library, which slows each launch while attached.

Kineto does that when a recording stops under TEARDOWN_CUPTI=1. A thread of its own prepares it, and
the next CUDA call of any thread carries it out. A trace that follows at once loses its kernels
(Kineto's report 1554).
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch.torch_version import TorchVersion

from fitprof.private import torch_api

VARIABLE = "TEARDOWN_CUPTI"
_SETTLES_IN_S = 1.0


def obstacle(world_size: int) -> str | None:
    """Why detaching is not known to be safe in this process.

    Kineto's authors call it reliable from CUDA 12.6, and only torch 2.14's Kineto has been read.
    """
    cuda, threads = torch.version.cuda or "0", threading.enumerate()
    if TorchVersion(cuda) < "12.6" or TorchVersion(torch.__version__) < "2.14.0a0":
        return "detaching it needs CUDA 12.6 and torch 2.14, or later ones"
    if world_size > 1 or any(map(torch_api.pins_memory, threads)):
        return "detaching it can race with another thread's CUDA calls, as of NCCL or pin_memory"
    if torch_api.compiled_graphs() != 0 or torch_api.cuda_graphs_exist():
        return "detaching it has crashed with CUDA graphs, which torch.compile may use too"
    return None


def cure(why_attached: str | None) -> str:
    """What to do about steps that are slower after a trace."""
    if why_attached is None:
        return "If the tracing library is the cause, trace=False avoids it."
    return (
        f"The likely cause is CUPTI, the tracing library, which stays attached: {why_attached}. "
        f"trace=False avoids it, and {VARIABLE}=1 in the environment has it detached anyway."
    )


class Cupti:
    """Sets the variable for one run, so that a teardown comes only at the end of a window."""

    _detached_at: ClassVar[float | None] = None  # in this process, and not attached again since

    def __init__(self, device: torch.device) -> None:
        self.in_use = device.type == "cuda" and bool(torch.version.cuda)
        self.users_choice = os.environ.get(VARIABLE)
        self._device, self._set_to = device, self.users_choice

    @contextmanager
    def attaching(self) -> Iterator[None]:
        """Goes around the start of a recording, which loses its kernels to a late teardown."""
        if self.in_use and Cupti._detached_at is not None:
            self._set("1")  # under which Kineto also attaches again
            time.sleep(max(0.0, Cupti._detached_at + _SETTLES_IN_S - time.monotonic()))
            torch.cuda.current_stream(self._device).query()
            Cupti._detached_at = None
        elif self.in_use and self.users_choice == "1":
            self._set("0")
        try:
            yield
        finally:
            self._set("0" if self._set_to == "1" and self.in_use else self._set_to)

    def detach_at_stop(self) -> None:
        self._set("1")
        Cupti._detached_at = time.monotonic()

    def restore(self, settled: bool = False) -> None:
        """With `settled`, only once a teardown is over: Kineto's thread reads the variable last."""
        began = Cupti._detached_at
        if not settled or (began is not None and time.monotonic() > began + _SETTLES_IN_S):
            self._set(self.users_choice)

    def _set(self, value: str | None) -> None:
        if value != self._set_to:
            self._set_to = value
            if value is None:
                os.environ.pop(VARIABLE, None)
            else:
                os.environ[VARIABLE] = value
