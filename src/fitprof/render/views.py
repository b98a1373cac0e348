"""A run's tables as text cells, shared by the terminal and the HTML pages."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import asdict

from fitprof.analysis import run_time
from fitprof.analysis.blocks import folded
from fitprof.analysis.metrics import summary
from fitprof.analysis.roofline import module_ms
from fitprof.analysis.units import ABSENT, by_name, count, ms, plural, seconds, share, signed, size
from fitprof.record.parts import (
    OPERATORS,
    PHASES,
    Benchmark,
    Cost,
    Line,
    Module,
    Rank,
    Record,
    Section,
    StepCost,
    Steps,
)
from fitprof.render.tree import Node, walk


class Table(NamedTuple):
    """A table whose cells are text."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest are figures


def without_empty_columns(
    title: str, headers: list[str], rows: list[list[str]], text_columns: int = 1
) -> Table:
    keep = [i for i in range(len(headers)) if any(row[i] != ABSENT for row in rows)]
    kept = [[row[i] for i in keep] for row in rows]
    return Table(title, [headers[i] for i in keep], kept, sum(i < text_columns for i in keep))


def label(name: str) -> str:
    """A figure's name in words. Its value brings its own unit."""
    words = name.replace("_bytes", " memory").replace("_us", " time").replace("_", " ")
    return words.replace("macs", "MACs").replace("flops", "FLOPs")


def key_figures(record: Record) -> dict[str, str]:
    figures = summary(record)
    labels = {
        "step/total_ms": "step",
        "estimate/step_ms": "predicted compute",
        "step/p50_ms": "median",
        "step/p95_ms": "95th percentile",
        "step/loader_share": "loader share",
        "throughput/samples_per_s": "samples/s",
        "throughput/tokens_per_s": "tokens/s",
        "throughput/unpadded_tokens_per_s": "tokens/s without padding",
        "throughput/mfu": "MFU",
        "throughput/hfu": "HFU",
        "device/utilization": "GPU utilization",
        "device/power_w": "GPU power",
        "device/energy_j": "GPU energy",
        "job/goodput": "goodput",
        "memory/peak_bytes": "peak tensor memory",
        "memory/reserved_bytes": "reserved memory",
        "memory/process_peak_bytes": "peak process memory",
    }
    for variant, plain in (("hfu", "mfu"), ("unpadded_tokens_per_s", "tokens_per_s")):
        if figures.get(f"throughput/{variant}") == figures.get(f"throughput/{plain}"):
            del labels[f"throughput/{variant}"]
    shown = {words: by_name(key, figures[key]) for key, words in labels.items() if key in figures}
    if record.memory.warmup_peak_bytes:
        shown["peak tensor memory in warm-up"] = size(record.memory.warmup_peak_bytes)
    if "throughput/tflops_per_s" in figures:
        shown["FLOP/s"] = count(1e12 * figures["throughput/tflops_per_s"])
    if "estimate/peak_error" in figures:
        shown["error of the estimated peak"] = signed(figures["estimate/peak_error"])
    return shown


def run_split(record: Record) -> dict[str, str]:
    wall_s = record.totals.wall_s
    spent = run_time.split(record).items() if wall_s else ()
    return {name: f"{seconds(s)} ({share(s / wall_s)})" for name, s in spent if s >= wall_s / 1000}


def between_steps(record: Record) -> Table:
    totals = record.totals
    spent = totals.epoch_hooks | {f"validation: {k}": s for k, s in totals.validation_parts.items()}
    ordered = sorted(spent.items(), key=lambda item: -item[1])[:12]
    rows = [
        [k, seconds(s), share(s / totals.wall_s)] for k, s in ordered if s > totals.wall_s / 100
    ]
    return Table("Between the steps", ["part", "time", "of the run"], rows)


def _what(row: Line) -> str:
    if row.activity != OPERATORS:
        return row.called or "its own code"
    of_model = row.phase in ("forward", "backward", "optimizer")
    return "the model's operators" if of_model else row.called or "torch's operators"


