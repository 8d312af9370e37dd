"""The side of transformers in model_differential_spec.lua:  model_differential_peer.py make|check FOLDER SEED COUNT

`make` writes each case to FOLDER/N: a checkpoint in `model`, and what transformers makes of it in `case.json` and
`want.safetensors`. `check` loads what luamoe has saved in FOLDER/N/saved, and lists its faults in FOLDER/faults.json.
"""
import json
import sys
import warnings
from pathlib import Path

import numpy
import PIL.Image
import torch
import transformers
from model_differential_cases import Draw, decoder_config, generation_settings, image_settings, vit_config
from safetensors.torch import load_file, save_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

NEW_TOKENS, NEAR_TIE = 6, 1e-3
SETTINGS = ["config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"]


def write(path: Path, value) -> None:
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def read(path: Path):
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def auto_class(is_vit: bool):
    return transformers.AutoModelForImageClassification if is_vit else transformers.AutoModelForCausalLM


def load(folder: Path, is_vit: bool):
    # The default way to run experts refuses a width that is no multiple of 4.
    model, report = auto_class(is_vit).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager",
                                                       output_loading_info=True)
    if any(report.values()):
        raise ValueError(f"it does not load cleanly: {report}")
    return model.eval()


def write_checkpoint(draw: Draw, folder: Path, config: dict) -> None:
    write(folder / "config.json", config)
    is_vit = config["model_type"] == "vit"
    model = auto_class(is_vit).from_config(transformers.AutoConfig.from_pretrained(folder))
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.3 + (parameter.dim() == 1)
    dtype = draw.choice(["float32", "bfloat16", "float16"])
    model.generation_config = transformers.GenerationConfig()
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=draw.choice([6000, 10 ** 9]),
                                                    save_original_format=is_vit or draw.chance(0.7))
    (folder / "generation_config.json").unlink(missing_ok=True)
    config |= draw.choice([{}, {"dtype": dtype}, {"torch_dtype": dtype}])
    config |= draw.some(0.7, architectures=[[type(model).__name__]])
    if (folder / "model.safetensors").exists() and draw.chance(0.1):
        (folder / "model.safetensors").rename(folder / "tuned.safetensors")
        config["transformers_weights"] = "tuned.safetensors"
    write(folder / "config.json", config)


def generate(model, inputs: dict) -> dict:
    """Under sampling, the first token's probabilities. Otherwise the tokens, and how many come before a near tie."""
    stored, prompt = model.generation_config, inputs["prompt"]
    length = {} if stored.max_length or stored.max_new_tokens else {"max_new_tokens": NEW_TOKENS}
    out = model.generate(prompt, attention_mask=inputs.get("prompt_mask"), output_scores=True,
                         return_dict_in_generate=True, **length)
    if stored.do_sample:
        return {"probabilities": out.scores[0].softmax(-1)}
    best = torch.stack(out.scores).topk(2).values
    is_clear = ((best[..., 0] - best[..., 1]) > NEAR_TIE).all(1)
    return {"tokens": out.sequences, "clear_steps": is_clear.cumprod(0).sum()}


def make_decoder(draw: Draw, folder: Path) -> dict:
    config = decoder_config(draw)
    write_checkpoint(draw, folder / "model", config)
    has_file = draw.chance(0.7)
    if not has_file or draw.chance(0.2):
        write(folder / "model/config.json", config | generation_settings(draw, in_config=True))
    if has_file:
        write(folder / "model/generation_config.json", generation_settings(draw, in_config=False))
    model = load(folder / "model", is_vit=False)
    ids, mask = torch.randint(config["vocab_size"], (2, 9)), torch.ones(2, 9, dtype=torch.long)
    ids[0, 1:5] = torch.tensor([0, 1, 2, config["vocab_size"] - 1])  # Whichever is the padding row is looked up.
    mask[1, :draw.choice([0, 3])] = 0
    want = {"ids": ids, "mask": mask, "prompt": torch.randint(5, 12, (2, 5))}
    padding = draw.choice([0, 0, 2])
    want["prompt"][1, :padding] = max(0, model.generation_config.pad_token_id or 0)
    if draw.chance(0.5):
        want["prompt_mask"] = (torch.arange(5) >= torch.tensor([[0], [padding]])).long()
    want["logits"] = model(ids, attention_mask=mask).logits * mask[..., None]
    want["logits"].square().mean().backward()
    want["embedding_grad"] = model.get_input_embeddings().weight.grad
    return want | generate(model, want)


