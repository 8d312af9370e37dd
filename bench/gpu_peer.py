"""PyTorch's side of the GPU benchmark:  gpu_peer.py REQUEST

bench/gpu.lua writes the request, for one workload, as JSON. The answer is a line of JSON for each way of running it,
with the fields of bench.GpuResult. The checks are those of bench/gpu/.
"""
import json
import math
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_peer_models import GroupedLayer, Qwen3
from peer import best_ms, count_parameters
from peer_vit import ViTMoE

MAX_ERROR, MAX_SHORTFALL, SAMPLED_TOKENS = 0.02, 0.15, 64


class Stopwatch:
    def __init__(self, request: dict):
        self.seconds, self.repeats = request["seconds"], request["repeats"]
        self.device = torch.device(request["device"])
        self.on_gpu = self.device.type == "cuda"

    def best_ms(self, step) -> float:
        return best_ms(lambda _: step(), [torch.empty(0, device=self.device)] * self.repeats, self.seconds)

    def peak(self) -> dict:
        return {"peak_bytes": torch.cuda.max_memory_allocated()} if self.on_gpu else {}

    def measure(self, step) -> dict:
        """The time of a step, and the most memory that one takes after the first."""
        step()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        step()
        return self.peak() | {"step_ms": self.best_ms(step)}

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def note(is_right: bool, finding: str) -> dict:
    return {"check": finding} if is_right else {"problem": finding}


def compare(name: str, got, wanted) -> dict:
    off = ((got.float() - wanted).norm() / wanted.norm()).item()
    return note(off < MAX_ERROR, f"off by {100 * off:.2f}% in {name}")


