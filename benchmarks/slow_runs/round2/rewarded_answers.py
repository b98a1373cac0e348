"""jingyaogong/minimind 700: the router loss had a forward pass of its own until one served both."""

import torch
import transformers

WORDS = ("twice", "two forward", "second forward", "2 forward", "redundant forward", "2 times")


class RewardTrainer(transformers.Trainer):
    one_pass = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        tokens = inputs["input_ids"]
        output = model(tokens, output_router_logits=self.one_pass)
        scores = output.logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])
        if not self.one_pass:
            output = model(tokens, output_router_logits=True)  # cause
        return 0.01 * output.aux_loss - (scores.mean((1, 2)) * inputs["advantage"]).mean()


def train(fixed, watch):
    data = [
        {"input_ids": torch.randint(512, (64,)), "advantage": torch.randn(())} for _ in range(960)
    ]
    config = transformers.MixtralConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        use_cache=False,
    )
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=16,
        num_train_epochs=1,
        remove_unused_columns=False,
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.MixtralForCausalLM(config)
    trainer = RewardTrainer(model, arguments, train_dataset=data, callbacks=watch.hugging_face())
    trainer.one_pass = fixed
    trainer.train()
