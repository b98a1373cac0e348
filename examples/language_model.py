"""Fine-tunes a Hugging Face model on dict batches of varying length, with accumulation.

python language_model.py [distilbert/distilgpt2]; without a name, it builds a small GPT-2.
"""

import sys

import lightning
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fitprof import ProfilingCallback


class Finetuner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def collate(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def texts(batches=24):
    lengths = torch.randint(8, 64, (4 * batches,)).tolist()
    return DataLoader([torch.randint(1000, (n,)) for n in lengths], 4, collate_fn=collate)


if __name__ == "__main__":
    if sys.argv[1:]:
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    else:
        config = transformers.GPT2Config(vocab_size=1000, n_embd=128, n_layer=2, n_head=4)
        model = transformers.GPT2LMHeadModel(config)
    trainer = lightning.Trainer(
        max_epochs=1,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        callbacks=[ProfilingCallback()],
    )
    trainer.fit(Finetuner(model), texts())
