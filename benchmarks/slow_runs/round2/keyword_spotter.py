"""huggingface/transformers 19822: a collator gave torch.tensor a list of arrays, not one array."""

import numpy as np
import torch
import transformers

WORDS = ("list of numpy", "list of arrays", "ndarrays", "np.stack", "torch.tensor", "collat")


class Collator:
    def __init__(self, stack):
        self.stack = stack

    def __call__(self, examples):
        spectrograms = [example["input_values"] for example in examples]
        if self.stack:
            values = torch.from_numpy(np.stack(spectrograms))
        else:
            values = torch.tensor(spectrograms)  # cause
        labels = torch.tensor([example["labels"] for example in examples])
        return {"input_values": values, "labels": labels}


def train(fixed, watch):
    rng = np.random.default_rng(0)
    data = [
        {"input_values": rng.standard_normal((128, 128), dtype=np.float32), "labels": i % 12}
        for i in range(640)
    ]
    config = transformers.ASTConfig(
        hidden_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
        frequency_stride=16,
        time_stride=16,
        max_length=128,
        num_labels=12,
    )
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=16,
        num_train_epochs=2,
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(
        transformers.ASTForAudioClassification(config),
        arguments,
        data_collator=Collator(stack=fixed),
        train_dataset=data,
        callbacks=watch.hugging_face(),
    ).train()
