"""pytorch/audio 2468: a pitch shift rebuilt its resampling kernel at each call until cached."""

import functools
import math

import torch
from torch import nn

WORDS = ("sinc_kernel", "aten::sinc", "resampl", "pitch", "lru_cache")
RATE, TAPS = 1000, 6


def sinc_kernel(before, after):
    """One windowed filter for each output phase."""
    taps = torch.arange(-TAPS, before + TAPS, dtype=torch.float64) / before
    phases = torch.arange(after, dtype=torch.float64)[:, None] / after
    times = ((taps - phases) * min(before, after)).clamp(-TAPS, TAPS)  # cause
    return (times.sinc() * (times * math.pi / TAPS / 2).cos() ** 2).float()  # cause


class PitchShift:
    def __init__(self, keep):
        self.kernel = functools.cache(sinc_kernel) if keep else sinc_kernel

    def __call__(self, waves, semitones):
        before = round(RATE * 2 ** (semitones / 12))
        kernel = self.kernel(before, RATE)  # cause
        frames = nn.functional.pad(waves, (TAPS, TAPS)).unfold(1, before + 2 * TAPS, before)
        return (frames[:, :4].flatten(0, 1) @ kernel.T).view(len(waves), 1, -1)


def train(fixed, watch):
    model = nn.Sequential(
        nn.Conv1d(1, 64, 32, stride=8),
        nn.ReLU(),
        nn.Conv1d(64, 96, 5, stride=2),
        nn.ReLU(),
        nn.Conv1d(96, 96, 5),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(96, 11),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    shift = PitchShift(keep=fixed)
    batches = [(torch.randn(16, 4800), torch.randint(11, (16,))) for _ in range(100)]
    with watch.plain(model, optimizer) as run:
        for step, (waves, labels) in enumerate(run.steps(batches)):
            loss = nn.functional.cross_entropy(model(shift(waves, (-1, 1)[step % 2])), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
