-- Writes the sample of a new version of the quantized file. That of a released one is never written again.
--   ./run spec/formats/make_quantized.lua spec/formats/quantized/2
package.path = "./?/init.lua;" .. package.path
local moe = require "moe"
local quantized = require "spec.support.quantized"

moe.seed(1)
local model = moe.models.Decoder {
  model_type = "mixtral",
  vocab_size = 16,
  hidden_size = 32,
  intermediate_size = 40,
  num_hidden_layers = 1,
  num_attention_heads = 2,
  num_key_value_heads = 1,
  num_experts = 4,
  num_experts_per_tok = 2,
}
moe.quantize(model:eval(), "int4")
for name, encoding in pairs { k_proj = "mxfp4", v_proj = "fp8", o_proj = "fp8_32" } do
  quantized.encode(model.layers[1].self_attn[name].weight, encoding)
end
moe.hf.save(arg[1], model)
moe.safetensors.save(arg[1] .. "/logits.safetensors", { logits = model(moe.arange(9):view(1, 9)):detach() })
