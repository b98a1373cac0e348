"""A small GPT-2 learns packed blocks of tokens with the Hugging Face Trainer."""

import torch
import transformers
from torch.utils.data import StackDataset


def train(fixed, watch):
    config = transformers.GPT2Config(
        vocab_size=2048,
        n_positions=64,
        n_embd=128,
        n_layer=3,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (8 * 60, 64))
    data = StackDataset(input_ids=tokens, labels=tokens)
    arguments = transformers.TrainingArguments(
        output_dir="output",
        per_device_train_batch_size=8,
        num_train_epochs=1,
        learning_rate=5e-4,
        lr_scheduler_type="cosine",
        warmup_steps=6,
        weight_decay=0.1,
        logging_steps=20,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=data,
        callbacks=watch.hugging_face(),
    )
    trainer.train()
