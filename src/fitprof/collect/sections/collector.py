"""The collector of sections."""

from contextlib import ExitStack

from fitprof.analysis.derive.measurements import Measurements
from fitprof.collect.protocol import Collector, Context
from fitprof.collect.sections.timings import Timings, report_faults
from fitprof.collect.sections.transforms import TransformWatch
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.collect.steps.slots import STARTUP
from fitprof.collect.steps.step import Step

_NO_TRANSFORM = "No transform was found in the training set; fitprof.timed times any callable."


class SectionCollector(Collector):
    """Gathers the user's sections, and with `transforms` makes sections of the training set's."""

    part, kind = "timing sections", "sections"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        wanted = self.run.stage == "fit" and self.settings.transforms
        self._transforms = TransformWatch(wanted if callable(wanted) else None) if wanted else None
        self._timings, self._open, self._undo = Timings(), False, ExitStack()
        report_faults(self._timings, self.guard.fail)
        if not self.settings.benchmark:  # whose workers must not count as the training's
            self._open_timings()

    def _open_timings(self) -> None:
        if not self._open:
            self._open = True
            self._undo.enter_context(self._timings)

    def between_steps(self, stretch: str, hook: str) -> None:
        if stretch is STARTUP:
            self._open_timings()
            if self._transforms is not None:
                self._transforms.attach(flatten_loaders(self.run.loaders()))

    def step_begins(self, step: Step) -> None:
        if not step.index:  # its loader's start may have gone unseen
            self._open_timings()

    def detach(self) -> None:
        with self._undo:
            if self._transforms is not None:
                self._transforms.detach()

    def result(self) -> Measurements:
        none_found = self._transforms is not None and not self._transforms.found
        return Measurements(sections=self._timings.sections, notes=[_NO_TRANSFORM] * none_found)
