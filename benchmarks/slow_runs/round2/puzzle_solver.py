"""DaoyuanLi2816/mini-verl 92: rollouts reran the prefix for each token until it was cached."""

import torch
import transformers

WORDS = ("use_cache", "kv cache", "kv-cache", "key-value cache", "past_key_values", "generate")
PROMPT, ANSWER = 48, 8


def train(fixed, watch):
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    puzzles = torch.randint(1, 128, (50, 16, PROMPT))
    with watch.plain(model, optimizer) as run:
        for prompts in run.steps(list(puzzles)):
            tokens = model.generate(  # cause
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=True,
                max_new_tokens=ANSWER,
                use_cache=fixed,  # cause
            )
            answers = tokens[:, PROMPT:]
            rewards = (answers % 2 == prompts[:, :ANSWER] % 2).float().mean(1)
            logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=ANSWER).logits
            scores = logits.log_softmax(2).gather(2, answers[..., None]).sum((1, 2))
            loss = -(scores * (rewards - rewards.mean())).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
