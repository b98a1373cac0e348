"""What a cost rule may ask of a tensor, whether it is a shadow or a shape from a trace."""

from typing import Any, Protocol, TypeGuard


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
