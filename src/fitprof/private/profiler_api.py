"""The private names of torch's profiler, by which fitprof traces without harming another one."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fitprof.private.names import Needs, Private

_flag = Private("torch.autograd.profiler:_is_profiler_enabled")
_set_flag = Private("torch.autograd.profiler:_set_is_profiler_enabled")
_step_counts = Private("torch.autograd.profiler:KinetoStepTracker._step_dict")
_enabled = Private("torch._C:_autograd._profiler_enabled")
_disable_legacy = Private("torch._C:_autograd._disable_profiler_legacy")
_disable_options = Private("torch._C:_autograd._ProfilerDisableOptions")
_STEP_COUNT = "ProfilerStep"  # making a profiler begins this count, and leaving its `with` ends it
_KINETO_LEVEL = "KINETO_LOG_LEVEL"
_CPP_WARNING = 1


def profiler_recording() -> bool:
    """Whether any torch profiler records. One that waits or warms up does not show."""
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


def _keeps_the_mark() -> bool:
    """the profiler's flag keeps the value that it is given."""
    before, mark = profiler_recording(), 2 * profiler_recording()
    _set_flag(mark)
    kept = profiler_recording() is mark
    _set_flag(before)
    return kept


# A recording that has begun must be sure to end.
TRACING = Needs(
    *(_flag, _set_flag, _step_counts, _enabled, _disable_legacy, _disable_options),
    probe=_keeps_the_mark,
)


def new_profiler(**options: Any) -> torch.profiler.profile:
    """One that has no part in the count of the user's profiler's steps."""
    counts = _step_counts.value
    before = dict(counts)
    profile = torch.profiler.profile(**options)
    counts.pop(_STEP_COUNT, None)
    counts.update(before)
    return profile


def start_recording(profile: torch.profiler.profile) -> None:
    """Prepares and starts at once: a profiler that is only prepared cannot be seen."""
    quiet = _KINETO_LEVEL not in os.environ
    os.environ.setdefault(_KINETO_LEVEL, "6")  # it chatters on stderr, and reads this as it loads
    profile.acc_events = True  # or torch 2.11 warns of cycles, which this profiler does not have
    try:
        profile.prepare_trace()
        inner: Any = profile.profiler
        profile.acc_events = inner.acc_events = False
        profile.start_trace()
    finally:
        if quiet:
            os.environ.pop(_KINETO_LEVEL, None)


def mark_recording() -> None:
    """Marks the running profiler as fitprof's, with a 1 where torch stores True at each start."""
    _set_flag(1)


def unmarked_recording() -> bool:
    """Whether a profiler records that has started since the last mark."""
    return profiler_recording() is True


def profiler_on_this_thread() -> bool:
    """False once another profiler has prepared itself, and so cancelled the one that ran."""
    return bool(_enabled())


def profiler_count() -> int:
    """A number that changes when a profiler is prepared: each instance refers to its class."""
    return sys.getrefcount(torch.autograd.profiler.profile)


def profilers() -> list[Any]:
    """Every profiler object. The search goes through the whole heap, which takes about 0.1 s."""
    inner, outer = torch.autograd.profiler.profile, torch.profiler.profile
    found = gc.get_referrers(inner, outer, *outer.__subclasses__())
    return [each for each in found if type(each) is inner or issubclass(type(each), outer)]


def in_use(profiler: Any) -> bool:
    """Whether it is started and not stopped: it waits, warms up or records."""
    if type(profiler) is torch.autograd.profiler.profile:
        return bool(vars(profiler).get("entered") and not profiler.kineto_results)
    return _waits(vars(profiler))


def _waits(profile: dict[str, Any]) -> bool:
    """Older versions keep a step's range after they stop, so that alone does not tell."""
    idle = profile.get("current_action") is torch.profiler.ProfilerAction.NONE
    return profile.get("step_rec_fn") is not None and idle and _STEP_COUNT in _step_counts.value


def abandon_profiler(profile: torch.profiler.profile) -> None:
    """For one that another has cancelled. Stopping it would stop the other."""
    if profile.profiler is not None:
        profile.profiler.entered = False
    if not profiler_on_this_thread():
        _set_flag(False)


def stop_recording(profile: torch.profiler.profile, synchronise: bool) -> None:
    """torch synchronises the device that its profiler names, and Kineto does not."""
    inner: Any = profile.profiler
    device, inner.use_device = inner.use_device, inner.use_device if synchronise else None
    try:
        profile.stop_trace()
    finally:
        inner.use_device = device


def discard_recording(profile: torch.profiler.profile, rest: bool = True) -> None:
    """Ends a recording without processing its events, which is what takes memory and time.

    The old profiler's way to end takes the recording off this thread and frees it, and leaves
    Kineto running. With `rest`, an empty recording takes its place and stops Kineto too. It must
    not be prepared: up to torch 2.11, that fails while Kineto runs, and so would the user's.
    """
    _disable_legacy(_disable_options(True, False))
    if rest:
        inner: Any = profile.profiler
        inner.with_stack = False  # Python has room for one tracer, and the old one is still there
        profile.start_trace()
        stop_recording(profile, synchronise=False)
    abandon_profiler(profile)


def show_custom_ops() -> Callable[[], None]:
    """Has a trace record each Python `custom_op`, until the result is called.

    Torch 2.14 calls those by a shortcut past the C++ dispatcher, which a profiler does not see.
    """
    defined = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    operators = (getattr(each, "_opoverload", None) for each in list(defined.values()))
    hidden: list[Any] = [o for o in operators if getattr(o, "_pyobj_dispatcher", None)]

    def shortcut(on: bool) -> None:
        for operator in hidden:
            operator._enable_pyobj_dispatch(on)

    shortcut(False)
    return lambda: shortcut(True)


def hush_allocator() -> Callable[[], None]:
    """Stops torch's C++ warnings until the result is called, unless the user has set their level.

    While memory is profiled, the CPU's allocator warns whenever an older tensor is freed.
    """
    level = _cpp_log_level()
    if level is None or level.value != _CPP_WARNING or "TORCH_CPP_LOG_LEVEL" in os.environ:
        return lambda: None
    level.value = _CPP_WARNING + 1
    return lambda: setattr(level, "value", _CPP_WARNING)


@cache
def _cpp_log_level() -> ctypes.c_int | None:
    for file in Path(torch.__file__).parent.glob("lib/libc10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(file)), "FLAGS_caffe2_log_level")
    return None
