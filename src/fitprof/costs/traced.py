"""The work of real steps, from the shapes that a trace records.

A trace has an operator's inputs and not its result, so the result's shape is worked out here.
"""

import ast
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fitprof.costs import elementwise, matrix, table
from fitprof.costs.operand import is_operand
from fitprof.record.parts import Rate, StepWork, Trace

# Operators that compute, call no others that do, and have no rule.
_WITHOUT_RULE = re.compile(
    r"aten::(_linalg_(?!check)|linalg_\w+_ex|_sparse_\w*mm)|triton_"
    r"|(?!aten|autograd|torch|prims?|profiler|_?c10d\w*|FSDP|fsdp|_dtensor|symm_mem|gloo)\w+::"
)
# Composite operators that have a rule. A run on shapes sees only their parts.
_COMPOSITE = re.compile(
    r"aten::(batch_norm|max_pool\dd|max_pool1d_with_indices|adaptive_max_pool1d|(relu6|selu)_?"
    r"|nanmean|__i?(and|or|xor)__|fake_quantize_per_(tensor|channel)_affine)"
)
# A trace does not tell which of their gradients were asked for.
_FUSED_BACKWARD = re.compile(r"(attention|attn|rnn).*_backward")
# By a trace's name for it, torch's name for a dtype and its bytes.
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "c10::Float8_e4m3fn": ("float8_e4m3fn", 1),
    "c10::Float8_e5m2": ("float8_e5m2", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    "long int": ("int64", 8),
    "int": ("int32", 4),
    "short int": ("int16", 2),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}
_MOST_RATES = 50


