"""Tiny checkpoints of each MoE family from transformers, with what it computes for them.

  family_peer.py make FOLDER SEED ROUNDS   writes random ones to FOLDER/hf_FAMILY-ROUND
  family_peer.py record FOLDER             writes the recorded cases, one for each family, to FOLDER/hf_FAMILY
  family_peer.py check FOLDER              loads what luamoe has saved from each, and prints the differences
"""
import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from family_cases import FAMILIES, config_of
from model_differential_cases import Draw

NEW_TOKENS, PADDING, CLEAR_MARGIN = 4, 3, 2e-3
ROUTERS = ("gate.weight", "gate.wg.weight", "router.weight", "router.proj.weight")


def load(folder: Path):
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"], f"{folder} lacks {report['missing_keys']}"
    return model.eval()


@torch.no_grad()
def write_checkpoint(folder: Path, config: dict, draw: Draw) -> None:
    """Every gain and bias is disturbed, so that each one matters. The values fit bfloat16, which halves the file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    kind = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).to(torch.bfloat16)
    for name, tensor in model.state_dict().items():
        is_gain = tensor.numel() > 0 and bool((tensor == 1).all())
        tensor.normal_(1 if is_gain else 0, 0.1 if "correction_bias" in name or "expert_bias" in name else 0.3)
    model.save_pretrained(folder, save_original_format="text_config" in config or draw.chance(0.7))
    if draw.chance(0.6):
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


@torch.no_grad()
def greedy(model, ids: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Without a cache. The second result is the least lead of a chosen token."""
    margin = float("inf")
    for _ in range(NEW_TOKENS):
        best = model(ids, use_cache=False).logits[:, -1].topk(2)
        ids = torch.cat([ids, best.indices[:, :1]], 1)
        margin = min(margin, (best.values[:, 0] - best.values[:, 1]).min().item())
    return ids[:, -NEW_TOKENS:], margin


def record(folder: Path, family: str, seed: str) -> None:
    draw = Draw(f"{family} {seed}")
    torch.manual_seed(draw.randrange(2 ** 32))
    write_checkpoint(folder, config_of(family, draw), draw)
    model, margin = load(folder), 0.0
    while margin < CLEAR_MARGIN:
        ids = torch.randint(40, (2, 9))
        tokens, margin = greedy(model, ids)
    logits = model(ids, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    name, router = next((name, weight) for name, weight in model.named_parameters()
                        if name.endswith(ROUTERS) and "expert_gate" not in name and "input_gate" not in name)
    mask = torch.ones_like(ids)
    mask[1, :PADDING] = 0
    padded = model(ids, attention_mask=mask, use_cache=False).logits * mask[..., None]
    case = {"in.input_ids": ids.int(), "in.attention_mask": mask.int(), "out.logits": logits, "out.loss": loss.view(1),
            "out.padded_logits": padded, "out.greedy": tokens.int(), "out.router_grad": router.grad}
    options = {"new_tokens": NEW_TOKENS, "router_layer": int(name.split("layers.")[1].split(".")[0])}
    save_file({key: value.detach().contiguous() for key, value in case.items()}, folder / "case.safetensors", {
        "kind": "hf", "rtol": "0.0001", "atol": "5e-05", "options": json.dumps(options),
        "source": f"transformers {transformers.__version__}, torch {torch.__version__} CPU: executed"})


@torch.no_grad()
def difference(saved: Path) -> str | None:
    want = load_file(saved / "logits.safetensors")
    try:
        error = (load(saved)(want["input_ids"], use_cache=False).logits - want["logits"]).abs().max().item()
    except Exception as failure:
        return f"{saved}: {failure!r}"
    return None if error <= 2e-4 * want["logits"].abs().max().item() else f"{saved}: the logits differ by {error}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Initializing zero-element")
    torch.set_num_threads(1)
    root = Path(sys.argv[2])
    if sys.argv[1] == "make":
        for number in range(int(sys.argv[4])):
            for model_type in FAMILIES:
                record(root / f"hf_{model_type}-{number}", model_type, f"{sys.argv[3]} {number}")
    elif sys.argv[1] == "record":
        for model_type in FAMILIES:
            record(root / f"hf_{model_type}", model_type, "recorded")
    else:
        folders = sorted(root.glob("*/saved-*"))
        sys.exit("\n".join(filter(None, map(difference, folders))) or (None if folders else "nothing was saved"))