def lines(rows: list[Line], limit: int, least_ms: float = 0.0, source: bool = False) -> Table:
    cells = [
        [
            f"{PurePath(row.file).name}:{row.line} {row.function}",
            *[row.source or ABSENT] * source,
            row.phase,
            _what(row),
            ms(row.ms),
        ]
        for row in rows[:limit]
        if row.ms >= least_ms
    ]
    headers = ["line", *["source"] * source, "phase", "in", "time"]
    return Table("Slowest lines, per step", headers, cells, text_columns=3 + source)


def phases(steps: Steps) -> Table:
    rows = [[name, ms(t), share(t / steps.total_ms)] for name, t in steps.phases_ms.items()]
    rows.append(["total", ms(steps.total_ms), share(1.0)])
    if steps.gradient_wait_ms is not None:
        rows.append(["(backward's wait for other ranks)", ms(steps.gradient_wait_ms), ""])
    if steps.host_loader_ms is not None:
        rows.append(["(the host's wait for the data loader)", ms(steps.host_loader_ms), ""])
    return Table(f"Mean of {plural(steps.count, 'clean step')}", ["phase", "time", "share"], rows)


def estimate_line(cost: StepCost) -> str:
    peak = "" if cost.peak_bytes is None else f"; tensors peak at {size(cost.peak_bytes)}"
    return (
        f"{count(cost.parameters)} parameters; forward {count(cost.forward_flops, 'FLOPs')}, "
        f"backward {count(cost.backward_flops, 'FLOPs')}{peak}"
    )


def estimate(cost: StepCost) -> Table:
    rows = [
        [label(name), by_name(name, value)]
        for name, value in asdict(cost).items()
        if isinstance(value, int) and name != "backward_passes"
    ]
    rows += [[f"  at the peak: {name}", size(part)] for name, part in cost.peak_parts.items()]
    return Table(f"Estimate for {cost.batch_in_words}", ["figure", "value"], rows)


def _indented(node: Node) -> str:
    return "  " * node.depth + node.label + (f" (+{node.folded} more)" if node.folded else "")


def costs(cost: StepCost, limit: int) -> list[Table]:
    def cells(row: Cost) -> list[str]:
        work = (row.forward_macs, row.forward_flops, row.backward_flops)
        return [str(row.calls), *map(count, work), size(row.activation_bytes)]

    headers = ["calls", "fwd MACs", "fwd FLOPs", "bwd FLOPs", "activations"]
    weights = {name: row.forward_flops + row.backward_flops for name, row in cost.modules.items()}
    by_module = [
        [
            _indented(node),
            count(cost.modules[node.name].parameters),
            *cells(cost.modules[node.name]),
        ]
        for node in walk(weights, limit)
    ]
    ordered = sorted(
        cost.operators.items(), key=lambda o: -o[1].forward_flops - o[1].backward_flops
    )
    return [
        Table("By module", ["module", "parameters", *headers], by_module),
        Table("By operator", ["operator", *headers], [[n, *cells(r)] for n, r in ordered[:10]]),
    ]


def modules(
    rows: Mapping[str, Module], limit: int, least_share: float, whole: bool = False
) -> Table:
    """Without `whole`, it leaves out the columns that would not fit a summary."""
    rows = rows if whole else folded(rows)
    frozen = any(row.trainable_parameters not in (None, row.parameters) for row in rows.values())

    def cells(node: Node) -> list[str]:
        row = rows[node.name]
        more = [count(row.backward_flops), size(row.activation_bytes), row.input_shape or ""]
        own_ms = row.self_forward_ms + (row.self_backward_ms or 0.0)
        times = (row.forward_ms, row.backward_ms, own_ms)
        on_device = (row.device_forward_ms, row.device_backward_ms)
        return [
            *(_indented(node), row.type, f"{row.calls:.4g}"),
            *map(ms, times + on_device),
            *(share(row.share), count(row.parameters)),
            *(count(row.trainable_parameters if frozen else None), count(row.forward_flops)),
            *more * whole,
        ]

    nodes = walk({name: module_ms(row) for name, row in rows.items()}, limit, least_share)
    headers = ["module", "type", "calls", "forward", "backward", "self", "device fwd", "device bwd"]
    headers += [
        "share",
        "params",
        "trainable",
        "FLOPs",
        *["bwd FLOPs", "activations", "input"] * whole,
    ]
    return without_empty_columns(
        "Modules, per step", headers, [cells(node) for node in nodes], text_columns=2
    )


