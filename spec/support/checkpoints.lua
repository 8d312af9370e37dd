-- The recorded checkpoints as material for other tests.
local check = require "moe.util.check"
local json = require "dkjson"
local moe = require "moe"
local support = require "spec.support"

local checkpoints = {}

function checkpoints.folder(case) return "spec/fixtures/cases/hf_" .. case end

function checkpoints.recorded(case) return (moe.safetensors.load(checkpoints.folder(case) .. "/case.safetensors")) end

function checkpoints.inputs(case)
  local recorded = checkpoints.recorded(case)
  local ids = recorded["in.input_ids"]
  return { input_ids = ids and ids:long(), pixel_values = recorded["in.pixel_values"] }
end

-- Takes busted's `finally`, and returns a copy to damage.
function checkpoints.copy(case, finally)
  local folder = support.scratch_folder(finally)
  support.shell(("cp %s/* %s"):format(checkpoints.folder(case), support.quote(folder)))
  return folder
end

function checkpoints.read_json(path) return (json.decode(support.read_file(path), 1, json.null)) end

function checkpoints.edit_json(path, change)
  local document = checkpoints.read_json(path)
  change(document)
  support.write_file(path, json.encode(document))
end

function checkpoints.edit_tensors(path, change)
  local tensors = moe.safetensors.load(path)
  change(tensors)
  moe.safetensors.save(path, tensors)
end

-- The warnings of a call as one text, even those that have been given before, and then the call's first result.
function checkpoints.warnings(fn, ...)
  local warn, messages = check.warn, {}
  check.warn = function(message) messages[#messages + 1] = message end
  local result = check.finally(function() check.warn = warn end, pcall(fn, ...))
  return table.concat(messages, "\n"), result
end

-- Models to save, and the family that each must be saved as.
checkpoints.VARIANTS = {
  { case = "mixtral_bf16_v4_window", family = "mixtral" },
  { case = "qwen2_moe", family = "qwen2_moe" },
  { case = "qwen3_moe_fused_step2", family = "qwen3_moe" },
  { case = "olmoe_v4_clip", family = "olmoe" },
  { case = "granitemoe_fused", family = "granitemoe" },
  { case = "granitemoe_v4_tied", family = "granitemoe" },
  { case = "llama_tied_biases", family = "llama" },
  { case = "mistral_window", family = "mistral" },
  { case = "qwen2", family = "qwen2" },
  { case = "qwen3", family = "qwen3" },
  { case = "vit", family = "vit" },
  { case = "llama_scaled_rope", upcycle = {}, family = "mixtral" },
  { case = "llama_scaled_rope", upcycle = { layers = { 1 } }, family = "qwen2_moe" },
  { case = "mistral_window", upcycle = { num_experts = 3 }, family = "mixtral" },
  { case = "qwen2", upcycle = { top_k = 3 }, family = "qwen2_moe" },
  { case = "qwen3", upcycle = { layers = { 0 } }, family = "qwen3_moe" },
  { case = "mixtral", policy = { top_k = 3, norm_topk_prob = false }, family = "qwen2_moe" },
}

-- New experts are made to differ, so that a mix-up of them would show.
function checkpoints.variant(variant)
  local model =
    moe.hf.load(checkpoints.folder(variant.case), { policy = variant.policy and moe.policy.topk(variant.policy) })
  for _, layer in ipairs(variant.upcycle and select(2, moe.upcycle(model, variant.upcycle)) or {}) do
    for _, weight in ipairs(layer.experts:parameters()) do
      weight:detach():add_(0.1 * moe.randn(weight:shape()))
    end
  end
  return model
end

return checkpoints
