"""Writes inputs, and the results and gradients of transformers' functions for them, for recurrent_spec.lua."""

import sys

import torch
from safetensors.torch import save_file
from transformers.models.glm import modeling_glm as glm
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

torch.manual_seed(1)
saved = {}


def save(name, function, constants=(), **inputs):
    leaves = {key: tensor.requires_grad_() for key, tensor in inputs.items() if key not in constants}
    results = function(**inputs)
    loss = sum((result * torch.arange(result.numel()).float().cos().view(result.shape)).sum() for result in results)
    saved.update({f"{name}: {key}": tensor for key, tensor in inputs.items()})
    saved.update({f"{name}: result {i + 1}": result for i, result in enumerate(results)})
    grads = torch.autograd.grad(loss, list(leaves.values()))
    saved.update({f"{name}: gradient of {key}": grad for key, grad in zip(leaves, grads)})


def delta_rule(name, function, batch, positions, key_dim, value_dim, rate):
    def run(q, k, v, g, beta, state):
        return function(q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)

    keys, gates = (batch, positions, 1, key_dim), (batch, positions, 2)
    save(name, run, q=torch.randn(keys), k=torch.randn(keys), v=torch.randn(*gates, value_dim),
         g=-rate * torch.rand(gates), beta=torch.rand(gates), state=torch.randn(batch, 2, key_dim, value_dim))


def convolution(x, weight, bias):
    return [qwen.causal_conv1d_fn(x.mT, weight, bias, "silu").mT]


def rotary(module):
    def run(x, angles):
        both = torch.cat([angles, angles], -1)
        return module.apply_rotary_pos_emb(x, x, both.cos(), both.sin())[:1]
    return run


delta_rule("chunked", qwen.torch_chunk_gated_delta_rule, 1, 150, 128, 128, 0.05)
delta_rule("fast decay", qwen.torch_chunk_gated_delta_rule, 2, 70, 12, 7, 4)
delta_rule("recurrent", qwen.torch_recurrent_gated_delta_rule, 2, 1, 128, 128, 1)
save("convolution", convolution, x=torch.randn(2, 70, 19), weight=torch.randn(19, 4), bias=torch.randn(19))
for name, module in {"halves": qwen, "interleaved": glm}.items():
    save(name, rotary(module), ["angles"], x=torch.randn(2, 3, 5, 16), angles=torch.randn(2, 5, 3))

save_file({name: tensor.detach().contiguous().clone() for name, tensor in saved.items()}, sys.argv[1])
