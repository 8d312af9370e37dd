"""The model of examples/train.lua in PyTorch, with dropless routing."""
import torch
import torch.nn.functional as F
from torch import nn


class Experts(nn.Module):
    """Top-2 of 8 GELU experts, dropless: sort the routes, run each expert on its rows, add them back."""

    def __init__(self, d: int, ff: int):
        super().__init__()
        self.router = nn.Linear(d, 8, bias=False)
        self.experts = nn.ModuleList(mlp(d, ff) for _ in range(8))

    def forward(self, x):
        rows = x.flatten(0, 1)
        p = self.router(rows).softmax(-1)
        weights, ids = p.topk(2, -1)
        order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=8)
        self.aux_loss = 4 * (p.mean(0) * counts / len(rows)).sum()
        parts = rows.index_select(0, order // 2).split(counts.tolist())
        y = torch.cat([expert(part) for expert, part in zip(self.experts, parts)])
        return torch.zeros_like(rows).index_add(0, order // 2, y * weights.flatten()[order, None]).view_as(x)


def mlp(d: int, ff: int) -> nn.Module:
    return nn.Sequential(nn.Linear(d, ff), nn.GELU(), nn.Linear(ff, d))


class Block(nn.Module):
    def __init__(self, d: int, feed: nn.Module):
        super().__init__()
        self.norm1, self.norm2, self.feed = nn.LayerNorm(d), nn.LayerNorm(d), feed
        self.qkv, self.out = nn.Linear(d, 3 * d), nn.Linear(d, d)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(self.norm2(x))


class ViTMoE(nn.Module):
    """28 x 28 images, patch 7, width 64, 4 heads, d_ff 128, depth 4, no dropout: 372,106 parameters."""

    def __init__(self, d: int = 64, ff: int = 128):
        super().__init__()
        self.patch, self.norm, self.head = nn.Conv2d(1, d, 7, 7), nn.LayerNorm(d), nn.Linear(d, 10)
        self.cls, self.pos = nn.Parameter(torch.zeros(1, 1, d)), nn.Parameter(torch.zeros(17, d))
        self.blocks = nn.Sequential(*(Block(d, (Experts if i % 2 else mlp)(d, ff)) for i in range(4)))

    def forward(self, images):
        x = torch.cat([self.cls.expand(len(images), -1, -1), self.patch(images).flatten(2).mT], 1)
        logits = self.head(self.norm(self.blocks(x + self.pos)).mean(1))
        return logits, sum(block.feed.aux_loss for block in self.blocks[1::2])
