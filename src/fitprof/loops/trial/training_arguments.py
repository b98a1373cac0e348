"""A trial's changes as Hugging Face's `TrainingArguments`, for those that it reads only once."""

from functools import wraps
from typing import Any

from fitprof.loops.trial import places
from fitprof.tune.arguments import CHECKPOINTING, arguments_for
from fitprof.tune.inside import running_trial

_ONCE = (
    *("precision", "compile", "fused_optimizer", "batch_size"),
    *("find_unused_parameters", "broadcast_buffers"),
)
written: dict[int, str | None] = {}  # for each instance, the script's word for checkpointing


def attach(module: Any) -> None:
    original = module.TrainingArguments.__post_init__
    config = running_trial().config
    changes = config.changes

    @wraps(original)
    def finish(self: Any) -> None:
        vars(self).update(report_to="none", push_to_hub=False)
        for name in changes.keys() & _ONCE:
            vars(self).update(arguments_for(name, changes[name]))
        # A process that takes turns must know what to switch on again.
        for name in CHECKPOINTING if "checkpointing" in changes and not config.stays else ():
            if hasattr(self, name):
                setattr(self, name, False)
        written[id(self)] = next((name for name in CHECKPOINTING if vars(self).get(name)), None)
        original(self)
        places.note(self, self)

    module.TrainingArguments.__post_init__ = finish
