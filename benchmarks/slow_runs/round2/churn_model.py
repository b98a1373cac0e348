"""ludwig-ai/ludwig 2856: each epoch ran the training set again for metrics the loop could keep."""

import torch
from torch import nn

WORDS = ("training set again", "in evaluate", "evaluate(", "evaluation", "second pass")


def batches(count):
    return [(torch.randn(512, 1024), torch.randint(2, (512,))) for _ in range(count)]


class Churn(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1024, 768), nn.ReLU())
        self.head = nn.Linear(768, 2)

    def forward(self, history):
        return self.head(self.body(history))


@torch.no_grad()
def evaluate(model, data):
    model.eval()
    right = sum((model(history).argmax(1) == left).float().mean() for history, left in data)
    model.train()
    return right / len(data)


def train(fixed, watch):
    model = Churn()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    training, validation = batches(30), batches(2)
    with watch.plain(model, optimizer) as run:
        for epoch in range(4):
            accuracy = 0
            for history, left in run.steps(training):
                logits = model(history)
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits, left).backward()
                optimizer.step()
                if fixed:
                    accuracy += (logits.argmax(1) == left).float().mean() / len(training)
            if not fixed:
                accuracy = evaluate(model, training)  # cause
            print(f"epoch {epoch}: {accuracy:.3f}, held out {evaluate(model, validation):.3f}")
