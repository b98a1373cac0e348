"""Rules about the work that the model is given: its precision, its padding and its batch."""

from fitprof.analysis import roofline
from fitprof.analysis.findings.finding import Finding, matters
from fitprof.analysis.findings.options import mixed_precision, option
from fitprof.analysis.units import count, ms, share
from fitprof.record.parts import Record, Steps

_LEAST_PADDING, _SMALL_BATCH = 0.3, 16
# Casting costs time too, so a small gain in the matmul rate would be none in the step.
_CLEARLY_FASTER, _CLEARLY_SLOWER = 2.5, 1.5


def slow_precision(record: Record, steps: Steps) -> Finding | None:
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
    else:
        better = "bfloat16" if roofline.peak_for("matrix bfloat16", limits) else "float16"
        rate, mixed = roofline.peak_for(f"matrix {better}", limits) or 0.0, mixed_precision(setup)
        if used != "float32" or mixed is None or rate < _CLEARLY_FASTER * own:
            return None
        advice = f"Train with {mixed}, and check the loss."
    if steps.macs is None and better != "float32":
        return None
    # At its own peak, the matmuls take at least this much of forward and backward.
    matmul_ms = passes_ms if steps.macs is None else min(passes_ms, 2000 * steps.macs / own)
    if not matters(matmul_ms * (1 - own / rate), steps.total_ms, least_share=0.15):
        return None
    how = "measured" if limits.measured else "from its datasheet"
    emulated = f", so it emulates {used}" if better == "float32" and "16" in used else ""
    evidence = (
        f"This device runs matmuls at {count(own, 'FLOP/s')} in {used}, and at "
        f"{count(rate, 'FLOP/s')} in {better} ({how}){emulated}."
    )
    return Finding("slow_precision", evidence, advice, passes_ms * (1 - own / rate))


def padding(record: Record, steps: Steps) -> Finding | None:
    part = record.padding or 0.0
    cost_ms = part * roofline.passes_ms(record)
    if part < _LEAST_PADDING or not matters(cost_ms, steps.total_ms):
        return None
    evidence = f"The attention mask shows that {share(part)} of the tokens are padding."
    advice = "Pad each batch only to its longest sample, and group samples of similar length."
    return Finding("padding", evidence, advice, cost_ms)


def small_batch(record: Record, steps: Steps) -> Finding | None:
    """Only where the lines have been sampled, which rules out that one of them takes the time."""
    achieved, samples = roofline.of_passes(record), steps.samples
    if not (record.stacks and achieved and achieved.of_limit and samples) or samples > _SMALL_BATCH:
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
    return Finding("small_batch", evidence, advice, 0.75 * fixed_ms)


RULES = (slow_precision, padding, small_batch)
