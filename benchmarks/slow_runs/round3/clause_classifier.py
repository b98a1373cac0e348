"""Nerogar/OneTrainer 40: gradient checkpointing was always on until an option turned it off."""

import torch
import transformers

WORDS = (
    "gradient checkpointing",
    "gradient_checkpointing",
    "activation checkpointing",
    "recomput",
    "utils.checkpoint",
)


def train(fixed, watch):
    config = transformers.BertConfig(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=64,
        num_labels=6,
    )
    data = [
        {"input_ids": ids, "labels": index % 6}
        for index, ids in enumerate(torch.randint(1, 1000, (480, 64)))
    ]
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=60,
        per_device_train_batch_size=8,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        gradient_checkpointing=not fixed,
    )
    model = transformers.BertForSequenceClassification(config)
    transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=watch.hugging_face()
    ).train()
