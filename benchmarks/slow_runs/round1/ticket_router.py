"""huggingface/tokenizers 483: get_vocab() rebuilt its dict for each example until called once."""

import random

import tokenizers
import torch
import transformers

WORDS = ("get_vocab", "token_to_id")


class Tickets(torch.utils.data.Dataset):
    def __init__(self, texts, tokenizer, fixed):
        self.texts, self.tokenizer, self.fixed = texts, tokenizer, fixed
        self.vocabulary = tokenizer.get_vocab()

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        vocabulary = self.vocabulary if self.fixed else self.tokenizer.get_vocab()  # cause
        tokens = [vocabulary["[CLS]"], *self.tokenizer.encode(self.texts[index]).ids]
        return {"input_ids": torch.tensor(tokens), "labels": index % 5}


def train(fixed, watch):
    words = [f"word{number}" for number in range(8000)]
    ids = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    draw = random.Random(0)
    texts = [" ".join(draw.choices(words, k=47)) for _ in range(1280)]
    config = transformers.DistilBertConfig(
        vocab_size=len(ids), dim=128, hidden_dim=512, n_layers=2, n_heads=2, num_labels=5
    )
    arguments = transformers.TrainingArguments(
        output_dir="output",
        per_device_train_batch_size=16,
        max_steps=80,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    transformers.Trainer(
        transformers.DistilBertForSequenceClassification(config),
        arguments,
        train_dataset=Tickets(texts, tokenizer, fixed),
        callbacks=watch.hugging_face(),
    ).train()
