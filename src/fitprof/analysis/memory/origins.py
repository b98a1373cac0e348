"""What a stack says of an allocation: the user's line that made it, and its kind."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from fitprof.analysis import files
from fitprof.record.memory import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, OTHER, WEIGHTS

Frame = tuple[str, int, str]  # a file, a line and a function
# By "file function". The innermost frame that fits counts, since a closure runs inside a step.
_KINDS = {
    WEIGHTS: r"torch/nn/modules/\w+\.py (_apply|__init__|_load_from_state_dict)$"
    r"|torch/distributed/(_composable/)?fsdp/\S+ \w*(all_gather|unshard|alloc)",
    GRADIENTS: r"torch/autograd/\S+ (backward|grad|_engine_run_backward)$|\.py backward$"
    r"|torch::autograd::(Engine::|\S*Backward)",
    OPTIMIZER_STATE: r"torch/optim/",
    ACTIVATIONS: r" (forward|_call_impl|(training|validation|test|predict)_step|compute_loss)$",
}
_RECOMPUTES = re.compile(r"torch/utils/checkpoint\.py (recompute_fn|unpack_hook|backward)$")
_LOOPS = re.compile(r"lightning/(pytorch/)?(loops|trainer)/|transformers/trainer\.py")


class Origin(NamedTuple):
    """Where an allocation was made."""

    kind: str | None  # None without a stack
    where: str | None = None
    function: str | None = None
    library: str | None = None  # the innermost line of an installed package, if that is inside
    recomputed: bool = False


class _Code(NamedTuple):
    """What one function is."""

    kind: str | None
    owner: str | None  # user, library, loop, or None
    recomputes: bool


@lru_cache(1 << 14)
def _code(file: str, function: str) -> _Code:
    text = f"{file} {function}".replace("\\", "/")
    kind = next((kind for kind, words in _KINDS.items() if re.search(words, text)), None)
    owner = "library" if files.package(file) else "user"
    python = file.endswith(".py") or file.startswith("<")
    owner_or_none = owner if python and not files.is_framework(file) else None
    return _Code(
        kind, "loop" if _LOOPS.search(text) else owner_or_none, bool(_RECOMPUTES.search(text))
    )


def origin(frames: Iterable[Frame], in_loop: bool) -> Origin:
    """From the innermost frame. With `in_loop`, the line that starts a Trainer owns nothing."""
    kind, lines, recomputed, seen = None, dict[str, tuple[str, str]](), False, False
    for file, line, function in frames:
        code, seen = _code(file, function), True
        if code.owner == "loop" and in_loop:
            break
        kind, recomputed = kind or code.kind, recomputed or code.recomputes
        if code.owner and code.owner not in lines and "user" not in lines:
            lines[code.owner] = f"{file}:{line}", function
    where, named = lines.get("user") or lines.get("library") or (None, None)
    library = lines["library"][0] if "user" in lines and "library" in lines else None
    return Origin(kind or (OTHER if seen else None), where, named, library, recomputed)
