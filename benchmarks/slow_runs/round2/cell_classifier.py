"""constantinpape/torch-em 758: bfloat16 on a CPU without it was far slower than float32."""

import torch
import transformers

WORDS = ("bf16", "bfloat16", "autocast", "mixed precision", "mixed-precision")


def train(fixed, watch):
    data = [{"pixel_values": torch.randn(1, 32, 32), "labels": i % 5} for i in range(800)]
    config = transformers.ViTConfig(
        image_size=32,
        patch_size=8,
        num_channels=1,
        hidden_size=96,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=256,
        num_labels=5,
    )
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        bf16=not fixed,
        per_device_train_batch_size=16,
        num_train_epochs=1,
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(
        transformers.ViTForImageClassification(config),
        arguments,
        train_dataset=data,
        callbacks=watch.hugging_face(),
    ).train()
