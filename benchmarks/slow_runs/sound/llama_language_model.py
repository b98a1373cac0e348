"""A small Llama learns packed blocks of tokens in a plain loop."""

import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset


def train(fixed, watch):
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=96,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    data = TensorDataset(torch.randint(config.vocab_size, (8 * 60, 96)))
    loader = DataLoader(data, batch_size=8, shuffle=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 6, len(loader))

    model.train()
    with watch.plain(model, optimizer) as run:
        for step, (tokens,) in enumerate(run.steps(loader)):
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
