"""A plan in words and as a table, for the terminal and for pages."""

from fitprof.analysis.units import ABSENT, count, ms, plural, seconds, share, size
from fitprof.record.plan import Option, PlanTable
from fitprof.render.views import Table, without_empty_columns

_HOURS_AS_DAYS, _SAME_TIME = 48, 0.005
_UNSET = ("1", "no")


def _strategy(option: Option) -> str:
    name = option.strategy or ("ddp" if option.data_parallel > 1 else "none")
    return f"{name} as one unit" if option.one_unit else name


def label(option: Option) -> str:
    parts = [f"{option.devices} × {option.gpu}"]
    parts += [_strategy(option)] * (_strategy(option) != "none") + [option.precision]
    parts += [f"tensor parallel {option.tensor_parallel}"] * (option.tensor_parallel > 1)
    parts += [f"pipeline parallel {option.pipeline_parallel}"] * (option.pipeline_parallel > 1)
    parts += ["master weights"] * option.master_weights
    parts += [f"{option.quantize} weights"] * bool(option.quantize)
    parts += [f"offload {option.offload}"] * bool(option.offload)
    parts += ["checkpointing"] * option.checkpointing
    parts += [f"accumulation {option.accumulation}"] * (option.accumulation > 1)
    return ", ".join(parts)


