"""`ProfilingCallback`: routes Lightning's hooks to a session."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import lightning.pytorch
import pytorch_lightning
import torch

from fitprof.profile import Profile
from fitprof.session.collectors import Collectors
from fitprof.session.guard import Guard, Voice
from fitprof.session.outcome import Mailbox
from fitprof.session.session import Session
from fitprof.session.surroundings import Surroundings
from fitprof.settings import Settings, SettingsError, names_checked, whole_number

Hook = TypeVar("Hook", bound=Callable[..., None])


def _guarded(hook: Hook) -> Hook:
    """The failure boundary, where Lightning calls the callback."""

    @functools.wraps(hook)
    def guarded(self: "ProfilingCallback", *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:  # noqa: BLE001
            self._fail(error)

    return cast(Hook, guarded)


class ProfilingCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Estimates a step, times it, traces it, and logs all that to MLflow.

    Args:
        enabled: False makes the callback do nothing.
        trace: Record torch.profiler traces on the schedule.
        skip_first: Batches before the schedule starts.
        wait: Batches that each cycle leaves alone.
        warmup: Batches in which the profiler warms up.
        active: Batches that each trace records.
        repeat: Cycles; 0 repeats up to `max_traces`.
        by_epoch: Count the schedule in epochs.
        activities: Of "cpu", "cuda" and "xpu". None is the CPU and the run's accelerator.
        record_shapes: Record operators' input shapes.
        profile_memory: Record allocations.
        with_stack: Record Python stacks.
        with_flops: Have torch estimate operators' FLOPs.
        on_trace_ready: Also called with each finished torch profile.
        table_sort_by: The operator table's order, by one of torch's sort keys.
        table_rows: The operator table's length.
        print_table: Print each trace's operator table.
        trace_ranks: The ranks that trace, or "all".
        trace_on_slowdown: Also trace when steps stay this many times slower than before.
        max_trace_steps: A trace is closed after this many steps.
        max_traces: With `repeat=0`, the most scheduled traces.
        max_trace_events: About how many events a trace may hold. Each takes 4 KB for a moment.
        estimate: Estimate FLOPs and memory before the first step.
        estimate_timeout_s: The estimate's time limit.
        modules: Time each module for a few steps.
        transforms: Time the training set's transforms: all, or those that a function accepts.
        spans: By name, two hooks; the time from the first to the second is a section.
        benchmark: Time the model and the loader, each alone, before training.
        peak_flops: The device's peak FLOP/s, for MFU.
        output_dir: Each fit makes a new folder under it.
        save_every_s: How often the profile so far is saved.
        mlflow: Log to MLflow.
        tracking_uri: MLflow's store, when fitprof starts the run.
        experiment: MLflow's experiment, when fitprof starts the run.
        verbose: Print the summaries.
        strict: Raise fitprof's own failures, instead of warning.
    """

    @names_checked
    def __init__(
        self,
        *,
        enabled: bool = True,
        trace: bool = True,
        skip_first: int = 0,
        wait: int = 5,
        warmup: int = 2,
        active: int = 3,
        repeat: int = 1,
        by_epoch: bool = False,
        activities: list[str] | str | None = None,
        record_shapes: bool = True,
        profile_memory: bool = True,
        with_stack: bool = False,
        with_flops: bool = False,
        on_trace_ready: Callable[[Any], Any] | None = None,
        table_sort_by: str | None = None,
        table_rows: int = 25,
        print_table: bool = False,
        trace_ranks: int | Sequence[int] | str = (0,),
        trace_on_slowdown: float | None = None,
        max_trace_steps: int = 100,
        max_traces: int = 10,
        max_trace_events: int = 100_000,
        estimate: bool = True,
        estimate_timeout_s: float = 30.0,
        modules: bool = True,
        transforms: bool | Callable[[Any], bool] = False,
        spans: Mapping[str, Sequence[str]] | None = None,
        benchmark: bool = False,
        peak_flops: float | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        save_every_s: float = 30.0,
        mlflow: bool = True,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        verbose: bool = True,
        strict: bool = False,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self._settings = Settings(**given)
        _check_hooks(self._settings.spans or {})
        self._mailbox = Mailbox()
        self._session: Session | None = None
        self._around: Surroundings | None = None
        self._requests: list[int] = []

    @property
    def profile(self) -> Profile | None:
        """The last fit, with the evaluations after it under `stages`; else the last evaluation."""
        return self._mailbox.get().profile

    @property
    def run_id(self) -> str | None:
        """The id of that profile's MLflow run. Early in a run, this waits for it to be created."""
        return self._mailbox.get().run_id or (
            self._session.wait_for_run() if self._session else None
        )

    @property
    def run_dir(self) -> Path | None:
        """That profile's folder."""
        folder = self._mailbox.get().run_dir
        return Path(folder) if folder else None

    def trace_next(self, steps: int) -> None:
        """Records one more trace, of the next `steps` steps that no other trace covers."""
        self._requests.append(whole_number("steps", steps, 1))
        self._pass_requests()

    def _pass_requests(self) -> None:
        while self._requests and self._session and self._session.collectors:
            self._session.collectors.request_trace(self._requests.pop(0))

    def __getstate__(self) -> dict[str, Any]:
        self._mailbox.get()
        guard = Guard("reading Hydra's job", Voice(verbose=False, strict=self._settings.strict))
        around = guard(Surroundings.for_child) if self._settings.enabled else None
        return vars(self) | {"_session": None, "_around": around}

    @_guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        enabled = (
            c for c in trainer.callbacks if isinstance(c, ProfilingCallback) and c._settings.enabled
        )
        if self._session is None and next(enabled, None) is self:
            name = getattr(stage, "value", stage)
            self._session = Session(
                self, self._settings, trainer, name, self._mailbox, self._around
            )
            self._session.attach()

    @_guarded
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer, None)

    @_guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, exception)

    def _finish(self, trainer: Any, error: BaseException | None) -> None:
        if self._session is not None and self._session.trainer is trainer:
            session, self._session = self._session, None
            session.finish(error)

    @_guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session is not None and self._session.trainer is trainer:
            self._session.guard(self._session.begin)

    def _collectors(self, trainer: Any, stage: str) -> Collectors | None:
        session = self._session
        if session and session.stage == stage and session.trainer is trainer and session.guard.on:
            return session.collectors
        return None

    def _loop_starts(self, trainer: Any, stage: str) -> None:
        if self._session is not None and self._collectors(trainer, stage):
            self._session.loop_starts()
        self._pass_requests()

    @_guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "fit")

    @_guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "validate")

    @_guarded
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "test")

    @_guarded
    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop_starts(trainer, "predict")

    @_guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if collectors := self._collectors(trainer, "fit"):
            collectors.validation_ended()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        try:
            if collectors := self._collectors(trainer, "fit"):
                collectors.batch_arrives(batch, batch_idx, 0)
        except Exception as error:  # noqa: BLE001  # the boundary, written out to spare a call
            self._fail(error)

    @_guarded
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if collectors := self._collectors(trainer, "validate"):
            collectors.batch_arrives(batch, batch_idx, dataloader_idx)

    @_guarded
    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if collectors := self._collectors(trainer, "test"):
            collectors.batch_arrives(batch, batch_idx, dataloader_idx)

    @_guarded
    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if collectors := self._collectors(trainer, "predict"):
            collectors.batch_arrives(batch, batch_idx, dataloader_idx)

    # Most steps need neither of these two hooks, and return from them at once.

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session is not None and self._session.follows_closely:
            self._tell(trainer, Collectors.batch_done, batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        session = None if torch.compiler.is_dynamo_compiling() else self._session
        if session is not None and session.follows_closely:
            self._tell(trainer, Collectors.loss_ready, loss)

    @_guarded
    def _tell(self, trainer: Any, event: Callable[[Collectors, Any], None], value: Any) -> None:
        if collectors := self._collectors(trainer, "fit"):
            event(collectors, value)

    def _fail(self, error: Exception) -> None:
        voice = Voice(verbose=False, strict=self._settings.strict)
        (self._session.guard if self._session else Guard("profiling", voice)).fail(error)

    @functools.cached_property
    def state_key(self) -> str:
        """As Lightning's, which it asks for at every hook."""
        return type(self).__qualname__


def _check_hooks(spans: Mapping[str, Sequence[str]]) -> None:
    hooks = [name for name in vars(lightning.pytorch.Callback) if name.startswith("on_")]
    for name, ends in spans.items():
        for hook in set(ends) - set(hooks):
            raise SettingsError(
                f"fitprof setting spans: {hook!r} in {name!r} is no Lightning hook. "
                f"The hooks are: {', '.join(hooks)}"
            )
