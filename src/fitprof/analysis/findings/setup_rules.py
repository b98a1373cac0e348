"""Rules whose evidence is the set-up: the device, DDP's and cuDNN's flags, and torch.compile."""

from pathlib import PurePath

from fitprof.analysis.findings.finding import Finding, matters
from fitprof.analysis.findings.options import option
from fitprof.analysis.findings.traced_step import TracedStep
from fitprof.analysis.graph import keys
from fitprof.analysis.roofline import passes_ms
from fitprof.analysis.units import ms, plural, share
from fitprof.record.conditions import CompilerEvent, Conditions
from fitprof.record.parts import Record, Steps

_LEAST_FOR_A_GPU_MS = 5.0  # a GPU's launches would take as long
_LEAST_SHAPES = 8
_PASSES = ("forward", "backward", "other")  # a step that is compiled whole is all other
_BROADCASTS = ("_distributed_broadcast_coalesced", "_sync_module_buffers", "_sync_buffers")
_UNEQUAL = "unless the ranks' buffers must be equal in every step"
# For each option: the functions in which DDP spends its time, and when it may be switched off.
_DDP_OPTIONS = {
    "find_unused_parameters": (("_post_forward", "_find_tensors"), "and freeze unused weights"),
    "broadcast_buffers": (_BROADCASTS, _UNEQUAL),
    "forward_sync_buffers": (_BROADCASTS, _UNEQUAL),
}


def compiled_at(event: CompilerEvent) -> str:
    if event.where is None:
        return "the model"
    source = f" (`{event.source}`)" if event.source else ""
    return f"{PurePath(event.where).name} in {event.function}{source}"


def unused_gpu(found: Conditions, record: Record, steps: Steps, _: object) -> Finding | None:
    cost_ms = passes_ms(record)
    if not found.unused_gpu or cost_ms < max(_LEAST_FOR_A_GPU_MS, 0.3 * steps.total_ms):
        return None
    evidence = (
        f"This machine has a GPU, and the model trains on the CPU, where forward and backward take "
        f"{ms(cost_ms)} per step."
    )
    advice = f"{option(record.setup, 'gpu')}."
    if found.unused_gpu == "hidden":
        advice = (
            "torch.cuda.is_available() is False. Install a CUDA build of torch that matches the "
            "driver."
        )
    return Finding("unused_gpu", evidence, advice, cost_ms)


def cudnn_benchmark(
    found: Conditions, record: Record, steps: Steps, step: TracedStep | None
) -> Finding | None:
    """With few shapes, the search ends early in the run and pays for itself."""
    shapes = steps.shapes or 0
    if not found.cudnn_benchmark or shapes < max(_LEAST_SHAPES, min(steps.count / 4, 500)):
        return None
    costs = [c for c in step.costs if "conv" in c.part.origin] if step else []
    if not (costs or any("Conv" in row.type for row in record.modules.values())):
        return None
    where = step.most(costs, lambda part: part.where) if step else None
    origin = step.most(costs, lambda part: part.origin) if step else None
    most_ms = step.price(keys.operator(origin), None) if step and origin else None
    evidence = (
        f"torch.backends.cudnn.benchmark is on, and {plural(steps.count, 'step')} had "
        f"{shapes:,} different input shapes. cuDNN times its algorithms anew for each shape."
    )
    advice = f"Set {option(record.setup, 'no benchmark')}, or pad batches to a few fixed shapes."
    return Finding("cudnn_benchmark", evidence, advice, most_ms or None, where)


