"""Runs an estimate's trials, each in a child process or on a copy, and picks the result."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from fitprof.estimator.devices.gpu import Gpu
from fitprof.estimator.errors import NeedsValues, Obstacle
from fitprof.estimator.isolation.child import (
    ChildFailed,
    KilledForMemory,
    NoChild,
    OutOfTime,
    run_in_child,
)
from fitprof.estimator.result import Estimate
from fitprof.estimator.shapes import guesses
from fitprof.estimator.shapes.guesses import Guess, ValueReads
from fitprof.estimator.shapes.inputs import tensors_in
from fitprof.estimator.shapes.probe import check_torch
from fitprof.estimator.shapes.sandbox import FAILED_IN, Resize
from fitprof.estimator.shapes.trial import Trial
from fitprof.estimator.tape import Tape
from fitprof.muting import mute_trackers
from fitprof.private import dispatch_api
from fitprof.record.parts import StepCost
from fitprof.record.redact import describe
from fitprof.record.storage import encode

MODELS_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)
_MOST_REPEATED_INTEGERS = 1 << 22
_SAME_FLOPS = 0.01  # a check may do a little arithmetic of its own
DEPENDS_ON_VALUES = "the step's work depends on a tensor's value"
MADE_UP = (
    "The step reads computed values, as with .item(), so the estimate used placeholder values. "
    "It may be wrong if the real values change the step's work."
)


class StepFailed(Obstacle):
    """The user's step raised an exception in the child."""


_checked: set[str] = set()  # the types of device on which torch has passed its check
_FAILURES = {kind.__name__: kind for kind in (NeedsValues, Obstacle, StepFailed)}


class _Attempt(msgspec.Struct):
    """What one trial gave: a cost, or a failure."""

    reads: ValueReads
    cost: StepCost | None = None
    failure: str = ""  # a key of _FAILURES
    cause: str = ""
    tape: Tape | None = None


