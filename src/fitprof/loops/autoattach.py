"""Attaches fitprof to an unchanged script, when the variable FITPROF is set.

Lightning calls `callbacks` for every Trainer. Hugging Face's Trainer and Accelerate have no such
entry point, so with the variable set, `fitprof_autoattach.pth` calls `at_start` as Python starts.
Both import little. A trial of `fitprof tune` comes in by the same file.
"""

import atexit
import inspect
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from fitprof.imports import after_import, after_site
from fitprof.loops import accelerate, variable
from fitprof.private.names import Unsupported
from fitprof.private.transformers_api import TRAINER_MODULE, add_to_every_trainer

_NOTHING_PROFILED = (
    "fitprof: FITPROF is set, but no Lightning or Hugging Face Trainer ran, and no loop over a "
    "loader that Accelerate prepared. For a loop of your own, use "
    "`with fitprof.Profiler(model, optimizer) as profiler:` and `profiler.steps(loader)`."
)


def callbacks() -> list[Any]:
    if (settings := variable.settings()) is None:
        return []
    try:
        from fitprof.loops.lightning.callback import ProfilingCallback
    except Exception as error:  # noqa: BLE001  # the user's Trainer must not fail
        print(f"fitprof: FITPROF cannot attach itself ({error!r}).", file=sys.stderr)
        return []
    if any(isinstance(callback, ProfilingCallback) for callback in _callbacks_so_far()):
        return []
    return [ProfilingCallback(**settings)]


@cache  # a .pth file may be read twice
def at_start() -> None:
    if os.environ.get("FITPROF_TRIAL"):
        if find_spec("msgspec") and find_spec("psutil"):
            _attach_trial()
        else:  # as in a virtual environment that borrows another's packages
            after_site(_attach_trial)
    elif variable.is_on():
        after_import(TRAINER_MODULE, _attach_to_hugging_face)
        after_import(accelerate.MODULE, _attach_to_accelerate)
        atexit.register(_say_if_nothing_was_profiled)


def _attach_trial() -> None:
    try:
        from fitprof.loops.trial.attach import attach

        attach()
    except Exception as error:  # noqa: BLE001  # Python would go on, and train in earnest
        print(f"fitprof: the trial cannot attach itself: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)


def _attach_to_hugging_face(trainer_module: ModuleType) -> None:
    try:
        from fitprof.loops.hugging_face import CallbackFromVariable

        add_to_every_trainer(trainer_module, CallbackFromVariable)
    except Exception as error:  # noqa: BLE001  # the user's import must not fail
        advice = "Add fitprof.HuggingFaceCallback() to the Trainer's callbacks"
        print(f"fitprof: FITPROF cannot attach itself ({error!r}). {advice}.", file=sys.stderr)


def _attach_to_accelerate(module: ModuleType) -> None:
    try:
        accelerate.attach(module, variable.settings)
    except Exception as error:  # noqa: BLE001  # the user's import must not fail
        accelerate.say_why_not(error)


def _say_if_nothing_was_profiled() -> None:
    if "torch" in sys.modules and "fitprof.loops.base" not in sys.modules:
        from multiprocessing import parent_process

        from fitprof.private.autograd_api import next_sequence_number

        with suppress(Unsupported):
            if parent_process() is None and next_sequence_number():  # autograd has run
                print(_NOTHING_PROFILED, file=sys.stderr)


def _callbacks_so_far() -> list[Any]:
    """Lightning passes nothing in, so the Trainer is found among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        trainer = getattr(frame.f_locals.get("self"), "trainer", None)
        if frame.f_code.co_name == "on_trainer_init" and trainer is not None:
            return list(trainer.callbacks)
        frame = frame.f_back if frame.f_code.co_name != "__init__" else None
    return []
