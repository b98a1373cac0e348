"""`fitprof.HuggingFaceCallback`: the adapter for `transformers.Trainer`.

That Trainer tells its callbacks of no fetch, batch, backward pass or exception. So for the length
of a run, a few of its methods have wrappers. They miss an exception from another callback's first
`on_epoch_begin`, and from loading the best model at the end.
"""

import atexit
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from lightning_utilities.core.imports import package_available

from fitprof.collect.steps.slots import BACKWARD, CHECKPOINT, EPOCH_HOOK, FORWARD, IDLE, OPTIMIZER
from fitprof.guard import Guard
from fitprof.loops import description, variable, wrappers
from fitprof.loops.base import BaseProfiler, guarded
from fitprof.loops.fetching import timed_next
from fitprof.loops.gradient_wait import GradientWait
from fitprof.loops.hugging_face_step import add_side_steps
from fitprof.loops.phase_hooks import hook_optimizers
from fitprof.private import transformers_api
from fitprof.private.methods import wrap_method
from fitprof.record.notes import RoutineNote
from fitprof.record.parts import LOGGING
from fitprof.session.session import Session
from fitprof.settings import Settings, takes_settings

# `from fitprof import *` must work without transformers.
_base: Any = (
    import_module("transformers").TrainerCallback if package_available("transformers") else object
)

_STEP_EVENTS = ["on_step_begin", "on_pre_optimizer_step", "on_optimizer_step"]
_STEP_EVENTS += ["on_substep_end", "on_step_end"]
_WHY_ABSENT = {
    "transfer": RoutineNote(
        "The transfer is absent: the Trainer's loader moves the batch, so it is in loader."
    ),
    "backward": "Backward is absent: no timed step called accelerator.backward.",
    "optimizer": "The optimizer's time is absent: no timed step ran one of torch's.",
}


@takes_settings
class HuggingFaceCallback(BaseProfiler, _base):  # type: ignore[misc]
    """Times and traces the steps of a `transformers.Trainer`, and logs all that to MLflow."""

    _stands_back = False  # for a callback that the user has added

    def _check_settings(self) -> None:
        if _base is object:
            raise ImportError(
                "HuggingFaceCallback needs transformers: install fitprof[transformers]"
            )
        super()._check_settings()

    @guarded
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._end(RuntimeError("the Trainer began anew"))

    @guarded
    def on_epoch_begin(self, *_: Any, train_dataloader: Any = None, **__: Any) -> None:
        """The run begins here, after any callback has started its MLflow run."""
        if self._session is None and self._is_first(trainer := _calling_trainer()):
            settings, rank = self._settings, trainer.args.process_index
            session = self._session = Session(settings, "fit", rank, self._mailbox)
            atexit.register(self._end_at_exit)
            _Training(trainer, train_dataloader, settings, session, self._end).attach()
            self._pass_requests()
        if self._session is not None and self._session.events is not None:
            self._session.guard(self._session.events.epoch_begins)

    @guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end(None)

    def _is_first(self, trainer: Any) -> bool:
        ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, HuggingFaceCallback)]
        wanted = [each for each in ours if not each._stands_back] or ours
        return next((each for each in wanted if each._settings.enabled), None) is self

    def _end(self, error: BaseException | None) -> None:
        atexit.unregister(self._end_at_exit)
        self._finish(error)

    def _end_at_exit(self) -> None:
        self._end(RuntimeError("the process ended before the training did"))

    def __getattr__(self, name: str) -> Any:
        if name in ("state_key", "state_dict", "setup"):  # the first that Lightning asks for
            raise TypeError("in a Lightning Trainer, use fitprof.ProfilingCallback()")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class CallbackFromVariable(HuggingFaceCallback):
    """The callback that FITPROF adds to every Trainer."""

    _stands_back = True

    def __init__(self) -> None:
        settings = variable.settings()
        super().__init__(**{"enabled": False} if settings is None else settings)


