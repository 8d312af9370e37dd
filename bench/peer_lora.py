"""The side of transformers and peft in lora.lua:  peer_lora.py REQUEST

It trains the adapter that luamoe has saved, so the targets are the same.
"""
import json
import sys
import time

import peft
import torch
import transformers
from safetensors.torch import load_file

from peer import choose_dtype


def measure(request: dict, way: str) -> dict:
    layers = {"num_hidden_layers": request["layers"]} if "layers" in request else {}
    dtype, remark = choose_dtype("bfloat16", request["device"], trains=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        request["model"], dtype=dtype, experts_implementation=way, **layers).to(request["device"])
    model = peft.PeftModel.from_pretrained(base, request["adapter"], is_trainable=True).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-8, fused=True)
    ids, seconds, processor = load_file(request["adapter"] + "/inputs")["ids"].to(request["device"]), [], []
    for _ in range(request["steps"] + 1):
        started, used = time.perf_counter(), time.process_time()
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        loss = loss.item()
        seconds.append(time.perf_counter() - started)
        processor.append(time.process_time() - used)
    return {"seconds": min(seconds[1:]), "processor": min(processor[1:]), "loss": loss, "way": way + remark}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    asked = json.loads(sys.argv[1])
    print(json.dumps(min((measure(asked, way) for way in asked["ways"]), key=lambda answer: answer["seconds"])))
