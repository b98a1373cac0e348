"""A small T5 learns to summarise with the Hugging Face sequence-to-sequence Trainer."""

import torch
import transformers
from torch.utils.data import StackDataset


def train(fixed, watch):
    config = transformers.T5Config(
        vocab_size=2048,
        d_model=128,
        d_kv=32,
        d_ff=512,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = transformers.T5ForConditionalGeneration(config)
    count = 16 * 50
    articles = torch.randint(2, config.vocab_size, (count, 32))
    summaries = torch.randint(2, config.vocab_size, (count, 16))
    data = StackDataset(
        input_ids=articles, attention_mask=torch.ones_like(articles), labels=summaries
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        output_dir="output",
        per_device_train_batch_size=16,
        num_train_epochs=1,
        learning_rate=3e-4,
        weight_decay=0.01,
        logging_steps=20,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Seq2SeqTrainer(
        model=model,
        args=arguments,
        train_dataset=data,
        callbacks=watch.hugging_face(),
    )
    trainer.train()
