"""Adapters from peft on a tiny model of each family, with the logits that they give.

  lora_peer.py make FOLDER    writes FOLDER/NAME/base, and adapters in FOLDER/NAME/peft-KIND
  lora_peer.py check FOLDER   loads each FOLDER/NAME/luamoe-KIND, and prints the differences
"""
import json
import shutil
import sys
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from family_cases import FAMILIES, config_of
from family_peer import load, write_checkpoint
from model_differential_cases import Draw

RECORDED = ["llama_scaled_rope", "mixtral", "qwen2_moe", "qwen3_moe_tied", "olmoe", "granitemoe_v4_tied"]
EXPERT_MODULES = {"mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
                  "olmoe": ("mlp", "gate_proj", "up_proj", "down_proj")}
ROUTERS = (".gate", ".gate.wg", ".router", ".router.proj")


@torch.no_grad()
def save_logits(model, folder: Path) -> None:
    ids = torch.randint(30, (2, 7))
    logits = model.eval()(input_ids=ids, use_cache=False).logits
    save_file({"input_ids": ids, "logits": logits}, folder / "logits.safetensors")


def settings_of(model) -> dict[str, dict]:
    inside = {name: module for name, module in model.named_modules() if ".layers." in name and "vision" not in name}
    routers = [name for name, module in inside.items() if name.endswith(ROUTERS) and hasattr(module, "weight")]
    linears = [name for name, module in inside.items() if type(module) is torch.nn.Linear and name not in routers]
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if routers else []
    kinds = {"all": dict(target_modules=linears, target_parameters=stacks + [name + ".weight" for name in routers],
                         rank_pattern={"o_proj": 1, r"experts\.down_proj": 2}, alpha_pattern={"v_proj": 1})}
    if routers:
        kinds["router"] = dict(target_modules=[], target_parameters=stacks[:1], modules_to_save=routers,
                               use_rslora=True)
    if model.config.model_type in ("llama", "qwen2_moe"):
        kinds["layers"] = dict(target_modules=["q_proj", "k_proj", "v_proj"], layers_to_transform=[1],
                               layers_pattern="layers", exclude_modules=["k_proj"], lora_dropout=0.1)
        kinds["regex"] = dict(target_modules=r".*\.(q|o)_proj|lm_head", modules_to_save=["norm"])
        kinds["linear"] = dict(target_modules="all-linear")
    return kinds


def write_adapter(base: Path, folder: Path, settings: dict) -> None:
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(load(base), config)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    save_logits(model, folder)


def write_expert_modules(base: Path, folder: Path, block: str, *projections: str) -> None:
    """As under transformers 4, which had modules for each expert. peft converts such an adapter as it loads it."""
    model, tensors = load(base), {}
    for i, layer in enumerate(model.model.layers):
        experts, hidden, width = layer.mlp.experts.down_proj.shape
        for expert in range(experts):
            for name, (outputs, inputs) in zip(projections, [(width, hidden), (width, hidden), (hidden, width)]):
                key = f"base_model.model.model.layers.{i}.{block}.experts.{expert}.{name}"
                tensors[key + ".lora_A.weight"] = 0.3 * torch.randn(2, inputs)
                tensors[key + ".lora_B.weight"] = 0.3 * torch.randn(outputs, 2)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": projections}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_logits(peft.PeftModel.from_pretrained(model, folder), folder)


def make(root: Path) -> None:
    torch.manual_seed(1)
    for name in RECORDED + list(FAMILIES):
        base, draw = root / name / "base", Draw(f"lora {name}")
        if name in RECORDED:
            shutil.copytree(Path(__file__).parents[1] / f"fixtures/cases/hf_{name}", base)
        else:
            config = config_of(name, draw)
            empty_shared = {key: 1 for key, value in config.items() if "shared" in key and value == 0}
            write_checkpoint(base, config | empty_shared, draw)
        for kind, settings in settings_of(load(base)).items():
            write_adapter(base, root / name / f"peft-{kind}", settings)
        if name in EXPERT_MODULES:
            write_expert_modules(base, root / name / "peft-modules", *EXPERT_MODULES[name])


@torch.no_grad()
def difference(folder: Path) -> str | None:
    want = load_file(folder / "logits.safetensors")
    try:
        model = peft.PeftModel.from_pretrained(load(folder.parent / "base"), folder)
        error = (model(input_ids=want["input_ids"], use_cache=False).logits - want["logits"]).abs().max().item()
    except Exception as failure:
        return f"{folder}: {failure!r}"
    return None if error <= 2e-4 * want["logits"].abs().max().item() else f"{folder}: the logits differ by {error}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Found missing adapter keys")
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    else:
        folders = sorted(Path(sys.argv[2]).glob("*/luamoe-*"))
        print("\n".join([*filter(None, map(difference, folders)), f"{len(folders)} checked"]))