def modules_against_step(record: Record) -> str:
    """Why the module table and the step's bar give two figures for the same passes."""
    whole, steps = record.modules.get(""), record.steps
    if whole is None or steps is None or "forward" not in steps.phases_ms:
        return ""
    passes_ms = steps.phases_ms["forward"] + steps.phases_ms.get("backward", 0.0)
    return (
        f"Forward and backward take {ms(module_ms(whole))} here and {ms(passes_ms)} in the step's "
        f"bar. The bar is the mean of {plural(steps.count, 'clean step')}. This table is from a "
        "few other steps, in which timing every module adds overhead, so rely on its shares."
    )


def peak_modules(cost: StepCost, limit: int) -> Table:
    kinds = list(cost.peak_parts)
    ordered = sorted(cost.peak_modules.items(), key=lambda item: -sum(item[1].values()))[:limit]
    rest = {k: cost.peak_parts[k] - sum(parts.get(k, 0) for _, parts in ordered) for k in kinds}
    held = [(name or "(the step itself)", parts) for name, parts in ordered]
    held += [("(all the rest)", rest)] * any(rest.values())
    rows = [
        [name, size(sum(parts.values())), *(size(parts[k]) if parts.get(k) else "" for k in kinds)]
        for name, parts in held
    ]
    return Table(
        "Memory at the peak, by module", ["module", "total", *kinds], rows if ordered else []
    )


def sections(rows: Mapping[str, Section], limit: int | None = None) -> Table:
    ordered = sorted(rows.items(), key=lambda item: -item[1].total_ms)[:limit]
    cells = [
        [name, f"{s.count:,}", *map(ms, (s.total_ms, s.mean_ms, s.std_ms, s.min_ms, s.max_ms))]
        for name, s in ordered
    ]
    return Table("Sections", ["section", "count", "total", "mean", "std", "min", "max"], cells)


def benchmark(result: Benchmark) -> Table:
    figures = asdict(result)
    rows = [
        [name.replace("_", " "), ms(figures[f"{name}_ms"]), seconds(figures[f"epoch_{name}_s"])]
        for name in ("eval_forward", "forward", "backward", "forward_backward", "loader")
    ]
    rows.append(["loader overhead", share(result.loader_overhead), ""])
    return Table("Each part alone", ["part", "per iteration", "per epoch"], rows)


def ranks(rows: list[Rank], limit: int | None = None) -> Table:
    def own_ms(rank: Rank) -> float:
        steps = rank.steps
        if steps is None:
            return 0.0
        wait_ms = steps.gradient_wait_ms or steps.phases_ms.get("backward", 0.0)
        return steps.total_ms - steps.phases_ms.get("other", 0.0) - wait_ms

    def cells(rank: Rank) -> list[str]:
        steps = rank.steps
        times = [ABSENT] * (2 + len(PHASES))
        if steps is not None:
            spent = map(steps.phases_ms.get, PHASES)
            times = list(map(ms, (steps.total_ms, *spent, steps.gradient_wait_ms)))
        return [str(rank.rank), *times, count(rank.samples), size(rank.peak_bytes)]

    title = "Ranks"
    if limit and len(rows) > limit:
        title = f"The {limit} slowest of {len(rows):,} ranks"
        rows = sorted(rows, key=own_ms, reverse=True)[:limit]
    return without_empty_columns(
        title, ["rank", "step", *PHASES, "waits", "samples", "peak"], [cells(r) for r in rows]
    )
