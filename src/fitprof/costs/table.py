"""What an operator costs: one small rule each, in a table that users can extend."""

from collections.abc import Callable
from typing import Any

import torch

from fitprof.costs import elementwise, matrix, special
from fitprof.private.dispatch_api import Operator

# From an operator's arguments and `out=`: its MACs, or (MACs, element-wise FLOPs).
Rule = Callable[..., int | tuple[int, int]]

_USERS_RULES: dict[str, Rule] = {}


def register_cost(operator: Any, rule: Rule | None = None) -> Any:
    """Teaches the estimator what an operator costs. Without `rule`, it is a decorator.

    `operator` is an entry of `torch.ops`, or its name as `Estimate.uncounted` gives it. The rule
    gets the operator's arguments and its result as `out=`; tensors have shapes but no values.
    It returns the multiply-accumulates, or a pair of those and the element-wise FLOPs.
    """
    name = (
        operator
        if isinstance(operator, str)
        else str(getattr(operator, "overloadpacket", operator))
    )
    name = name.replace("::", ".")
    if name.count(".") != 1 or not name.replace(".", "_").isidentifier():
        raise ValueError(f"{operator!r} is not an operator, such as torch.ops.aten.mm or 'aten.mm'")

    def register(function: Rule) -> Rule:
        _USERS_RULES[name] = function
        return function

    return register if rule is None else register(rule)


def is_users(name: str) -> bool:
    return name in _USERS_RULES


def rule_for(operator: Operator) -> Rule | None:
    name = str(operator.overloadpacket)
    if name in _USERS_RULES:
        return _USERS_RULES[name]
    if name in special.RULES:
        return special.RULES[name]
    if operator.namespace in ("profiler", "prim"):
        return elementwise.free
    if operator.namespace != "aten":
        return None
    short = name.removeprefix("aten.").removesuffix("_")
    if rule := matrix.RULES.get(short) or elementwise.rule_by_name(short):
        return rule
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return elementwise.free
    return elementwise.each_output if torch.Tag.pointwise in operator.tags else None
