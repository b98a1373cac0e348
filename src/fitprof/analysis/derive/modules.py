"""The modules' shares of a whole step, and their estimated work."""

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import Measurements
from fitprof.analysis.roofline import module_ms
from fitprof.record.parts import Module, Record, StepCost
from fitprof.settings import Settings


def with_modules(record: Record, measured: Measurements, settings: Settings) -> Record:
    if not record.modules:
        return record
    model_ms, phases = module_ms(record.modules[""]), record.steps.phases_ms if record.steps else {}
    # The rest of the step comes from the clean steps: a timed one has the timers' own cost.
    rest_ms = sum(ms for name, ms in phases.items() if name not in ("forward", "backward"))
    of_step = model_ms / (model_ms + rest_ms) if phases and model_ms else None

    def scaled(share: float | None) -> float | None:
        return None if of_step is None or share is None else of_step * share

    rows = {
        name: replace(row, share=scaled(row.share), self_share=scaled(row.self_share))
        for name, row in with_estimated_work(record.modules, record.estimate).items()
    }
    return replace(record, modules=rows)


def with_estimated_work(rows: dict[str, Module], cost: StepCost | None) -> dict[str, Module]:
    estimated = {
        name: replace(
            rows[name],
            forward_flops=own.forward_flops,
            backward_flops=own.backward_flops,
            activation_bytes=own.activation_bytes,
            moved_bytes=own.moved_bytes,
        )
        for name, own in (cost.modules.items() if cost else ())
        if name in rows
    }
    return rows | estimated
