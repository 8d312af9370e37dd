"""Quantizes a Granite MoE model with llama.cpp, and widens the result to a folder that quantization.lua can score.

    peer_q4_0.py MODEL_FOLDER LLAMA_CPP_SOURCE LLAMA_QUANTIZE OUT_FOLDER

It needs the packages torch, transformers, safetensors and sentencepiece. gguf comes with llama.cpp's source.
"""
import pathlib
import shutil
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file

model, source, quantizer, out = map(pathlib.Path, sys.argv[1:])
sys.path.insert(0, str(source / "gguf-py"))
import gguf  # noqa: E402


def quantized_tensors():
    wide, narrow = out / "bfloat16.gguf", out / "q4_0.gguf"
    converter = [sys.executable, source / "convert_hf_to_gguf.py", model, "--outtype", "bf16", "--outfile", wide]
    subprocess.run(converter, check=True)
    subprocess.run([quantizer, wide, narrow, "Q4_0"], check=True)
    wide.unlink()
    reader = gguf.GGUFReader(narrow)
    return {tensor.name: tensor for tensor in reader.tensors}, reader


out.mkdir(parents=True, exist_ok=True)
tensors, reader = quantized_tensors()
head_width = reader.fields["granitemoe.embedding_length"].contents() // reader.fields[
    "granitemoe.attention.head_count"
].contents()


def widened(name):
    tensor = tensors[name + ".weight"]
    return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())


def in_halves(matrix):
    """llama.cpp stores the rows of each head's rotary pairs side by side."""
    return matrix.view(-1, head_width // 2, 2, matrix.shape[1]).transpose(1, 2).reshape(matrix.shape)


def replacements():
    yield "model.embed_tokens", widened("token_embd")
    for i in range(reader.fields["granitemoe.block_count"].contents()):
        ours, theirs = f"model.layers.{i}.", f"blk.{i}."
        yield ours + "self_attn.q_proj", in_halves(widened(theirs + "attn_q"))
        yield ours + "self_attn.k_proj", in_halves(widened(theirs + "attn_k"))
        yield ours + "self_attn.v_proj", widened(theirs + "attn_v")
        yield ours + "self_attn.o_proj", widened(theirs + "attn_output")
        gate_and_up = [widened(theirs + "ffn_gate_exps"), widened(theirs + "ffn_up_exps")]
        yield ours + "block_sparse_moe.input_linear", torch.cat(gate_and_up, 1)
        yield ours + "block_sparse_moe.output_linear", widened(theirs + "ffn_down_exps")


weights = load_file(model / "model.safetensors")
for name, values in replacements():
    original = weights[name + ".weight"].float()
    assert (values - original).norm() < 0.15 * original.norm(), f"{name} is not the tensor that it is taken for"
    weights[name + ".weight"] = values.contiguous()
weights.pop("lm_head.weight", None)  # It is tied.
save_file(weights, out / "model.safetensors", {"format": "pt"})
shutil.copy(model / "config.json", out)
