"""What the step times lack, and why."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import Measurements, with_notes
from fitprof.analysis.run_time import slow_start_s
from fitprof.analysis.units import seconds, share
from fitprof.record.parts import WARMUP_STEPS, Record
from fitprof.settings import Settings


def with_steps(record: Record, measured: Measurements, settings: Settings) -> Record:
    """On a device that the host's clock cannot follow, the phases are kept as the host's only."""
    record = with_notes(record, "steps", list(_notes(record, measured)))
    if record.setup.splits_time:
        return record
    steps = record.steps and replace(
        record.steps,
        phases_ms={},
        hooks_ms={},
        gradient_wait_ms=None,
        host_phases_ms=record.steps.phases_ms,
        host_loader_ms=record.steps.phases_ms.get("loader"),
    )
    return replace(record, steps=steps, series=[replace(p, phases_ms=[]) for p in record.series])


def _notes(record: Record, measured: Measurements) -> Iterator[str]:
    if record.steps is None or measured.workload is None:
        yield (
            f"The run has no clean steps, so no step times: the first {WARMUP_STEPS} steps "
            f"are warm-up, fitprof instruments some others, and it had {record.totals.steps}."
        )
        return
    if first_s := slow_start_s(record):
        yield (
            f"The first step took {seconds(first_s)}, {share(first_s / record.totals.wall_s)} of "
            "the run. Compiling, autotuning, downloads and lazy set-up happen there."
        )
    if record.totals.samples is None:
        yield (
            "Samples are not counted, since some batch's shapes do not show how many it holds. "
            "Give batch_size to self.log, or a function of the batch as count_samples."
        )
    if not record.setup.splits_time:
        yield (
            f"The step is not split into phases: a device of type {record.setup.device_type} runs "
            "behind the host, and fitprof cannot follow it without slowing it. The step's time "
            "and the host's wait for the loader are right; module times are the host's."
        )
        return
    if not measured.workload.clean:
        yield (
            "Every timed step began or ended an epoch, so the loader's time is in "
            "loader_startup_s, and the step's figures are without it."
        )
    elif "loader" not in record.steps.phases_ms:
        yield "The loader's time is absent: no timed step fetched a batch."
    for phase, note in (measured.why_absent or {}).items():
        expected = record.stage == "fit" or phase not in ("backward", "optimizer")
        if expected and phase not in record.steps.phases_ms:
            yield note
