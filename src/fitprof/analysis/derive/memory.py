"""The measured peak of a steady step, from the traces and the allocator's counters."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprof.analysis.derive.measurements import AllocatorPeaks, Measurements, with_notes
from fitprof.analysis.units import size
from fitprof.record.parts import Memory, Record
from fitprof.settings import Settings

SAME_PEAK = 0.02


def with_memory(record: Record, measured: Measurements, settings: Settings) -> Record:
    memory = Memory(
        workers_peak_bytes=measured.workers_peak_bytes, worker_course=measured.worker_course or []
    )
    memory.use, memory.keepers = measured.memory_use, measured.keepers or []
    if (use := memory.use) and use.shortage and measured.estimated_remedy:
        shortage = replace(use.shortage, advice=use.shortage.advice or measured.estimated_remedy)
        memory.use = replace(use, shortage=shortage)
    if (readings := measured.memory_readings) is None:
        return replace(record, memory=memory)
    memory.process_peak_bytes, memory.host_total_bytes, allocator = readings
    peak = measured.traced_peak_bytes or 0
    if allocator is not None:
        peak = max(peak, allocator.steady) or allocator.warmup * allocator.warmup_was_steady
        if allocator.warmup > (1 + SAME_PEAK) * peak:
            memory.warmup_peak_bytes = allocator.warmup
        memory.reserved_bytes = allocator.reserved
        memory.device_total_bytes = allocator.device_total
    elif peak and measured.first_step:  # the buckets were made before any trace of the CPU
        peak += measured.first_step.bucket_bytes
    memory.peak_bytes = peak or None
    notes = _notes(memory, allocator, record.setup.device_type == "cpu")
    return with_notes(replace(record, memory=memory), "memory", list(notes))


def _notes(memory: Memory, allocator: AllocatorPeaks | None, on_cpu: bool) -> Iterator[str]:
    if memory.peak_bytes is None:
        yield "There is no measured peak: " + (
            "on the CPU it takes a trace of two or more steps, with profile_memory=True."
            if on_cpu
            else "the device has no peak counter."
            if allocator is None
            else "an earlier peak hides it from the allocator's counter, and no trace with "
            "profile_memory=True holds a steady step with its update."
        )
    if memory.warmup_peak_bytes:
        yield (
            f"The first steps, or those that compiled, took {size(memory.warmup_peak_bytes)} "
            "for a moment, as autotuning does. The measured peak leaves that out, and "
            "may be that of the traced steps alone."
        )
    if allocator and allocator.validation > (memory.peak_bytes or 0):
        took = size(allocator.validation)
        yield f"Validation took {took}. The measured peak is a training step's."
