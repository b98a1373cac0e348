"""Rules about the work that the model is given: its precision, its padding and its batch."""

from fitprof.analysis import roofline
from fitprof.analysis.findings.finding import FAULT, TIP, Finding, matters
from fitprof.analysis.findings.options import mixed_precision, option
from fitprof.analysis.findings.traced_step import TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.units import count, ms, share
from fitprof.record.parts import Record, Steps

_LEAST_PADDING, _SMALL_BATCH = 0.3, 16
# Casting costs time too, so a small gain in the matmul rate would be none in the step.
_CLEARLY_FASTER, _CLEARLY_SLOWER = 2.5, 1.5
_CAST_MS = 0.03  # of the host, for the casts around one matmul


def slow_precision(record: Record, steps: Steps, step: TracedStep | None) -> Finding | None:
    limits, setup, used = record.limits, record.setup, roofline.main_type(record)
    if limits is None:
        return None
    own = roofline.step_peak(record) if not limits.measured else None
    own = own or roofline.peak_for(f"matrix {used}", limits)
    plain, passes_ms = roofline.peak_for("matrix float32", limits), roofline.passes_ms(record)
    if used == "bfloat16" and own is None:
        evidence = f"{setup.device} has no bfloat16 units, so that type is emulated."
        return Finding(
            "slow_precision", evidence, f"Train with {option(setup, 'fp16')}.", passes_ms
        )
    if own is None or plain is None:
        return None
    if used != "float32" and plain > _CLEARLY_SLOWER * own:
        better, rate = "float32", plain
        advice = f"Train in float32: {option(setup, 'fp32')}."
        if used == "float64" and not (setup.loop is None and "64" in (setup.precision or "")):
            advice = "Convert the model and the data to float32; NumPy's default is float64."
    else:
        better = "bfloat16" if roofline.peak_for("matrix bfloat16", limits) else "float16"
        rate, mixed = roofline.peak_for(f"matrix {better}", limits) or 0.0, mixed_precision(setup)
        if used != "float32" or mixed is None or rate < _CLEARLY_FASTER * own:
            return None
        advice = f"Train with {mixed}, and check the loss."
    if steps.macs is None and step is None and better != "float32":
        return None
    # At its own peak, the matmuls take at least this much of forward and backward.
    matmul_ms = passes_ms if steps.macs is None else min(passes_ms, 2000 * steps.macs / own)
    if not matters(matmul_ms * (1 - own / rate), steps.total_ms, least_share=0.15):
        return None
    lower, most_ms = used == "float32", passes_ms * (1 - own / rate)
    gain_ms = _gain_ms(step, own / rate, casts=lower) if step else None
    if gain_ms is not None and not matters(gain_ms, steps.total_ms, least_share=0.15):
        return None
    how = "measured" if limits.measured else "from its datasheet"
    emulated = f", so it emulates {used}" if better == "float32" and "16" in used else ""
    evidence = (
        f"This device runs matmuls at {count(own, 'FLOP/s')} in {used}, and at "
        f"{count(rate, 'FLOP/s')} in {better} ({how}){emulated}."
    )
    return Finding(
        "slow_precision", evidence, advice, most_ms, None, TIP if lower else FAULT, gain_ms
    )


def _gain_ms(step: TracedStep, left: float, casts: bool) -> float | None:
    """Only a matmul's FLOPs get faster. Autocast adds calls, which copy its inputs."""
    matmuls = [cost for cost in step.costs if cost.part.kind]
    if not (matmuls and step.limits):
        return None
    gain_ms = sum((cost.compute_ms or 0.0) * (1 - left) for cost in matmuls)
    if casts:
        gain_ms -= 1000 * sum(cost.part.bytes for cost in matmuls) / step.limits.bytes_per_s
        gain_ms -= _CAST_MS * sum(cost.part.calls for cost in matmuls) * (not step.on_device)
    passes_ms = sum(step.price(keys.phase(name), gain_ms) for name in ("forward", "backward"))
    return max(0.0, min(gain_ms, passes_ms))


def padding(record: Record, steps: Steps, step: TracedStep | None) -> Finding | None:
    part = record.padding or 0.0
    cost_ms = part * roofline.passes_ms(record)
    if part < _LEAST_PADDING or not matters(cost_ms, steps.total_ms):
        return None
    evidence = f"The attention mask shows that {share(part)} of the tokens are padding."
    needless = part if record.needless_padding is None else record.needless_padding
    gain_ms = needless * roofline.passes_ms(record)
    if matters(gain_ms, steps.total_ms, least_share=0.15):
        advice = f"Pad each batch only to its longest sample{option(record.setup, 'pad')}."
        known = record.needless_padding is not None
        return Finding("padding", evidence, advice, cost_ms, expected_ms=gain_ms if known else None)
    grouping = record.conditions and record.conditions.length_grouping
    advice = (
        "Batch samples of similar length together, with a sampler that sorts them into buckets."
    )
    if grouping is not None:
        advice = f"Batch samples of similar length together: set {grouping} in TrainingArguments."
        advice = advice if grouping else "Pack several samples into each sequence."
    evidence += " Batches end with their longest sample, so the samples' lengths differ."
    return Finding("padding", evidence, advice, cost_ms, kind=TIP)


def small_batch(record: Record, steps: Steps, step: TracedStep | None) -> Finding | None:
    """Only where the lines have been sampled, which rules out that one of them takes the time."""
    achieved, samples = roofline.of_passes(record), steps.samples
    if not (record.stacks and achieved and achieved.of_limit and samples) or samples > _SMALL_BATCH:
        return None
    if step and matters(step.unexplained_ms, steps.total_ms, least_share=0.2):
        return None
    work_ms = achieved.of_limit * roofline.passes_ms(record)
    fixed_ms = steps.total_ms - steps.phases_ms.get("loader", 0.0) - work_ms
    if work_ms > 0.02 * steps.total_ms or not matters(fixed_ms, steps.total_ms, least_share=0.6):
        return None
    evidence = (
        f"At the device's peak speed, {samples:.3g} samples would take {ms(work_ms)} of a "
        f"{ms(steps.total_ms)} step. The rest is the overhead of operator calls and the loop."
    )
    advice = f"Try a batch of {4 * round(samples)} or more. That changes the training results."
    return Finding("small_batch", evidence, advice, 0.75 * fixed_ms, kind=TIP)


RULES = (slow_precision, padding, small_batch)
