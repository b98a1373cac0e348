"""Reads the variable FITPROF."""

import os
import re
from typing import Any

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_BEFORE_SETTING = re.compile(r",(?=\s*\w+\s*=)")


def is_on() -> bool:
    return os.environ.get("FITPROF", "").strip().lower() not in _OFF


def settings() -> dict[str, Any] | None:
    """None if it is off."""
    text = os.environ.get("FITPROF", "").strip()
    return None if not is_on() else {} if text.lower() in _ON else _parse(text)


def _parse(text: str) -> dict[str, Any]:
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
