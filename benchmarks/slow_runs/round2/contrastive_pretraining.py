"""lightly-ai/lightly 340: NT-Xent picked its pairs with boolean masks, which it did not need."""

import torch
from torch import nn

WORDS = ("boolean mask", "mask index", "masked_select", "nonzero", "aten::index", "indexbackward")
BATCH = 512


def loss_by_selection(similarity):
    same = torch.eye(BATCH, dtype=torch.bool).repeat(2, 2)
    partner = same & ~torch.eye(2 * BATCH, dtype=torch.bool)
    positives = similarity[partner].view(2 * BATCH, 1)  # cause
    negatives = similarity[~same].view(2 * BATCH, -1)  # cause
    logits = torch.cat([positives, negatives], 1)
    return nn.functional.cross_entropy(logits, torch.zeros(2 * BATCH, dtype=torch.long))


def loss_by_labels(similarity):
    similarity.fill_diagonal_(-1e4)
    return nn.functional.cross_entropy(similarity, torch.arange(2 * BATCH).roll(BATCH))


def train(fixed, watch):
    model = nn.Sequential(
        nn.Linear(128, 384),
        nn.BatchNorm1d(384),
        nn.ReLU(),
        nn.Linear(384, 384),
        nn.BatchNorm1d(384),
        nn.ReLU(),
        nn.Linear(384, 32),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    criterion = loss_by_labels if fixed else loss_by_selection
    with watch.plain(model, optimizer) as run:
        for rows in run.steps(list(torch.randn(100, BATCH, 128))):
            views = nn.functional.dropout(rows.repeat(2, 1), 0.2)
            embedded = nn.functional.normalize(model(views))
            loss = criterion(embedded / 0.5 @ embedded.T)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
