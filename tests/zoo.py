"""Ordinary models in a real Trainer. `python -m tests.zoo ACCELERATOR [CASE...]` prints JSON."""

import gc
import json
import sys
from functools import partial

import lightning
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from tests.training import profiler, trainer

SMALL = {"vocab_size": 8000, "hidden_size": 256, "intermediate_size": 1024}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4}


class Supervised(lightning.LightningModule):
    def __init__(self, net, optimizer=torch.optim.AdamW):
        super().__init__()
        self.net, self.optimizer = net.train(), optimizer

    def training_step(self, batch):
        if isinstance(batch, dict):
            loss = self.net(**batch).loss
        else:
            out = self.net(batch[0])
            loss = F.cross_entropy(out[0].mean(1) if isinstance(out, tuple) else out, batch[1])
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        up = [nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.ReLU()]
        self.generator = nn.Sequential(*up, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())
        down = [nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(), nn.Dropout()]
        self.critic = nn.Sequential(*down, nn.Conv2d(64, 1, 4, 2, 1))

    def training_step(self, batch):
        real, (of_generator, of_critic) = batch[0], self.optimizers()
        fake = self.generator(torch.randn(len(real), 64, 16, 16).type_as(real))
        for optimizer, loss in (
            (of_generator, lambda: F.softplus(-self.critic(fake)).mean()),
            (of_critic, lambda: (self.critic(fake.detach()) - self.critic(real)).mean()),
        ):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


def images(count, side):
    return torch.randn(count, 3, side, side), torch.zeros(count, dtype=torch.long)


def text(count=8, length=256):
    ids = torch.ones(count, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids.clone(), "attention_mask": ids.clone()}


def sequences():
    return torch.randn(64, 40, 128), torch.zeros(64, dtype=torch.long)


def llama(checkpointing=False):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model


def gpt2():
    sizes = {"vocab_size": 8000, "n_embd": 256, "n_layer": 2, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))


def t5():
    sizes = {"vocab_size": 8000, "d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


def encoder():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.RMSNorm(128), nn.Flatten())


def vit():
    return timm.create_model("vit_tiny_patch16_224", depth=4)


def case(net, batch, precision="32-true", **options):
    return lambda: (Supervised(net(), **options), batch(), precision)


FUSED = partial(torch.optim.AdamW, fused=True)
MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
CASES = {
    "resnet18": case(torchvision.models.resnet18, partial(images, 16, 128)),
    "resnet50-fp16": case(
        torchvision.models.resnet50, partial(images, 16, 128), "16-mixed", optimizer=MOMENTUM
    ),
    "mobilenet-bf16": case(
        torchvision.models.mobilenet_v3_small, partial(images, 32, 128), "bf16-mixed"
    ),
    "convnext": case(partial(timm.create_model, "convnext_atto"), partial(images, 16, 128)),
    "vit": case(vit, partial(images, 16, 224)),
    "vit-bf16": case(vit, partial(images, 16, 224), "bf16-mixed", optimizer=FUSED),
    "gpt2": case(gpt2, text),
    "gpt2-fp16": case(gpt2, text, "16-mixed"),
    "bert-bf16": case(bert, text, "bf16-mixed"),
    "llama": case(llama, text),
    "llama-true-bf16": case(llama, text, "bf16-true", optimizer=FUSED),
    "llama-checkpointed": case(partial(llama, checkpointing=True), text, "bf16-mixed"),
    "t5": case(t5, partial(text, 8, 128)),
    "encoder": case(encoder, sequences),
    "encoder-fp16": case(encoder, sequences, "16-mixed"),
    "lstm": case(partial(nn.LSTM, 128, 256, 2, batch_first=True), sequences),
    "gru": case(partial(nn.GRU, 128, 256, bidirectional=True, batch_first=True), sequences),
    "gan": lambda: (Gan(), images(32, 64), "32-true"),
}


def fit(name, accelerator, small=False):
    """The profile of three steps, and on CUDA the allocator's own peak."""
    model, batch, precision = CASES[name]()
    batch = tree_map(lambda tensor: tensor[:2], batch) if small else batch
    on_cuda = accelerator == "cuda"
    if on_cuda:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    callback = profiler(wait=2, warmup=0, active=1, modules=False)
    fitter = trainer(callback, accelerator=accelerator, devices=1, precision=precision)
    with torch.backends.cudnn.flags(enabled=name not in ("lstm", "gru")):
        fitter.fit(model, DataLoader([batch] * 3, None, collate_fn=lambda item: item))
    return callback.profile, torch.cuda.max_memory_allocated() if on_cuda else None


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        profile, peak = fit(name, sys.argv[1])
        found = {"case": name, "allocator": peak, "notes": profile.notes, **profile.metrics()}
        print(json.dumps(found | {"route": profile.estimate and profile.estimate.route}))
