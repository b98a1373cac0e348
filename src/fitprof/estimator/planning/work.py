"""The GPU kernels of each operator, with the bytes that they move and their FLOPs.

Matmuls are counted as a GPU runs them, in whole tiles and on all its multiprocessors.
"""

import re
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from fitprof.estimator.devices.allocator import round_up
from fitprof.estimator.tape import KernelCall, Layout

# How a kernel reads memory. These, and the kinds of arithmetic, name fields of `Constants`.
STREAMING, STRIDED = "streaming", "strided"
_TILE, _LEAST_TILE, _DEPTH_OF_A_TILE = 128, 32, 1024  # a longer sum is split among several
_DIRECT, _FEW_TILES = (4, 8, 16, 32), 8  # cuDNN has fast kernels for groups of these widths
_LARGEST_FAST_WINDOW = 7 * 7  # and for depthwise convolutions up to this one


class KernelWork(NamedTuple):
    """One kernel."""

    access: str
    bytes: float
    arithmetic: str = "matmul"
    flops: float = 0
    dtype: str = "float32"  # whose peak its FLOPs go by


Rule = Callable[[KernelCall, int], Iterator[KernelWork]]


def _moved(*tensors: Layout) -> int:
    return sum(tensor.stored_bytes for tensor in tensors)


