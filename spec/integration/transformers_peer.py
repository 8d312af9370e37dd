"""What transformers and tokenizers give, for pretrained_spec.lua:  transformers_peer.py JOBS.json

A job has a `model` and the file of its `inputs`, or a `tokenizer` and `texts`. Its result goes to the file `out`.
"""
import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import AutoImageProcessor


def load(kind, name: str):
    # The default way to run experts refuses a width that is no multiple of 4.
    model, report = kind.from_pretrained(name, dtype=torch.float32, experts_implementation="eager",
                                         output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{name} does not load cleanly: {report}")
    return model.eval()


@torch.no_grad()
def run_model(job: dict) -> None:
    inputs = load_file(job["inputs"])
    if "pixel_values" in inputs:
        out = {"logits": load(transformers.AutoModelForImageClassification, job["model"])(**inputs).logits}
        if "image" in job:
            processor = AutoImageProcessor.from_pretrained(job["model"], backend="pil")
            out["preprocessed"] = processor(load_image(job["image"]), return_tensors="pt").pixel_values.contiguous()
    else:
        model, ids = load(transformers.AutoModelForCausalLM, job["model"]), inputs["input_ids"]
        out = {"logits": model(ids).logits}
        if job.get("new_tokens"):
            out["greedy"] = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False,
                                           max_new_tokens=job["new_tokens"])
    save_file(out, job["out"])


def run_tokenizer(job: dict) -> None:
    if job.get("through_transformers"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["tokenizer"]).backend_tokenizer
    else:
        tokenizer = Tokenizer.from_str(job["tokenizer"])
    ids = [tokenizer.encode(text).ids for text in job["texts"]]
    Path(job["out"]).write_text(json.dumps({"ids": ids, "texts": tokenizer.decode_batch(ids, False)}))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for each in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")):
        (run_model if "model" in each else run_tokenizer)(each)
