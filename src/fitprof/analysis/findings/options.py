"""What each loop calls the options that advice names."""

from fitprof.record.parts import Setup

_LOOPS = (None, "hugging_face", "plain")
_OPTIONS = {
    "workers": ("num_workers={}", "dataloader_num_workers={}", "num_workers={}"),
    "persistent": (
        "persistent_workers=True",
        "dataloader_persistent_workers=True",
        "persistent_workers=True",
    ),
    "on the loader": ("on the DataLoader", "in TrainingArguments", "on the DataLoader"),
    "accumulation": (
        "accumulate_grad_batches",
        "gradient_accumulation_steps",
        "the gradient accumulation",
    ),
    "accumulate": (
        "accumulate_grad_batches={}",
        "gradient_accumulation_steps={}",
        "more gradient accumulation",
    ),
    "bf16": ("precision='bf16-mixed'", "bf16=True", "autocast in bfloat16"),
    "fp16": ("precision='16-mixed'", "fp16=True", "autocast in float16 and a GradScaler"),
    "fuse": ("Pass fused=True to {}", "Set optim='adamw_torch_fused'", "Pass fused=True to {}"),
    "log every": ("Trainer(log_every_n_steps={})", "logging_steps={}", "every {} steps"),
    "validate less": (
        "(val_check_interval, check_val_every_n_epoch) or on less (limit_val_batches)",
        "(eval_steps) or on a smaller eval_dataset",
        "or on fewer batches",
    ),
    "save less": ("ModelCheckpoint's train_time_interval", "save_steps", "by the clock"),
}


def option(setup: Setup, name: str, value: object = None) -> str:
    return _OPTIONS[name][_LOOPS.index(setup.loop) if setup.loop in _LOOPS else -1].format(value)
