from functools import partial

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.utils.checkpoint import checkpoint_sequential

from fitprof import estimate
from fitprof.estimator.shapes.allocations import AllocationLog
from fitprof.estimator.tape import TEMPORARIES
from tests.allocator import real_peak, summed


def mlp():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU())))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint_sequential(list(self), 4, x, use_reentrant=False)


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


class Penalised(nn.Sequential):
    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
        return slope.square()


def frozen():
    model = mlp()
    model[:6].requires_grad_(False)
    return model


def floats(*shape):
    return partial(torch.randn, shape)


def ids():
    return torch.randint(2000, (4, 128))


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=2000, n_embd=128, n_layer=2, n_head=4, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def bert():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    return transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=2000, num_hidden_layers=2, **sizes)
    )


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)


CASES = {
    "resnet18": (torchvision.models.resnet18, floats(16, 3, 128, 128), Adam),
    "resnet50": (torchvision.models.resnet50, floats(8, 3, 128, 128), Adam),
    "densenet121": (torchvision.models.densenet121, floats(4, 3, 128, 128), Adam),
    "lstm": (partial(nn.LSTM, 128, 256, 2, batch_first=True), floats(32, 100, 128), Adam),
    "encoder": (encoder, floats(8, 128, 128), Adam),
    "gpt2": (gpt2, ids, AdamW),
    "bert": (bert, ids, AdamW),
    "activations dominate": (mlp, floats(2048, 256), Adam),
    "foreach": (mlp, floats(8, 256), partial(Adam, foreach=True)),
    "fused": (mlp, floats(8, 256), partial(AdamW, fused=True)),
    "momentum": (mlp, floats(8, 256), partial(SGD, momentum=0.9)),
    "state made at once": (mlp, floats(8, 256), Adagrad),
    "frozen": (frozen, floats(512, 256), Adam),
    "checkpointed": (lambda: Checkpointed(*mlp()), floats(2048, 256), Adam),
    "gradient penalty": (lambda: Penalised(*mlp()), floats(512, 256), Adam),
    "autocast": (lambda: Mixed(*mlp()), floats(2048, 256), Adam),
}


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_the_allocators(case):
    if case == "lstm" and torch.__version__ < "2.14":
        pytest.skip("the workspace that is modelled is that of torch 2.14's oneDNN")
    build, make_input, optimizer = CASES[case]
    result = estimate(build(), make_input(), optimizer=optimizer, loss=summed)
    tolerance = 0.1 if case in ("lstm", "autocast") else 0.03
    assert result.peak_bytes == pytest.approx(
        real_peak(build, make_input, optimizer), rel=tolerance
    )
    assert sum(result.peak_parts.values()) == result.peak_bytes
    assert (result.route, result.uncounted) == ("shapes", [])


def test_the_parts_by_formula():
    model = nn.Sequential(
        *(nn.Linear(64, 64) for _ in range(10)), nn.BatchNorm1d(64, affine=False).eval()
    )
    result = estimate(model[:10], torch.empty(32, 64), optimizer=Adam)
    assert result.activation_bytes == 81_920
    assert result.gradient_bytes == result.parameter_bytes == 10 * 65 * 64 * 4
    assert result.optimizer_bytes == 2 * result.parameter_bytes + 20 * 4
    assert estimate(model, torch.empty(32, 64)).buffer_bytes == 2 * 64 * 4 + 8


def test_an_optimizer_instance_gives_what_its_class_does_and_is_untouched():
    model, x = mlp(), torch.randn(8, 256)
    optimizer = Adam(model.parameters(), amsgrad=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    expected = estimate(model, x, optimizer=partial(Adam, amsgrad=True)).peak_bytes
    assert estimate(model, x, optimizer=optimizer).peak_bytes == expected
    assert not optimizer.state
    model(x).sum().backward()
    optimizer.step()
    assert estimate(model, x, optimizer=optimizer).peak_bytes == expected
    assert all(state["step"] == 1 for state in optimizer.state.values())


def test_an_optimizer_that_cannot_be_followed_leaves_the_peak_absent():
    result = estimate(mlp(), torch.randn(8, 256), optimizer=torch.optim.LBFGS)
    assert (result.peak_bytes, result.optimizer_bytes) == (None, None)
    assert result.forward_macs == 4 * 8 * 256 * 256
    assert "LBFGS" in result.notes[0]


def test_the_largest_batch_agrees_with_real_runs():
    limit, labels = 20 << 20, torch.zeros(8, dtype=torch.long)
    result = estimate(mlp(), torch.randn(8, 256), optimizer=Adam)
    size = result.max_batch_size(limit)
    fits, too_large = (real_peak(mlp, floats(n, 256)) for n in (int(0.99 * size), int(1.01 * size)))
    assert fits <= limit < too_large
    assert result.max_batch_size(1000) == 0
    with_labels = estimate(
        mlp(), torch.randn(8, 256), loss=lambda out: nn.functional.cross_entropy(out, labels)
    )
    assert 0.7 * size < with_labels.max_batch_size(limit) < 1.2 * size


def test_cuda_allocations_are_rounded_and_the_hosts_are_not_counted():
    log = AllocationLog(torch.device("cuda"))
    for size, device in ((1, "cuda"), (513, "cuda"), (4096, "cpu")):
        log.allocate(size, torch.device(device), TEMPORARIES)
    _, _, entries = log.numbered()
    assert [entry.size for entry in entries] == [512, 1024]
