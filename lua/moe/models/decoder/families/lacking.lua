-- The MoE types of transformers that have no family, by the block that each would need first.
local lacking = {}

local TYPES_BY_BLOCK = {
  ["Mamba layers"] = "granitemoehybrid jamba nemotron_h",
  ["Kimi Delta Attention"] = "bailing_hybrid kimi_linear",
  ["lightning attention"] = "minimax",
  ["sparse attention with an indexer"] = [[axk2 deepseek_v32 deepseek_v4 dots3_note dots3_note_text glm_moe_dsa hy_v4
    kolibri1_1 minimax_m3_vl_text qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text]],
  ["a bias of the scores by relative position"] = "inkling2_loop_text inkling2_text inkling_text",
  ["a mixture of attention heads"] = "jetmoe",
  ["compressed convolutional attention"] = "zaya",
  ["product-key experts"] = "doge",
  ["shortcut-connected experts"] = "longcat_flash",
  ["LayerNorm in its layers"] = "cohere2_moe dbrx phimoe",
  ["a layer with norms both before and after its branches"] = "afmoe beam ergo kolibri1",
  ["a norm after its experts"] = "axk1",
  ["attention whose number of heads differs by layer"] = "laguna mimo_v2_flash",
}

-- These use only blocks that there are, in a way that nobody has written down and checked.
local WITHOUT_DEFINITION = "aria_text flint granitemoe_swa lara_mini"

local function lists(types, model_type)
  return (" " .. types .. " "):gsub("%s+", " "):find(" " .. model_type .. " ", 1, true)
end

---@param model_type any
---@return string? reason Nil for a type that is not known at all.
function lacking.reason(model_type)
  if type(model_type) ~= "string" then return nil end
  for block, types in pairs(TYPES_BY_BLOCK) do
    if lists(types, model_type) then return "it needs " .. block end
  end
  if lists(WITHOUT_DEFINITION, model_type) then return "it needs a definition; see moe.models.register_family" end
end

return lacking
