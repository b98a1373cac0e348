"""The table of cost rules, by operator name such as "aten.mm". A user's rule comes first."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from fitprof.costs import attention, elementwise, matrix, special
from fitprof.costs.operand import Rule, Work
from fitprof.record.redact import describe

USERS_RULES: dict[str, Callable[..., Any]] = {}  # which `users.register_cost` fills
# These autograd nodes compute the gradients of a matmul with a vector as a broadcast `mul`.
_VECTOR_MATMULS = ("MvBackward", "AddmvBackward", "DotBackward", "VdotBackward")


class RuleFailed(Exception):
    """A user's rule gave no count. The message is a note for that user."""

    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"{name} is uncounted, since its cost rule failed: {describe(error)}.")


def rule_for(name: str) -> Rule | None:
    return USERS_RULES.get(name) or _built_in(name)


@cache
def _built_in(name: str) -> Rule | None:
    rule = special.RULES.get(name) or attention.RULES.get(name)
    if rule or not name.startswith("aten."):
        return rule
    short = name.removeprefix("aten.").removesuffix("_")  # in place, it costs the same
    return matrix.RULES.get(short) or elementwise.rule_by_name(short)


def apply(
    name: str, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: str, node: str
) -> Work:
    """The work of one call. `kwargs` has `out`, and `dtype` is that of the first tensor.

    `node` names the autograd node that made the call, and is empty in the forward pass.
    """
    if name in USERS_RULES:
        try:
            return _checked(rule(*args, **kwargs))
        except Exception as error:  # noqa: BLE001  # the user's rule may raise anything
            raise RuleFailed(name, error) from None
    macs, flops = map(int, rule(*args, **kwargs))
    if name == "aten.mul" and node.startswith(_VECTOR_MATMULS):
        macs, flops = flops, 0
    if dtype.startswith("complex") and not name.startswith("aten._fft_"):
        # A complex multiplication is four real ones and two additions.
        return 4 * macs, (6 if name.rstrip("_") in ("aten.mul", "aten.div") else 2) * flops
    return macs, flops


def _checked(returned: Any) -> Work:
    macs, flops = map(int, returned if isinstance(returned, tuple) else (returned, 0))
    if macs < 0 or flops < 0:
        raise ValueError(f"a count cannot be negative, as {returned} is")
    return macs, flops
