"""What Hugging Face's `TrainingArguments`, Accelerate and DDP call each change."""

from fitprof.record.tuning import Value

OF_DDP = ("find_unused_parameters", "broadcast_buffers", "gradient_as_bucket_view")
MIXED_PRECISION = {"bf16-mixed": "bf16", "16-mixed": "fp16", "32-true": "no"}
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
NAMES = {
    "num_workers": "dataloader_num_workers",
    "persistent_workers": "dataloader_persistent_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "pin_memory": "dataloader_pin_memory",
    "batch_size": "per_device_train_batch_size",
    "compile": "torch_compile",
    "find_unused_parameters": "ddp_find_unused_parameters",
    "broadcast_buffers": "ddp_broadcast_buffers",
}


def arguments_for(name: str, value: Value) -> dict[str, Value]:
    """Empty for a change that is none of its arguments."""
    if name == "precision":
        return {"bf16": value == "bf16-mixed", "fp16": value == "16-mixed"}
    if name == "fused_optimizer":
        return {"optim": "adamw_torch_fused"}
    return {NAMES[name]: value} if name in NAMES else {}
