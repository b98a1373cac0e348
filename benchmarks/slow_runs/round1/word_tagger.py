"""pytorch/pytorch 5309: a large embedding had dense gradients, and sparse=True fixed it."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = ("sparse", "embedding_dense_backward", "dense gradient")

VOCABULARY = 300_000


class Tagger(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 100, sparse=fixed)  # cause
        self.context = nn.LSTM(100, 128, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(256, 17)

    def forward(self, words):
        return self.tags(self.context(self.words(words))[0])


def train(fixed, watch):
    sentences = TensorDataset(torch.randint(VOCABULARY, (2560, 40)), torch.randint(17, (2560, 40)))
    loader = DataLoader(sentences, batch_size=32, shuffle=True)
    model = Tagger(fixed)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch.plain(model, optimizer) as run:
        for words, tags in run.steps(loader):
            loss = F.cross_entropy(model(words).flatten(0, 1), tags.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
