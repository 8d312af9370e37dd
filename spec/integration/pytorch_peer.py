"""Writes inputs, and PyTorch's results and gradients for them, for pytorch_spec.lua."""

import sys
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

torch.manual_seed(1)
given = {
    "a": torch.randn(3, 4, 5),
    "b": torch.randn(3, 5, 2),
    "m": torch.randn(6, 4),
    "ties": torch.randint(-1, 3, (4, 3)).float(),
    "source": torch.randint(-1, 3, (9, 3)).float(),
    "index": torch.randint(0, 3, (9, 3)),
    "chances": torch.randn(6, 4).relu() + torch.eye(6, 4),
}
a, b, m, ties, source, index, chances = given.values()
leaves = {"a": a, "b": b, "m": m, "ties": ties, "source": source}
for leaf in leaves.values():
    leaf.requires_grad_()

results = {
    "einsum": torch.einsum("bij,bjk->kib", a, b),
    "einsum implicit": torch.einsum("bij,bjA", a, b),
    "einsum broadcast": torch.einsum("...ij,...jk->...ik", a[:, None], b),
    "einsum summed ellipsis": torch.einsum("...j,kj->k", a, a[0]),
    "einsum size 1": torch.einsum("ij,ij->i", m, m[:, :1]),
    "einsum three": torch.einsum("ri,bij,bjk->rk", m, a, b),
    "einsum diagonal": torch.einsum("ibi->bi", a[:, :, :3]),
    "einsum outer": torch.einsum("i,j", m[0], m[1]),
    "normalize": F.normalize(a, 3, 1),
    "pad": F.pad(a, (1, -2, -1, 3), value=7),
    "roll": a.roll((2, -7), (0, 2)),
    "roll flat": a.roll(11),
    "diag of a matrix": m.diag(-3),
    "diag of a vector": m[0].diag(1),
    "cumprod": source.cumprod(0),
    "quantile of all": a.quantile(0.37, keepdim=True),
    "searchsorted": torch.searchsorted(source.T.sort().values, ties.T.contiguous()),
    "searchsorted right": torch.searchsorted(source.flatten().sort().values, ties, right=True),
    "unique": torch.cat([part.flatten() for part in index.unique(return_inverse=True, return_counts=True)]),
    "lerp": m.lerp(m.sin(), chances),
    "logsigmoid": F.logsigmoid(40 * m),
    "soft labels": F.cross_entropy(m, chances, label_smoothing=0.2),
    "kl_div": F.kl_div(m, chances, reduction="batchmean"),
    "kl_div of logs": F.kl_div(m, m.cos(), reduction="sum", log_target=True),
    "svd": torch.linalg.svdvals(a.detach()),
    "qr": torch.linalg.qr(m.detach()).R.abs(),
    "eigh": torch.linalg.eigvalsh(a.detach()[:, :, :4]),
}
for mode in ("reflect", "replicate", "circular"):
    results["pad " + mode] = F.pad(a, (4, 2, 1, 3), mode)
for way in ("linear", "lower", "higher", "nearest", "midpoint"):
    results["quantile " + way] = a.quantile(torch.tensor([0, 0.125, 0.375, 0.7, 1]), 2, interpolation=way)
for reduce in ("sum", "mean", "prod", "amax", "amin"):
    for own in (True, False):
        start = ties if own else ties + 0.5  # PyTorch counts an old value that it leaves out among the ties.
        results[f"{reduce} {str(own).lower()}"] = start.scatter_reduce(0, index, source, reduce, include_self=own)

saved = dict(given)
for name, result in results.items():
    saved[name + ": result"] = result
    if result.requires_grad:
        weights = torch.arange(result.numel()).float().cos().view(result.shape)
        grads = torch.autograd.grad(result, list(leaves.values()), weights, allow_unused=True)
        saved.update({f"{name}: {leaf}": grad for leaf, grad in zip(leaves, grads) if grad is not None})

MUON = {
    "default": {"lr": 0.02},
    "plain": {"lr": 0.02, "nesterov": False, "momentum": 0.8, "weight_decay": 0, "ns_steps": 3},
    "match_rms_adamw": {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (2, -1.5, 0.5)},
    "spectral_unclamped": {"lr": 0.02, "adjust_lr_fn": "spectral_unclamped"},
}


def unrounded_newton_schulz(grad, coefficients, steps, eps):
    x = grad.double() / grad.norm()
    for _ in range(steps):
        gram = x @ x.T
        x = coefficients[0] * x + (coefficients[1] * gram + coefficients[2] * gram @ gram) @ x
    return x.float()


def trained(start, grads, options, is_matrix):
    weights = [piece.clone() for piece in start.view(-1, *start.shape[-2:])]
    adamw = {"lr": options["lr"], "weight_decay": options.get("weight_decay", 0.1)}
    optimizer = torch.optim.Muon(weights, **options) if is_matrix else torch.optim.AdamW(weights, **adamw)
    for grad in grads:
        for weight, piece in zip(weights, grad.view(-1, *start.shape[-2:])):
            weight.grad = piece.clone()
        optimizer.step()
    return torch.stack(weights).view(start.shape)


for part, shape in {"tall": (48, 16), "wide": (16, 40), "stack": (3, 24, 32), "bias": (3, 24)}.items():
    start, grads = torch.randn(shape), torch.randn(4, *shape)
    saved.update({f"start {part}": start, f"grads {part}": grads})
    for name, options in MUON.items():
        saved[f"{name} {part}"] = trained(start, grads, options, part != "bias")
        with patch("torch.optim._muon._zeropower_via_newtonschulz", unrounded_newton_schulz):
            saved[f"{name} {part} unrounded"] = trained(start, grads, options, part != "bias")

save_file({name: tensor.detach().contiguous().clone() for name, tensor in saved.items()}, sys.argv[1])
