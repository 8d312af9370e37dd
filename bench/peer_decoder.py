"""The side of transformers in decoder.lua:  peer_decoder.py --side REQUEST

It answers with the time of the fastest of its ways to run experts.
"""
import json
import sys

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from peer import best_ms, choose_dtype


def generation(model, request: dict, results: list):
    def step(ids):
        prompt, count = ids[:1, :request["prompt"]], request["new_tokens"]
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False,
                                eos_token_id=None, repetition_penalty=1.0)
        results.append(" ".join(map(str, tokens[0].tolist())))
    return step


def training(model, request: dict, results: list):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-8, fused=True)

    def step(ids):
        optimizer.zero_grad()
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        results.append(loss.item())
    return step


def measure(request: dict, way: str) -> dict:
    trains, device = request["part"] == "train", request["device"]
    dtype, remark = choose_dtype(request["dtype"], device, trains)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        request["model"], dtype=dtype, experts_implementation=way).to(device)
    ids, results = load_file(request["inputs"])["ids"].to(device), []
    step = (training if trains else generation)(model, request, results)
    return {"figure": best_ms(step, [ids], request["seconds"]), "result": results[0], "way": way + remark}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    asked = json.loads(sys.argv[2])
    print(json.dumps(min((measure(asked, way) for way in ("grouped_mm", "eager")), key=lambda a: a["figure"])))
