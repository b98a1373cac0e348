"""Attaches fitprof to an unchanged script, when the variable FITPROF is set.

Lightning calls `callbacks` for every Trainer. Hugging Face has no such entry point, so with the
variable set, `fitprof_autoattach.pth` calls `at_start` as Python starts. Both import little.
"""

import atexit
import inspect
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from fitprof.loops import variable
from fitprof.private.transformers_api import TRAINER_MODULE, add_to_every_trainer

_NOTHING_PROFILED = (
    "fitprof: FITPROF is set, but no Lightning or Hugging Face Trainer ran. For a loop of your "
    "own, use `with fitprof.Profiler(model, optimizer) as profiler:` and `profiler.steps(loader)`."
)


def callbacks() -> list[Any]:
    if (settings := variable.settings()) is None:
        return []
    from fitprof.loops.lightning.callback import ProfilingCallback

    if any(isinstance(callback, ProfilingCallback) for callback in _callbacks_so_far()):
        return []
    return [ProfilingCallback(**settings)]


def at_start() -> None:
    if variable.is_on() and not any(isinstance(f, _ImportWatch) for f in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatch())
        atexit.register(_say_if_nothing_was_profiled)


class _ImportWatch:
    """A finder that adds the callback to Hugging Face's Trainer, once that has been imported."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != TRAINER_MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        # A loader of source files is this module's alone.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            spec.loader.exec_module = partial(_execute_and_attach, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


def _execute_and_attach(execute: Any, trainer_module: ModuleType) -> None:
    execute(trainer_module)
    try:
        from fitprof.loops.hugging_face import CallbackFromVariable

        add_to_every_trainer(trainer_module, CallbackFromVariable)
    except Exception as error:  # noqa: BLE001  # the user's import must not fail
        advice = "Add fitprof.HuggingFaceCallback() to the Trainer's callbacks"
        print(f"fitprof: FITPROF cannot attach itself ({error!r}). {advice}.", file=sys.stderr)


def _say_if_nothing_was_profiled() -> None:
    if "torch" in sys.modules and "fitprof.loops.base" not in sys.modules:
        from multiprocessing import parent_process

        from fitprof.private.torch_api import next_sequence_number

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
