"""HarryVolek/PyTorch_Speaker_Verification 33: the loss's nested loops were vectorized."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

WORDS = (
    "vectoriz",
    "vectoris",
    "python loop",
    "similarities_by_pair",
    "cosine_similarity",
    "tiny op",
    "small op",
)

SPEAKERS, UTTERANCES = 8, 5


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.LSTM(40, 128, 2, batch_first=True)
        self.project = nn.Linear(128, 64)

    def forward(self, frames):
        return F.normalize(self.project(self.frames(frames)[0][:, -1]))


def similarities_by_pair(voices, centroids, without_self):
    scores = []
    for speaker in range(SPEAKERS):  # cause
        for utterance in range(UTTERANCES):  # cause
            for other in range(SPEAKERS):  # cause
                centre = without_self[speaker, utterance] if other == speaker else centroids[other]
                scores.append(F.cosine_similarity(voices[speaker, utterance], centre, 0))  # cause
    return torch.stack(scores).view(SPEAKERS, UTTERANCES, SPEAKERS)


def similarities(voices, centroids, without_self):
    others = voices @ F.normalize(centroids).T
    own = F.cosine_similarity(voices, without_self, -1)[..., None]
    return torch.where(torch.eye(SPEAKERS, dtype=torch.bool)[:, None], own, others)


def train(fixed, watch):
    speakers = TensorDataset(torch.randn(80 * SPEAKERS, UTTERANCES, 40, 40))
    loader = DataLoader(speakers, batch_size=SPEAKERS, shuffle=True)
    labels = torch.arange(SPEAKERS).repeat_interleave(UTTERANCES)
    compare = similarities if fixed else similarities_by_pair
    model = Encoder()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch.plain(model, optimizer) as run:
        for (frames,) in run.steps(loader):
            voices = model(frames.flatten(0, 1)).view(SPEAKERS, UTTERANCES, -1)
            without_self = (voices.sum(1, keepdim=True) - voices) / (UTTERANCES - 1)
            scores = compare(voices, voices.mean(1), without_self)
            loss = F.cross_entropy(10 * scores.flatten(0, 1), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
