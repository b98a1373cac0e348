"""A small GPT-2 in Hugging Face's Trainer. The profile goes into that Trainer's MLflow run."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import fitprof

if __name__ == "__main__":
    sizes = {"vocab_size": 500, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (320, 32))]
    arguments = TrainingArguments("gpt2", num_train_epochs=1, logging_steps=10, report_to="mlflow")
    callbacks = [fitprof.HuggingFaceCallback()]
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, callbacks=callbacks).train()
