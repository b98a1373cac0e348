"""huggingface/trl 7066: an entropy metric went over all logits at each step until switched off."""

import torch
import transformers

WORDS = (
    "entropy metric",
    "token_entropy",
    "the entropy",
    "logged entropy",
    "only for logging",
    "only logged",
    "does not feed the loss",
    "no gradient flows",
)


@torch.no_grad()
def token_entropy(logits):
    logs = logits.log_softmax(-1)  # cause
    return -(logs.exp() * logs).sum(-1).mean()  # cause


class Tuner(transformers.Trainer):
    entropies = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.entropies is not None:
            self.entropies.append(token_entropy(outputs.logits))  # cause
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *arguments):
        if self.entropies:
            logs["entropy"] = torch.stack(self.entropies).mean().item()
            self.entropies.clear()
        super().log(logs, *arguments)


def train(fixed, watch):
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8000, (480, 40))]
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=60,
        per_device_train_batch_size=8,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=20,
        use_cpu=True,
    )
    model = transformers.LlamaForCausalLM(config)
    trainer = Tuner(model, arguments, train_dataset=data, callbacks=watch.hugging_face())
    if not fixed:
        trainer.entropies = []
    trainer.train()