def _tiled_flops(count: int, rows: int, columns: int, depth: int, multiprocessors: int) -> float:
    """Of `count` matmuls. In the last wave of tiles, half the multiprocessors are idle."""
    rows, columns = round_up(rows, _LEAST_TILE), round_up(columns, _LEAST_TILE)
    depth = round_up(depth, _LEAST_TILE)
    tiles = count * -(-rows // _TILE) * -(-columns // _TILE) * max(1, depth / _DEPTH_OF_A_TILE)
    return 2 * count * rows * columns * depth * (1 + multiprocessors / 2 / max(1, tiles))


def _matmul(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    left, right = call.inputs[-2:]
    *count, rows, depth = left.shape
    flops = _tiled_flops(prod(count), rows, right.shape[-1], depth, multiprocessors)
    yield KernelWork(STREAMING, _moved(*call.inputs, *call.outputs), "matmul", flops, left.dtype)


def _is_channels_last(tensor: Layout) -> bool:
    return len(tensor.shape) > 2 and tensor.strides[1] == 1 and tensor.shape[1] > 1


def _convolution(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """A matmul for each result: of the output, or of the input's and the weight's gradients."""
    backward = call.name.endswith("backward")
    y, x, weight = call.inputs[:3] if backward else (call.outputs[0], *call.inputs[:2])
    wanted, groups = call.options.get("output_mask", [1, 0, 0]), call.options["groups"]
    assert isinstance(wanted, list) and isinstance(groups, int)
    last = _is_channels_last(x) or _is_channels_last(y)
    if call.options["transposed"]:
        x, y = y, x
    positions, window = y.elements // max(1, y.shape[1]), prod(weight.shape[2:])
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    forward = (positions, outputs, round_up(inputs, 4) * window)
    to_input = (positions, inputs, round_up(outputs, 4) * window)
    to_weight = (outputs, inputs * window, positions)
    matmuls = [s for s, on in zip((to_input, to_weight), wanted) if on] if backward else [forward]
    aligned = not any(channels % 8 for channels in (x.shape[1], y.shape[1]) if channels > 4)
    for shape in matmuls:
        if inputs == 1 and groups > 1:
            access = "depthwise_last" if last else STRIDED
            rate = "depthwise" if window <= _LARGEST_FAST_WINDOW else "wide_depthwise"
            yield KernelWork(access, _moved(x, y), rate, 2 * y.elements * window)
        elif last and groups > 1 and inputs == outputs in _DIRECT and x.shape[1] % _TILE == 0:
            flops = 2.0 * y.elements * inputs * window
            yield KernelWork(STRIDED, _moved(x, y), "convolution", flops, x.dtype)
        elif last and groups > 1 and shape is to_weight:
            # This sum is not split, so a few small groups leave multiprocessors idle.
            tiles = groups * -(-outputs // (_TILE // 2)) * -(-inputs // (_TILE // 2))
            flops = 2.0 * groups * round_up(outputs, 8) * round_up(inputs, 8) * window * positions
            yield KernelWork(STRIDED, _moved(x, y), "grouped", flops * (1 + _FEW_TILES / tiles))
        else:
            flops = _tiled_flops(groups, *shape, multiprocessors)
            yield KernelWork(STRIDED, _moved(x, y, weight), "convolution", flops, x.dtype)
            plain_matmul = window == 1 and shape is not to_weight
            if x.itemsize == 2 and not (aligned and (last or plain_matmul)):
                # Tensor cores want channels last, in eights, so the operands are copied.
                yield KernelWork(STRIDED, 2 * _moved(x, y))
    if wanted[2] or (not backward and len(call.inputs) > 2):  # the bias has a kernel of its own
        yield KernelWork(STRIDED, _moved(y) * (1 if backward else 2))


def _attention(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """The backward pass computes the scores again. A causal mask saves the tiles that it hides."""
    backward = call.name.endswith("backward")
    query, key, value = call.inputs[backward:][:3]
    rows, columns = round_up(query.shape[-2], _TILE // 2), round_up(key.shape[-2], _TILE // 2)
    scores = prod(query.shape[:-2]) * rows * columns
    if call.options.get("is_causal"):
        scores = min(scores, scores * (rows + 2 * _TILE) // (2 * rows))
    widths = round_up(query.shape[-1], _LEAST_TILE) + round_up(value.shape[-1], _LEAST_TILE)
    flops = 2 * scores * widths * (2.5 if backward else 1)
    yield KernelWork(
        STREAMING, _moved(*call.inputs, *call.outputs), "attention", flops, query.dtype
    )


def _batch_norm(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """Channels first, a multiprocessor takes a whole channel, and reads it twice."""
    x = call.inputs[call.name.endswith("backward")]
    if _is_channels_last(x):
        yield KernelWork(STRIDED, _moved(*call.inputs, *call.outputs))
    else:
        moved = 2 * _moved(*call.inputs) + _moved(*call.outputs)
        yield KernelWork("batch_norm", moved * max(1, multiprocessors / max(1, x.shape[1])))


def _norm(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """It reads its tensors once for the statistics, and again for the result."""
    yield KernelWork(STRIDED, 2 * _moved(*call.inputs) + _moved(*call.outputs))


def _moving(access: str) -> Rule:
    def rule(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
        yield KernelWork(access, _moved(*call.inputs, *call.outputs))

    return rule


def _filling(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    yield KernelWork(STREAMING, _moved(*call.outputs))


def _gathering(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """It reads no more than it writes, however large its table is."""
    yield KernelWork(STRIDED, 2 * _moved(*call.outputs))


def _scattering(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """In place, it touches only what its last operand covers."""
    yield KernelWork(STRIDED, 3 * _moved(*call.inputs[1:]))


def _elementwise(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    """Only operands of one dense layout are read in wide pieces."""
    inputs = call.inputs[1:] if call.name == "aten.copy_" else call.inputs
    tensors = [tensor for tensor in (*inputs, *call.outputs) if tensor.shape]
    layouts = {tuple(s for n, s in zip(t.shape, t.strides) if n > 1) for t in tensors}
    alike = len(layouts) <= 1 and len({tensor.elements for tensor in tensors}) <= 1
    yield KernelWork(STREAMING if alike else STRIDED, _moved(*tensors))


def _by_count(call: KernelCall, multiprocessors: int) -> Iterator[KernelWork]:
    moved = _moved(*call.inputs, *call.outputs)
    yield KernelWork(STREAMING, moved, "matmul", 2 * (call.macs or 0), call.inputs[0].dtype)


# The first pattern that matches the whole name gives the rule.
_RULES: list[tuple[str, Rule]] = [
    (r"mm|addmm|bmm|baddbmm|_addmm_activation", _matmul),
    (r"convolution(_backward)?", _convolution),
    (r"_scaled_dot_product_\w+", _attention),
    (r"native_batch_norm(_backward)?", _batch_norm),
    (r"(native_(layer|group)|_fused_rms)_norm(_backward)?", _norm),
    (
        r"_(log_|safe_)?softmax(_backward_data)?|sum|mean|var(_mean)?|std|a?m(ax|in)|\w*_norm",
        _moving(STRIDED),
    ),
    (r"\w*pool\w*|_?upsample\w*", _moving(STRIDED)),
    (
        r"(new_)?(zeros|ones|full)(_like)?|zero_|fill_|rand\w*|(normal|uniform|bernoulli)_|nll_loss_backward",
        _filling,
    ),
    (r"embedding|index(_select)?|gather|nll_loss_forward", _gathering),
    (r"(index_(put|add|copy|fill)|_index_put_impl|scatter(_add)?)_", _scattering),
    (r"_foreach_\w+|_fused_\w+_|cat|stack", _moving(STREAMING)),
]


def kernels(call: KernelCall, multiprocessors: int) -> list[KernelWork]:
    if not any(tensor.elements for tensor in (*call.inputs, *call.outputs)):
        return []
    name = call.name.removeprefix("aten.")
    matches = (rule for pattern, rule in _RULES if re.fullmatch(pattern, name))
    rule = next(matches, _by_count if call.macs else _elementwise)
    # The ranks that divide a kernel work as one GPU with all their multiprocessors.
    ranks, copied_bytes = call.ranks, call.whole_bytes * (call.ranks - 1)
    return [
        kernel._replace(bytes=(kernel.bytes + copied_bytes) / ranks, flops=kernel.flops / ranks)
        for kernel in rule(call, multiprocessors * ranks)
    ]
