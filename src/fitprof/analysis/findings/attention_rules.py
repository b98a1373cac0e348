"""Rules about attention that builds its whole matrix of scores, where a fused kernel would not."""

from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.record import graph

_FUSED_ATTENTION = 1.5  # times its FLOPs' time, for a fused kernel
_PRODUCTS = ("aten::bmm", "aten::baddbmm", "aten::matmul", "aten::einsum")
_ON_SCORES = ("softmax", "masked_fill", "dropout", "where", "mul", "div", "add", "mean", "to")


def math_attention(step: TracedStep) -> Finding | None:
    costs, why = step.with_role(graph.MATH_ATTENTION), step.graph.math_attention
    needed_ms = _FUSED_ATTENTION * sum(cost.compute_ms or 0.0 for cost in costs)
    gain_ms = step.price(graph.MATH_ATTENTION, max(0.0, step.spent_ms(costs) - needed_ms))
    if not matters(gain_ms, step.step_ms):
        return None
    where = step.most(costs, lambda part: part.where)
    most_ms = max(gain_ms, sum(cost.ms for cost in costs))
    at = f" at {step.line(where)}" if where else ""
    evidence = (
        f"scaled_dot_product_attention falls back to the math kernel{at}"
        f"{f', since {why}' if why else ''}. With its backward pass it takes "
        f"{step.of_step(most_ms)}."
    )
    if why and "dropout" in why:
        advice = "Set the attention's dropout to 0, if the model trains well without it."
        return Finding("math_attention", evidence, advice, most_ms, where, TIP, gain_ms)
    advice = (
        "Give it (batch, heads, length, size) tensors of one dtype and a mask without a gradient, "
        "and check that no sdpa_kernel() or backend flag disables the fused kernels."
    )
    return Finding("math_attention", evidence, advice, most_ms, where, expected_ms=gain_ms)


def _calls(costs: list[Cost], *origins: str) -> float:
    return sum(
        c.part.calls for c in costs if c.part.phase == "forward" and c.part.origin in origins
    )


def unfused_attention(step: TracedStep) -> Finding | None:
    """A function with a softmax between two matmuls: its own, or nn.MultiheadAttention's."""
    origins = (*_PRODUCTS, *(f"aten::{name}{end}" for name in _ON_SCORES for end in ("", "_")))
    costs = [c for c in step.with_role(graph.NEEDED, graph.COPY) if c.part.origin in origins]
    for key, group in step.grouped(costs, lambda part: step.function(part.where)).items():
        if not 0 < 2 * _calls(group, "aten::softmax") <= _calls(group, *_PRODUCTS):
            continue
        spent_ms, needed_ms = sum(c.ms for c in group), sum(c.compute_ms or 0.0 for c in group)
        gain_ms = step.price(key, max(0.0, spent_ms - _FUSED_ATTENTION * needed_ms))
        if matters(gain_ms, step.step_ms, least_share=0.2):
            return _unfused(step, group, spent_ms, gain_ms)
    return None


def _unfused(step: TracedStep, costs: list[Cost], spent_ms: float, gain_ms: float) -> Finding:
    softmax = max((c for c in costs if c.part.origin == "aten::softmax"), key=lambda c: c.ms).part
    where = softmax.where or ""
    evidence = (
        f"The attention at {step.line(where)} builds all its scores, without a fused kernel. With "
        f"its backward pass it takes {step.of_step(spent_ms)}."
    )
    advice = "Use F.scaled_dot_product_attention in place of the matmuls and the softmax."
    if softmax.in_layer:
        advice = "Call nn.MultiheadAttention with need_weights=False, unless you use the weights."
    elif "eager_attention" in step.line(where):
        advice = "Load the model with attn_implementation='sdpa', and without output_attentions."
    # The CPU's fused kernel has no dropout, and a library's own attention may have no other form.
    drops = not step.on_device and any(
        "dropout" in c.part.origin and c.ms > 0.05 * spent_ms for c in costs
    )
    fixed = graph.is_installed(where) and "eager_attention" not in step.line(where)
    kind: Kind = TIP if drops or fixed else FAULT
    return Finding("math_attention", evidence, advice, spent_ms, where, kind, gain_ms)


RULES = (math_attention, unfused_attention)
