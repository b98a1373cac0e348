"""The work of real steps, from the shapes that a trace records. It uses the estimator's rules.

A trace has an operator's inputs and not its result, so the result's shape is worked out here.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fitprof.costs import elementwise, matrix, special
from fitprof.costs.operand import is_operand
from fitprof.record.parts import Rate, StepWork

# The estimator knows these by torch's tag.
_POINTWISE = re.compile(
    r"add|r?sub|mul|div|neg|abs|sgn|sign|pow|exp(2|m1)?|log(2|10|1p)?|r?sqrt|reciprocal|erf(c|inv)?"
    r"|a?(sin|cos|tan)h?|atan2|sigmoid|logit|clamp(_min|_max)?|m(ax|in)imum|lerp|addc(mul|div)"
    r"|floor|ceil|round|trunc|remainder|fmod|xlogy|nan_to_num|(logical|bitwise)_(and|or|xor|not)"
    r"|(threshold|sigmoid|tanh)_backward"
)
# Operators that compute, call no others that do, and have no rule.
_WITHOUT_RULE = re.compile(
    r"aten::(_linalg_(?!check)|linalg_\w+_ex|_sparse_\w*mm)|triton_"
    r"|(?!aten|autograd|torch|prims?|profiler|_?c10d\w*|FSDP|fsdp|_dtensor|symm_mem|gloo)\w+::"
)
# A trace does not tell which of their gradients were asked for.
_FUSED_BACKWARD = re.compile(r"(attention|rnn).*_backward")
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
_ITEMSIZES = {"c10::Half": 2, "c10::BFloat16": 2, "double": 8, "long int": 8, "bool": 1}
_ITEMSIZES |= {"c10::complex<float>": 8, "c10::complex<double>": 16}
_MOST_RATES = 50
_INTEGER_TYPES = ("int", "long int", "short int", "bool", "signed char", "unsigned char")


class OperatorCall(NamedTuple):
    """One call of an operator, as a trace recorded it."""

    name: str
    inputs: tuple[bytes, bytes, bytes]  # their shapes, types and scalar values, as JSON
    node: str | None  # the autograd node that made the call, or None in the forward pass
    bare: bool  # it neither allocated, launched nor called anything


class _Tensor:
    """A tensor, as a trace records it."""

    requires_grad = True

    def __init__(self, shape: Any, floating: bool = True, itemsize: int = 4) -> None:
        self.shape, self._floating, self.itemsize = tuple(map(int, shape)), floating, itemsize

    def numel(self) -> int:
        return prod(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def is_floating_point(self) -> bool:
        return self._floating


def _recurrent_network(passes: int) -> Callable[..., matrix.Work]:
    """cuDNN's and MIOpen's: all layers at once, with their weights in a list."""

    def rule(x: _Tensor, weights: list[_Tensor], *_: Any, **__: Any) -> matrix.Work:
        matrices = [weight.numel() for weight in weights if weight.dim() == 2]
        if not matrices:
            raise ValueError("a trace leaves out the shapes in a long list")
        return passes * prod(x.shape[:-1]) * sum(matrices), 0

    return rule


_RULES = matrix.RULES | {
    f"{library}_rnn{suffix}": _recurrent_network(passes)
    for library in ("_cudnn", "miopen")
    for suffix, passes in (("", 1), ("_backward", 2))
}


@cache
def _rule(name: str) -> Callable[..., matrix.Work] | None:
    if not name.startswith("aten::") or name.replace("::", ".") in special.RULES:
        return special.RULES.get(name.replace("::", "."))
    short = name.removeprefix("aten::").removesuffix("_")
    rule = _RULES.get(short) or elementwise.rule_by_name(short)
    return rule or (elementwise.each_output if _POINTWISE.fullmatch(short) else None)


def does_work(name: str) -> bool:
    return _rule(name) is not None or bool(_WITHOUT_RULE.match(name))


def step_work(step: int, calls: Counter[OperatorCall]) -> StepWork:
    work, uncounted, kinds = StepWork(step=step), set(), Counter[str]()
    for call, count in calls.items():
        cost = _cost(call)
        if cost is None:
            is_triton = call.name.startswith("triton_")
            uncounted.add("Triton kernels" if is_triton else call.name.replace("::", "."))
            continue
        macs, flops = count * cost[0], count * (2 * cost[0] + cost[1])
        if macs:
            kinds[matrix.kind(call.name, _dtype(call))] += macs
        if call.node is None:
            work.forward_macs += macs
            work.forward_flops += flops
        else:
            work.backward_macs += macs
            work.backward_flops += flops
            work.all_gradients |= bool(_FUSED_BACKWARD.search(call.name))
    work.uncounted, work.macs_by_kind = sorted(uncounted), dict(kinds)
    return work


def rates(calls: Mapping[OperatorCall, tuple[int, float]]) -> list[Rate]:
    """By operator and kind of work, the longest first. Bytes are of the inputs and the result."""
    found: dict[tuple[str, str], Rate] = {}
    for call, (count, us) in calls.items():
        if (cost := _cost(call)) and any(cost):
            args = _arguments(call)
            tensors = [arg for arg in args if isinstance(arg, _Tensor)]
            # A backward operator writes the gradients of the inputs that follow its first.
            result = tensors[1:3] if "_backward" in call.name else [_result(_short(call), args)]
            moved = sum(t.numel() * t.itemsize for t in tensors)
            moved += sum(t.numel() for t in result if t) * (tensors[0].itemsize if tensors else 0)
            kind = matrix.kind(call.name, _dtype(call))
            rate = found.setdefault((call.name, kind), Rate(call.name, kind, 0, 0, 0.0))
            rate.flops += count * (2 * cost[0] + cost[1])
            rate.bytes, rate.us = rate.bytes + count * moved, round(rate.us + us, 3)
    return sorted(found.values(), key=lambda rate: -rate.us)[:_MOST_RATES]


def _arguments(call: OperatorCall) -> list[Any]:
    dims, kinds, values = (msgspec.json.decode(text or b"[]") for text in call.inputs)
    return list(map(_argument, dims, kinds, values or repeat("")))  # older traces have no values


def _short(call: OperatorCall) -> str:
    return call.name.removeprefix("aten::").rstrip("_")


def _dtype(call: OperatorCall) -> str:
    first: str = next(iter(msgspec.json.decode(call.inputs[1] or b"[]")), "")
    return _DTYPES.get(first, first)


def _cost(call: OperatorCall) -> matrix.Work | None:
    rule = _rule(call.name)
    if rule is None or rule is elementwise.free:
        return None if rule is None else (0, 0)
    try:
        args = _arguments(call)
        macs, flops = rule(*args, out=_result(_short(call), args))
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return None  # the trace lacks what the rule needs
    if macs and call.node and call.bare:
        return 0, 0  # activation checkpointing stops before a product whose result it does not need
    is_product = call.name == "aten::mul" and (call.node or "").startswith(matrix.VECTOR_PRODUCTS)
    work = (int(flops), 0) if is_product else (int(macs), int(flops))
    is_complex = _dtype(call).startswith("complex")
    return special.in_real_terms(call.name.replace("::", "."), work) if is_complex else work


def _argument(dims: Any, kind: str, value: str) -> Any:
    if kind == "TensorList":
        return [_Tensor(shape) for shape in dims]
    if kind in ("Scalar", "ScalarList", "GenericList", ""):
        try:
            return ast.literal_eval(value)
        except (SyntaxError, ValueError):  # None, or a number such as inf
            return None
    return _Tensor(dims, kind not in _INTEGER_TYPES, _ITEMSIZES.get(kind, 4))


def _result(name: str, args: list[Any]) -> _Tensor | None:
    """As far as a rule reads it, which is mostly its number of elements."""
    tensors = [arg.shape for arg in args if is_operand(arg)]
    if name in ("addmm", "_addmm_activation", "baddbmm"):
        return _Tensor((*tensors[1][:-1], tensors[2][-1]))
    if name in ("addbmm", "addmv"):
        return _Tensor((tensors[1][-2], *tensors[2][2:]))
    if name == "addr":
        return _Tensor(tensors[1] + tensors[2])
    if name in ("_cdist_forward", "_euclidean_dist"):
        return _Tensor((*tensors[0][:-1], tensors[1][-2]))
    if name.startswith("_weight_int"):
        return _Tensor((tensors[0][0], tensors[2][-2 if len(tensors[2]) > 1 else 0]))
    if name in ("convolution", "_convolution", "convolution_overrideable"):
        return _convolved(*args[:9])
    if name == "conv_tbc":
        (length, batch, _), (window, _, channels) = tensors[:2]
        return _Tensor((length + 2 * args[3] - window + 1, batch, channels))
    if match := re.fullmatch(r"(max|avg)_pool(\d)d(_with_indices)?", name):
        dilation = args[4] if match[1] == "max" else [1]
        kept = tensors[0][: -int(match[2])]
        sides = _slid(tensors[0][len(kept) :], args[1], args[2] or args[1], args[3], dilation)
        return _Tensor((*kept, *sides))
    if re.fullmatch(r"_?upsample_\w+\dd(_aa)?", name):  # by a size, or else by factors
        return _Tensor((*tensors[0][:2], *(args[1] or np.multiply(tensors[0][2:], args[-1]))))
    if name.endswith(("pool2d_backward", "pool3d_backward")):
        return _Tensor(tensors[1])
    try:
        return _Tensor(np.broadcast_shapes(*tensors))
    except ValueError:
        return _Tensor(tensors[0])


def _slid(sides: Any, window: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """How many positions a sliding window takes along each side."""
    reach = np.multiply(dilation, np.subtract(window, 1)) + 1
    return (np.add(sides, np.multiply(2, padding)) - reach) // stride + 1


def _convolved(
    x: _Tensor,
    weight: _Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> _Tensor:
    sides, window = np.array(x.shape[2:]), np.array(weight.shape[2:])
    if not transposed:
        return _Tensor(
            (x.shape[0], weight.shape[0], *_slid(sides, window, stride, padding, dilation))
        )
    grown = (sides - 1) * stride - 2 * np.array(padding) + (window - 1) * dilation + 1
    return _Tensor((x.shape[0], weight.shape[1] * groups, *(grown + output_padding)))
