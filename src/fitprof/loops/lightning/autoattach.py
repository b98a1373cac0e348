"""Attaches the callback to an unchanged script, when the variable FITPROF is set.

Lightning calls this for every Trainer, so without the variable it imports nothing more.
"""

import inspect
import os
import re
from typing import Any

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_BEFORE_SETTING = re.compile(r",(?=\s*\w+\s*=)")


def callbacks() -> list[Any]:
    text = os.environ.get("FITPROF", "").strip()
    if text.lower() in _OFF:
        return []
    from fitprof.loops.lightning.callback import ProfilingCallback

    settings = {} if text.lower() in _ON else parse(text)
    if any(isinstance(callback, ProfilingCallback) for callback in _callbacks_so_far()):
        return []
    return [ProfilingCallback(**settings)]


def parse(text: str) -> dict[str, Any]:
    """Reads `wait=1,activities=[cpu,cuda]`. A value is YAML, unless the setting is text."""
    import yaml

    from fitprof.settings import SettingsError, check_names

    settings = {}
    for entry in _BEFORE_SETTING.split(text.rstrip(", ")):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not equals or name in settings:
            problem = "is given twice" if equals else "is not 0, 1, or name=value"
            raise SettingsError(f"in the variable FITPROF, {name!r} {problem}")
        check_names([name])
        try:
            is_text = name in ("output_dir", "tracking_uri", "experiment")
            settings[name] = (
                value if is_text else None if value == "None" else yaml.safe_load(value)
            )
        except yaml.YAMLError:
            raise SettingsError(f"in the variable FITPROF, {name}={value} cannot be read") from None
    return settings


def _callbacks_so_far() -> list[Any]:
    """Lightning passes nothing in, so the Trainer is found among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        trainer = getattr(frame.f_locals.get("self"), "trainer", None)
        if frame.f_code.co_name == "on_trainer_init" and trainer is not None:
            return list(trainer.callbacks)
        frame = frame.f_back if frame.f_code.co_name != "__init__" else None
    return []
