"""Rules about the parts of a step."""

from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.line_rules import where, with_lines
from fitprof.analysis.findings.options import can_fuse, option
from fitprof.analysis.findings.traced_step import TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.units import ms, plural, share
from fitprof.record.conditions import Conditions
from fitprof.record.parts import LOGGING, PHASES, REDUCING, Record, Steps

_MANY_GROUPS, _GROUP_MS = 30, 0.5  # an optimizer that takes longer for each is busy with its bytes
_LESS_OFTEN = 0.9  # what is saved by doing a thing in one step of ten
_FUSED_LEFT = 0.3  # of an optimizer's time: one pass over its tensors in place of about ten
_WORTH_FUSING = 0.28  # of a step; a smaller gain is a tip, since fused kernels round differently


def takes(what: str, cost_ms: float, steps: Steps) -> str:
    part = share(cost_ms / steps.total_ms)
    return f"{what} takes {part} of a step ({ms(cost_ms)} of {ms(steps.total_ms)})"


def one_collection_ms(record: Record, steps: Steps, phase: str) -> float:
    """What a phase's mean owes to one full garbage collection, which comes in most runs."""
    longest_ms, place = record.garbage.longest_ms if record.garbage else 0.0, PHASES.index(phase)
    sums = sorted(p.phases_ms[place] * p.clean for p in record.series if p.phases_ms)
    alone = len(sums) > 1 and sums[-1] - sums[-2] > 0.7 * longest_ms
    return longest_ms / steps.count * alone


def slow_transfer(record: Record, steps: Steps) -> Finding | None:
    cost_ms, setup = steps.phases_ms.get("transfer", 0.0), record.setup
    if not matters(cost_ms - one_collection_ms(record, steps, "transfer"), steps.total_ms):
        return None
    advice = "Move work out of the batch transfer hooks and into the data loader's workers."
    if setup.device_type == "cuda":
        advice = (
            f"Set {option(setup, 'pin')} {option(setup, 'on the loader')}, for faster copies."
            if setup.pin_memory is False
            else "Send fewer bytes: keep images as uint8 and convert them on the device."
        )
    evidence = takes("Moving the batch to the device", cost_ms, steps)
    lines = (line for line in record.lines if line.phase == "transfer")
    return with_lines(Finding("slow_transfer", evidence + ".", advice, cost_ms), lines)


def _many_groups(record: Record, steps: Steps) -> Finding | None:
    """An optimizer that works on lists of tensors launches its kernels once for each group."""
    found, cost_ms = record.conditions or Conditions(), steps.phases_ms.get("optimizer", 0.0)
    groups, tensors = found.parameter_groups or 0, found.optimized_tensors or 0
    if record.setup.optimizer_kernels == "loop" or groups < max(_MANY_GROUPS, tensors / 3):
        return None
    if not matters(cost_ms, steps.total_ms, least_share=0.15) or cost_ms > _GROUP_MS * groups:
        return None
    evidence = (
        f"{takes('The optimizer', cost_ms, steps)}. It has {groups:,} parameter groups for "
        f"{tensors:,} tensors, and launches its kernels for each group."
    )
    advice = "Merge the parameter groups that have the same learning rate and weight decay."
    return Finding("slow_optimizer", evidence, advice, cost_ms, expected_ms=0.9 * cost_ms)


def slow_optimizer(record: Record, steps: Steps) -> Finding | None:
    if found := _many_groups(record, steps):
        return found
    cost_ms, setup = steps.phases_ms.get("optimizer", 0.0), record.setup
    if not matters(cost_ms, steps.total_ms, least_share=0.3):
        return None
    evidence = takes(f"The optimizer ({setup.optimizer or 'unknown'})", cost_ms, steps) + "."
    lines = [line for line in record.lines if line.phase == "optimizer"]
    if can_fuse(setup):
        gain_ms = (1 - _FUSED_LEFT) * cost_ms
        kind: Kind = FAULT if matters(gain_ms, steps.total_ms, _WORTH_FUSING) else TIP
        advice = option(setup, "fuse", setup.optimizer) + "."
        return Finding("slow_optimizer", evidence, advice, cost_ms, None, kind, gain_ms)
    twice = 2 * (setup.accumulate_grad_batches or 1)
    advice = f"Step less often, with a larger batch or {option(setup, 'accumulate', twice)}."
    finding = Finding("slow_optimizer", evidence, advice, cost_ms, None, TIP, cost_ms / 2)
    return with_lines(finding, lines if 2 * sum(line.ms for line in lines) > cost_ms else [])


def slow_hooks(record: Record, steps: Steps, step: TracedStep | None) -> Finding | None:
    setup = record.setup
    # Without a logger, the time after the hooks is Lightning's own, or a wait for other ranks.
    hooks = {name: t for name, t in steps.hooks_ms.items() if name != LOGGING or setup.loggers}
    if not hooks:
        return None
    name = max(hooks, key=hooks.__getitem__)
    cost_ms, lines = hooks[name], [line for line in record.lines if line.hook == name]
    if step and step.on_device and lines:  # the device may wait for it in a later phase
        cost_ms = max(cost_ms, step.price(keys.line(where(lines[0])), lines[0].ms))
    if not matters(cost_ms - one_collection_ms(record, steps, "other"), steps.total_ms):
        return None
    if name == LOGGING:
        every = setup.log_every_n_steps or 1
        name = f"Logging to {setup.loggers} every {plural(every, 'step')}"
        advice = f"Log less often: {option(setup, 'log every', max(50, 10 * every))}."
    elif name == REDUCING:
        advice = "Synchronise the ranks only once per epoch: on_step=False, on_epoch=True."
    elif "ProgressBar" in name:
        advice = "Raise the progress bar's refresh_rate, or set enable_progress_bar=False."
    else:
        advice = f"Do the work in {name} only every N steps, or in a background thread."
    evidence = takes(name, cost_ms, steps) + "."
    finding = Finding("slow_hooks", evidence, advice, cost_ms, expected_ms=_LESS_OFTEN * cost_ms)
    return with_lines(finding, lines)


RULES = (slow_transfer, slow_optimizer)
