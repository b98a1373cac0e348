"""Calls that a trial can leave out: activation checkpointing, and `torch.cuda.empty_cache`."""

import inspect
from collections import Counter
from functools import wraps
from typing import Any

from fitprof.loops.trial import places
from fitprof.tune.inside import running_trial

NAMES = ("checkpointing", "empty_cache")
calls: Counter[str] = Counter()


def _may_be_skipped(name: str) -> bool:
    """The confirmation's baseline runs torch's own functions."""
    config = running_trial().config
    return config.stays or config.profile or name in config.changes


def count_anew() -> None:
    """As the steps begin: a call in the set-up costs nothing."""
    calls.clear()
    for name in NAMES:
        places.called.pop(name, None)


def _is_skipped(name: str) -> bool:
    calls[name] += 1
    places.note_call(name)
    return running_trial().config.changes.get(name) is False


def watch_checkpointing(module: Any) -> None:
    original = module.checkpoint
    parameters = inspect.signature(original).parameters.values()
    own = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    own.add("preserve_rng_state")

    @wraps(original)
    def checkpoint(function: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_skipped("checkpointing"):
            return original(function, *arguments, **options)
        return function(*arguments, **{k: v for k, v in options.items() if k not in own})

    if _may_be_skipped("checkpointing"):
        module.checkpoint = checkpoint


def watch_empty_cache(cuda: Any) -> None:
    original = cuda.empty_cache

    @wraps(original)
    def empty_cache() -> None:
        if not _is_skipped("empty_cache"):
            original()

    if _may_be_skipped("empty_cache"):
        cuda.empty_cache = empty_cache
