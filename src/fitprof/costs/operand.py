"""What a built-in cost rule may ask of a tensor, so that it also works on a trace's shapes."""

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard

Work = tuple[int, int]  # multiply-accumulates (MACs), and the other FLOPs
Rule = Callable[..., Work]  # takes an operator's arguments, and its result as `out`


class Operand(Protocol):
    """A tensor, as far as a cost rule knows it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def requires_grad(self) -> bool: ...

    def numel(self) -> int: ...

    def dim(self) -> int: ...

    def is_floating_point(self) -> bool: ...


def is_operand(value: Any) -> TypeGuard[Operand]:
    return hasattr(value, "numel")
