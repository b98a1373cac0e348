"""What each loop calls the options that advice names, and which of them a set-up can take."""

import re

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
    "accumulate over": (
        "accumulate_grad_batches={}",
        "gradient_accumulation_steps={}",
        "{} times the gradient accumulation",
    ),
    "bf16": ("precision='bf16-mixed'", "bf16=True", "autocast in bfloat16"),
    "fp16": ("precision='16-mixed'", "fp16=True", "autocast in float16 and a GradScaler"),
    "fp32": (
        "precision='32-true'",
        "bf16=False and fp16=False",
        "no autocast, and float32 weights",
    ),
    "fuse": ("Pass fused=True to {}", "Set optim='adamw_torch_fused'", "Pass fused=True to {}"),
    "pin": ("pin_memory=True", "dataloader_pin_memory=True", "pin_memory=True"),
    "non-blocking": (
        "with non_blocking=True",
        "with accelerator_config={{'non_blocking': True}}",
        "the batch with .to(device, non_blocking=True)",
    ),
    "gpu": (
        "Set Trainer(accelerator='gpu')",
        "Set use_cpu=False in TrainingArguments",
        "Move the model and each batch with .to('cuda')",
    ),
    "no sync": (
        "self.trainer.model.no_sync()",
        "accelerator.no_sync(model)",
        "`with model.no_sync():`",
    ),
    "ddp off": ("DDPStrategy({}=False)", "ddp_{}=False", "DistributedDataParallel({}=False)"),
    "no benchmark": (
        "Trainer(benchmark=False)",
        "torch.backends.cudnn.benchmark = False",
        "torch.backends.cudnn.benchmark = False",
    ),
    "pad": (
        ", in the DataLoader's collate_fn",
        ", with a data collator such as DataCollatorWithPadding and no padding='max_length'",
        ", in the DataLoader's collate_fn",
    ),
    "read less": (
        "Log without prog_bar=True, or raise the progress bar's refresh_rate and log_every_n_steps",
        "Raise logging_steps",
        "Read values from the GPU only every N steps",
    ),
    "log every": ("Trainer(log_every_n_steps={})", "logging_steps={}", "every {} steps"),
    "validate less": (
        "(val_check_interval, check_val_every_n_epoch) or on fewer batches (limit_val_batches)",
        "(eval_steps) or on a smaller eval_dataset",
        "or on fewer batches",
    ),
    "save every": (
        "ModelCheckpoint(every_n_train_steps={})",
        "save_steps={}",
        "every {} updates",
    ),
    "save less": (
        "ModelCheckpoint's train_time_interval",
        "save_steps",
        "at a fixed time interval",
    ),
}


# Under manual optimization, Lightning refuses accumulate_grad_batches.
_BY_HAND = ("accumulation", "accumulate", "accumulate over")
_WITHOUT_BFLOAT16 = re.compile(r"\b([VP]100S?|T4|P4|P40|K80|M60|RTX 20\d\d|GTX|TITAN|Quadro RTX)\b")


def option(setup: Setup, name: str, value: object = None) -> str:
    by_hand = setup.manual_optimization and name in _BY_HAND
    column = _LOOPS.index(setup.loop) if setup.loop in _LOOPS and not by_hand else -1
    return _OPTIONS[name][column].format(value)


def mixed_precision(setup: Setup, device: str | None = None) -> str | None:
    """The mixed-precision option that this device supports, unless the run would then fail."""
    clips_fused = setup.gradient_clipping and setup.optimizer_kernels == "fused"
    if clips_fused or "LBFGS" in (setup.optimizer or "") or "64" in (setup.precision or ""):
        return None
    return option(
        setup, "fp16" if _WITHOUT_BFLOAT16.search(device or setup.device or "") else "bf16"
    )


def can_fuse(setup: Setup) -> bool:
    """Under mixed precision, Lightning refuses to clip a fused optimizer's gradients."""
    clips_mixed = setup.gradient_clipping and "mixed" in (setup.precision or "")
    offered = setup.loop != "hugging_face" or setup.optimizer == "AdamW"
    unused = setup.optimizer_can_fuse and setup.optimizer_kernels != "fused"
    return bool(unused and offered and not clips_mixed)
