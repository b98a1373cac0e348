"""Wraps a method of one object for a while, so that the object still pickles and copies."""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

from fitprof.private.names import Unsupported


class _WrappedMethod:
    """Calls `around(method, ...)`. It is pickled, copied and compared as the method."""

    def __init__(self, method: Callable[..., Any], around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = method, partial(around, method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getitem, ((self.__wrapped__,), 0)

    def __eq__(self, other: object) -> bool:
        """Lightning's `self.log` raises if its reduction differs from the last call's."""
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Has `around` called with the method and its arguments. Returns what undoes this."""
    if not hasattr(owner, name):
        raise Unsupported(f"this version lacks {type(owner).__name__}.{name}")
    attributes, wrapper = vars(owner), _WrappedMethod(getattr(owner, name), around)
    earlier = {name: attributes[name]} if name in attributes else {}

    def unwrap() -> None:
        if attributes.get(name) is wrapper:
            del attributes[name]
            attributes.update(earlier)

    attributes[name] = wrapper
    return unwrap
