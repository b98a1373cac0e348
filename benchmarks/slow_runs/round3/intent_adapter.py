"""Stability-AI/stable-audio-3 69: LoRA built each full weight until it was applied in factors."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

WORDS = (
    "materializ",
    "materialis",
    "full weight",
    "merged weight",
    "low-rank",
    "low rank",
    "lora",
    "parametriz",
)


class Adapted(nn.Module):
    def __init__(self, base, fixed):
        super().__init__()
        self.base, self.fixed = base, fixed
        self.down = nn.Parameter(torch.randn(8, base.in_features) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, 8))

    def forward(self, hidden):
        if self.fixed:
            return self.base(hidden) + 2 * F.linear(F.linear(hidden, self.down), self.up)
        weight = self.base.weight + 2 * (self.up @ self.down)  # cause
        return F.linear(hidden, weight, self.base.bias)  # cause


def train(fixed, watch):
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_labels=12,
        pad_token_id=0,
        use_cache=False,
    )
    model = transformers.LlamaForSequenceClassification(config)
    model.model.requires_grad_(False)
    for parent in list(model.model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, fixed))
    data = [
        {"input_ids": ids, "labels": index % 12}
        for index, ids in enumerate(torch.randint(1, 1000, (480, 16)))
    ]
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=60,
        per_device_train_batch_size=8,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=watch.hugging_face()
    ).train()