def preprocess(folder: Path, image: Path) -> torch.Tensor:
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor(PIL.Image.open(image).convert("RGB"), return_tensors="pt").pixel_values.float()


def make_vit(draw: Draw, folder: Path) -> dict:
    write_checkpoint(draw, folder / "model", vit_config(draw))
    write(folder / "model/preprocessor_config.json", image_settings(draw))
    if draw.chance(0.2):
        write(folder / "model/processor_config.json", {"image_processor": image_settings(draw)})
        draw.unknown = [key for key in draw.unknown if key != "my_option"]
    shape = (draw.randint(6, 50), draw.randint(6, 50), *draw.choice([[3], [3], []]))
    PIL.Image.fromarray(torch.randint(256, shape).numpy().astype(numpy.uint8)).save(folder / "image.png")
    model = load(folder / "model", is_vit=True)
    pixels = torch.randn(2, 3, *numpy.broadcast_to(model.config.image_size, 2))
    return {"pixels": pixels, "logits": model(pixels).logits,
            "preprocessed": preprocess(folder / "model", folder / "image.png")}


def make(folder: Path, seed: str) -> None:
    draw = Draw(seed)
    torch.manual_seed(draw.getrandbits(32))
    (folder / "model").mkdir(parents=True)
    try:
        want = (make_vit if draw.chance(0.25) else make_decoder)(draw, folder)
    except Exception as error:  # Some draws are settings that transformers itself cannot run.
        return write(folder / "case.json", {"rejected": repr(error)[:200]})
    save_file({name: value.detach().contiguous() for name, value in want.items()}, folder / "want.safetensors")
    write(folder / "case.json", {"exotic": draw.exotic, "unknown": draw.unknown})


def changed_keys(before: dict | None, after: dict | None) -> set:
    """Compares spellings, so that 1 differs from 1.0."""
    def spelled(document, key):
        return json.dumps(document[key], sort_keys=True) if key in document else None
    before, after = before or {}, after or {}
    return {key for key in before | after if spelled(before, key) != spelled(after, key)}


def stored_types(folder: Path) -> set:
    return {tensor.dtype for path in folder.glob("*.safetensors") for tensor in load_file(path).values()}


def saved_faults(folder: Path, change: dict):
    source, saved, live = folder / "model", folder / "saved", load_file(folder / "live.safetensors")
    want = load_file(folder / "want.safetensors")
    is_vit = "pixels" in want
    model = load(saved, is_vit)
    logits = model(want["pixels" if is_vit else "ids"]).logits
    if not torch.allclose(logits, live["logits"], rtol=0, atol=2e-4 * logits.abs().max().item()):
        yield "the logits differ from the live model's"
    if "tokens" in live:
        again = generate(model, want)
        known = want["prompt"].shape[1] + again["clear_steps"]
        tokens = again["tokens"][:, :known]
        if not ((tokens == live["tokens"][:, :known]) | (tokens < 0)).all():
            yield "the tokens differ from the live model's"
    for name in SETTINGS:
        keys = changed_keys(read(source / name), read(saved / name)) - {"transformers_weights", *change["keys"]}
        if change.get("new_family") and name == "config.json":
            keys &= {"my_setting", "initializer_range", "use_cache", "bos_token_id", "eos_token_id", "max_length"}
        if keys and (name != "generation_config.json" or (source / name).exists() or not change["keys"]):
            yield f"{name} has changed in {sorted(keys)}"
    if "dtype" not in change["keys"] and stored_types(source) != stored_types(saved):
        yield f"the weights were {stored_types(source)}, and are {stored_types(saved)}"


@torch.no_grad()
def check(folder: Path) -> list:
    change = read(folder / "change.json")
    try:
        faults = list(saved_faults(folder, change)) if change else []
    except Exception as error:
        faults = [repr(error)[:300]]
    return [f"case {folder.name}, saved after {change['name']}: {fault}" for fault in faults]


if __name__ == "__main__":
    action, root, seed, count = sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if action == "make":
        for number in range(1, count + 1):
            make(root / str(number), f"{seed}/{number}")
    else:
        write(root / "faults.json", [fault for number in range(1, count + 1) for fault in check(root / str(number))])
