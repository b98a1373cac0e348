"""The collector of traces."""

import time
from collections.abc import Iterator

from fitprof.analysis.traces.names import NO_KERNELS
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.batches import Batch
from fitprof.collect.steps.timer import WARMUP_STEPS, Step
from fitprof.collect.traces import cupti
from fitprof.collect.traces.analysis_queue import AnalysisQueue, Exported
from fitprof.collect.traces.recording import Recording, activities, another_profiler
from fitprof.collect.traces.schedule import RECORD, RECORD_LAST, WAIT, WARMUP, Schedule
from fitprof.collect.traces.slowdown import SlowdownWatch
from fitprof.collect.traces.step_size import StepSize
from fitprof.collect.traces.window import Window
from fitprof.guard import Guard
from fitprof.record.parts import Record, StepWork, Trace
from fitprof.render import frames, terminal
from fitprof.render import traces as trace_views

_MOST_SLOWDOWN_TRACES = 3
_KEPT_OPERATORS = 200
_QUICKLY_ENDED_EVENTS = 1000  # a longer recording that holds no step is discarded
_BESIDE_ANOTHER = "another torch profiler is in use, and two at once would crash the process"


class TraceCollector(Collector):
    """Opens and closes windows: on the schedule, on request, and when steps slow down."""

    part, kind, keeps_results = "tracing", "traces", True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings, run = self.settings, self.run
        self.traces: list[Trace] = []
        self.peaks: list[int] = []  # of the tensors in steady steps, on the device that trains
        self._wanted = self.guard.on = settings.traces_rank(run.rank)
        self._schedule = Schedule(settings, on=settings.trace and not run.dry_run)
        self._size, self._queue = (
            StepSize(run),
            AnalysisQueue(only_idle_cores=run.setup.world_size > 1),
        )
        factor = settings.trace_on_slowdown
        self._slowdown, self._slowdowns = SlowdownWatch(factor) if factor else None, 0
        self._folder, self._handler = context.trace_folder, Guard("on_trace_ready", self.notifier)
        self._window: Window | None = None
        self._requests: list[tuple[str, int]] = []
        self._exported: dict[str, tuple[Window, int | None]] = {}
        self._whole_steps: dict[int, Step] = {}
        self._blocked: str | None = None
        self._budget, self._over_budget = f"max_trace_events={settings.max_trace_events}", False
        self._warmed, self._clock = run.device.type == "cpu", context.clock
        self._cupti, self._ending = cupti.Cupti(run.device), False
        self.still_attached: str | None = None  # why CUPTI is

    def attach(self) -> None:
        if self.settings.trace and self.run.other_profiler:
            self._block()

    def loop_starts(self, steps: float, epochs: float) -> None:
        short = self._schedule.shortfall(steps, epochs)
        if short and steps and self.run.stage == "fit" and not self._schedule.over:
            self.notifier.warn(f"fitprof will record {short[0]}: {short[1]}.")

    def trace_next(self, steps: int, reason: str = "request") -> None:
        self._requests = [*self._requests[: self.settings.max_traces], (reason, steps)]

    def wants_steps(self) -> bool:
        more = not self._blocked and (bool(self._requests) or not self._schedule.over)
        return more or self._window is not None or self._slowed_by_analysis()

    def _slowed_by_analysis(self) -> bool:
        return self._queue.busy and not self._queue.only_idle_cores

    def step_begins(self, step: Step) -> None:
        settings = self.settings
        step.instrumented |= self._slowed_by_analysis()
        if self._blocked:
            return
        self._schedule.advance(step.index, step.epoch)
        action = self._schedule.action(self._window is not None)
        if action is WARMUP and not settings.by_epoch:
            step.instrumented = step.spare = True
            self._warm_up()
        self._size.step_begins(step, self._window is None and action is not WAIT)
        if self._window and self._window.recording and self._window.recording.displaced():
            self._close()
        if self._window is None and not self._blocked:
            if action in (RECORD, RECORD_LAST):
                self._open(step, "schedule", settings.max_trace_steps)
            elif self._requests:
                self._open(step, *self._requests.pop(0))
        if self._window is not None and self._window.recording is None:
            if self._size.least_events > settings.max_trace_events:
                self._step_too_large(f"over {self._size.least_events:,}")
                self._close(early=True)
            elif another_profiler():
                self._block()
                self._close()
            else:
                self._start(self._window)
        if self._window is not None:
            self._window.step_begins(step)

    def slot_begins(self, slot: str) -> None:
        if self._window is not None:
            self._window.slot_begins(slot)

    def step_ends(self, step: Step) -> None:
        window, settings = self._window, self.settings
        if window is None or (recording := window.recording) is None:
            return
        window.step_ends(step)
        events, most = 0, settings.max_trace_events
        if running := recording.state == "running":
            size = self._size
            events = recording.count_events(size.others_growth(step), size.graph_events())
        else:
            self._note("A traced step forked a process, so its trace ends at that point.")
        if not (running and step.ran):
            window.disown(step)
            self._pause()
        if events > most:
            self._step_too_large(f"about {round(events, -3):,}")
        last = step.ran and not settings.by_epoch and self._schedule.action(True) is RECORD_LAST
        if last if window.reason == "schedule" else window.steps_left <= 0:
            self._close()
        elif window.steps_left <= 0:
            limit = f"max_trace_steps={settings.max_trace_steps}"
            self._note(f"A trace was closed at its limit, {limit}.")
            self._close(early=True)
        elif events and window.exported_events + recording.events + events > most:
            if events <= most:
                self._note(f"A trace was closed early, at its limit, {self._budget}.")
            self._close(early=True)

    def steps_timed(self, steps: list[Step]) -> None:
        self._take(self._queue.poll())
        self._cupti.restore(settled=True)
        for step in steps if self._slowdown and self._slowdowns < _MOST_SLOWDOWN_TRACES else ():
            if self._slowdown and step.clean and self._slowdown.add(sum(step.spent.values())):
                self._slowdowns += 1
                self.trace_next(self.settings.active, "slowdown")

    def validation_begins(self) -> None:
        self._pause()
        if self._window is not None:
            self._window.unbroken_steps = 0

    def epoch_ends(self, epoch: int) -> None:
        scheduled = self._window is not None and self._window.reason == "schedule"
        if scheduled and self.settings.by_epoch and self._schedule.action(True) is RECORD_LAST:
            self._close()
        self._pause()

    def finish(self, error: BaseException | None) -> None:
        self._ending = True
        self._close()
        self._take(self._queue.drain())

    def detach(self) -> None:
        window, self._window = self._window, None
        self._queue.abandon()
        if window is not None:
            window.abandon()
        self._cupti.restore()

    def _note(self, text: str) -> None:
        self.notifier.note(self.kind, text)

    def _block(self, reason: str = _BESIDE_ANOTHER) -> None:
        if self._blocked is None:
            self._blocked = reason
            self.notifier.warn(f"fitprof records no trace from here on: {reason}.")

    def _step_too_large(self, events: str) -> None:
        self._over_budget = True
        self._note(
            f"A step was not traced: it has {events} events, past {self._budget}. Raise that to "
            "trace it. Each event takes 4 KB of memory for a moment."
        )

    def _warm_up(self) -> None:
        """Pays for loading the device's tracing library before the steps that count."""
        if not self._warmed and self._window is None and not another_profiler():
            self._warmed = True
            self._start(None).stop()

    def _start(self, window: Window | None) -> Recording:
        recording = Recording(self.settings, self.run.device, self._clock)
        with self._cupti.attaching():
            window.resume(recording) if window else recording.start()
        if self._cupti.in_use:
            self.still_attached = "it is detached only when a fit's last trace ends with a step"
        return recording

    def _detach_cupti(self) -> None:
        """At the end of a window, if it is the last and that is safe, or if the user says so."""
        choice, more = self._cupti.users_choice, self._requests or self._slowdown
        if choice is not None:
            self.still_attached = None if choice == "1" else f"{cupti.VARIABLE} is {choice}"
        elif self.run.stage == "fit" and self._schedule.in_last_cycle and not more:
            self.still_attached = cupti.obstacle(self.run.setup.world_size)
        if self.still_attached is None:
            self._cupti.detach_at_stop()

    def _open(self, step: Step, reason: str, steps: int) -> None:
        settings = self.settings
        if not activities(settings, self.run.device):
            self._block(f"this machine cannot record activities={settings.activities}")
            return
        steps = min(steps, settings.max_trace_steps)
        self._window = Window(settings, self.run, reason, step.index, steps)
        if reason == "schedule":
            self._schedule.count_window()
        if self._schedule.at_limit:
            limit = f"max_traces={settings.max_traces}"
            self._note(f"Tracing on the schedule ends at its limit, {limit}.")

    def _pause(self, closing: bool = False) -> None:
        """Ends the open window's recording. The window's next step starts another."""
        window, handler = self._window, None
        if window is None or (recording := window.recording) is None:
            return
        keep = bool(window.recorded) or recording.events < _QUICKLY_ENDED_EVENTS
        detaches = closing and self._cupti.in_use and not self._ending
        recording.stop(keep, self._detach_cupti if detaches else None)
        window.recording = None
        if window.recorded and not recording.complete:
            self._note("The device was still busy when a trace had to end, so it lacks kernels.")
        try:
            if recording.state == "displaced":
                self._block()
            elif recording.state == "stopped" and window.recorded:
                window.export(recording, self._folder)
                if handler := self.settings.on_trace_ready:
                    self._handler(handler, recording.profile)
            elif window.recorded and recording.complete and not self._over_budget:
                self._over_budget = True
                self._note(f"A trace was dropped, since its last step took it past {self._budget}.")
        finally:
            recording.release(handed_out=handler is not None)

    def _close(self, early: bool = False) -> None:
        self._pause(closing=True)
        window, self._window = self._window, None
        if window is not None and early and window.reason == "schedule":
            self._schedule.cut()
        if window is not None and window.raws:
            target = window.raws[0].with_name(f"{window.stem}.pt.trace.json.gz")
            self._queue.jobs.append(
                Exported(window.raws, target, window.no_steps, time.monotonic())
            )
            self._exported[target.name] = (window, window.standing_bytes())

    def _take(self, analysed: Iterator[Trace]) -> None:
        settings = self.settings
        for trace in analysed:
            window, standing = self._exported.pop(trace.file)
            trace.rank, trace.reason = self.run.rank, window.reason
            trace.first_step = window.first_step
            self._whole_steps |= window.whole_steps
            if self.run.device.type != "cpu" and not trace.figures["kernels"]:
                trace.rates = []  # their times are of launches
            if self._lacks_kernels(trace):
                del trace.figures["kernels"]
                self._note(NO_KERNELS)
            if self._is_steady(window) and "peak_device_bytes" in trace.figures:
                self.peaks.append(int(trace.figures["peak_device_bytes"]))
            if standing is not None and "peak_cpu_bytes" in trace.figures:
                self.peaks.append(standing + int(trace.figures["peak_cpu_bytes"]))
            if settings.print_table:
                top = frames.top_operators(trace, settings.table_sort_by, settings.table_rows)
                title = f"Operators in {trace_views.title(trace)}"
                terminal.emit(terminal.table(trace_views.operators(top)._replace(title=title)))
            del trace.operators[max(_KEPT_OPERATORS, settings.table_rows) :]
            self.traces.append(trace)

    def _is_steady(self, window: Window) -> bool:
        """Whether it shows a device's steady peak: past the autotuning, and with an update."""
        updates = self.run.stage == "fit" and self.run.optimizers()
        whole = any(step.stepped or not updates for step in window.whole_steps.values())
        return self.run.device.type != "cpu" and window.first_step >= WARMUP_STEPS and whole

    def _lacks_kernels(self, trace: Trace) -> bool:
        wanted = self.settings.activities or [self.run.device.type]
        return self.run.device.type == "cuda" and "cuda" in wanted and not trace.figures["kernels"]

    def counted_steps(self) -> Iterator[tuple[Batch, StepWork]]:
        """The batch and the work of each whole step in the traces."""
        for work in (work for trace in self.traces for work in trace.work):
            step = self._whole_steps.get(work.step)
            # A pass without nodes, as compiled autograd's, cannot be told from the forward pass.
            told_apart = step and (work.backward_flops or not step.backward_passes)
            if step and step.batch and step.countable and told_apart:
                yield step.batch, work

    def fill(self, record: Record) -> None:
        record.traces = list(self.traces)

    def notes(self, record: Record) -> Iterator[str]:
        ranks, count = self.settings.trace_ranks, record.setup.world_size
        if beyond := isinstance(ranks, list) and [rank for rank in ranks if rank >= count]:
            yield f"No trace of ranks {beyond} in trace_ranks: the job has {count}."
        if self._queue.jobs and record.status == "running":
            yield "A trace awaits its analysis. If the run is killed, `fitprof report` does that."
        for trace in record.traces:
            yield from trace.warnings
        if not record.traces and record.status != "running":
            yield f"No trace: {self._why_none(record.totals.steps, record.totals.epochs)}."

    def _why_none(self, steps: int, epochs: int) -> str:
        short = self._schedule.shortfall(steps, epochs)
        reasons = (
            not self._wanted and "no rank in trace_ranks gave one",
            not self.guard.on and "tracing failed",
            self._blocked,
            not self.settings.trace and "trace=False",
            self.run.dry_run and "fast_dev_run is too short for one",
            not steps and "no step ran, as when a finished run is resumed",
            self._over_budget and f"the steps pass {self._budget}",
            short and short[1],
        )
        return str(next(filter(None, reasons), "its window held no whole step"))
