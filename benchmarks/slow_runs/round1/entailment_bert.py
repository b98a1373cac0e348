"""huggingface/transformers 4842: short texts were padded to the limit, not to the longest."""

import torch
import transformers

WORDS = ("padding", "padded", "pad token")

LIMIT = 128


def train(fixed, watch):
    def collate(examples):
        longest = max(len(example["tokens"]) for example in examples)
        width = longest if fixed else LIMIT  # cause
        tokens = torch.zeros(len(examples), width, dtype=torch.long)
        for row, example in zip(tokens, examples, strict=True):
            row[: len(example["tokens"])] = example["tokens"]
        labels = torch.tensor([example["label"] for example in examples])
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    config = transformers.BertConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LIMIT,
        num_labels=3,
    )
    pairs = [
        {"tokens": torch.randint(1, 2000, (length,)), "label": length % 3}
        for length in torch.randint(22, 37, (960,)).tolist()
    ]
    arguments = transformers.TrainingArguments(
        output_dir="output",
        per_device_train_batch_size=16,
        max_steps=60,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        data_collator=collate,
        train_dataset=pairs,
        callbacks=watch.hugging_face(),
    ).train()
