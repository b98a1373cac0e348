"""MACs against closed formulas, and peak memory against the CPU allocator, for each tool."""

from functools import partial

import torch
import torchvision
import transformers
from torch import nn

import fitprof
from benchmarks import peers
from benchmarks.common import judge, show
from tests.allocator import real_peak, summed


class Attention(nn.Module):
    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v)


LAYERS = {
    "Linear": (nn.Linear(16, 32), [(2, 10, 16)], 20 * 16 * 32),
    "Conv2d": (nn.Conv2d(3, 8, 3), [(2, 3, 10, 10)], 2 * 64 * 8 * 27),
    "depthwise Conv2d": (nn.Conv2d(8, 8, 3, groups=8), [(2, 8, 10, 10)], 2 * 64 * 8 * 9),
    "ConvTranspose2d": (nn.ConvTranspose2d(4, 8, 3, 2), [(2, 4, 5, 5)], 2 * 25 * 4 * 8 * 9),
    "Bilinear": (nn.Bilinear(4, 5, 6), [(2, 4), (2, 5)], 2 * 6 * (4 * 5 + 5)),
    "attention": (Attention(), 3 * [(2, 4, 16, 8)], 2 * 2 * 4 * 16 * 16 * 8),
    "LSTM": (nn.LSTM(8, 16), [(5, 2, 8)], 10 * 64 * 24),
    "GRU": (nn.GRU(8, 16), [(5, 2, 8)], 10 * 48 * 24),
    "encoder layer, eval": (
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(),
        [(2, 32, 64)],
        64 * 64 * (4 * 64 + 2 * 128 + 2 * 32),
    ),
}


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)


def images(batch):
    return partial(torch.randn, batch, 3, 128, 128)


def tokens():
    return torch.randint(1000, (4, 128))


MODELS = {
    "resnet18": (torchvision.models.resnet18, images(16)),
    "resnet50": (torchvision.models.resnet50, images(8)),
    "densenet121": (torchvision.models.densenet121, images(4)),
    "LSTM": (partial(nn.LSTM, 128, 256, 2, batch_first=True), partial(torch.randn, 32, 100, 128)),
    "transformer encoder": (encoder, partial(torch.randn, 16, 128, 256)),
    "GPT-2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)),
        tokens,
    ),
    "BERT": (lambda: transformers.BertForMaskedLM(transformers.BertConfig()), tokens),
}


def error(truth, tool, *args):
    try:
        found = tool(*args)
    except (RuntimeError, AttributeError, TypeError):
        return "fails"
    return "exact" if found == truth else f"{found / truth - 1:+.1%}"


def our_macs(model, inputs):
    return fitprof.estimate(model, *inputs).forward_macs


def our_peak(build, make_input):
    return fitprof.estimate(
        build(), make_input(), loss=summed, optimizer=torch.optim.Adam
    ).peak_bytes


if __name__ == "__main__":
    tools = (our_macs, peers.flop_counter_macs, peers.fvcore_macs, peers.torchinfo_macs)
    rows = [
        [name, *(error(truth, tool, layer, tuple(map(torch.randn, shapes))) for tool in tools)]
        for name, (layer, shapes, truth) in LAYERS.items()
    ]
    show("Forward MACs", ["layer", "fitprof", "FlopCounterMode", "fvcore", "torchinfo"], rows)
    judge("every count is exact", all(row[1] == "exact" for row in rows))

    rows, tools = [], (our_peak, peers.memtracker_peak, peers.torchinfo_peak)
    for name, case in MODELS.items():
        truth = real_peak(*case)
        rows.append([name, f"{truth / 2**20:.1f}", *(error(truth, tool, *case) for tool in tools)])
    show(
        "Peak of two steps with Adam",
        ["model", "real MiB", "fitprof", "MemTracker", "torchinfo"],
        rows,
    )
    judge(
        "every peak is within 3%",
        all(row[2] == "exact" or abs(float(row[2][:-1])) <= 3 for row in rows),
    )
