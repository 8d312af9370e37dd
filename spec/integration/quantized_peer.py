"""Writes quantized weights, and what transformers widens them to, for quantized_spec.lua."""

import json
import pathlib
import sys
import types

import torch
from safetensors.torch import save_file
from transformers.integrations.compressed_tensors import CompressedTensorsDequantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8(*shape):
    return (random_bytes(shape, high=127) + 128 * random_bytes(shape, high=2)).view(torch.float8_e4m3fn)


def fine_grained():
    powers = random_bytes((2, 3), 110, 130)
    pairs = {
        "blocks.weight": (fp8(1280, 1024), torch.rand(10, 8)),
        "bfloat16.weight": (fp8(256, 384), torch.rand(2, 3).bfloat16()),
        "float16.weight": (fp8(256, 384), torch.rand(2, 3).half()),
        "tensor.weight": (fp8(200, 300), torch.rand(())),
        "ue8m0.weight": (fp8(256, 384), powers.clone().view(torch.float8_e8m0fnu)),
        "bytes.weight": (fp8(256, 384), powers),
        "experts.gate_up_proj": (fp8(3, 256, 128), torch.rand(3, 2, 1)),
    }
    stored = {name + suffix: pair[i] for name, pair in pairs.items() for i, suffix in enumerate(["", "_scale_inv"])}
    widen = Fp8Dequantize(None)._dequantize_one
    return {"quant_method": "fp8"}, stored, lambda dtype: {name: widen(*pair, dtype) for name, pair in pairs.items()}


def mxfp4():
    blocks, scales = random_bytes((2, 1500, 24, 16)), random_bytes((2, 1500, 24), 1, 250)
    stored = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    widened = convert_moe_packed_tensors(blocks, scales)
    return {"quant_method": "mxfp4"}, stored, lambda dtype: {"down_proj": widened.to(dtype)}


def compressed_experts():
    name, weights = "mlp.experts.0.up_proj.weight", {"type": "float", "num_bits": 8, "strategy": "channel"}
    stored = {name: fp8(100, 60), name + "_scale": torch.rand(100, 1).bfloat16()}
    quantizer = types.SimpleNamespace(compressor=types.SimpleNamespace(quantization_config=None))
    operation = CompressedTensorsDequantize(quantizer, types.SimpleNamespace(weights=types.SimpleNamespace(**weights)))

    def widen(dtype):
        model = types.SimpleNamespace(get_parameter=lambda _: torch.empty(0, dtype=dtype))
        return {name: operation.convert(stored, [], [], name, model=model)[name][0]}

    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    return {**config, "config_groups": {"group_0": {"weights": weights}}}, stored, widen


def main():
    torch.manual_seed(0)
    # That conversion imports compressed-tensors, but has no use for it with FP8 experts.
    sys.modules["compressed_tensors.compressors"] = types.SimpleNamespace(BaseCompressor=None)
    for case in fine_grained, mxfp4, compressed_experts:
        config, stored, widen = case()
        folder = pathlib.Path(sys.argv[1], case.__name__)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(stored, folder / "model.safetensors")
        for name, dtype in DTYPES.items():
            save_file(widen(dtype), folder / f"{name}.safetensors")


main()
