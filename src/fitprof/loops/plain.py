"""`fitprof.Profiler`: the adapter for a loop that the user writes, in plain PyTorch or Fabric."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from fitprof.collect.steps.slots import BACKWARD, GRADIENT_WAIT, OPTIMIZER, VALIDATION
from fitprof.guard import Guard
from fitprof.loops import description, wrappers
from fitprof.loops.base import BaseProfiler
from fitprof.loops.fetching import timed_next
from fitprof.loops.phase_hooks import PhaseHooks
from fitprof.private import lightning_api, torch_api
from fitprof.record.notes import RoutineNote
from fitprof.session.session import Session
from fitprof.settings import Settings, takes_settings

T = TypeVar("T")
OPENED: "WeakSet[Profiler]" = WeakSet()  # FITPROF stands back for a script's own
_LOG_EVERY_N_STEPS = 50
_WHY_ABSENT = {
    "transfer": RoutineNote(
        "The transfer and checkpoints are absent: a loop of your own does not show them. "
        "Inside a step they count as other, and so does zero_grad. fitprof.section times any "
        "of them."
    ),
    "forward": "Forward is absent: no timed step called the model that the Profiler was given. "
    "If you compile the model, give it the compiled one. A step compiled whole cannot be split.",
    "backward": "Backward is absent: no timed step ran it after a call of the model.",
    "optimizer": "The optimizer's time is absent: no timed step ran one that the Profiler has.",
}
_COMPILED = "Backward is absent: compiled autograd hides it. It counts as other, with the loss."


@takes_settings
class Profiler(BaseProfiler):
    """Profiles a training loop of your own. Enter it, and take the batches from `steps(loader)`.

    `model` is the module that the loop calls, or a list of them. `optimizer` is one, a list, or
    None. The other keywords are the settings of `ProfilingCallback`.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        models, optimizers = _listed(model), _listed(optimizer)
        if not models or not all(isinstance(each, nn.Module) for each in models):
            raise TypeError(f"Profiler takes an nn.Module or a list of them, not {_kind(model)}")
        if not all(hasattr(each, "param_groups") for each in optimizers):
            raise TypeError(
                f"Profiler takes an optimizer or a list of them, not {_kind(optimizer)}"
            )
        self._model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self._optimizers = [wrappers.inner_optimizer(each) for each in optimizers]
        self._loop: _Loop | None = None
        self._entered = False

    def __enter__(self) -> "Profiler":
        if self._entered:
            raise RuntimeError("this Profiler is open already")
        self._entered = True
        OPENED.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop = self._loop if error else self._started()
        self._entered, self._loop = False, None
        try:
            if loop is not None:
                loop.close(error)
        finally:
            self._finish(error or (loop.interruption if loop else None))
        if loop is not None and error is None:
            loop.raise_interruption()
        if loop is not None and loop.on_accelerator:
            del loop
            gc.collect()  # the run's parts refer to each other, and would keep the model there

    def steps(self, loader: Iterable[T]) -> "Batches[T]":
        """The loader's batches. Each pass over them is an epoch, and each batch is a step."""
        if not self._entered:
            raise RuntimeError("call steps(loader) inside `with fitprof.Profiler(...) as profiler`")
        return Batches(loader, self)

    def _started(self) -> "_Loop | None":
        """The run begins as late as it can: the model may be moved after the Profiler is made."""
        if self._entered and self._session is None and self._settings.enabled:
            rank, _ = description.rank_and_world_size()
            session = self._session = Session(self._settings, "fit", rank, self._mailbox)
            self._loop = session.guard(
                _Loop, self._model, self._optimizers, self._settings, session
            )
            self._pass_requests()
        return self._loop

    def _results_wanted(self) -> None:
        self._started()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loop": None, "_entered": False}


def _listed(value: Any) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, nn.Module | str)
    return list(value) if several else [] if value is None else [value]


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


class Batches(Generic[T]):
    """A loader whose batches are steps. It has the loader's length, for progress bars."""

    def __init__(self, loader: Iterable[T], profiler: Profiler) -> None:
        self._loader, self._start = loader, profiler._started
        self._by_hand: Iterator[T] | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        """Begins a new pass, as a DataLoader does."""
        loop = self._start()
        return loop.epoch(self._loader) if loop else iter(self._loader)

    def __next__(self) -> T:
        if self._by_hand is None:
            self._by_hand = iter(self)
        return next(self._by_hand)


@dataclass
class _Pass:
    """One pass over a loader."""

    loader: Any
    interrupts: str | None = None  # for validation, the slot that goes on after it


