"""huggingface/transformers 33693: a NaN check waited for each loss until the filter was off."""

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

WORDS = ("logging_nan_inf_filter", "isnan", "isinf", "nan check", "nan filter")
GPU = True


class LargeKernels(torch.autograd.Function):
    """Occupies the device as the full-size layers would, twice as long on the way back."""

    @staticmethod
    def forward(context, values, nanoseconds):
        context.nanoseconds = nanoseconds
        torch.cuda._sleep(nanoseconds)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(2 * context.nanoseconds)
        return gradient, None


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8000, 512)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU()) for _ in range(4)
        )
        self.head = nn.Linear(512, 5)

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = hidden + LargeKernels.apply(layer(hidden), 1_700_000)
        return {"loss": F.cross_entropy(self.head(hidden.mean(1)), labels)}


class Reviews(Dataset):
    def __init__(self):
        random = np.random.default_rng(0)
        words = [f"w{index}" for index in range(8000)]
        self.ids = {word: index for index, word in enumerate(words)}
        drawn = random.integers(8000, size=(500, 512)).tolist()
        self.texts = [" ".join(words[index] for index in row) for row in drawn]

    def __len__(self):
        return 6000

    def __getitem__(self, index):
        ids = np.array([self.ids[word] for word in self.texts[index % 500].lower().split()])
        return {"input_ids": torch.from_numpy(ids), "labels": index % 5}


def train(fixed, watch):
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=60,
        per_device_train_batch_size=96,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_nan_inf_filter=not fixed,
        accelerator_config={"non_blocking": True},
    )
    transformers.Trainer(
        Scorer(), arguments, train_dataset=Reviews(), callbacks=watch.hugging_face()
    ).train()
