"""`TimedFit`: cuts any loop's fit down to a few timed passes, and reports them."""

import math
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from fitprof import host
from fitprof.analysis.units import plural
from fitprof.collect.run import RunInfo
from fitprof.collect.steps.batches import batch_size_of
from fitprof.loops.description import describe_loaders
from fitprof.loops.trial import changes, places, skipping, updates
from fitprof.loops.trial.accumulation import AccumulationByHand
from fitprof.loops.trial.data import DataCheck
from fitprof.private import loader_api
from fitprof.record.tuning import Changes
from fitprof.session.launch import hydra_job
from fitprof.tune import protocol
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import FitFacts, Measurement
from fitprof.tune.stopwatch import FitLength, Stopwatch

_LEAST_MEASURE_S = 2.0
_TURN_S = 1.0
_OF_THE_SET_UP = 0.25  # a trial that is slow to start may as well measure longer
_EPOCH_SEARCH = 3  # times the measuring time, for the end of a loader without a length
_PAST_A_STALL = 8  # batches
_COMPARED_UPDATES = 4
_OPEN_VALIDATION = "A validation loader has no length, so only its first batches are counted."


def light_profile() -> dict[str, Any]:
    """The settings for the first trial's profile."""
    off = dict.fromkeys(("mlflow", "trace", "modules", "lines", "estimate", "verbose"), False)
    return off | {"output_dir": running_trial().folder / protocol.PROFILE}


def batches_of(loader: Any) -> float:
    with suppress(TypeError):
        return len(loader)
    return math.inf


