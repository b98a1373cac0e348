"""A model's splits as the calls of torch's `parallelize_module` that make them."""

import re
from collections import defaultdict

from torch import nn

from fitprof.estimator.planning.layouts.part import first_step
from fitprof.estimator.planning.layouts.splits import COLUMNS, ROWS, Splits, Weights, operands
from fitprof.estimator.tape import Event, Phase, Tape
from fitprof.private import torch_api

IMPORTS = (
    "from contextlib import ExitStack",
    "from torch.distributed.tensor import Replicate, Shard, parallel",
    "\ncontexts = ExitStack()",
)
_KEPT = "use_local_output=False"  # so that the model goes on seeing whole shapes
_STYLES = {
    "embedding": f"RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), {_KEPT})",
    "norm": "SequenceParallel()",
    "gather": "PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate(), "
    f"{_KEPT})",
    COLUMNS: "ColwiseParallel()",
    ROWS: f"RowwiseParallel(output_layouts=Shard(1), {_KEPT})",
    "head": f"ColwiseParallel(input_layouts=Shard(1), {_KEPT})",
}
BY_HAND = [
    "# This model needs changes for that: each split layer must be an nn.Linear after a norm of",
    "# its own, queries, keys and values need a layer each, and no weight may stay whole.",
]


def lines(model: nn.Module, tape: Tape, splits: Splits) -> list[str]:
    modules = {torch_api.plain_name(name): module for name, module in model.named_modules()}
    used, norms = _users_and_norms(tape, splits)
    named: defaultdict[str, set[str]] = defaultdict(set)
    for index, names in used.items():
        split, weight = splits.of_weight.get(index), tape.weights[index]
        for name in names:
            if split is None:
                kind = "norm" if weight.elements == weight.rows else "whole"
            elif split.way in _STYLES:
                kind = split.way
            else:
                kind = "embedding" if isinstance(modules.get(name), nn.Embedding) else "head"
            named[kind].add(name)
    layers = named[COLUMNS] | named[ROWS] | named["head"]
    named["norm"] -= layers  # their biases
    named["gather"] = norms
    is_usual = named["embedding"] and not named["whole"] and not splits.fuses_heads
    is_usual = is_usual and norms <= named["norm"] and len(norms) == len(named[ROWS])
    is_usual = is_usual and all(type(modules.get(name)) is nn.Linear for name in layers)
    found = [] if is_usual else list(BY_HAND)
    ties = [
        sorted(names, key=named["head"].__contains__)
        for n, names in used.items()
        if n in splits.of_weight
    ]
    found.append("for names, style in (")
    for kind, style in _STYLES.items():
        patterns = sorted({re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in named[kind]})
        found += [f"    ({patterns},\n     parallel.{style}),".replace("'", '"')] * bool(patterns)
    found += [
        "):",
        '    parallel.parallelize_module(model, mesh["tensor"], dict.fromkeys(names, style))',
    ]
    for first, *others in ties:
        source = f'model.get_submodule("{first}").weight'
        found += [f'model.get_submodule("{name}").weight = {source}' for name in others]
    return [*found, "contexts.enter_context(parallel.loss_parallel())"]


def _users_and_norms(tape: Tape, splits: Splits) -> tuple[dict[int, set[str]], set[str]]:
    """The modules that read each weight, and those whose results the blocks' matmuls gather."""
    makers: dict[int, str] = {}
    used, norms, weights = defaultdict(set), set(), Weights(tape)
    for event, number, flow in first_step(tape):
        if event == Event.PHASE and number >= Phase.BACKWARD:
            break
        if flow is None or weights.copies(call := tape.calls[number], flow) is not None:
            continue
        for slot in weights.in_slot.keys() & flow.reads:
            used[weights.in_slot[slot]].add(flow.module)
        found = weights.operand(call, flow)
        if found and (split := splits.of_weight.get(found[0])) and split.way == COLUMNS:
            norms.add(makers.get(flow.reads[operands(call)[1 - found[1]]], ""))
        is_cast = call.name == "aten._to_copy" and flow.reads and flow.reads[0] in makers
        makers.update(dict.fromkeys(flow.writes, makers[flow.reads[0]] if is_cast else flow.module))
    return used, norms
