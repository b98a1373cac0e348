"""The collector of sections."""

from collections.abc import Iterator
from contextlib import ExitStack

from fitprof.collect.protocol import Collector, Context
from fitprof.collect.sections.timings import Timings, report_faults
from fitprof.collect.sections.transforms import TransformWatch
from fitprof.collect.steps.batches import flatten_loaders
from fitprof.record.parts import Record


class SectionCollector(Collector):
    """Gathers the user's sections, and with `transforms` makes sections of the training set's."""

    part, kind = "timing sections", "sections"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        wanted = self.run.stage == "fit" and self.settings.transforms
        self._transforms = TransformWatch(wanted if callable(wanted) else None) if wanted else None
        self._timings, self._open, self._undo = Timings(), False, ExitStack()
        report_faults(self._timings, self.guard.fail)

    def attach(self) -> None:
        if not self.settings.benchmark:  # whose workers must not count as the training's
            self._open_timings()

    def _open_timings(self) -> None:
        if not self._open:
            self._open = True
            self._undo.enter_context(self._timings)

    def loader_ready(self) -> None:
        self._open_timings()
        if self._transforms is not None:
            self._transforms.attach(flatten_loaders(self.run.loaders()))

    def loop_starts(self, steps: float, epochs: float) -> None:
        self._open_timings()

    def detach(self) -> None:
        with self._undo:
            if self._transforms is not None:
                self._transforms.detach()

    def fill(self, record: Record) -> None:
        record.sections = self._timings.sections

    def notes(self, record: Record) -> Iterator[str]:
        if self._transforms is not None and not self._transforms.found:
            yield "No transform was found in the training set; fitprof.timed times any callable."
