"""A small Whisper transcribes prepared spectrograms with the Hugging Face Trainer."""

import torch
import transformers
from torch.utils.data import StackDataset


def train(fixed, watch):
    config = transformers.WhisperConfig(
        vocab_size=1024,
        num_mel_bins=80,
        d_model=128,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=512,
        decoder_ffn_dim=512,
        max_source_positions=100,
        max_target_positions=32,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        use_cache=False,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    count = 8 * 50
    data = StackDataset(
        input_features=torch.randn(count, config.num_mel_bins, 2 * config.max_source_positions),
        labels=torch.randint(3, config.vocab_size, (count, 16)),
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        output_dir="output",
        per_device_train_batch_size=8,
        num_train_epochs=1,
        learning_rate=1e-4,
        warmup_steps=5,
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