@dataclass
class EstimateJob:
    """An estimate to be made. `prepare` sets a trial up, and returns the step, a function."""

    prepare: Callable[[Trial], Callable[[Any], None]]
    inputs: Any
    device: torch.device
    gpu: Gpu | None = None  # the model of the CUDA device
    host_copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    in_child: bool = True
    compute: bool = False  # a real step, on real values
    deadline: float = math.inf
    steps: int = 2
    gpu_is_absent: bool = False  # so `torch.cuda` must be patched on a copy too
    records: bool = False  # the kernels and gradients, which a plan needs
    tape: Tape | None = None  # of the last estimate, if it records
    why_no_tape: str = ""
    _guess: Guess = field(default_factory=Guess)
    _error: BaseException | None = None  # of the last trial in this process

    def estimate(self) -> Estimate:
        guess, outcome = self._first_that_completes()
        cost = outcome.cost
        assert cost is not None
        for other in guesses.alternatives(guess, outcome.reads):
            self._confirm(cost, other)
        if outcome.reads.numbers or outcome.reads.conditions:
            cost.notes.insert(0, MADE_UP)
        self._guess, self.tape, self.why_no_tape = guess, outcome.tape, outcome.cause
        return Estimate(**msgspec.structs.asdict(cost))

    def estimate_with_fallback(self) -> Estimate:
        """Falls back to a copy, where the step can reach anything and errors have a traceback."""
        if self.in_child:
            try:
                return self.estimate()
            except KilledForMemory:
                raise
            except (NoChild, ChildFailed, StepFailed):
                self.in_child = False
        return self.estimate()

    def tape_at(self, size: int, dim: int = 0) -> Tape:
        """For another batch size, once there is an estimate."""
        tape = self._resized(size, dim).tape
        assert tape is not None
        return tape

    def batch_size(self, dim: int = 0) -> int | None:
        sizes = (tensor.shape[dim] for tensor in tensors_in(self.inputs) if tensor.dim() > dim)
        return next(sizes, None)

    def real_step(self, in_child: bool) -> "EstimateJob":
        return replace(self, compute=True, gpu=None, host_copies={}, in_child=in_child)

    def _first_that_completes(self) -> tuple[Guess, _Attempt]:
        guess: Guess | None = Guess()
        guessed = False
        while guess is not None:
            outcome = self._run(guess, self.steps)
            if outcome.cost is not None:
                _checked.add(self.device.type)
                return guess, outcome
            guessed |= bool(outcome.reads)
            if outcome.failure == NeedsValues.__name__ or not guessed:
                raise self._failure(outcome)
            guess = guesses.after_failure(guess, outcome.reads)
        raise NeedsValues("the step needs the values that it reads with .item() or in a condition")

    def _confirm(self, cost: StepCost, other: Guess) -> None:
        """Other placeholders must give the same work, unless a check in the step rejects them."""
        try:
            outcome = self._run(other, steps=1)
        except OutOfTime:
            raise
        except ChildFailed:
            return
        if outcome.failure == NeedsValues.__name__ or (
            outcome.cost is not None and not same_work(cost, outcome.cost)
        ):
            raise NeedsValues(DEPENDS_ON_VALUES)

    def _failure(self, outcome: _Attempt) -> BaseException:
        error, self._error = self._error, None
        return error or _FAILURES[outcome.failure](outcome.cause)

    def _run(
        self, guess: Guess, steps: int, resize: Resize | None = None, others: bool = False
    ) -> _Attempt:
        trial = partial(self._trial, guess, steps, resize, others)
        patched = self.gpu.patch_torch_cuda if self.gpu else nullcontext
        if not self.in_child:
            with patched() if self.gpu_is_absent else nullcontext():
                return trial()

        def confined() -> bytes:
            dispatch_api.use_one_thread()
            mute_trackers()
            with patched():
                return encode(trial())

        if time.monotonic() > self.deadline:
            raise OutOfTime("it passed its time limit")
        return msgspec.json.decode(run_in_child(confined, self.deadline), type=_Attempt)

    def _trial(self, guess: Guess, steps: int, resize: Resize | None, others: bool) -> _Attempt:
        try:
            if self.device.type not in _checked:
                check_torch(self.device, self.gpu)
        except Obstacle as obstacle:
            return _Attempt(ValueReads(), None, Obstacle.__name__, str(obstacle))
        trial = Trial(self.device, self.gpu, self.compute, guess, on_copy=not self.in_child)
        trial.sandbox.host_copies, reads = self.host_copies, trial.interpreter.guesser.reads
        trial.recorder.for_plan = self.records
        try:
            with trial.opened():
                trial.run(self.prepare(trial), self.inputs, steps, resize, others)
                cost = trial.result()
                tape = trial.tape if self.records or resize else None
                return _Attempt(reads, cost, cause=trial.optimizer_problem or "", tape=tape)
        except (Exception, SystemExit) as error:  # noqa: BLE001  # the user's step may raise anything
            self._error = error
            if isinstance(error, Obstacle):
                kind = NeedsValues if isinstance(error, NeedsValues) else Obstacle
                return _Attempt(reads, None, kind.__name__, str(error))
            if isinstance(error, MemoryError):  # so it must not be tried in this process
                return _Attempt(reads, None, Obstacle.__name__, "the step ran out of memory")
            cause = (
                "your step does not run on fake tensors, which have shapes but no values "
                f"({describe(error)})"
            )
            if (where := vars(error).pop(FAILED_IN, None)) and isinstance(error, MODELS_ERRORS):
                error.args = (f"{error}\nIn module {where}",)
            return _Attempt(reads, None, StepFailed.__name__, cause)

    def _resized(self, size: int, dim: int) -> _Attempt:
        given = self.batch_size(dim)
        if not given:
            raise ValueError(f"no input has a dimension {dim} to take as the batch")

        def resize(tensor: Tensor) -> Tensor:
            along = dim if tensor.dim() > dim else 0
            if not tensor.dim() or tensor.shape[along] != given:
                return tensor
            small = tensor.numel() * size <= _MOST_REPEATED_INTEGERS * given
            keeps_values = self.compute or (small and not tensor.is_floating_point())
            source = tensor.detach() if keeps_values else torch.empty_like(tensor, device="meta")
            # In order, so that lengths stay sorted.
            return source.index_select(
                along, torch.arange(size, device=source.device) * given // size
            )

        def resize_no_mask(tensor: Tensor) -> Tensor:
            return tensor if tensor.shape == (given, given) else resize(tensor)

        # The loss may hold labels of its own, and a square mask may be as long as the batch.
        for way in (resize, resize_no_mask):
            for others in (False, True):
                outcome = self._run(self._guess, self.steps, way, others)
                if outcome.cost is not None:
                    return outcome
        if self.in_child:
            raise ValueError(f"there is no estimate for a batch of {size}: {outcome.cause}")
        raise self._failure(outcome)


def same_work(a: StepCost, b: StepCost) -> bool:
    flops = [cost.forward_flops + cost.backward_flops for cost in (a, b)]
    same_macs = (a.forward_macs, a.backward_macs) == (b.forward_macs, b.backward_macs)
    return same_macs and math.isclose(*flops, rel_tol=_SAME_FLOPS, abs_tol=16)
