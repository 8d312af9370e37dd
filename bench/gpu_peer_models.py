"""The GPU benchmark's models in plain PyTorch. None of them waits for the device."""
import torch
import torch.nn.functional as F
from torch import nn


def weight(*shape: int, dtype=torch.bfloat16) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype).normal_(std=0.02))


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


def norm(size: int) -> nn.RMSNorm:
    return nn.RMSNorm(size, eps=1e-6, dtype=torch.bfloat16)


class GroupedLayer(nn.Module):
    """Dropless SwiGLU experts on PyTorch's grouped GEMM, behind a float32 router."""

    def __init__(self, sizes: dict):
        super().__init__()
        experts, d_model, d_ff = sizes["experts"], sizes["d_model"], sizes["d_ff"]
        self.top_k = sizes["top_k"]
        self.router = weight(experts, d_model, dtype=torch.float32)
        self.up, self.down = weight(experts, 2 * d_ff, d_model), weight(experts, d_model, d_ff)

    def route(self, x):
        best, ids = F.linear(x.float(), self.router).topk(self.top_k, -1)
        return best.softmax(-1), ids

    def forward(self, x):
        grouped_mm = getattr(F, "grouped_mm", None) or torch._grouped_mm
        weights, ids = self.route(x)
        sorted_ids, order = ids.flatten().sort(stable=True)
        ends = torch.searchsorted(sorted_ids, torch.arange(len(self.router), device=x.device), right=True).int()
        gate, up = grouped_mm(x.index_select(0, order // self.top_k), self.up.mT, offs=ends).chunk(2, -1)
        weights = weights.flatten()[order, None].to(x.dtype)
        rows = grouped_mm(F.silu(gate) * up * weights, self.down.mT, offs=ends)
        return rows.index_select(0, order.argsort()).view(len(x), self.top_k, -1).sum(1)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, sizes: dict):
        super().__init__()
        d_model, self.head_dim = sizes["d_model"], sizes["head_dim"]
        queries, keys = sizes["heads"] * self.head_dim, sizes["kv_heads"] * self.head_dim
        self.q, self.k, self.v = linear(d_model, queries), linear(d_model, keys), linear(d_model, keys)
        self.out, self.q_norm, self.k_norm = linear(queries, d_model), norm(self.head_dim), norm(self.head_dim)
        self.cache = None  # Keys and values, [2, batch, kv_heads, room, head_dim].

    def forward(self, x, positions, cos, sin, visible):
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q, self.k, self.v))
        q, k = rotate(self.q_norm(q), cos, sin).transpose(1, 2), rotate(self.k_norm(k), cos, sin).transpose(1, 2)
        v = v.transpose(1, 2)
        if self.cache is not None:
            self.cache[0].index_copy_(2, positions, k)
            self.cache[1].index_copy_(2, positions, v)
        if visible is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        else:  # One position: a group's heads pass for the queries of one head.
            y = F.scaled_dot_product_attention(q.reshape(len(x), k.size(1), -1, self.head_dim), *self.cache, visible)
        return self.out(y.reshape(len(x), x.size(1), -1))


class Layer(nn.Module):
    def __init__(self, sizes: dict):
        super().__init__()
        self.attention, self.experts = Attention(sizes), GroupedLayer(sizes)
        self.attention_norm, self.experts_norm = norm(sizes["d_model"]), norm(sizes["d_model"])

    def forward(self, x, *place):
        x = x + self.attention(self.attention_norm(x), *place)
        return x + self.experts(self.experts_norm(x).flatten(0, 1)).view_as(x)


class Qwen3(nn.Module):
    """Qwen3-MoE up to its last norm. `head` makes logits of that."""

    def __init__(self, sizes: dict):
        super().__init__()
        self.sizes = sizes
        self.embedding = weight(sizes["vocabulary"], sizes["d_model"])
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes["layers"]))
        self.norm, self.head = norm(sizes["d_model"]), linear(sizes["d_model"], sizes["vocabulary"])
        self.register_buffer("frequencies", 1e6 ** (-torch.arange(0, sizes["head_dim"], 2) / sizes["head_dim"]))

    def keep_keys(self, room: int) -> None:
        """Gives each layer a cache for one sequence, whose shape never changes, so that a step can be captured."""
        for layer in self.layers:
            layer.attention.cache = self.embedding.new_zeros(2, 1, self.sizes["kv_heads"], room, self.sizes["head_dim"])

    def forward(self, ids, position=None):
        """Whole sequences; or with `position`, a tensor [1], one token after those in the cache."""
        positions, visible = torch.arange(ids.size(1), device=ids.device), None
        if position is not None:
            room = self.layers[0].attention.cache.size(3)
            positions, visible = position, (torch.arange(room, device=ids.device) <= position).view(1, 1, 1, room)
        x = F.embedding(ids, self.embedding)
        angles = positions[:, None, None] * self.frequencies
        place = positions, angles.cos().to(x.dtype), angles.sin().to(x.dtype), visible
        for layer in self.layers:
            x = layer(x, *place)
        return self.norm(x)