def _calling_trainer() -> Any:
    """A callback is given the Trainer's parts, and not the Trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        if "callback_handler" in getattr(caller := frame.f_locals.get("self"), "__dict__", {}):
            return caller
        frame = frame.f_back
    raise RuntimeError("HuggingFaceCallback was called by no transformers.Trainer")


def _resumed_from() -> str | None:
    """The Trainer keeps it only in the argument of `train`, where it replaces True by a path."""
    frame = inspect.currentframe()
    while frame is not None:
        if "resume_from_checkpoint" in frame.f_code.co_varnames:
            path = frame.f_locals.get("resume_from_checkpoint")
            return os.fspath(path) if isinstance(path, str | os.PathLike) else None
        frame = frame.f_back
    return None


def checkpointing_option(args: Any) -> str | None:
    """The argument that turns it on. transformers 5 renamed it."""
    names = ("activation_checkpointing", "gradient_checkpointing")
    return next((name for name in names if vars(args).get(name)), None)


def _length_grouping(args: Any) -> str:
    """transformers 5 renamed the option."""
    if (strategy := getattr(args, "train_sampling_strategy", None)) is None:
        return "group_by_length=True" * (not getattr(args, "group_by_length", False))
    return "train_sampling_strategy='group_by_length'" * (strategy in ("random", "sequential"))


def _inside(around: Callable[..., Any], method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a method inside a context, which may give it other arguments."""
    with around(*args, **kwargs) as replaced:
        return method(*replaced or args, **kwargs)


