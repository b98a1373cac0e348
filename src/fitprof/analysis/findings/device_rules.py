"""Rules that read a trace."""

from dataclasses import dataclass

from fitprof.analysis.findings.finding import TIP, Finding, matters
from fitprof.analysis.findings.options import mixed_precision
from fitprof.analysis.units import ms, plural, share, us
from fitprof.record.parts import Setup, Steps, Trace

_LAUNCH_MS = 0.2  # no operator takes longer than this to launch a kernel
_LEAST_IDLE_MS = 0.2  # in a step that is mostly idle


@dataclass
class TracedSteps:
    """A trace's figures per step, beside the clean steps of its run if those are known."""

    trace: Trace
    setup: Setup
    clean: Steps | None

    @property
    def figures(self) -> dict[str, int | float]:
        return self.trace.steady or self.trace.figures

    @property
    def steps(self) -> float:
        """Without markers, each of a loader's batches is a step, or else the whole trace is one."""
        unmarked = self.trace.unmarked_us is not None and not self.clean
        return max(1, self.trace.batches) if unmarked else self.trace.steps

    def per_step(self, figure: str) -> float:
        steps = self.steps
        return self.figures.get(figure, 0) / steps if steps else 0.0

    def ms(self, figure: str) -> float:
        return self.per_step(figure) / 1000

    @property
    def step_ms(self) -> float:
        if self.clean:
            return self.clean.total_ms
        whole_ms = (self.trace.unmarked_us or 0.0) / 1000 / max(1, self.steps)
        return max(self.ms("step_us"), self.ms("device_span_us"), whole_ms)

    def idle_ms(self, figure: str) -> float:
        """Tracing slows the host, so idle time counts only as far as a clean step has room."""
        if not self.clean:
            return self.ms(figure)
        room = self.step_ms - self.ms("device_busy_us") - self.clean.phases_ms.get("loader", 0.0)
        return min(self.ms(figure), room)

    def of_step(self, cost_ms: float) -> str:
        return f"{ms(cost_ms)} per step ({share(cost_ms / self.step_ms)})"


def loader_bound(traced: TracedSteps) -> Finding | None:
    on_device = "exposed_loader_us" in traced.trace.figures
    cost_ms = traced.ms("exposed_loader_us" if on_device else "loader_us")
    if not matters(cost_ms, traced.step_ms):
        return None
    evidence = f"Waiting for the DataLoader takes {traced.of_step(cost_ms)}."
    advice = "Give the DataLoader more workers (num_workers), or load each sample faster."
    return Finding("loader_bound", evidence, advice, cost_ms)


def host_sync(traced: TracedSteps) -> Finding | None:
    """For a trace that has no step graph, as those of earlier releases."""
    cost_ms = traced.idle_ms("sync_idle_us")
    if traced.per_step("syncs") < 3 or not matters(cost_ms, traced.step_ms):
        return None
    evidence = (
        f"The CPU waits for the GPU {traced.per_step('syncs'):.0f} times per step, most often in "
        f"{next(iter(traced.trace.sync_operators), 'unknown code')}, and the GPU then idles "
        f"for {traced.of_step(cost_ms)}."
    )
    advice = "Keep values on the GPU: avoid .item(), .cpu(), printing or branching on tensors."
    return Finding("host_sync", evidence, advice, cost_ms)


def device_idle(traced: TracedSteps) -> Finding | None:
    cost_ms = traced.idle_ms("host_bound_idle_us")
    if "device_busy_us" in traced.figures and not traced.clean:
        # It also idles before its first work, and after its last.
        busy_ms = traced.ms("device_busy_us") + traced.ms("exposed_loader_us")
        cost_ms = max(cost_ms, traced.ms("step_us") - busy_ms)
    mostly = cost_ms >= max(_LEAST_IDLE_MS, 0.5 * traced.step_ms)
    if not (mostly or matters(cost_ms, traced.step_ms, least_share=0.2)):
        return None
    kernels = traced.per_step("kernels")
    short = traced.per_step("short_kernels") / max(kernels, 1e-9)
    evidence = (
        f"The GPU waits for the CPU for {traced.of_step(cost_ms)}, apart from data loading: its "
        f"queue of launches runs empty. A step launches {plural(kernels, 'kernel')}"
    )
    if kernels:
        evidence += f", and {share(short)} of them take under 10 µs" * (short >= 0.5) or (
            f", of {us(traced.per_step('kernel_us') / kernels)} on average"
        )
    advice = "Launch fewer and larger kernels: use a larger batch"
    advice += ", or CUDA graphs." if traced.setup.compiled else ", or fuse them with torch.compile."
    if not kernels or cost_ms > _LAUNCH_MS * kernels:
        advice = (
            "Move the CPU's work to the GPU or the loader's workers, or use a larger batch. The "
            "report's timeline shows what the CPU does in each gap."
        )
    return Finding("device_idle", f"{evidence}.", advice, cost_ms, kind=TIP)


def no_tensor_cores(traced: TracedSteps) -> Finding | None:
    plain_ms = traced.ms("plain_matrix_us")
    used = traced.trace.figures.get("tensor_core_share", 0.0)
    if (
        not traced.trace.has_tensor_cores
        or used > 0.1
        or not matters(plain_ms, traced.step_ms, 0.2)
    ):
        return None
    if "16" in (traced.setup.precision or ""):
        advice = "Make layer sizes multiples of 8, and check for code that casts to float32."
    elif mixed := mixed_precision(traced.setup, traced.trace.device):
        advice = f"Train with {mixed}."
    else:
        advice = "On Ampere or later, call torch.set_float32_matmul_precision('high') to use TF32."
    evidence = (
        f"Matmul and convolution kernels that use no tensor cores take {traced.of_step(plain_ms)}; "
        f"{share(used)} of kernel time is on tensor cores"
    )
    unknown = traced.figures.get("unknown_kernel_share", 0.0)
    evidence += f", and {share(unknown)} is in unknown kernels." if unknown >= 0.01 else "."
    # Tensor cores have 8 to 16 times the float32 rate, so an eighth or so of the time stays.
    most_ms = min(plain_ms, traced.step_ms) * 7 / 8
    return Finding("no_tensor_cores", evidence, advice, most_ms, kind=TIP)


RULES = (device_idle, no_tensor_cores)
