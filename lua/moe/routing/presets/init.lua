-- The presets. Each takes options and returns a policy, and uses nothing that a user's policy cannot.
local colossal = require "moe.routing.presets.colossal"
local grouped_topk = require "moe.routing.presets.grouped_topk"
local mindspeed = require "moe.routing.presets.mindspeed"

return {
  ---Softmax, then the k likeliest experts: the router of Mixtral, Qwen3, OLMoE and DeepSpeed.
  topk = require "moe.routing.presets.topk",
  ---MindSpeed's and DeepSpeed's top-1 gate, with a capacity.
  top1 = mindspeed.top1,
  ---MindSpeed's and DeepSpeed's top-2 gate, in which first choices queue before second ones.
  top2 = mindspeed.top2,
  ---ColossalAI's top-1 router.
  colossal_top1 = colossal.top1,
  ---ColossalAI's top-2 router.
  colossal_top2 = colossal.top2,
  ---ColossalAI's router, for any k.
  colossal_topk = colossal.topk,
  ---The top-2 router of ColossalAI's ViT-MoE and WideNet.
  colossal_vit_top2 = require "moe.routing.presets.colossal_vit_top2",
  ---Paddle's naive gate: the k largest logits, and no capacity.
  naive = require "moe.routing.presets.naive",
  ---Paddle's GShard gate: two experts, of which the second is kept at random.
  gshard = require "moe.routing.presets.gshard",
  ---Paddle's Switch gate: one expert, chosen under uniform noise.
  switch = require "moe.routing.presets.switch",
  ---Sigmoid or softmax scores, a choice within the best groups of experts, and a bias that counts only for the choice.
  grouped_topk = grouped_topk.general,
  ---`grouped_topk` with the defaults of DeepSeek-V3, whose bias is moved to even the load out.
  deepseek_v3 = grouped_topk.deepseek_v3,
  ---Each expert takes the tokens that want it most.
  expert_choice = require "moe.routing.presets.expert_choice",
  ---Each token takes experts until their probabilities reach `top_p`.
  top_p = require "moe.routing.presets.top_p",
  ---Each token's id fixes its experts.
  hash = require "moe.routing.presets.hash",
}