class TimedFit(ABC):
    """What the adapters share. Rank 0 decides for all ranks where an epoch ends."""

    watch: Stopwatch
    device: torch.device

    def __init__(self) -> None:
        self.found: dict[str, Any] = {}  # the settings as the script has them
        self.notes: list[str] = []
        self.may_end_early = self._draining = False
        loader_api.watch_iterators()
        self.done = self.steps = 0  # batches of this epoch, and of this turn
        self.by_hand: AccumulationByHand | None = None
        self._applied: Changes = {}
        self._first_mark = self._next_mark = self._compared = self._searched = 0
        self._last_end = self._waited_s = self._stepped_s = self._search_until = 0.0
        self._accumulation = 1
        self._losses: list[torch.Tensor] = []
        self._checks: dict[object, DataCheck] = {}
        self._first_batch: Any = None

    @abstractmethod
    def describe(self) -> RunInfo: ...

    @abstractmethod
    def loaders(self) -> tuple[list[Any], list[Any]]:
        """Those for training, and those for validation."""

    @abstractmethod
    def add_facts(self, facts: FitFacts) -> None: ...

    def paused_s(self) -> float:
        """What this turn's times leave out."""
        return 0.0

    def broadcast(self, value: Any) -> Any:
        values = [value]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            device = self.device if self.device.type == "cuda" else None
            torch.distributed.broadcast_object_list(values, 0, device=device)
        return values[0]

    def now(self) -> float:
        """The time at which the device has done what it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elif self.device.type != "cpu" and hasattr(torch, self.device.type):
            getattr(torch, self.device.type).synchronize()
        return time.perf_counter()

    def change_process(self) -> None:
        trial = running_trial()
        self.found = changes.process_settings() | self.found
        changes.change_process(self._applied, trial.config.changes, self.found)
        self._applied = trial.config.changes

    def timing_begins(self, length: FitLength, accumulation: int | None, began: float) -> None:
        """Once a turn. A loop that accumulates by hand gives no `accumulation`."""
        trial, config = running_trial(), running_trial().config
        updates.follow()
        trial.training_begins()
        skipping.count_anew()
        affordable_s = min(_OF_THE_SET_UP * trial.age_s(), config.most_measure_s)
        measure_s = _TURN_S if trial.turn else max(_LEAST_MEASURE_S, affordable_s)
        training, _ = self.loaders()
        workers = max(getattr(each, "num_workers", 0) for each in training)
        self._accumulation = accumulation or config.accumulation
        if math.isinf(length.epoch_batches) and config.epoch_batches:
            length = length._replace(epoch_batches=config.epoch_batches)
        self._search_until = self.now() + _EPOCH_SEARCH * measure_s
        self.watch = Stopwatch(
            length, workers, self._accumulation, 0.0 if config.checks_data else measure_s, began
        )
        self.done = self.steps = 0
        self._draining = False
        self._first_mark = self._next_mark = self.watch.first_mark()
        self._waited_s = self._stepped_s = 0.0
        self._checks = {}
        self.compare_losses(self._accumulation)

    def compare_losses(self, accumulation: int) -> None:
        trial = running_trial()
        seeded = trial.config.draws is not None and not trial.turn
        self._compared = _COMPARED_UPDATES * accumulation * seeded

    def hear_loss(self, loss: torch.Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and self.steps < self._compared:
            self._losses.append(loss.detach().clone())

    def batch_begins(self, batch: Any) -> None:
        config = running_trial().config
        if self.steps < self._compared:
            torch.manual_seed(1000 * (config.draws or 0) + 1000 + self.steps)
        if self.by_hand:
            self.by_hand.batch_begins(config.accumulation if "no_sync" in config.changes else None)
        if self.done >= self._first_mark > 0 and not self._draining:
            self._waited_s += time.perf_counter() - self._last_end
        self.sees(batch)

    def sees(self, batch: Any) -> None:
        if running_trial().config.checks_data and not self.done and self._first_batch is None:
            self._first_batch = batch

    def check_data(self, key: object, loader: Any, first_batch: Any) -> None:
        self._checks.setdefault(key, DataCheck()).epoch_begins(loader, first_batch)

    def batch_ends(self, is_last: bool, ends_fit: bool = False, batches: int = 1) -> bool:
        """Returns whether to cut the epoch here."""
        trial, now = running_trial(), time.perf_counter()
        if trial.config.checks_data and not self.done:
            for index, loader in enumerate(self.loaders()[0]):
                self.check_data(index, loader, self._first_batch)
            self._first_batch = None
        if self.steps < self._compared:  # the loader's draws must not depend on the step's
            torch.manual_seed(self.steps)
        if self.done >= self._first_mark and not self._draining:
            self._stepped_s += now - self._last_end
        if self.by_hand:
            self.by_hand.batch_ends()
        self.done, self.steps, self._last_end = self.done + batches, self.steps + batches, now
        trial.heartbeat(now)
        if self._draining:
            self.watch.drains(self.done)
            return is_last or self.done >= self._next_mark
        if is_last:
            self.watch.loader_ends(self.done, self.now())
        elif ends_fit:
            self.watch.mark(self.done, self.now())
        elif self.done >= self._next_mark:
            following = self.watch.mark(self.done, self.now())
            if trial.config.profile and self._is_still_learning():
                following = following or self.done + self._first_mark
            self._next_mark = self.broadcast(following) or self._drain()
            return self._next_mark == self.done
        return False

    def _drain(self) -> int:
        """Returns the batch that ends the epoch. A cut before it would waste the workers' work."""
        training, _ = self.loaders()
        updates_left = math.ceil(
            max(map(loader_api.batches_ordered, training)) / self._accumulation
        )
        left: int = self.broadcast(updates_left * self._accumulation)
        for loader in training:
            loader_api.end_after(loader, left)
        self._draining = True
        return self.done + left

    def _is_still_learning(self) -> bool:
        """The first trial tells the others the batches of an update, and of an unsized epoch."""
        unsized = math.isinf(self.watch.length.epoch_batches) and self.steps == self.done
        by_hand = self.by_hand is not None and not self.by_hand.is_known
        if self.now() < self._search_until:
            self._searched = self.done
        # A stream may stall just before its end, so the search goes a little beyond its time.
        return by_hand or (unsized and self.done < 1.25 * self._searched + _PAST_A_STALL)

    def epoch_ends(self, now: float) -> bool:
        """Returns whether enough is measured."""
        enough = self.broadcast(self.watch.epoch_ends(now))
        self.done, self._first_mark = 0, self.watch.first_mark()
        self._next_mark, self._draining = self._first_mark, False
        return bool(enough)

    def report(self, goes_on: bool) -> None:
        """Returns only if the process gets another turn."""
        run, (training, validation) = self.describe(), self.loaders()
        measurement = None if run.rank else self._measurement(run, goes_on)
        for loader in training + validation if goes_on else ():
            changes.stop_workers(loader)
        running_trial().report(measurement)
        self._losses = []

    def _measurement(self, run: RunInfo, goes_on: bool) -> Measurement:
        whole, facts = self.watch.projection(), self._facts(run)
        length = whole.length
        facts.loader_starts = max(length.epochs, length.validations(whole.training_s))
        facts.epoch_batches = length.epoch_batches
        facts.epoch_is_known = math.isfinite(self.watch.length.epoch_batches)
        losses = (float(loss.float().mean()) for loss in self._losses)
        return Measurement(
            workload=facts,
            training_s=whole.training_s,
            step_s=whole.step_s,
            first_s=whole.first_s,
            batches=length.batches,
            samples=self._samples(run, length),
            wait_share=self._waited_s / self._stepped_s if self._stepped_s else 0.5,
            length=self._in_words(length),
            steps=self.steps,
            paused_s=self.paused_s(),
            losses=[loss if math.isfinite(loss) else None for loss in losses],
            notes=_assumptions(self.watch) + self.notes,
            memory_share=self._memory_share(run.setup.world_size),
            data=[check.facts for check in self._checks.values()],
            stays=goes_on,
        )

    def _in_words(self, length: FitLength) -> str:
        text = plural(length.batches, "step")
        if length.batches == length.epochs * length.epoch_batches:
            text = f"{plural(length.epochs, 'epoch')} of {plural(length.epoch_batches, 'step')}"
        known = self.watch.length
        if math.isinf(min(known.batches, known.epochs * known.epoch_batches)):
            return f"assumed to be {text}"
        return f"{text} unless it breaks off" if self.may_end_early else text

    def _facts(self, run: RunInfo) -> FitFacts:
        setup, (training, validation), job = run.setup, self.loaders(), hydra_job()
        describe_loaders(setup, training[:1])
        own = changes.loader_settings(training[0])
        settings = {name: own[name] for name in changes.OF_A_LOADER if name in own} | {
            "batch_size": setup.batch_size,
            "precision": setup.precision,
            "matmul_precision": setup.matmul_precision,
            "fused_optimizer": setup.optimizer_kernels == "fused",
            "compile": setup.compiled,
            "attention": "eager" if changes.eager_attention(run.model) else None,
            "no_sync": False if self.by_hand and self.by_hand.reduces_needlessly else None,
        }
        settings |= {name: 4 * skipping.calls[name] >= self.steps for name in skipping.NAMES}
        validation = [each for each in validation if not changes.is_stream(each)]
        made = {
            "training loader": [getattr(loader, "dataset", None) for loader in training],
            "loader": [getattr(loader, "dataset", None) for loader in training + validation],
            "optimizer": run.optimizers(),
            "DDP": [run.ddp],
        }
        facts = FitFacts(
            setup=setup,
            settings=settings | changes.ddp_settings(run.ddp) | self.found,
            places={kind: places.of(objects) for kind, objects in made.items()}
            | {name: [place] for name, place in places.called.items()},
            loader_is_plain=any(isinstance(each, DataLoader) for each in training),
            accumulation=self.by_hand.batches if self.by_hand else self._accumulation,
            batch_is_plain=len(training) == 1 and changes.has_plain_batches(training[0]),
            has_convolutions=any(isinstance(m, torch.nn.Conv2d) for m in run.model.modules()),
            hydra_config=job.config if job else None,
        )
        self.add_facts(facts)
        return facts

    def _samples(self, run: RunInfo, length: FitLength) -> float | None:
        training, _ = self.loaders()
        if len(training) != 1 or (size := batch_size_of(training[0])) is None:
            return None
        an_epoch = size * length.epoch_batches
        with suppress(TypeError, AttributeError):  # the last batch may be short
            an_epoch = min(an_epoch, len(training[0].batch_sampler.sampler))
        return float(run.setup.world_size * an_epoch * length.batches / length.epoch_batches)

    def _memory_share(self, ranks: int) -> float:
        if self.device.type != "cuda":
            return ranks * host.peak_rss_bytes() / host.total_memory_bytes()
        total = torch.cuda.get_device_properties(self.device).total_memory
        return float(torch.cuda.max_memory_reserved(self.device) / total)


def _assumptions(watch: Stopwatch) -> list[str]:
    notes, length = [], watch.length
    if math.isinf(length.epoch_batches):
        notes.append("The training loader has no length, so the length of an epoch is assumed.")
    if math.isinf(length.epochs) and math.isinf(length.batches):
        notes.append("The fit's last epoch is not known, so its length is assumed.")
    return notes + [_OPEN_VALIDATION] * watch.validation_is_open()
