"""The side of transformers in delta_rule.lua:  peer_delta_rule.py POSITIONS...

For each length it prints the best milliseconds of the forward pass and of both passes, on one line.
"""
import os
import sys
import time

import torch
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

if "MOE_THREADS" in os.environ:
    torch.set_num_threads(int(os.environ["MOE_THREADS"]))


def best_ms(work, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1e3 * min(times)


def times_for(positions: int) -> list:
    keys, gates = (1, positions, 16, 128), (1, positions, 32)
    g, beta = -0.1 * torch.rand(gates), torch.rand(gates)
    inputs = [torch.randn(keys), torch.randn(keys), torch.randn(*gates, 128), g, beta]
    state, grad = torch.randn(1, 32, 128, 128), torch.randn(*gates, 128)
    rule = qwen.torch_recurrent_gated_delta_rule if positions == 1 else qwen.torch_chunk_gated_delta_rule

    def forward():
        return rule(*inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)[0]

    rounds = 200 if positions == 1 else 3
    alone = best_ms(forward, rounds)
    for tensor in inputs:
        tensor.requires_grad_()
    return [alone, best_ms(lambda: torch.autograd.grad(forward(), inputs, grad), rounds)]


print(*(ms for positions in sys.argv[1:] for ms in times_for(int(positions))))
