"""The collector of traces."""

import time
from collections.abc import Iterator
from typing import Any

from fitprof.analysis.derive.measurements import CountedStep, Measurements
from fitprof.analysis.derive.traces import comparable, is_slower, medians
from fitprof.analysis.traces.names import NO_KERNELS
from fitprof.analysis.units import ms, share
from fitprof.collect.lines import tracer
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.steps.slots import EPOCH_HOOK, VALIDATION
from fitprof.collect.steps.step import CAPTURE, Step, TraceWindow
from fitprof.collect.traces import cupti
from fitprof.collect.traces.analysis_queue import AnalysisQueue, Exported
from fitprof.collect.traces.around import StepsAroundTrace
from fitprof.collect.traces.recording import Recording, activities, other_profilers
from fitprof.collect.traces.schedule import WAIT
from fitprof.collect.traces.slowdown import SlowdownWatch
from fitprof.collect.traces.step_size import StepSize
from fitprof.collect.traces.window import Window
from fitprof.guard import Guard
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import WARMUP_STEPS, Trace
from fitprof.render import frames, terminal
from fitprof.render import traces as trace_views

_MOST_SLOWDOWN_TRACES = 3
_KEPT_OPERATORS = 200
_QUICKLY_ENDED_EVENTS = 1000  # a longer recording that holds no step is discarded
_BESIDE_ANOTHER = "another torch profiler is in use, and two at once would crash the process"


