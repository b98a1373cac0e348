"""Decoders that give their own loss: a GPT with tied embeddings, and a Llama."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 50368


class DecoderBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Decoder(nn.Module):
    def __init__(self, layers, width, heads, sequence, block=DecoderBlock):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(sequence, width)
        self.blocks = nn.Sequential(*(block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def batch(self, size):
        return (torch.zeros(size, self.positions.num_embeddings, dtype=torch.long),)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


class EagerBlock(DecoderBlock):
    """With dropout, and with attention as two matmuls around a softmax."""

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        query, key, value = parts.chunk(3, -1)
        weights = F.dropout((query @ key.mT).softmax(-1), 0.1)
        x = x + F.dropout(self.out((weights @ value).transpose(1, 2).flatten(2)), 0.1)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)))), 0.1)


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, feed_forward):
        super().__init__()
        self.head_width, self.norm1, self.norm2 = (
            width // heads,
            nn.RMSNorm(width),
            nn.RMSNorm(width),
        )
        self.q, self.out = nn.Linear(width, width, False), nn.Linear(width, width, False)
        self.k, self.v = (nn.Linear(width, kv_heads * width // heads, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, feed_forward, False) for _ in range(2))
        self.down = nn.Linear(feed_forward, width, False)

    def forward(self, x, cos, sin):
        normed = self.norm1(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head_width)) for f in (self.q, self.k, self.v))
        q, k = (torch.addcmul(t * cos, t.flip(-1), sin) for t in (q, k))  # the work of a rotation
        heads = (t.transpose(1, 2) for t in (q, k, v))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers, width, heads, kv_heads, feed_forward, vocabulary, tied, sequence):
        super().__init__()
        self.tokens, self.sequence = nn.Embedding(vocabulary, width), sequence
        sizes = width, heads, kv_heads, feed_forward
        self.blocks = nn.ModuleList(LlamaBlock(*sizes) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, False)
        self.head.weight = self.tokens.weight if tied else self.head.weight

    def batch(self, size):
        return (torch.zeros(size, self.sequence, dtype=torch.long),)

    def forward(self, ids):
        x, shape = self.tokens(ids), (ids.shape[1], 1, self.blocks[0].head_width)
        cos, sin = (torch.ones(shape, dtype=x.dtype, device=ids.device) for _ in range(2))
        for block in self.blocks:
            x = block(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), ids.flatten())