def _amount(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if value >= 99.5 else "<0.01" if 0 < value < 0.005 else f"{value:.2f}"


def _duration(hours: float) -> str:
    if hours >= _HOURS_AS_DAYS:
        return f"{hours / 24:,.1f} days"
    return f"{_amount(hours)} hours" if hours >= 1 else seconds(3600 * hours)


def _many(number: float) -> str:
    return f"{number:,.0f}" if number < 1e6 else count(number).replace("G", "B")


def job(plan: PlanTable) -> str:
    """The model, the job's size and the prices."""
    text = ""
    if plan.parameters:
        text = f"{plan.model or 'The model'} has {_many(plan.parameters)} parameters"
        trained = plan.trained_parameters
        text += (
            f", of which {_many(trained)} train. "
            if trained and trained != plan.parameters
            else ". "
        )
    if plan.batch_size:
        tokens = f" with {_many(plan.batch_tokens)} tokens in all" if plan.batch_tokens else ""
        text += f"One GPU's batch is {plural(plan.batch_size, 'sample')}{tokens}. "
    for amount, unit in ((plan.samples, "samples"), (plan.tokens, "tokens")):
        text += "" if amount is None else f"The job trains on {_many(amount)} {unit}. "
    if prices := [f"{price:g} for the {name}" for name, price in plan.prices.items()]:
        text += f"An hour of one GPU costs {', '.join(prices)}."
    return text.strip()


def setups(plan: PlanTable) -> list[tuple[str, str]]:
    """Each row's title and code. The recommended one comes first."""
    best = plan.recommended
    numbered = sorted(enumerate(plan.options, 1), key=lambda pair: pair[1] is not best)
    return [(f"Set-up of option {n}: {label(o)}", o.setup) for n, o in numbered if o.setup]


def recommendation(plan: PlanTable) -> str:
    best = plan.recommended
    if best is None:
        return _shortage(plan)
    memory = f"{size(best.reserved_bytes)} of the {size(best.available_bytes)} available"
    text = f"Use {label(best)}. {_reason(plan, best)}, and reserves {memory}."
    if best.step_ms is not None:
        text += f" A batch is predicted to take {ms(best.step_ms)} ± {best.expected_error:.0%}"
        text += f", and the job {_duration(best.hours)}" if best.hours is not None else ""
        text += f" at a cost of {_amount(best.cost)}." if best.cost is not None else "."
    return text


def _parts_ms(option: Option) -> dict[str, float]:
    """The time of all its GPUs for one batch, by what it goes to."""
    bubble = option.bubble_ms or 0
    parts = {
        "the forward and backward passes": (option.forward_ms or 0) + (option.backward_ms or 0),
        "the optimizer": option.optimizer_ms or 0,
        "communication": (option.communication_ms or 0) - bubble,
        "the pipeline's bubble": bubble,
    }
    return {name: ms * option.devices / option.data_parallel for name, ms in parts.items()}


def why(plan: PlanTable) -> str:
    """Why the recommended option beats the next layout of the same GPUs, and faster ones."""
    best = plan.recommended
    if best is None or not best.step_ms:
        return ""
    own, sentences = _parts_ms(best), []
    rivals = [
        (sum(_parts_ms(option).values()) / sum(own.values()) - 1, number, option)
        for number, option in enumerate(plan.options, 1)
        if option.step_ms and (option.gpu, option.devices) == (best.gpu, best.devices)
    ]
    slower = (each for each in rivals if each[2].fits and each[0] >= _SAME_TIME)
    if rival := min(slower, default=None):
        gap, number, option = rival
        other = _parts_ms(option)
        part = max(own, key=lambda name: other[name] - own[name])
        cause = (
            f"it spends {share(other[part] / sum(other.values()))} of its time on {part}, "
            f"against {share(own[part] / sum(own.values()))}"
        )
        if part.endswith("passes"):
            split = option.tensor_parallel > best.tensor_parallel
            cause = (
                "it recomputes activations"
                if option.checkpointing and not best.checkpointing
                else "it dequantizes the weights in every pass"
                if option.quantize and not best.quantize
                else "its slowest stage has a larger share of the work"
                if option.pipeline_parallel > best.pipeline_parallel and not split
                else f"its passes are slower{', with smaller matmuls' * split}"
            )
        doubt = " That gap is within the expected error." * (gap < (best.expected_error or 0))
        sentences.append(f"Option {number} takes {share(gap)} longer: {cause}.{doubt}")
    if faster := [each for each in rivals if each[0] <= -_SAME_TIME and not each[2].fits]:
        gap, number, option = min(faster, key=lambda each: each[2].reserved_bytes)
        sentences.append(
            f"Option {number} would take {share(-gap)} less, but does not fit: it reserves "
            f"{size(option.reserved_bytes)}."
        )
    return " ".join(sentences)


def _reason(plan: PlanTable, best: Option) -> str:
    """It is compared only with the options that have the figure which ranks it."""
    fitting = [option for option in plan.options if option.fits]
    which, figure, rivals = "one", "", len(fitting)
    if best.cost is not None:
        which, figure, rivals = "the cheapest", "cost", sum(o.cost is not None for o in fitting)
    elif best.step_ms:
        which, figure, rivals = "the fastest", "time", sum(bool(o.step_ms) for o in fitting)
    if rivals == len(fitting):
        return f"It is {which} of the {rivals} options that fit" if rivals > 1 else "It fits"
    if rivals == 1:
        return f"It is the only option that fits and has a {figure}"
    return f"It is {which} of the {rivals} options that fit and have a {figure}"


def _shortage(plan: PlanTable) -> str:
    text = f"No option fits{f' a batch of {plan.batch_size}' if plan.batch_size else ''}."
    roomiest = max(plan.options, key=lambda option: option.max_batch_size or 0)
    if roomiest.max_batch_size:
        return (
            f"{text} Use {label(roomiest)} with a batch of {roomiest.max_batch_size}, "
            "and accumulate gradients to make up for it."
        )
    nearest = min(plan.options, key=lambda option: option.reserved_bytes - option.available_bytes)
    largest = max(nearest.peak_parts, key=nearest.peak_parts.__getitem__)
    is_sharded = nearest.strategy not in (None, "ddp", "zero1", "zero2") and not nearest.one_unit
    untried = ["an auto_wrap_policy"] * nearest.one_unit
    untried += ["more devices" if is_sharded else 'strategy="zero3" on more devices']
    untried += ["checkpointing=True"] * (not nearest.checkpointing)
    untried += ['precision="bf16-mixed"'] * nearest.precision.startswith(("32", "64"))
    return (
        f"{text} The nearest is {label(nearest)}, which would reserve "
        f"{size(nearest.reserved_bytes)} of the {size(nearest.available_bytes)} available; "
        f"the largest part is {size(nearest.peak_parts[largest])} of {largest}. "
        f"Try {', or '.join(untried)}."
    )


def _optional_settings(option: Option) -> dict[str, str]:
    return {
        "TP": str(option.tensor_parallel),
        "PP": str(option.pipeline_parallel),
        "master weights": "yes" if option.master_weights else "no",
        "quantize": option.quantize or "no",
        "offload": option.offload or "no",
    }


def _settings(option: Option) -> dict[str, str]:
    return {
        "GPU": option.gpu,
        "devices": str(option.devices),
        "strategy": _strategy(option),
        "precision": option.precision,
        "checkpointing": "yes" if option.checkpointing else "no",
        "accumulation": str(option.accumulation),
    }


def _table(plan: PlanTable, title: str, figures: list[dict[str, str]], settings: bool) -> Table:
    """Settings that all options share are left to the title."""
    optional = [_optional_settings(option) for option in plan.options]
    used = [name for name in optional[0] if any(row[name] not in _UNSET for row in optional)]
    each = [_settings(o) | {n: row[n] for n in used} for o, row in zip(plan.options, optional)]
    varying = [name for name in each[0] if settings and len({row[name] for row in each}) > 1]
    shared = ", ".join(f"{name} {value}" for name, value in each[0].items() if name not in varying)
    rows = [
        [str(rank), *(own[name] for name in varying), *cells.values()]
        for rank, (own, cells) in enumerate(zip(each, figures), 1)
    ]
    title += f" ({shared})" if shared and settings else ""
    return without_empty_columns(title, ["", *varying, *figures[0]], rows, 1 + len(varying))


def tables(plan: PlanTable) -> list[Table]:
    best = plan.recommended or plan.options[0]
    unit, hours = ("days", 24) if (best.hours or 0) >= _HOURS_AS_DAYS else ("hours", 1)
    ranking = [
        {
            "fits": "yes" if option.fits else "no",
            "reserved": size(option.reserved_bytes),
            "samples/s": count(option.samples_per_s),
            "tokens/s": count(option.tokens_per_s),
            "MFU": share(option.mfu),
            unit: _amount(option.hours and option.hours / hours),
            "cost": _amount(option.cost),
        }
        for option in plan.options
    ]
    details = [
        {
            "allocated": size(option.peak_bytes),
            "max batch": ABSENT if option.max_batch_size is None else f"{option.max_batch_size:,}",
            "forward": ms(option.forward_ms),
            "backward": ms(option.backward_ms),
            "optimizer": ms(option.optimizer_ms),
            "comm.": ms(option.communication_ms or None),
            "of that, bubble": ms(option.bubble_ms),
            "step": ms(option.step_ms),
            "error": ABSENT if option.expected_error is None else f"±{option.expected_error:.0%}",
        }
        for option in plan.options
    ]
    return [
        _table(
            plan,
            f"Predicted for inputs of shapes {plan.inputs or '()'} on each GPU",
            ranking,
            settings=True,
        ),
        _table(plan, "One GPU and one batch of each option", details, settings=False),
    ]
