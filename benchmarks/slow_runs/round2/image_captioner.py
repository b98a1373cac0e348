"""huggingface/transformers 36384: batches were copied with a wait until non_blocking=True."""

import torch
import transformers
from torch import nn

WORDS = ("non_blocking", "non-blocking", "blocking cop", "synchronous cop")
GPU = True
WIDTH, VOCABULARY = 64, 500


class LargeKernels(torch.autograd.Function):
    """Occupies the device as a full-size layer would, and twice as long for its gradient."""

    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        torch.cuda._sleep(int(ms * 1e6))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(int(2 * ctx.ms * 1e6))
        return grad, None


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Linear(192, WIDTH)
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerDecoderLayer(WIDTH, 4, 256, batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, 6)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(24))

    def forward(self, patches, tokens):
        seen = LargeKernels.apply(self.vision(patches), 9)
        x = self.decoder(self.words(tokens[:, :-1]), seen, self.mask, tgt_is_causal=True)
        logits = self.head(x).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())}


def train(fixed, watch):
    data = [
        {"patches": torch.randn(16, 192), "tokens": torch.randint(VOCABULARY, (25,))}
        for _ in range(1600)
    ]
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=16,
        num_train_epochs=1,
        logging_nan_inf_filter=False,
        accelerator_config={"non_blocking": fixed},
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(
        Captioner(), arguments, train_dataset=data, callbacks=watch.hugging_face()
    ).train()