class _Training:
    """One call of `Trainer.train`. A step is one batch, also under gradient accumulation."""

    def __init__(
        self,
        trainer: Any,
        loader: Any,
        settings: Settings,
        session: Session,
        end: Callable[[BaseException], None],
    ) -> None:
        self._trainer, self._loader, self._session, self._end = trainer, loader, session, end
        self._guard, args, inner = session.guard, trainer.args, wrappers.inner_loader(loader)
        optimizers = [wrappers.inner_optimizer(trainer.optimizer)]
        run = description.describe_own_loop(trainer.model_wrapped, optimizers, lambda: inner)
        run.root_dir, run.why_absent, setup = args.output_dir, _WHY_ABSENT, run.setup
        mixed = "bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else None
        precision = mixed or description.precision(run.model, None)
        description.describe_precision(setup, precision, settings.peak_flops)
        description.describe_loaders(setup, run.loaders())
        description.describe_replicas(setup, inner)
        run.data_parallel |= args.n_gpu > 1  # the Trainer then wraps the model in DataParallel
        setup.loop, setup.loggers = "hugging_face", ", ".join(args.report_to or ()) or None
        run.checkpointing = checkpointing_option(args)
        run.length_grouping = _length_grouping(args)
        setup.accumulate_grad_batches = args.gradient_accumulation_steps
        setup.log_every_n_steps = max(1, int(trainer.state.logging_steps))
        add_side_steps(run, trainer)
        self._optimizers, self._events, self._depth = optimizers, session.begin(run), 0
        self._gradient_wait = GradientWait(self._events, session.notifier, setup.world_size)

    def attach(self) -> None:
        trainer, events = self._trainer, self._events
        if hasattr(trainer, transformers_api.RUN_EPOCH):  # else the other wrappers see most errors
            self._wrap(trainer, transformers_api.RUN_EPOCH, self._epoch)
        self._wrap(trainer, "get_batch_samples", self._fetches)
        self._wrap(trainer, "training_step", self._step)
        self._wrap(trainer, "evaluate", self._between(events.validation_begins, self._validated))
        timing_saves = Guard("timing checkpoints", self._session.notifier)
        timing_saves(self._wrap, trainer, transformers_api.SAVE, self._saves)
        self._session.undo.callback(wrap_method(trainer, "get_eval_dataloader", self._eval_loader))
        self._wrap(trainer, "log", self._phase(LOGGING))
        self._wrap(trainer.accelerator, "backward", self._backward)
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._phase(OPTIMIZER))
        self._wrap(trainer.callback_handler, "call_event", self._callbacks)
        if wrappers.is_deepspeed(engine := trainer.model_wrapped):  # it updates inside `backward`
            self._wrap(engine, "step", partial(self._engine_step, engine))
        else:
            updated = partial(self._guard, events.leave, OPTIMIZER)
            updates = partial(self._guard, events.enter, OPTIMIZER, True)
            hook_optimizers(self._optimizers, updates, updated, self._session.undo)
        self._session.send_params()
        events.loader_ready()
        state, batches = trainer.state, trainer.args.gradient_accumulation_steps
        left = (state.max_steps - state.global_step) * batches
        self._session.loop_starts(left, state.num_train_epochs - int(state.epoch or 0))
        self._session.resumes(_resumed_from(), lambda: trainer.state.global_step)

    def _saves(self, *_: Any, **__: Any) -> Any:
        self._guard(self._note_checkpoint)
        return self._phase(CHECKPOINT)()

    def _note_checkpoint(self) -> None:
        name = f"checkpoint-{self._trainer.state.global_step}"
        self._session.saves_checkpoint(os.path.join(self._trainer.args.output_dir, name))

    def _eval_loader(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loader = make(*args, **kwargs)
        self._guard(lambda: self._events.validation_loader_ready([wrappers.inner_loader(loader)]))
        return loader

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._session.undo.callback(wrap_method(owner, name, partial(_inside, around)))

    def _between(self, enter: Callable[[], None], leave: Callable[[], None]) -> Any:
        @contextmanager
        def around(*_: Any, **__: Any) -> Iterator[None]:
            with self._epoch():
                self._guard(enter)
                try:
                    yield
                finally:
                    self._guard(leave)

        return around

    def _phase(self, slot: str, updates: bool = False) -> Any:
        events = self._events
        return self._between(partial(events.enter, slot, updates), partial(events.leave, slot))

    @contextmanager
    def _epoch(self, *_: Any, **__: Any) -> Iterator[None]:
        """Only the outermost wrapper ends the run: a callback may catch what a method raises."""
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if self._depth == 1:
                self._end(error)
            raise
        finally:
            self._depth -= 1

    @contextmanager
    def _fetches(self, *args: Any, **kwargs: Any) -> Iterator[tuple[Any, ...]]:
        """The Trainer fetches all the batches of an update at once."""
        fetch = args and partial(timed_next, args[0], self._loader, self._events, self._guard)
        with self._epoch():
            yield (_Fetching(fetch), *args[1:]) if fetch else ()

    @contextmanager
    def _step(self, model: Any = None, inputs: Any = None, *_: Any, **__: Any) -> Iterator[None]:
        self._guard(self._events.batch_arrives, inputs, 0, 0, self._trainer.state.global_step)
        self._guard(self._events.batch_runs)
        with self._phase(FORWARD)():
            yield

    def _backward(self, loss: Any = None, *_: Any, **__: Any) -> Any:
        self._guard(self._events.loss_ready, loss)
        self._gradient_wait.before_pass(loss)
        return self._phase(BACKWARD)()

    def _engine_step(self, engine: Any, *_: Any, **__: Any) -> Any:
        updates = self._guard(engine.is_gradient_accumulation_boundary)
        return self._phase(OPTIMIZER, bool(updates))()

    def _validated(self) -> None:
        self._events.validation_ends()
        self._events.switch(IDLE)

    def _callbacks(self, event: str, *_: Any, **__: Any) -> Any:
        if event == "on_prediction_step":
            self._guard(self._events.heartbeat)
        if event == "on_epoch_end":
            self._guard(self._events.epoch_ends)
            if hook := self._guard(self._hook_name, event):
                return self._phase(EPOCH_HOOK + hook)()
        name = self._guard(self._hook_name, event) if event in _STEP_EVENTS else None
        return self._phase(name)() if name else self._epoch()

    def _hook_name(self, event: str) -> str:
        """The callbacks of one event run in one call, so they share a slot."""
        kinds = map(type, self._trainer.callback_handler.callbacks)
        flow = import_module("transformers").DefaultFlowCallback  # it only sets flags
        idle = (getattr(_base, event, None), getattr(flow, event, None))
        names = [kind.__name__ for kind in kinds if getattr(kind, event, idle[0]) not in idle]
        return " or ".join(f"{name}.{event}" for name in names)


class _Fetching(Iterator[Any]):
    """An iterator over what a function fetches. Unlike `iter`, it compares no batch."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __next__(self) -> Any:
        return self._fetch()