def measure_layer(sizes: dict, stopwatch: Stopwatch) -> dict:
    with stopwatch.device:
        layer, x = GroupedLayer(sizes), torch.randn(sizes["tokens"], sizes["d_model"], dtype=torch.bfloat16)
    grad = torch.randn_like(x.requires_grad_())

    def passes():
        layer.zero_grad()
        x.grad = None
        layer(x).backward(grad)

    result = stopwatch.measure(passes) | {"forward_ms": stopwatch.best_ms(lambda: layer(x))}
    with torch.no_grad():
        sample = slice(0, None, max(1, len(x) // SAMPLED_TOKENS))
        weights, ids = (part[sample] for part in layer.route(x))
        wanted = 0
        for expert, (up, down) in enumerate(zip(layer.up, layer.down)):
            gate, hidden = F.linear(x[sample].float(), up.float()).chunk(2, -1)
            wanted += F.linear(F.silu(gate) * hidden, down.float()) * (weights * (ids == expert)).sum(1, keepdim=True)
        return result | compare("y", layer(x)[sample], wanted)


def measure_attention(backends: list, sizes: dict, stopwatch: Stopwatch) -> dict:
    length, group = sizes["positions"], sizes["heads"] // sizes["kv_heads"]
    with stopwatch.device:
        q, k, v, grad = (torch.randn(sizes["batch"], length, sizes[heads], sizes["head_dim"], dtype=torch.bfloat16)
                         .transpose(1, 2) for heads in ("heads", "kv_heads", "kv_heads", "heads"))
        distances = torch.arange(length)[:, None] - torch.arange(length)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    visible = (distances >= 0) & (distances < sizes.get("window", length))

    def forward():
        if "window" not in sizes:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        # Not every kernel that takes a mask takes grouped heads.
        return F.scaled_dot_product_attention(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), visible)

    with sdpa_kernel(backends):
        result = stopwatch.measure(lambda: torch.autograd.grad(forward(), inputs, grad))
        result["forward_ms"], out = stopwatch.best_ms(forward), forward()
    with torch.no_grad():
        scores = q[-1, -1].float() @ k[-1, -1].float().T / math.sqrt(sizes["head_dim"])
        wanted = scores.masked_fill(~visible, -math.inf).softmax(-1) @ v[-1, -1].float()
        return result | compare("the output", out[-1, -1], wanted)


def measure_steps(model, loss_of, lr: float, stopwatch: Stopwatch) -> dict:
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss

    first, _, last = (step().item() for _ in range(3))
    result = note(last < first, f"loss {first:.3f} to {last:.3f}") | {"parameters": count_parameters(model)}
    return result | stopwatch.measure(step)


def measure_training(sizes: dict, stopwatch: Stopwatch) -> dict:
    with stopwatch.device:
        model, ids = Qwen3(sizes), torch.randint(sizes["vocabulary"], (sizes["batch"], sizes["positions"] + 1))

    def loss_of():  # Float32 copies of the logits would not fit.
        logits = model.head(model(ids[:, :-1])).flatten(0, 1)
        return F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none").float().mean()

    return measure_steps(model, loss_of, sizes["lr"], stopwatch)


def measure_vit(sizes: dict, stopwatch: Stopwatch) -> dict:
    with stopwatch.device:
        model, images, labels = ViTMoE(), torch.randn(sizes["batch"], 1, 28, 28), torch.randint(10, (sizes["batch"],))

    def loss_of():
        logits, aux_loss = model(images)
        return F.cross_entropy(logits, labels) + 0.01 * aux_loss

    return measure_steps(model, loss_of, 1e-4, stopwatch)


def captured(step):
    """Runs `step` once, on a side stream as a capture requires, and returns its replay."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.no_grad()
def measure_decoding(as_graph: bool, sizes: dict, stopwatch: Stopwatch) -> dict:
    prompt, count = sizes["prompt"], sizes["warmup"] + sizes["tokens"]
    with stopwatch.device:
        model, ids = Qwen3(sizes), torch.randint(sizes["vocabulary"], (1, prompt + count))
        position = torch.tensor([prompt])
    model.keep_keys(16 * math.ceil((prompt + count) / 16))  # The fused kernels want a mask of aligned rows.
    ids[:, prompt] = model.head(model(ids[:, :prompt])[:, -1]).argmax(-1)

    def step():
        token = model.head(model(ids.index_select(1, position), position)).argmax(-1)
        ids.index_copy_(1, position.add_(1), token)

    for _ in range(sizes["warmup"] - 1 - as_graph):
        step()
    next_token = captured(step) if as_graph else step
    started = stopwatch.now()
    for _ in range(sizes["tokens"]):
        next_token()
    result = {"step_ms": 1e3 * (stopwatch.now() - started) / sizes["tokens"], "parameters": count_parameters(model)}
    result |= stopwatch.peak()

    logits = model.head(model(ids[:, :-1])[0, -count:]).float()
    best, chosen = logits.amax(1), logits.gather(1, ids[0, -count:, None])[:, 0]
    short = ((best - chosen) / (best - logits.mean(1))).mean().item()
    return result | note(short < MAX_SHORTFALL, f"{100 * short:.1f}% below the best logits")


def ways(kind: str, sizes: dict, on_gpu: bool) -> dict:
    """Each way by its name. Those that only a GPU has come last, so that their failure loses nothing."""
    if kind == "attention" and "window" in sizes:
        fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] if on_gpu else [SDPBackend.FLASH_ATTENTION]
        return {"dense mask": partial(measure_attention, fused)}
    if kind == "attention":
        cudnn = {"cuDNN": partial(measure_attention, [SDPBackend.CUDNN_ATTENTION])} if on_gpu else {}
        return {"flash": partial(measure_attention, [SDPBackend.FLASH_ATTENTION])} | cudnn
    if kind == "decoding":
        graph = {"graph": partial(measure_decoding, True)} if on_gpu else {}
        return {"eager": partial(measure_decoding, False)} | graph
    return {"layer": {"grouped_mm": measure_layer}, "training": {"all bfloat16": measure_training},
            "vit": {"eager": measure_vit}}[kind]


def main(request: dict) -> None:
    stopwatch = Stopwatch(request)
    if stopwatch.on_gpu:
        torch.cuda.set_device(stopwatch.device.index or 0)
    torch.backends.cudnn.allow_tf32 = False  # Both sides compute the ViT in float32.
    for name, measure in ways(request["kind"], request["sizes"], stopwatch.on_gpu).items():
        torch.manual_seed(0)
        try:
            result = measure(request["sizes"], stopwatch)
        except Exception as error:  # Whatever this release or this GPU lacks.
            result = {"problem": f"{type(error).__name__}: {error}".splitlines()[0][:300]}
        way = f"PyTorch {torch.__version__.split('+')[0]}, {name}"
        print(json.dumps(result | {"way": way, "is_peer": True}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
