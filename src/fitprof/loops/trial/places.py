"""The lines at which the script made its loaders, optimizer and Trainer, for tune's edits."""

import inspect
import traceback
from collections.abc import Iterable
from functools import wraps
from typing import Any

from fitprof.tune.inside import running_trial

_PASSED_OVER = (
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    *("accelerate", "tqdm", "fitprof.loops"),
)
# By an object's id. Each is kept, so that no other gets that id.
_made: dict[int, tuple[Any, str]] = {}
called: dict[str, str] = {}  # the line of the first call, by what was called


def is_passed_over(module: str) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in _PASSED_OVER))


def caller(making: Any = None) -> str | None:
    """The nearest line outside the frameworks, and outside the methods of what is being made."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not is_passed_over(frame.f_globals.get("__name__", "")):
            is_method = making is not None and frame.f_code.co_varnames[:1] == ("self",)
            if not (is_method and frame.f_locals.get("self") is making):
                return f"{frame.f_code.co_filename}:{line}"
    return None


def note(made: Any, making: Any) -> None:
    """The first line counts: a framework makes a loader anew, to give it a sampler."""
    if id(made) not in _made and not running_trial().turn and (place := caller(making)):
        _made[id(made)] = made, place


def note_call(name: str) -> None:
    if name not in called and (place := caller()):
        called[name] = place


def of(objects: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(_made[id(each)][1] for each in objects if id(each) in _made))


def on_creation(kind: type[Any], attribute: str | None = None, **forced: Any) -> None:
    """Notes where each instance, or else its `attribute`, is made, and forces arguments."""
    original = kind.__init__

    @wraps(original)
    def create(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options | forced)
        note(getattr(self, attribute) if attribute else self, self)

    kind.__init__ = create
