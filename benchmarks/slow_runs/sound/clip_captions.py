"""A small CLIP matches images with captions under the Hugging Face Trainer."""

import torch
import transformers
from torch.utils.data import TensorDataset

VOCABULARY, LENGTH = 2048, 16
START, END = VOCABULARY - 2, VOCABULARY - 1


def collate(pairs):
    images, captions = zip(*pairs, strict=True)
    return {
        "pixel_values": torch.stack(images),
        "input_ids": torch.stack(captions),
        "return_loss": True,
    }


def train(fixed, watch):
    tower = {
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
    }
    text = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": LENGTH,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    config = transformers.CLIPConfig(
        text_config=tower | text,
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        projection_dim=128,
    )
    model = transformers.CLIPModel(config)
    count = 32 * 50
    captions = torch.randint(2, START, (count, LENGTH))
    captions[:, 0], captions[:, -1] = START, END
    data = TensorDataset(torch.randn(count, 3, 32, 32), captions)
    arguments = transformers.TrainingArguments(
        output_dir="output",
        per_device_train_batch_size=32,
        num_train_epochs=1,
        learning_rate=1e-4,
        weight_decay=0.1,
        remove_unused_columns=False,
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
        data_collator=collate,
        callbacks=watch.hugging_face(),
    )
    trainer.train()
