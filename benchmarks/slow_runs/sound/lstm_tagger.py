"""A bidirectional LSTM tags windows of words in a plain loop, validated each epoch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, TAGS, LENGTH = 5000, 17, 40


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 100)
        self.lstm = nn.LSTM(100, 128, num_layers=2, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.25)
        self.head = nn.Linear(256, TAGS)

    def forward(self, words):
        states, _ = self.lstm(self.embedding(words))
        return self.head(self.dropout(states))


def windows(count):
    words = torch.randint(VOCABULARY, (count, LENGTH))
    return TensorDataset(words, words % TAGS)


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    correct = sum((model(words).argmax(-1) == tags).sum() for words, tags in loader)
    return correct.item() / (len(loader.dataset) * LENGTH)


def train(fixed, watch):
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    loader = DataLoader(windows(32 * 25), batch_size=32, shuffle=True)
    validation = DataLoader(windows(64), batch_size=64)

    with watch.plain(model, optimizer) as run:
        for epoch in range(3):
            model.train()
            total = 0.0
            for words, tags in run.steps(loader):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(words).flatten(0, 1), tags.flatten())
                loss.backward()
                optimizer.step()
                total += loss.item()
            score = accuracy(model, validation)
            print(f"epoch {epoch}: loss {total / len(loader):.3f}, accuracy {score:.3f}")
