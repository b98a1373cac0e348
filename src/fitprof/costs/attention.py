"""Cost rules for fused attention.

A causal mask counts in full, as it does in published MFUs, and so does a mask that is a tensor.
A sliding window counts only its keys, and packed texts attend only to themselves.
"""

from math import prod
from typing import Any

from fitprof.costs.matrix import SOFTMAX_FLOPS
from fitprof.costs.operand import Rule, Work, is_operand

_HEADS_FIRST, _LENGTH_FIRST = -2, -3  # the dimension that counts the keys
# Each operator's arguments, as far as they matter. `starts` are the offsets of packed texts.
_QKV, _WINDOW = "query key value", "window_size_left window_size_right"
_PACKING = "starts _ _ longest"
_FORWARD = {
    "aten._flash_attention_forward": f"{_QKV} {_PACKING} _ is_causal _ _ {_WINDOW}",
    "aten._efficient_attention_forward": f"{_QKV} _ {_PACKING} _ _ _ _ _ window_size",
    "torch_attn._varlen_attn": f"{_QKV} {_PACKING} is_causal _ window_size",
    "flash_attn._flash_attn_forward": f"{_QKV} _ _ is_causal {_WINDOW}",
    "flash_attn._flash_attn_varlen_forward": f"{_QKV} {_PACKING} _ _ is_causal {_WINDOW}",
}
_BACKWARD = {
    "aten._flash_attention_backward": f"_ {_QKV} _ _ {_PACKING} _ is_causal _ _ _ {_WINDOW}",
    "aten._efficient_attention_backward": f"_ {_QKV} _ _ {_PACKING} _ _ _ _ _ _ _ _ window_size",
    "torch_attn._varlen_attn_backward": f"_ {_QKV} _ _ {_PACKING} is_causal _ _ window_size",
    "flash_attn._flash_attn_backward": f"_ {_QKV} _ _ _ _ _ _ _ is_causal {_WINDOW}",
    "flash_attn._flash_attn_varlen_backward": (
        f"_ {_QKV} _ _ _ _ _ {_PACKING} _ _ is_causal {_WINDOW}"
    ),
}
_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")


def _window(call: dict[str, Any]) -> int | None:
    """The keys that one query sees."""
    size = call.get("window_size") or [call.get(name) for name in _WINDOW.split()]
    if isinstance(size, int):
        return size
    left, right = (-1 if side is None else side for side in size)
    right = 0 if call.get("is_causal") else right
    return None if min(left, right) < 0 else left + 1 + right


def _mean_keys(total: int, texts: int, longest: int) -> float:
    """Of packed texts. Their lengths are values, so this is halfway between the two bounds."""
    longest = min(longest, total)
    fewest = longest**2 + (total - longest) ** 2 / max(1, texts - 1)
    return (fewest / max(1, total) + longest) / 2


def _scores(call: dict[str, Any], length_dim: int) -> int:
    total, starts = call["key"].shape[length_dim], call.get("starts")
    texts = starts.numel() - 1 if is_operand(starts) else 0
    keys: float = _mean_keys(total, texts, call["longest"]) if texts > 0 else total
    queries: int = prod(call["query"].shape[:-1])
    return round(queries * min(keys, _window(call) or keys))


def _forward(names: str, length_dim: int) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Work:
        call = dict(zip(names.split(), args)) | kwargs
        scores, width = _scores(call, length_dim), call["query"].shape[-1] + call["value"].shape[-1]
        return scores * width, scores * (1 + SOFTMAX_FLOPS)

    return rule


def _backward(names: str, length_dim: int) -> Rule:
    """The gradients that are needed. A fused kernel's recomputing of the scores is not counted."""

    def rule(*args: Any, **kwargs: Any) -> Work:
        call = dict(zip(names.split(), args)) | kwargs
        scores, query, value = _scores(call, length_dim), call["query"], call["value"]
        through_scores = query.requires_grad + call["key"].requires_grad
        width = query.shape[-1] * through_scores
        width += value.shape[-1] * (value.requires_grad + bool(through_scores))
        return scores * width, scores * SOFTMAX_FLOPS * bool(through_scores)

    return rule


RULES = {name: _forward(names, _LENGTH_FIRST) for name, names in _FORWARD.items()}
RULES |= {name: _backward(names, _LENGTH_FIRST) for name, names in _BACKWARD.items()}
for _kernel in (*_KERNELS, "fused_attention_overrideable"):
    RULES[f"aten._scaled_dot_product_{_kernel}"] = _forward(_QKV, _HEADS_FIRST)
    RULES[f"aten._scaled_dot_product_{_kernel}_backward"] = _backward(f"_ {_QKV}", _HEADS_FIRST)
