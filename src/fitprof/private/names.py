"""Private names, which are looked up on first use, and the features that depend on them.

A library may rename one in any release. That must cost the feature that needs it, and no import.
"""

from collections.abc import Callable
from functools import cached_property
from pkgutil import resolve_name
from typing import Any


class Unsupported(RuntimeError):
    """This version of a library lacks something that a feature needs. The message says what."""


class Private:
    """A private name, such as "torch._C:_current_autograd_node". A call goes to what it names."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def value(self) -> Any:
        try:
            return resolve_name(self.path)
        except (ImportError, AttributeError):
            raise Unsupported(f"this version lacks {self.path.replace(':', '.')}") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


class Needs:
    """What a feature needs before it may begin: names, and a probe of how they behave.

    The probe's docstring says what it finds true. It runs once, and leaves nothing behind.
    """

    def __init__(self, *names: Private, probe: Callable[[], bool] | None = None) -> None:
        self._names, self._probe = names, probe

    @cached_property
    def _behaves(self) -> bool:
        return self._probe is None or self._probe()

    def check(self) -> None:
        for name in self._names:
            name.value  # noqa: B018
        if not self._behaves:
            raise Unsupported(f"this version fails a check: {self._probe.__doc__}".rstrip("."))
