"""facebookresearch/pytext 957: logits were made for all tokens, not only for the masked ones."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

WORDS = (
    "masked tokens",
    "masked positions",
    "lm_head",
    "vocabulary projection",
    "output projection",
    "ignore_index",
    "ignored labels",
    "ignored tokens",
)

VOCABULARY, MASK = 8000, 1


class Pretrainer(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        config = transformers.BertConfig(
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=512,
            num_hidden_layers=3,
            num_attention_heads=2,
        )
        self.encoder = transformers.BertModel(config, add_pooling_layer=False)
        self.lm_head = nn.Linear(128, VOCABULARY)
        self.lm_head.weight = self.encoder.embeddings.word_embeddings.weight

    def forward(self, input_ids, labels):
        hidden, labels = self.encoder(input_ids).last_hidden_state.flatten(0, 1), labels.flatten()
        if self.fixed:
            chosen = labels != -100
            hidden, labels = hidden[chosen], labels[chosen]
        logits = self.lm_head(hidden)  # cause
        return {"loss": F.cross_entropy(logits, labels)}  # cause


def collate(rows):
    tokens = torch.stack(rows)
    chosen = torch.rand(tokens.shape) < 0.15
    return {
        "input_ids": tokens.masked_fill(chosen, MASK),
        "labels": tokens.masked_fill(~chosen, -100),
    }


def train(fixed, watch):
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
        Pretrainer(fixed),
        arguments,
        data_collator=collate,
        train_dataset=list(torch.randint(2, VOCABULARY, (960, 32))),
        callbacks=watch.hugging_face(),
    ).train()
