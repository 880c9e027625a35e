"""A small GPT that learns the Python documentation which ships with the interpreter."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TEXT = torch.tensor(list("".join(topics[name] for name in sorted(topics)).encode()))
_HEADS = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        with torch.autocast(x.device.type, enabled=False):
            mixed = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
        x = x + self.out(mixed.to(q.dtype).transpose(1, 2).flatten(2))
        fed: Tensor = self.down(F.gelu(self.up(self.norm2(x))))
        return torch.add(x, F.dropout(fed, 0.1, self.training))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(self.blocks(self.tokens(x) + self.positions)))
        return logits


def random_rows(batch: int, context: int, text: Tensor = TEXT) -> Tensor:
    """Sample rows of `context + 1` bytes from the text, using torch's global generator."""
    starts = torch.randint(len(text) - context - 1, (batch, 1))
    return text[starts + torch.arange(context + 1)]


def next_byte_loss(logits: Tensor, rows: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())
