"""The user's cost rules: `register_cost`, and how those rules are applied to a trace.

The process that analyses a trace has neither torch nor the user's functions, so it hands the
calls back to the training process. A rule gets the same arguments as in a run on shapes.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from fitprof.costs import table, traced
from fitprof.costs.traced import CallCost, OperatorCall, TracedCalls, TracedTensor
from fitprof.private import dispatch_api, torch_api
from fitprof.private.dispatch_api import Argument, Operator
from fitprof.record.parts import Trace

_MOST_DISTINCT_CALLS = 2000  # each holds the training up for about 0.1 ms
_ENUMS = ("ScalarType", "Layout", "MemoryFormat")  # a trace has only their numbers
_ALWAYS_RECORDED = ("Tensor", "int", "float", "bool", "number", *_ENUMS)


class _Unknown:
    """A value that the trace does not tell. A rule that uses it fails, and does not miscount."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any) -> NoReturn:
        raise LookupError(f"a trace does not tell {self._what}")

    __getattr__ = __getitem__ = __eq__ = __bool__ = __len__ = __str__ = _refuse


def register_cost(operator: Any, rule: Callable[..., Any] | None = None) -> Any:
    """Sets what an operator costs, in estimates and in traces. Without `rule`, it is a decorator.

    `operator` is a `custom_op`, an entry of `torch.ops`, or a name in `Estimate.uncounted`. The
    rule gets the operator's arguments and its result as `out=`; tensors have shapes but no values.
    It returns the multiply-accumulates, or a pair of those and the element-wise FLOPs.
    """
    name = dispatch_api.name_of(operator)
    if name.count(".") != 1 or not name.replace(".", "_").isidentifier():
        raise ValueError(f"{operator!r} is not an operator, such as torch.ops.aten.mm or 'aten.mm'")

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        table.USERS_RULES[name] = function
        return function

    return register if rule is None else register(rule)


def deferred_operators() -> list[str]:
    """Those whose calls are to be handed back. A run on shapes never sees composite ATen ones."""
    return [
        name
        for name in table.USERS_RULES
        if not (name.startswith("aten.") and dispatch_api.is_composite(name))
    ]


def add_counts(trace: Trace, calls: TracedCalls) -> None:
    """An operator whose rule fails is left uncounted, and the trace gets a warning."""
    seen: set[OperatorCall] = set()
    failures: dict[str, str] = {}

    def cost_of(call: OperatorCall) -> CallCost | None:
        seen.add(call)
        try:
            if len(seen) > _MOST_DISTINCT_CALLS:
                raise OverflowError("the trace has too many calls with different shapes")
            return _cost(call)
        except table.RuleFailed as failure:
            failures[call.operator] = str(failure)
        except Exception as error:  # noqa: BLE001  # this must not cost the trace
            failures[call.operator] = str(table.RuleFailed(call.operator, error))
        return None

    traced.add_counts(trace, calls, cost_of)
    trace.warnings += failures.values()


def _cost(call: OperatorCall) -> CallCost:
    name, recorded = call.operator, call.arguments()
    operator, schema = _overload(name, recorded)
    values = list(map(_on_meta, schema, recorded))
    out = _result(operator, schema, values)
    tensors = [leaf for leaf in torch_api.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    for tensor in tensors:  # as for the built-in rules, every gradient counts
        tensor.requires_grad_(tensor.is_floating_point())
    rule = table.USERS_RULES[name]
    args, kwargs = _as_dispatched(rule, schema, values)
    work = table.apply(name, rule, args, {**kwargs, "out": out}, "", "")
    tensors += [leaf for leaf in torch_api.tree_leaves(out) if isinstance(leaf, torch.Tensor)]
    return CallCost(*work, sum(tensor.nbytes for tensor in tensors))


def _overload(name: str, recorded: list[Any]) -> tuple[Operator, list[Argument]]:
    """A trace names no overload, so this is the first that takes such arguments."""
    tensors = [isinstance(value, TracedTensor) for value in recorded]
    for operator in dispatch_api.overloads(name):
        schema = dispatch_api.arguments(operator)
        if len(schema) == len(recorded) and all(
            is_tensor == (argument.type == "Tensor") or argument.type == "Optional[Tensor]"
            for argument, is_tensor in zip(schema, tensors)
        ):
            return operator, schema
    raise LookupError("the trace's arguments fit none of the operator's schemas")


def _inner_type(argument: Argument) -> str:
    return argument.type.removeprefix("Optional[").removesuffix("]")


def _on_meta(argument: Argument, value: Any) -> Any:
    if isinstance(value, TracedTensor):
        return torch.empty(value.shape, dtype=getattr(torch, value.dtype), device="meta")
    if isinstance(value, list) and value:
        return [_on_meta(argument, item) for item in value]
    # A trace leaves out strings, devices and long lists, and writes None in the same way.
    is_none = argument.type.startswith("Optional") and _inner_type(argument) in _ALWAYS_RECORDED
    if (value is None and not is_none) or (value == [] and "Tensor" in argument.type):
        return _Unknown(f"the argument {argument.name}")
    return value


def _result(operator: Operator, schema: list[Argument], values: list[Any]) -> Any:
    unknown = _Unknown("the result, and no fake kernel could give it")
    is_aten = operator.namespace == "aten"
    # Without a meta kernel, an extension's real one would run, and could read a null pointer.
    if not (is_aten or dispatch_api.has_kernel(operator, "Meta")):
        return unknown
    known = [pair for pair in zip(schema, values) if not isinstance(pair[1], _Unknown)]
    if is_aten or len(known) == len(schema):  # ATen's strings choose a method, and not a shape
        with suppress(Exception), torch.no_grad():  # the rule may not need it
            return operator(**{argument.name: value for argument, value in known})
    return unknown


def _as_dispatched(
    rule: Callable[..., Any], schema: list[Argument], values: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The dispatcher leaves out keywords and trailing arguments that have their default."""

    def arranged(unknown_is_default: bool) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs, count = [], {}, 0
        for argument, value in zip(schema, values):
            if isinstance(value, _Unknown):
                omitted = unknown_is_default and argument.has_default
            else:
                omitted = argument.has_default and _is_default(argument, value)
                if _inner_type(argument) in _ENUMS and value is not None:
                    value = _Unknown(f"the argument {argument.name}")
            if not argument.keyword_only:
                args.append(value)
                count = count if omitted else len(args)
            elif not omitted:
                kwargs[argument.name] = value
        return args[:count], kwargs

    args, kwargs = arranged(unknown_is_default=False)
    try:
        inspect.signature(rule).bind(*args, **{**kwargs, "out": None})
    except TypeError:  # a rule that does not take an argument is written for its default
        return arranged(unknown_is_default=True)
    return args, kwargs


def _is_default(argument: Argument, value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and bool(value == argument.default)
