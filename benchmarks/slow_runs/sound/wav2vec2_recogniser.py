"""A small wav2vec 2.0 learns to spell raw audio with the CTC loss in a plain loop."""

import torch
import transformers
from torch.utils.data import DataLoader, StackDataset


def train(fixed, watch):
    config = transformers.Wav2Vec2Config(
        vocab_size=32,
        hidden_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        intermediate_size=512,
        conv_dim=(32,) * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        mask_time_length=4,
        layerdrop=0.0,
        ctc_loss_reduction="mean",
    )
    model = transformers.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    count = 8 * 50
    data = StackDataset(
        input_values=torch.randn(count, 16000), labels=torch.randint(1, 32, (count, 12))
    )
    loader = DataLoader(data, batch_size=8, shuffle=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 5, len(loader))

    model.train()
    with watch.plain(model, optimizer) as run:
        for step, batch in enumerate(run.steps(loader)):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
