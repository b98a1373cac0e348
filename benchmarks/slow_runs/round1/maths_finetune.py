"""huggingface/peft 2894: gc.collect() ran after every step, and removing it cost no memory."""

import gc

import torch
import transformers

WORDS = ("gc.collect", "garbage")


class FreeMemory(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **keywords):
        gc.collect()  # cause


def train(fixed, watch):
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        use_cache=False,
    )
    problems = [{"input_ids": row, "labels": row} for row in torch.randint(512, (400, 64))]
    arguments = transformers.TrainingArguments(
        output_dir="output",
        per_device_train_batch_size=8,
        max_steps=50,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    transformers.Trainer(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=problems,
        callbacks=([] if fixed else [FreeMemory()]) + watch.hugging_face(),
    ).train()
