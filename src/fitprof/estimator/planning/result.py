"""The result of `fitprof.plan`: a row for each combination, ranked, with notes."""

from collections.abc import Iterator
from itertools import groupby

from fitprof.analysis.units import share
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.request import Request
from fitprof.estimator.planning.rows import Refused, Rows, tokens_in
from fitprof.estimator.result import Estimate
from fitprof.private import fsdp_api
from fitprof.record.plan import Option, PlanTable

_MOST_REFUSALS, _MUCH = 4, 0.1


class Plan(PlanTable, kw_only=True):
    """Ways to run a job, ranked. Get one from `fitprof.plan`; print it for a table."""

    def __str__(self) -> str:
        from fitprof.render import terminal

        return terminal.plan(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.plan_fragment(self)


def make_plan(planner: Planner, request: Request) -> Plan:
    options: list[Option] = []
    maker, refusals = Rows(planner, request), []
    for choice in request.choices:
        try:
            options += filter(None, [maker.option(choice)])
        except Refused as refusal:
            refusals.append(str(refusal))
    if not options:
        raise ValueError(f"there is no such job: {'; '.join(_first_few(refusals))}")
    options.sort(
        key=lambda o: (
            not o.fits,
            not o.step_ms,
            (o.step_ms or 0) / o.data_parallel,
            o.reserved_bytes,
        )
    )

    def rows(chosen: list[Option]) -> str:
        own = set(map(id, chosen))
        numbers = [n for n, option in enumerate(options, 1) if id(option) in own]
        return (
            ""
            if len(numbers) == len(options)
            else f" (option{'s' * (len(numbers) > 1)} {_spans(numbers)})"
        )

    notes = [f"{text}{rows(chosen)}." for text, chosen in maker.notes.items() if chosen]
    if refusals := [*request.refusals, *refusals]:
        notes.append(f"Some combinations have no row: {'; '.join(_first_few(refusals))}.")
    if maker.unchecked:
        kinds = "; ".join(f"{kind}{rows(chosen)}" for kind, chosen in maker.unchecked.items())
        notes.append(f"The time model was not checked on: {kinds}. The expected error is larger.")
    recordings, estimate = next(iter(planner.estimates.items()))
    model, tokens = planner.step.model, tokens_in(recordings.first)
    return Plan(
        inputs=estimate.inputs,
        batch_size=planner.step.batch_size,
        options=options,
        notes=[*notes, *_general_notes(planner, request, options, estimate)],
        model=fsdp_api.class_name(model) if any(True for _ in model.parameters()) else None,
        parameters=estimate.parameters,
        trained_parameters=sum(w.numel() for w in model.parameters() if w.requires_grad),
        batch_tokens=tokens,
        samples=request.samples,
        tokens=request.tokens,
        prices={name: p for name, p in request.prices.items() if name in {o.gpu for o in options}},
    )


def _first_few(refusals: list[str]) -> list[str]:
    causes = list(dict.fromkeys(refusals))
    more = len(causes) - _MOST_REFUSALS
    return causes[:_MOST_REFUSALS] + [f"and {more} more"] * (more > 0)


def _spans(numbers: list[int]) -> str:
    """Such as "1, 2, 5 to 9"."""
    parts: list[object] = []
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    return ", ".join(map(str, parts))


def _general_notes(
    planner: Planner, request: Request, options: list[Option], estimate: Estimate
) -> Iterator[str]:
    yield from estimate.notes
    if not estimate.optimizer_bytes and not any(o.optimizer_ms for o in options):
        yield "There is no optimizer, so its memory and time are left out. Pass `optimizer`."
    if any(o.checkpointing or o.strategy not in (None, "ddp", "zero1") for o in options):
        units = planner.blocks()
        yield (
            f"The units of sharding and checkpointing are {units}; `block` names others."
            if units
            else "The model has no repeated block, so it is sharded as one unit and nothing is "
            "checkpointed. Name one with `block`."
        )
    if any(o.quantize for o in options) and (left := planner.step.share_left_unquantized) > _MUCH:
        yield (
            f"{share(left)} of the blocks' frozen weights stay unquantized, since bitsandbytes "
            "takes only linear layers, and not fused experts."
        )
    if len({(o.tensor_parallel, o.pipeline_parallel) for o in options}) > 1 and not any(
        o.strategy for o in options
    ):
        yield "The copies of the model use DDP. With zero1 or zero3, more layouts fit."
    if request.global_batch is None and any(o.pipeline_parallel > o.accumulation for o in options):
        yield (
            "A pipeline with fewer micro-batches than stages mostly waits. Give `global_batch`, so "
            "that all rows do the same work in an update."
        )
    if request.tokens is not None and not any(o.tokens_per_s for o in options):
        yield "Hours are absent: no embedding reads tokens from the batch. Give `samples`."
    elif request.prices and request.samples is None and request.tokens is None:
        yield "Costs are absent: give `samples` or `tokens`, the number that the job trains on."
    elif request.prices and (unpriced := {o.gpu for o in options} - {*request.prices}):
        yield f"Costs are absent for {', '.join(sorted(unpriced))}: no price was given."
