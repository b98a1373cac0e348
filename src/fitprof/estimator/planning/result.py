"""The result of `fitprof.plan`: a row for each combination, ranked, with notes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.devices.gpu_table import Datasheet
from fitprof.estimator.planning import setting
from fitprof.estimator.planning.planner import Planner
from fitprof.estimator.planning.rank import PlannedRank
from fitprof.estimator.planning.request import Choice, Request
from fitprof.estimator.planning.timing import NoRate
from fitprof.estimator.routes import MADE_UP, MODELS_ERRORS
from fitprof.record.plan import Option, PlanTable
from fitprof.record.redact import describe

_MIB = 1 << 20
# Outside torch's allocator, as users' out-of-memory reports have it.
_CONTEXT_A_MULTIPROCESSOR, _NCCL_ON_PCIE, _NCCL_ON_NVLINK = 5 * _MIB, 256 * _MIB, 1024 * _MIB


class Plan(PlanTable, kw_only=True):
    """Ways to run a job, ranked. Get one from `fitprof.plan`; print it for a table."""

    def __str__(self) -> str:
        from fitprof.render import terminal

        return terminal.plan(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from fitprof.render import pages

        return pages.plan_fragment(self)


def _outside_allocator(gpu: Datasheet, devices: int) -> int:
    """What the CUDA context and NCCL's buffers take."""
    nccl = _NCCL_ON_PCIE if gpu.on_pcie else _NCCL_ON_NVLINK
    return _CONTEXT_A_MULTIPROCESSOR * gpu.multiprocessors + nccl * (devices > 1)


class _Options:
    """Makes the rows, and collects the notes on each."""

    def __init__(self, planner: Planner, request: Request) -> None:
        self._planner, self._request = planner, request
        self.notes: defaultdict[str, list[Option]] = defaultdict(list)
        self.unchecked: defaultdict[str, list[Option]] = defaultdict(list)

    def option(self, choice: Choice) -> Option:
        sheet, devices, strategy, *_ = choice
        rate = 1e9 * sheet.memory_gb_per_s
        gpu = Gpu(sheet.name, sheet.generation, sheet.memory_bytes, sheet.multiprocessors, rate)
        rank = self._planner.rank(
            setting.usual(
                strategy, devices, choice.precision, choice.checkpointing, choice.accumulation
            ),
            gpu,
        )
        available = sheet.memory_bytes - _outside_allocator(sheet, devices)
        usage, fits, parts = rank.footprint(gpu, available)
        option = Option(
            **{**choice._asdict(), "gpu": sheet.name},
            peak_bytes=usage.peak_bytes,
            reserved_bytes=usage.reserved_bytes,
            peak_parts=parts,
            available_bytes=available,
            fits=fits,
            max_batch_size=None,
        )
        if usage.retries:
            self.notes[
                "The allocator must empty its cache to fit, which slows steps and may fail"
            ].append(option)
        try:
            option.max_batch_size = rank.largest_batch(gpu, available, fits)
        except MODELS_ERRORS as error:
            self.notes[
                f"max_batch_size is absent, since another batch size gave {describe(error)}"
            ].append(option)
        self._time(option, rank, sheet)
        return option

    def _time(self, option: Option, rank: PlannedRank, sheet: Datasheet) -> None:
        try:
            times, option.expected_error, unchecked = rank.predict(sheet)
        except NoRate as error:
            self.notes[
                f"Times are absent, since the {sheet.name} has no known rate in {error}"
            ].append(option)
            return
        for kind in unchecked:
            self.unchecked[kind].append(option)
        option.forward_ms, option.backward_ms, option.optimizer_ms, option.communication_ms = times
        option.step_ms, batch, samples = sum(times), rank.recordings.given, self._request.samples
        if batch and option.step_ms:
            option.samples_per_s = 1000 * batch * option.devices / option.step_ms
            if samples is not None:
                option.hours = samples / option.samples_per_s / 3600
                price = self._request.prices.get(option.gpu)
                option.cost = None if price is None else option.hours * price * option.devices


def make_plan(planner: Planner, request: Request) -> Plan:
    maker = _Options(planner, request)
    options = [maker.option(choice) for choice in request.choices]
    options.sort(
        key=lambda o: (not o.fits, not o.step_ms, (o.step_ms or 0) / o.devices, o.reserved_bytes)
    )

    def rows(chosen: list[Option]) -> str:
        own = set(map(id, chosen))
        numbers = [n for n, option in enumerate(options, 1) if id(option) in own]
        return (
            ""
            if len(numbers) == len(options)
            else f" (option{'s' * (len(numbers) > 1)} {_spans(numbers)})"
        )

    notes = [f"{text}{rows(chosen)}." for text, chosen in maker.notes.items()]
    if maker.unchecked:
        kinds = "; ".join(f"{kind}{rows(chosen)}" for kind, chosen in maker.unchecked.items())
        notes.append(f"The time model was not checked on: {kinds}. The expected error is larger.")
    recordings, estimate = next(iter(planner.estimates.items()))
    notes += _general_notes(planner, request, options)
    return Plan(inputs=estimate.inputs, batch_size=recordings.given, options=options, notes=notes)


def _spans(numbers: list[int]) -> str:
    """Such as "1, 2, 5 to 9"."""
    parts: list[object] = []
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    return ", ".join(map(str, parts))


def _general_notes(planner: Planner, request: Request, options: list[Option]) -> Iterator[str]:
    estimate = next(iter(planner.estimates.values()))
    if MADE_UP in estimate.notes:
        yield MADE_UP
    if not estimate.optimizer_bytes and not any(o.optimizer_ms for o in options):
        yield "There is no optimizer, so its memory and time are left out. Pass `optimizer`."
    if any(o.checkpointing or o.strategy not in (None, "ddp") for o in options):
        units = planner.blocks()
        yield (
            f"The units of sharding and checkpointing are {units}; `block` names others."
            if units
            else "The model has no repeated block, so it is sharded as one unit and nothing is "
            "checkpointed. Name one with `block`."
        )
    if request.prices and request.samples is None:
        yield "Costs are absent: give `samples`, the number that the job trains on."
    elif request.prices and (unpriced := {o.gpu for o in options} - {*request.prices}):
        yield f"Costs are absent for {', '.join(sorted(unpriced))}: no price was given."
