"""Rules about the parts of a step graph that a step could do without."""

from fitprof.analysis.findings.finding import FAULT, TIP, Finding, Kind, matters
from fitprof.analysis.findings.options import option
from fitprof.analysis.findings.traced_step import Cost, TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.units import plural, share, size
from fitprof.record import graph
from fitprof.record.parts import Record, Steps

_SAFE_MEMORY, _MARGIN = 0.8, 1.5  # later batches may be larger than the traced ones
_SPARSE = 20  # times more rows than a batch looks up


def _at(step: TracedStep, where: str | None, lead: str) -> str:
    return f"{lead} {step.line(where)}" if where else ""


def _in_module(cost: Cost) -> bool:
    return cost.part.in_layer or cost.part.module is not None


def _top_module(costs: list[Cost], step: TracedStep) -> str | None:
    """The outermost module that most of them are in."""
    modules = step.grouped(costs, lambda part: part.module and part.module.partition(".")[0])
    return next((name for name in modules if not name.isdecimal()), None)


def unused_gradients(step: TracedStep, record: Record, steps: Steps) -> Finding | None:
    whole, partly = step.with_role(graph.UNUSED), step.with_role(graph.PARTLY_UNUSED)
    removed_ms = step.spent_ms(whole) + step.spent_ms(partly) / 2
    if not matters(gain_ms := step.price(graph.UNUSED, removed_ms), step.step_ms):
        return None
    where, module = step.most(whole + partly, lambda p: p.entry), _top_module(whole + partly, step)
    evidence = (
        f"The backward pass spends {step.of_step(gain_ms)} on gradients of weights that no "
        f"optimizer updates{f', in {module}' if module else ''}{_at(step, where, ', from')}."
    )
    advice = (
        f"Freeze {module or 'those weights'} with requires_grad_(False), or run that part under "
        "torch.no_grad(); eval() does neither. If it should train, give it to the optimizer."
    )
    most_ms = max(gain_ms, sum(cost.ms for cost in whole + partly))
    return Finding("unused_gradients", evidence, advice, most_ms, where, expected_ms=gain_ms)


def recomputation(step: TracedStep, record: Record, steps: Steps) -> Finding | None:
    costs, memory, setup = step.with_role(graph.RECOMPUTED), record.memory, record.setup
    if not costs:
        return None
    more = step.graph.recomputed_bytes or sum(cost.part.bytes for cost in costs)
    used, total = memory.reserved_bytes or memory.peak_bytes, memory.device_total_bytes
    if not step.on_device:
        used, total = memory.process_peak_bytes, (memory.host_total_bytes or 0) // setup.world_size
    gain_ms = step.price(graph.RECOMPUTED, step.spent_ms(costs))
    if not (used and total and used + _MARGIN * more < _SAFE_MEMORY * total):
        return None
    if not matters(gain_ms, step.step_ms):
        return None
    evidence = (
        f"Activation checkpointing recomputes the forward pass for {step.of_step(gain_ms)}. It "
        f"saves at most {size(more)}, and the run uses {size(used)} of {size(total)}."
    )
    own = (where for where in step.graph.sites if not graph.is_installed(where))
    where = next(
        (where for where in own if "checkpoint" in step.line(where).partition("`")[2]), None
    )
    advice = "Switch gradient checkpointing off: call the layers without checkpoint()."
    if setting := record.conditions and record.conditions.checkpointing:
        advice = f"Switch gradient checkpointing off: set {setting}=False in TrainingArguments."
    elif not where:
        advice = (
            "Switch gradient checkpointing off, as with model.gradient_checkpointing_disable()."
        )
    most_ms = max(gain_ms, sum(cost.ms for cost in costs))
    return Finding("recomputation", evidence, advice, most_ms, where, expected_ms=gain_ms)


def dense_embedding(step: TracedStep, record: Record, steps: Steps) -> Finding | None:
    tables = [each for each in step.graph.lookups if each.rows > _SPARSE * each.looked_up]
    if not tables:
        return None
    whole = record.modules.get("")
    weights = (whole and whole.trainable_parameters) or (
        record.estimate and record.estimate.parameters
    )
    part = min(1.0, sum(each.rows * each.width for each in tables) / weights) if weights else 0.0
    lines = {each.where for each in tables}
    gradients = [
        cost
        for cost in step.costs
        if cost.part.phase == "backward" and "embedding" in cost.part.origin
        if cost.part.where in lines
    ]
    gain_ms = step.price(keys.phase("optimizer"), part * steps.phases_ms.get("optimizer", 0.0))
    gain_ms += step.price(keys.operator("aten::embedding"), sum(cost.ms for cost in gradients))
    if not matters(gain_ms, step.step_ms, least_share=0.25):
        return None
    table = tables[0]
    evidence = (
        f"The embedding{_at(step, table.where, ' at')} has {plural(table.rows, 'row')}, and a "
        f"batch looks up at most {table.looked_up:,}. Its dense gradient and the optimizer's "
        f"update of every row take {step.of_step(gain_ms)}."
    )
    advice = (
        "Create it with sparse=True, and update it with torch.optim.SparseAdam, Adagrad or SGD. "
        "Rows that a batch does not use then get no momentum or weight decay."
    )
    kind: Kind = TIP if graph.is_installed(table.where or "") else FAULT
    return Finding("dense_embedding", evidence, advice, gain_ms, table.where, kind, gain_ms)