class TraceCollector(Collector):
    """Records the windows that the scheduler grants, and asks for one when steps slow down."""

    part, kind, keeps_results = "tracing", "traces", True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings, run = self.settings, self.run
        self._traces: list[Trace] = []
        self._peaks: list[int] = []  # of the tensors in steady steps, on the device that trains
        self._wanted = settings.traces_rank(run.rank)  # else it records only captures
        self._size = StepSize(run)
        self._queue = AnalysisQueue(only_idle_cores=run.setup.world_size > 1)
        factor = self._wanted and settings.trace_on_slowdown
        self._slowdown, self._slowdowns = SlowdownWatch(factor) if factor else None, 0
        self._folder, self._save_soon = context.trace_folder, context.save_soon
        self._handler = Guard("on_trace_ready", self.notifier)
        self._adding = Guard("finding a trace's lines", self.notifier, kind="traces")
        self._window: Window | None = None
        self._exported: dict[str, tuple[Window, int | None]] = {}
        self._whole_steps: dict[int, Step] = {}
        self._steps_run = self._epochs_run = 0
        self._blocked: str | None = None
        self._untraced_events: int | None = None
        self._budget, self._over_budget = f"max_trace_events={settings.max_trace_events}", False
        self._warmed, self._clock = run.device.type == "cpu", context.clock
        self._cupti, self._ending = cupti.Cupti(run.device), False
        self._still_attached: str | None = None  # why CUPTI is
        self._around = StepsAroundTrace()
        self.scheduler.request_traces(self)
        if self._wanted and settings.trace and run.other_profiler:
            self._block()

    def step_begins(self, step: Step) -> None:
        schedule, window = self.scheduler.traces, self._window
        displaced = window and window.recording and window.recording.displaced()
        if window and (displaced or window.granted is not step.window):
            self._close()
        if self._blocked or not (self._wanted or step.window):
            return
        if step.window is not None and step.window.reason == CAPTURE and self.run.other_profiler:
            self._block()
            return
        if schedule.warming_up:
            self._warm_up()
        self._size.step_begins(step, self._window is None and schedule.action is not WAIT)
        if self._window is None and step.window is not None and step.window.is_open:
            self._open(step.window, step.index)
        if self._window is not None and self._window.recording is None:
            if self._size.least_events > self.settings.max_trace_events:
                self._step_too_large("over", self._size.least_events)
                self._close()
            elif not self._start(self._window):
                self._block()
                self._close()
        if self._window is not None:
            self._window.step_begins(step)

    def slot_begins(self, slot: str) -> None:
        if self._window is not None:
            self._window.slot_begins(slot)

    def loss_ready(self, loss: Any) -> None:
        if self._window is not None:
            self._window.loss_ready(loss)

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
            self._step_too_large("about", round(events, -3))
        if not window.granted.is_open:
            if window.granted.capped:
                limit = f"max_trace_steps={settings.max_trace_steps}"
                self._note(f"A trace was closed at its limit, {limit}.")
            self._close()
        elif events and window.exported_events + recording.events + events > most:
            if events <= most:
                self._note(f"A trace was closed early, at its limit, {self._budget}.")
            self._close()

    def steps_timed(self, steps: list[Step]) -> None:
        self._take(self._queue.poll())
        self.scheduler.works_beside(self._queue.busy and not self._queue.only_idle_cores)
        self._cupti.restore(settled=True)
        if steps:
            self._steps_run, self._epochs_run = steps[-1].index + 1, steps[-1].epoch + 1
        for step in steps if self._slowdown and self._slowdowns < _MOST_SLOWDOWN_TRACES else ():
            if self._slowdown and step.clean and self._slowdown.add(sum(step.spent.values())):
                self._slowdowns += 1
                self.scheduler.trace_next(self.settings.active, "slowdown")
        if self._clock is not None and self._wanted and not self._around.full:
            for step in steps:
                self._around.add(step)
            if self._around.full:
                self._warn_if_slower()

    @property
    def at_work(self) -> bool:
        windows = [self._window, *(window for window, _ in self._exported.values())]
        return any(window and window.granted.reason == CAPTURE for window in windows)

    def between_steps(self, stretch: str, hook: str) -> None:
        if (window := self._window) is None or stretch not in (VALIDATION, EPOCH_HOOK):
            return
        self._pause() if window.granted.is_open else self._close()
        if stretch is VALIDATION:
            window.unbroken_steps = 0

    def finish(self, error: BaseException | None) -> None:
        self._ending = True
        if not self._around.full:
            self._warn_if_slower()
        self._close()
        self._take(self._queue.drain())

    def _warn_if_slower(self) -> None:
        if (times := comparable(self._around.result() or [])) and is_slower(times):
            before, after = medians(times).before_ms, medians(times).after_ms
            text = (
                f"Steps are {share(after / before - 1)} slower since the trace: their compute went "
                f"from {ms(before)} to {ms(after)}. {cupti.cure(self._still_attached)}"
            )
            self._note(text)
            self.notifier.warn(f"fitprof: {text}")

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
            self.scheduler.release(self)
            self.notifier.warn(f"fitprof records no trace from here on: {reason}.")

    def _step_too_large(self, about: str, events: int) -> None:
        self._over_budget, self._untraced_events = True, events
        self._note(
            f"A step was not traced: it has {about} {events:,} events, past {self._budget}. Raise "
            "that to trace it. Each event takes 4 KB of memory for a moment."
        )

    def _warm_up(self) -> None:
        """Pays for loading the device's tracing library before the steps that count."""
        if not self._warmed and self._window is None and (recording := self._start(None)):
            self._warmed = True
            recording.stop()

    def _start(self, window: Window | None) -> Recording | None:
        """None if another profiler is in use."""
        exist, in_use = other_profilers()
        if in_use:
            return None
        recording = Recording(self.settings, self.run.device, self._clock, alone=not exist)
        with self._cupti.attaching():
            window.resume(recording) if window else recording.start()
        if self._cupti.in_use:
            self._still_attached = "it is detached only when a fit's last trace ends with a step"
        return recording

    def _detach_cupti(self) -> None:
        """At the end of a window, if it is the last and that is safe, or if the user says so."""
        choice, more = self._cupti.users_choice, self.scheduler.more_traces or self._slowdown
        if choice is not None:
            self._still_attached = None if choice == "1" else f"{cupti.VARIABLE} is {choice}"
        elif self.run.stage == "fit" and not more:
            self._still_attached = cupti.obstacle(self.run.setup.world_size)
        if self._still_attached is None:
            self._cupti.detach_at_stop()

    def _open(self, granted: TraceWindow, first_step: int) -> None:
        settings = self.settings
        if not activities(settings, self.run.device):
            self._block(f"this machine cannot record activities={settings.activities}")
            return
        self._window = Window(settings, self.run, granted, first_step, self._adding)
        if settings.lines and (why := tracer.obstacle()):
            self._note(RoutineNote(f"The traced operators have no lines of your code: {why}."))
        if self.scheduler.traces.at_limit:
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
                if handler := self.settings.on_trace_ready if self._wanted else None:
                    self._handler(handler, recording.profile)
                window.add_own_events()
            elif window.recorded and recording.complete and not self._over_budget:
                self._over_budget = True
                self._note(f"A trace was dropped, since its last step took it past {self._budget}.")
        finally:
            recording.release(handed_out=handler is not None)

    def _close(self) -> None:
        if self._window is not None:
            self._window.granted.given_up = True
        self._pause(closing=True)
        window, self._window = self._window, None
        if window is not None and window.raws:
            target = window.raws[0].with_name(f"{window.stem}.pt.trace.json.gz")
            exported_at = time.monotonic() * (window.granted.reason != CAPTURE)
            self._queue.jobs.append(Exported(window.raws, target, window.no_steps, exported_at))
            self._exported[target.name] = (window, window.standing_bytes())

    def _take(self, analysed: Iterator[Trace]) -> None:
        settings = self.settings
        for trace in analysed:
            window, standing = self._exported.pop(trace.file)
            trace.rank, trace.reason = self.run.rank, window.granted.reason
            trace.first_step = window.first_step
            self._whole_steps |= window.whole_steps
            if self.run.device.type != "cpu" and not trace.figures["kernels"]:
                trace.rates = []  # their times are of launches
            if self._lacks_kernels(trace):
                del trace.figures["kernels"]
                self._note(NO_KERNELS)
            if self._is_steady(window) and "peak_device_bytes" in trace.figures:
                self._peaks.append(int(trace.figures["peak_device_bytes"]))
            if standing is not None and "peak_cpu_bytes" in trace.figures:
                self._peaks.append(standing + int(trace.figures["peak_cpu_bytes"]))
            if settings.print_table and self._wanted:
                top = frames.top_operators(trace, settings.table_sort_by, settings.table_rows)
                title = f"Operators in {trace_views.title(trace)}"
                terminal.emit(terminal.table(trace_views.operators(top)._replace(title=title)))
            del trace.operators[max(_KEPT_OPERATORS, settings.table_rows) :]
            self._traces.append(trace)
            self._save_soon()

    def _is_steady(self, window: Window) -> bool:
        """Whether it shows a device's steady peak: past the autotuning, and with an update."""
        updates = self.run.stage == "fit" and self.run.optimizers()
        whole = any(step.updates or not updates for step in window.whole_steps.values())
        return self.run.device.type != "cpu" and window.first_step >= WARMUP_STEPS and whole

    def _lacks_kernels(self, trace: Trace) -> bool:
        wanted = self.settings.activities or [self.run.device.type]
        return self.run.device.type == "cuda" and "cuda" in wanted and not trace.figures["kernels"]

    def _counted_steps(self) -> Iterator[CountedStep]:
        """The batch and the work of each whole step in the traces."""
        for work in (work for trace in self._traces for work in trace.work):
            step = self._whole_steps.get(work.step)
            # A pass without nodes, as compiled autograd's, cannot be told from the forward pass.
            told_apart = step and (work.backward_flops or not step.backward_passes)
            if step and step.batch and step.countable and told_apart:
                yield CountedStep(step.batch, work)

    def result(self) -> Measurements:
        waiting = "A trace awaits its analysis. If the run is killed, `fitprof report` does that."
        return Measurements(
            traces=list(self._traces),
            traced_steps=list(self._counted_steps()),
            traced_peak_bytes=max(self._peaks, default=None),
            around_trace=self._around.result(),
            untraced_events=self._untraced_events,
            why_no_trace=self._why_none(),
            notes=[waiting] * bool(self._queue.jobs),
        )

    def _why_none(self) -> str:
        short = self.scheduler.traces.shortfall(self._steps_run, self._epochs_run)
        reasons = (
            not self._wanted and "no rank in trace_ranks gave one",
            not self.guard.on and "tracing failed",
            self._blocked,
            not self.settings.trace and "trace=False",
            self.run.dry_run and "fast_dev_run is too short for one",
            not self._steps_run and "no step ran, as when a finished run is resumed",
            self._over_budget and f"the steps pass {self._budget}",
            short and short[1],
        )
        return str(next(filter(None, reasons), "its window held no whole step"))
