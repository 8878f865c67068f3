"""SASRec (Kang and McAuley 2018), the default next-item model: a causal transformer over a user's items."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from trainpipe.models.next_item import NextItemModel, recency_bias


class SASRec(NextItemModel):
    """A next-item model whose queries come from self-attention over the user's items so far.

    Positions are relative, as in ALiBi (Press et al. 2022): for each head, attention fades with distance at
    its own rate. So a row can hold several users end to end, and a history can have any length.
    """

    slopes: Tensor

    def __init__(
        self,
        items: int,
        dim: int = 64,
        blocks: int = 2,
        heads: int = 2,
        dropout: float = 0.2,
        repeats: bool = False,
    ) -> None:
        if dim % heads:
            raise ValueError(f"{heads} heads cannot divide a dim of {dim}")
        super().__init__(items, dim, repeats)
        self.dropout = dropout
        self.first_norm = nn.LayerNorm(dim)
        self.last_norm = nn.LayerNorm(dim)
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(blocks))
        # A head's attention logit falls by its slope, from 1/2 down to 1/32, for each event of distance.
        self.register_buffer("slopes", torch.logspace(-1, -5, heads, base=2, device="cpu"))

    def queries(self, history: Tensor, users: Tensor, profiles: Tensor | None) -> Tensor:
        bias = recency_bias(users, self.slopes)
        hidden = _dropped(self.first_norm(history), self.dropout, self.training)
        for block in self.blocks:
            hidden = block(hidden, bias)
        return self.last_norm(hidden)


class _Block(nn.Module):
    """A pre-norm transformer block of self-attention and a feed-forward layer."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.merge = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)
        )

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.project(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        merged = self.merge(torch.cat(attended.unbind(1), dim=2))
        hidden = hidden + _dropped(merged, self.dropout, self.training)
        return hidden + _dropped(self.feed_forward(hidden), self.dropout, self.training)


def _dropped(values: Tensor, probability: float, training: bool) -> Tensor:
    """Apply dropout.

    On a CPU this draws the mask itself, as torch's takes longer than the rest of the layer.
    """
    if not (training and probability):
        return values
    if not values.is_cpu:
        return nn.functional.dropout(values, probability)
    # One 64-bit draw gives four int16, each uniform from -2**15 to 2**15.
    draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= round((probability - 0.5) * 2**16)
    return values * kept.to(values.dtype).div_(1 - probability)