def forward_only(step: TracedStep, record: Record, steps: Steps) -> Finding | None:
    """A frozen part or a second forward pass. Only the user knows whether its inputs repeat."""
    costs = [c for c in step.costs if c.part.no_grad and c.part.calls and _in_module(c)]
    trains = any(cost.part.phase == "backward" for cost in step.costs)
    where, costs = next(iter(step.grouped(costs, lambda part: part.entry).items()), (None, []))
    cost_ms = sum(cost.ms for cost in costs)
    if not (trains and where and matters(cost_ms, step.step_ms, least_share=0.2)):
        return None
    module = _top_module(costs, step)
    evidence = (
        f"{step.line(where)} runs {module or 'modules'} for {step.of_step(cost_ms)}, and no "
        "gradient flows through that work."
    )
    advice = (
        "If it gives the same result as before, as a frozen encoder or a second forward pass does, "
        "compute it once and cache or reuse it. If it is for logging, run it less often."
    )
    if "generate(" in step.line(where):
        advice = "Generate less or in larger batches, and check that use_cache is not off."
    return Finding("forward_only", evidence, advice, cost_ms, where, TIP)


def repeated_forward(step: TracedStep, record: Record, steps: Steps) -> Finding | None:
    """Two lines that run the same layers. Only the user knows whether on the same inputs."""
    inside = [c for c in step.costs if _in_module(c) and c.part.where and c.part.calls]
    inside = [cost for cost in inside if cost.part.role != graph.RECOMPUTED]
    entries = list(step.grouped(inside, lambda part: part.entry).items())[:2]
    if len(entries) < 2:
        return None
    first, second = (
        {(c.part.where if c.part.where != entry else c.part.module, c.part.origin) for c in costs}
        for entry, costs in entries
    )
    cost_ms = sum(cost.ms for cost in entries[1][1])
    if len(first & second) < 0.6 * len(second) or not matters(cost_ms, step.step_ms, 0.2):
        return None
    earlier, later = sorted((entry for entry, _ in entries), key=lambda w: (len(w), w))
    evidence = (
        f"The same layers run twice in a step, from {step.line(earlier)} and {step.line(later)}. "
        f"The cheaper pass takes {step.of_step(cost_ms)}."
    )
    advice = "If both have the same inputs, take all that you need from one forward pass."
    return Finding("repeated_forward", evidence, advice, cost_ms, later, TIP)


def needless_all_reduce(step: TracedStep, record: Record, steps: Steps) -> Finding | None:
    if not (step.graph.reducing_steps and steps.updates and steps.updates < 0.6):
        return None
    costs = [cost for cost in step.with_role(graph.COMMUNICATION) if cost.part.phase == "backward"]
    # A traced step keeps the other ranks waiting, so a clean one's wait is the better figure.
    copies_ms = sum(cost.ms for cost in costs if "mul_out" in cost.part.operator)
    spent_ms = (steps.gradient_wait_ms or 0.0) + copies_ms or step.spent_ms(costs)
    if step.on_device:
        spent_ms = max(steps.gradient_wait_ms or 0.0, step.price(graph.COMMUNICATION, None))
    if not matters(gain_ms := spent_ms * (1 - steps.updates), step.step_ms):
        return None
    evidence = (
        f"DDP all-reduces the gradients after every batch, and only {share(steps.updates)} of the "
        f"batches end in an update. The others' all-reduces take {step.of_step(gain_ms)}."
    )
    advice = (
        "Run the forward and backward passes of the batches that only accumulate inside "
        f"{option(record.setup, 'no sync')}."
    )
    return Finding("needless_all_reduce", evidence, advice, spent_ms, expected_ms=gain_ms)


RULES = (
    *(unused_gradients, recomputation),
    *(dense_embedding, forward_only, repeated_forward, needless_all_reduce),
)