def ddp_options(found: Conditions, record: Record, steps: Steps, _: object) -> Finding | None:
    spent = {
        name: sum(s.ms for s in record.stacks if s.frames and s.frames[-1].name.endswith(inside))
        for name, (inside, _) in _DDP_OPTIONS.items()
        if name in found.ddp_options
    }
    name = max(spent, key=spent.__getitem__, default="")
    if not (name and matters(spent[name], steps.total_ms)):
        return None
    evidence = (
        f"DDP's {name}=True takes {share(spent[name] / steps.total_ms)} of a step "
        f"({ms(spent[name])}), around the forward pass."
    )
    if record.setup.loop == "hugging_face":
        setting = "find_unused_parameters" if "unused" in name else "broadcast_buffers"
    else:
        setting = name
    advice = f"Set {option(record.setup, 'ddp off', setting)}, {_DDP_OPTIONS[name][1]}."
    gain_ms = spent[name] if record.setup.clock != "device" else None
    return Finding("ddp_options", evidence, advice, spent[name], expected_ms=gain_ms)


def _overhead_ms(step: TracedStep) -> float:
    """The host's time in the passes, beyond what large kernels take."""
    costs = [cost for cost in step.costs if cost.part.phase in _PASSES]
    if step.on_device:
        return sum(step.price(keys.phase(p), None) for p in _PASSES) - sum(
            cost.ms for cost in costs
        )
    return sum(cost.ms for cost in costs if "::" not in cost.part.operator and cost.part.counted)


def _costliest_break(found: Conditions, record: Record) -> CompilerEvent | None:
    """The code after a break is a function whose name has the line, and samples show it."""

    def after_ms(event: CompilerEvent) -> float:
        name = f"resume_in_{event.function}_at_{(event.where or '').rpartition(':')[2]}"
        return sum(s.ms for s in record.stacks if any(f.name.endswith(name) for f in s.frames))

    live = (event for event in found.graph_breaks if event.in_this_run or after_ms(event))
    return max(live, key=after_ms, default=None)


def graph_breaks(
    found: Conditions, record: Record, steps: Steps, step: TracedStep | None
) -> Finding | None:
    graphs, first = step.graph.compiled_calls if step else 0, _costliest_break(found, record)
    if not (step and first and graphs >= 2):
        return None
    cost_ms = _overhead_ms(step) * (1 - 1 / graphs)
    if not matters(cost_ms, steps.total_ms):
        return None
    evidence = (
        f"A graph break at {compiled_at(first)} cuts the compiled code into "
        f"{plural(graphs, 'graph')} per step. torch's reason: {first.reason.rstrip('.')}."
    )
    advice = (
        "Rewrite that line without reading tensors' values or calling Python, for example with "
        "torch.where. torch.compile(fullgraph=True) raises at every break that is left."
    )
    return Finding("graph_breaks", evidence, advice, cost_ms, first.where)


def eager_fallback(
    found: Conditions, record: Record, steps: Steps, step: TracedStep | None
) -> Finding | None:
    if found.eager_fallback is None or graph_breaks(found, record, steps, step):
        return None
    broken = _costliest_break(found, record)
    event = broken or next(iter(found.recompilations), None)
    evidence = (
        f"torch.compile gave up on a function, which runs in eager mode: {found.eager_fallback}"
    )
    evidence = evidence.rstrip(".") + "."
    advice = "Run with torch.compile(fullgraph=True), which raises where compiling fails."
    if event and not broken:
        evidence += f" The last guard that failed for {compiled_at(event)} was: {event.reason}."
        advice = RECOMPILE_LESS
    elif event:
        evidence += f" A graph break is at {compiled_at(event)}: {event.reason.rstrip('.')}."
    matmul_ms = sum(cost.ms for cost in step.costs if cost.part.kind) if step else 0.0
    most_ms = max(0.0, passes_ms(record) - matmul_ms)
    if not matters(most_ms, steps.total_ms):
        return None
    return Finding("eager_fallback", evidence, advice, most_ms, event.where if event else None)


RECOMPILE_LESS = (
    "Pass changing numbers as tensors, and pad batches to a few fixed shapes or compile with "
    "dynamic=True. TORCH_LOGS=recompiles shows every guard that fails."
)
RULES = (unused_gpu, cudnn_benchmark, ddp_options, graph_breaks, eager_fallback)
