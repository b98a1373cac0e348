"""A small BERT classifies sentences with the Hugging Face Trainer, evaluated each epoch."""

import torch
import transformers
from torch.utils.data import StackDataset

VOCABULARY, LENGTH = 4096, 48


def sentences(count):
    mask = (torch.arange(LENGTH) < torch.randint(LENGTH - 6, LENGTH + 1, (count, 1))).long()
    tokens = torch.randint(1, VOCABULARY, (count, LENGTH)) * mask
    return StackDataset(input_ids=tokens, attention_mask=mask, labels=torch.randint(2, (count,)))


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}


def train(fixed, watch):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=512,
        max_position_embeddings=LENGTH,
        num_labels=2,
    )
    model = transformers.BertForSequenceClassification(config)
    arguments = transformers.TrainingArguments(
        output_dir="output",
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        num_train_epochs=2,
        learning_rate=5e-5,
        weight_decay=0.01,
        eval_strategy="epoch",
        logging_steps=20,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=sentences(16 * 32),
        eval_dataset=sentences(64),
        compute_metrics=accuracy,
        callbacks=watch.hugging_face(),
    )
    trainer.train()
