"""Every private name of transformers that fitprof needs. tests/private fails when one changes."""

from typing import Any

# Methods of the Trainer. Every callback but `on_epoch_begin` runs inside the first, and so does
# all else that can fail during the training.
RUN_EPOCH = "_run_epoch"
SAVE = "_save_checkpoint"
ATTENTION_SETTING = "_attn_implementation"  # of a config; None leaves the choice to the model
TRAINER_MODULE = "transformers.trainer"


def add_to_every_trainer(trainer_module: Any, callback: type) -> None:
    """Each Trainer that is made from now on makes one of this class."""
    trainer_module.DEFAULT_CALLBACKS.append(callback)


def forward_without_autocast(model: Any) -> Any:
    """As before Accelerate wrapped it. `unwrap_model` would also strip a patch such as TRL's."""
    return vars(model).get("_original_forward", model.forward)


def attention_of(model: Any) -> str | None:
    """The attention of a model of transformers that could switch to torch's fused one."""
    if getattr(model, "_supports_sdpa", False) and hasattr(model, "set_attn_implementation"):
        return str(model.config._attn_implementation)
    return None