class TracedTensor:
    """A tensor, as a trace records it."""

    requires_grad = True

    def __init__(self, shape: Any, dtype: str = "float") -> None:
        self.shape = tuple(map(int, shape))
        self.dtype, self.itemsize = _DTYPES.get(dtype, (dtype, 4))

    def numel(self) -> int:
        return prod(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def is_floating_point(self) -> bool:
        return not self.dtype.startswith(("int", "uint", "bool"))


class OperatorCall(NamedTuple):
    """One call of an operator, as a trace records it."""

    name: str  # such as "aten::mm"
    inputs: tuple[bytes, bytes, bytes]  # their shapes, types and scalar values, as JSON
    node: str | None  # the autograd node that made the call, or None in the forward pass
    idle: bool  # it neither allocated, launched nor called anything
    recomputes: bool = False  # it repeats the forward pass, for activation checkpointing

    @property
    def operator(self) -> str:
        """Its name in the table of rules."""
        return self.name.replace("::", ".")

    @property
    def dtype(self) -> str:
        first: str = next(iter(msgspec.json.decode(self.inputs[1] or b"[]")), "")
        return _DTYPES.get(first, (first,))[0]

    def arguments(self) -> list[Any]:
        dims, kinds, values = (msgspec.json.decode(text or b"[]") for text in self.inputs)
        return list(map(_argument, dims, kinds, values or repeat("")))  # old traces have no values


class CallCost(NamedTuple):
    """The work of one call, and the bytes of its inputs and its result."""

    macs: int
    other_flops: int
    moved_bytes: int

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.other_flops


class TracedCalls(msgspec.Struct):
    """A trace's distinct calls: with their count and step, and with their count and time in µs."""

    in_steps: list[tuple[OperatorCall, int, int]] = []
    timed: list[tuple[OperatorCall, int, float]] = []

    def where(self, test: Callable[[str], bool]) -> "TracedCalls":
        """Those of the operators whose name passes."""
        return TracedCalls(
            [row for row in self.in_steps if test(row[0].operator)],
            [row for row in self.timed if test(row[0].operator)],
        )


def does_work(name: str, deferred: Collection[str] = ()) -> bool:
    """Whether a trace's event is an operator to count. `deferred` have rules of the user's."""
    operator = name.replace("::", ".")
    if deferred and _COMPOSITE.fullmatch(name):  # the user's rule may be for one of its parts
        return False
    return operator in deferred or bool(table.rule_for(operator) or _WITHOUT_RULE.match(name))


def add_counts(
    trace: Trace, calls: TracedCalls, cost_of: Callable[[OperatorCall], CallCost | None]
) -> None:
    """Adds to the trace's work and rates. `cost_of` gives None for what stays uncounted."""
    cost_of = cache(cost_of)
    steps = {work.step: work for work in trace.work}
    for call, count, step in calls.in_steps:
        _add_work(steps.setdefault(step, StepWork(step=step)), call, count, cost_of(call))
    trace.work = [steps[step] for step in sorted(steps)]
    rates = {(rate.name, rate.kind): rate for rate in trace.rates}
    for call, count, us in calls.timed:
        if (cost := cost_of(call)) and cost.flops:
            kind = matrix.kind(call.name, call.dtype)
            rate = rates.setdefault((call.name, kind), Rate(call.name, kind, 0, 0, 0.0))
            rate.flops += count * cost.flops
            rate.bytes += count * cost.moved_bytes
            rate.us = round(rate.us + us, 3)
    trace.rates = sorted(rates.values(), key=lambda rate: -rate.us)[:_MOST_RATES]


def _add_work(work: StepWork, call: OperatorCall, count: int, cost: CallCost | None) -> None:
    if cost is None:
        name = "Triton kernels" if call.name.startswith("triton_") else call.operator
        work.uncounted = sorted({*work.uncounted, name})
        return
    if cost.macs and call.node and call.idle and call.name.startswith("aten::"):
        return  # activation checkpointing stops before a matmul whose result it does not need
    macs, flops = count * cost.macs, count * cost.flops
    if macs:
        kind = matrix.kind(call.name, call.dtype)
        work.macs_by_kind[kind] = work.macs_by_kind.get(kind, 0) + macs
    if call.node is None:
        work.forward_macs += macs
        work.forward_flops += flops
    else:
        work.backward_macs += macs
        work.backward_flops += flops
        work.recomputed_macs += macs * call.recomputes
        work.all_gradients |= bool(_FUSED_BACKWARD.search(call.name))


def built_in_cost(call: OperatorCall) -> CallCost | None:
    """None without a rule, or if the trace lacks what the rule needs."""
    rule = table.rule_for(call.operator)
    if rule is None or rule is elementwise.free:
        return None if rule is None else CallCost(0, 0, 0)
    try:
        args = call.arguments()
        out = _result(call.name.removeprefix("aten::").rstrip("_"), args)
        work = table.apply(call.operator, rule, args, {"out": out}, call.dtype, call.node or "")
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return None
    inputs = [arg for arg in args if isinstance(arg, TracedTensor)]
    # A backward operator writes the gradients of the inputs that follow its first.
    written = sum(t.numel() for t in (inputs[1:3] if "_backward" in call.name else [out]))
    moved = sum(t.numel() * t.itemsize for t in inputs)
    return CallCost(*work, moved + written * (inputs[0].itemsize if inputs else 0))


def _argument(dims: Any, kind: str, value: str) -> Any:
    if kind == "TensorList":
        return [TracedTensor(shape) for shape in dims]
    if kind not in ("Scalar", "ScalarList", "GenericList", ""):
        return TracedTensor(dims, kind)
    with suppress(SyntaxError, ValueError):  # None, or what a trace does not record
        return float(value) if value in ("inf", "-inf", "nan") else ast.literal_eval(value)
    return None


def _result(name: str, args: list[Any]) -> TracedTensor:
    """As far as a rule reads it, which is mostly its number of elements."""
    tensors = [arg.shape for arg in args if is_operand(arg)]
    if name in ("addmm", "_addmm_activation", "baddbmm"):
        return TracedTensor((*tensors[1][:-1], tensors[2][-1]))
    if name in ("addbmm", "addmv"):
        return TracedTensor((tensors[1][-2], *tensors[2][2:]))
    if name == "addr":
        return TracedTensor(tensors[1] + tensors[2])
    if name in ("_cdist_forward", "_euclidean_dist"):
        return TracedTensor((*tensors[0][:-1], tensors[1][-2]))
    if name.startswith("_weight_int"):
        return TracedTensor((tensors[0][0], tensors[2][-2 if len(tensors[2]) > 1 else 0]))
    if name in ("convolution", "_convolution", "convolution_overrideable"):
        return _convolution_result(*args[:9])
    if name == "conv_tbc":
        (length, batch, _), (window, _, channels) = tensors[:2]
        return TracedTensor((length + 2 * args[3] - window + 1, batch, channels))
    if match := re.fullmatch(r"(max|avg)_pool(\d)d(_with_indices)?", name):
        dilation = args[4] if match[1] == "max" else [1]
        kept = tensors[0][: -int(match[2])]
        sides = _window_positions(
            tensors[0][len(kept) :], args[1], args[2] or args[1], args[3], dilation
        )
        return TracedTensor((*kept, *sides))
    if re.fullmatch(r"_?upsample_\w+\dd(_aa)?", name):  # by a size, or else by factors
        return TracedTensor((*tensors[0][:2], *(args[1] or np.multiply(tensors[0][2:], args[-1]))))
    if name.endswith(("pool2d_backward", "pool3d_backward")):
        return TracedTensor(tensors[1])
    try:
        return TracedTensor(np.broadcast_shapes(*tensors))
    except ValueError:
        return TracedTensor(tensors[0])


def _window_positions(sides: Any, window: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """How many positions a sliding window takes along each side."""
    reach = np.multiply(dilation, np.subtract(window, 1)) + 1
    return (np.add(sides, np.multiply(2, padding)) - reach) // stride + 1


def _convolution_result(
    x: TracedTensor,
    weight: TracedTensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> TracedTensor:
    sides, window = np.array(x.shape[2:]), np.array(weight.shape[2:])
    if not transposed:
        return TracedTensor(
            (
                x.shape[0],
                weight.shape[0],
                *_window_positions(sides, window, stride, padding, dilation),
            )
        )
    grown = (sides - 1) * stride - 2 * np.array(padding) + (window - 1) * dilation + 1
    return TracedTensor((x.shape[0], weight.shape[1] * groups, *(grown + output_padding)))