class _Loop:
    """One run of the user's loop. All that it does besides fetching goes through the guard."""

    def __init__(
        self, model: nn.Module, optimizers: list[Any], settings: Settings, session: Session
    ) -> None:
        self.interruption: BaseException | None = None
        self._session, self._guard, self._settings = session, session.guard, settings
        self._loader: Any = None
        self._epoch: _Pass | None = None  # the pass that trains: a later one takes over
        self._described = self._trained_in_train_mode = False
        run = self._run = description.describe_own_loop(model, optimizers, lambda: self._loader)
        run.setup.loop, run.setup.log_every_n_steps = "plain", _LOG_EVERY_N_STEPS
        self.on_accelerator = run.device.type != "cpu"
        run.between_epochs = "the loop's code between epochs"
        run.why_absent, run.found_by_hooks = _WHY_ABSENT, True
        self._fabric_precision = lightning_api.fabric_precision(model)
        self._graphs = torch_api.compiled_graphs()
        self._events = session.begin(run)
        session.resumes(None, None)
        self._hooks = PhaseHooks(model, optimizers, self._events, session, run.setup)
        Guard("finding the phases of a step", session.notifier)(self._hooks.attach)
        if not self._hooks.attached:
            run.why_absent = {"transfer": _WHY_ABSENT["transfer"]}

    def epoch(self, loader: Iterable[T]) -> Iterator[T]:
        self.raise_interruption()
        guard, events, ours = self._guard, self._events, _Pass(loader)
        guard(self._pass_begins, ours)
        try:
            iterator = iter(loader)
            while True:
                followed = self._epoch is ours
                try:
                    held = [
                        timed_next(iterator, loader, events, guard) if followed else next(iterator)
                    ]
                except StopIteration:
                    break
                if followed:
                    guard(self._step_begins, held[0])
                yield held.pop()  # the loop may free its batch before the step ends
                guard(self._step_ends if self._epoch is ours else self._other_batch_ends, ours)
        except GeneratorExit:  # a `break`, or an exception in the loop's body
            try:
                guard(self._pass_ends, ours)
            except BaseException as error:  # noqa: BLE001  # Python would drop it here
                self.interruption = error
            raise
        except BaseException:
            guard(self._pass_ends, ours)
            raise
        guard(self._pass_ends, ours, False)

    def raise_interruption(self) -> None:
        """Such as a Ctrl-C that came while fitprof ended an abandoned epoch."""
        error, self.interruption = self.interruption, None
        if error is not None:
            raise error

    def _pass_begins(self, ours: _Pass) -> None:
        hooks, other = self._hooks, wrappers.inner_loader(ours.loader) is not self._loader
        evaluates = other and self._trained_in_train_mode and hooks.in_eval_mode()
        if hooks.trains and (evaluates or not torch.is_grad_enabled()):
            hooks.reset()
            hooks.saw_gradients, ours.interrupts = False, self._events.slot
            self._events.validation_begins(in_step=True)
            self._events.validation_loader_ready([wrappers.inner_loader(ours.loader)])
        else:
            self._epoch_begins(ours)

    def _epoch_begins(self, ours: _Pass) -> None:
        self._pass_ends(self._epoch)
        earlier, self._loader = self._loader, wrappers.inner_loader(ours.loader)
        self._hooks.reset()
        if self._loader is not earlier:
            self._events.loader_ready()
        self._events.epoch_begins()
        self._epoch, ours.interrupts = ours, None

    def _other_batch_ends(self, ours: _Pass) -> None:
        self._events.heartbeat()
        if ours.interrupts and self._hooks.saw_gradients and not self._hooks.in_eval_mode():
            self._epoch_begins(ours)  # it trains after all

    def _step_begins(self, batch: Any) -> None:
        self._hooks.in_step = True
        self._events.batch_arrives(batch, 0)
        self._events.batch_runs()

    def _step_ends(self, ours: _Pass) -> None:
        hooks, seen, timed = self._hooks, self._hooks.step_ends(), True
        ran = seen.forward or not hooks.attached
        countable = not seen.mapped and (seen.backward or not seen.update)
        if hooks.attached and hooks.backward_is_compiled:
            self._run.why_absent, countable = _WHY_ABSENT | {"backward": _COMPILED}, False
        if not ran:  # the loop skipped the batch, or its forward pass is hidden
            ran = seen.update or not (hooks.saw_forward or self._awaits_gradients())
            if ran and hooks.saw_forward:
                timed = False
                hooks.follow_again()
        self._events.step_ends(ran, timed, countable)
        if seen.backward and not self._trained_in_train_mode:
            self._trained_in_train_mode = not hooks.in_eval_mode()
        if not self._described and (ran or hooks.saw_forward):
            self._describe()
            if hooks.attached and not (hooks.saw_forward or self._run.setup.compiled):
                hooks.follow_parts()

    def _awaits_gradients(self) -> bool:
        return self._hooks.trains and all(w.grad is None for w in self._run.model.parameters())

    def _describe(self) -> None:
        """Only a step shows which loader trains, and in what precision."""
        run, self._described = self._run, True
        precision = self._fabric_precision or description.precision(run.model, self._hooks.autocast)
        description.describe_precision(run.setup, precision, self._settings.peak_flops)
        description.describe_loaders(run.setup, run.loaders())
        description.describe_replicas(run.setup, self._loader)
        run.setup.compiled = run.setup.compiled or torch_api.compiled_graphs() != self._graphs
        self._session.send_params()

    def _pass_ends(self, ours: _Pass | None, left: bool = True) -> None:
        """`left` means early, which may be by an exception."""
        events, hooks = self._events, self._hooks
        if ours is not None and ours.interrupts and events.slot is VALIDATION:
            events.validation_ends()
            events.switch(ours.interrupts)
        if ours is None or self._epoch is not ours:
            return
        self._epoch, hooks.in_step = None, False
        untrained = hooks.trains and not hooks.step.backward
        cut_short = untrained or events.slot in (BACKWARD, GRADIENT_WAIT, OPTIMIZER)
        hooks.step_ends()
        events.epoch_ends(left, cut_short)

    def close(self, error: BaseException | None) -> None:
        notifier = self._session.notifier
        notifier.strict &= error is None  # the user's exception must arrive unchanged
        self._guard(self._pass_ends, self._epoch)
        self._hooks.detach()
        if not self._described:
            self._guard(self._describe)
        if self._loader is None and error is None:
            notifier.warn("fitprof saw no step. Take the batches from profiler.steps(loader).")
