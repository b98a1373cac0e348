"""Counts a script's backward passes and updates, and stops a loop that no adapter follows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from importlib import import_module
from typing import Any, NoReturn

from fitprof.loops.trial import places
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import Failure

_CANNOT_FOLLOW = (
    "it trains in a loop that tune cannot follow{}, and was stopped at its first update. tune "
    "follows the Trainers of Lightning and Hugging Face, a loader that Accelerate prepared, and "
    "`profiler.steps(loader)` inside `with fitprof.Profiler(model, optimizer) as profiler:`"
)


@dataclass
class _State:
    """What this process has seen."""

    refusal: str = _CANNOT_FOLLOW
    passes: int = 0
    expecting: int = 0
    followed: bool = False
    hear_loss: Callable[[Any], None] | None = None
    weight: tuple[Any, Any] | None = None  # one of the last pass's, and a copy of it
    optimizer_hook: ExitStack = field(default_factory=ExitStack)


_state = _State()


def watch(torch: Any, refusal: str = _CANNOT_FOLLOW) -> None:
    original, _state.refusal = torch.autograd.backward, refusal

    @wraps(original)
    def backward(tensors: Any, *arguments: Any, **options: Any) -> Any:
        _state.passes += 1
        if isinstance(tensors, torch.Tensor):
            if _state.hear_loss:
                _state.hear_loss(tensors)
            if not (_state.followed or _state.expecting):
                _look_for_an_update_by_hand(tensors)
        return original(tensors, *arguments, **options)

    torch.autograd.backward = backward
    register = import_module("torch.optim.optimizer").register_optimizer_step_pre_hook
    _state.optimizer_hook.enter_context(register(_update_begins))


def _update_begins(*_: Any) -> None:
    _state.passes += 1
    if not _state.expecting:
        _stop()


def _look_for_an_update_by_hand(loss: Any) -> None:
    """Without an optimizer, an update shows as a weight that differs at the next pass."""
    if _state.weight and not _state.weight[0].detach().to(_state.weight[1]).equal(_state.weight[1]):
        _stop()
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if hasattr(node := nodes.pop(0), "variable"):
            _state.weight = node.variable, node.variable.detach().clone()
            return
        if node is not None and node not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)


def _stop() -> NoReturn:
    place = places.caller()
    running_trial().fail(
        Failure(_state.refusal.format(f", at {place}" if place else ""), "stopped")
    )


def backward_passes() -> int:
    """With the updates that came before the loop was followed."""
    return _state.passes


def hear_losses(hear: Callable[[Any], None] | None) -> None:
    _state.hear_loss = hear


@contextmanager
def expected() -> Iterator[None]:
    _state.expecting += 1
    try:
        yield
    finally:
        _state.expecting -= 1


def follow() -> None:
    """An adapter has the loop from now on."""
    _state.followed, _state.weight = True, None
    _state.optimizer_hook.close()
