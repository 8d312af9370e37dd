-- What every family must do, beyond giving the recorded results of transformers.
local checkpoints = require "spec.support.checkpoints"
local json = require "moe.formats.json"
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local on_each_device = support.on_each_device(it)

local FAMILIES = [[gpt_oss deepseek_v2 deepseek_v3 glm4_moe glm4_moe_lite dots1 qwen3_next qwen3_5_moe_text gemma4_text
  llama4_text granitemoeshared ernie4_5_moe minimax_m2 lfm2_moe hunyuan_v1_moe solar_open minicpm5_moe exaone_moe hy_v3
  mellum flex_olmo]]

-- Between them, these have every kind of cache and of key range.
local HAS_OWN_CACHE = require("moe.util.check").set "gpt_oss deepseek_v3 qwen3_next gemma4_text llama4_text lfm2_moe"

local function load(case, options)
  return select(2, checkpoints.warnings(moe.hf.load, checkpoints.folder(case), options))
end
local function integers(values) return moe.tensor(values, { dtype = "int64" }) end

local function gradients(model, ids, options)
  model:zero_grad()
  options.labels = ids
  model(ids, options):backward()
  local all = {}
  for name, parameter in model:named_parameters() do
    all[#all + 1] = assert(parameter.grad, name):flatten():clone()
  end
  return moe.cat(all)
end

for family in FAMILIES:gmatch("%S+") do
  describe(family, function()
    local function model_and_ids(options) return load(family, options), checkpoints.inputs(family).input_ids end

    it("gives the same logits through a cache, in steps of any length and with padding", function()
      local model, ids = model_and_ids()
      local mask, cache, steps = checkpoints.recorded(family)["in.attention_mask"], moe.models.KVCache(), {}
      for i, step in ipairs(ids:split({ 4, 1, 3, 1 }, 2)) do
        local seen = mask:narrow(2, 1, cache.length + step:size(2))
        steps[i] = moe.no_grad(model, step, { past_key_values = cache, attention_mask = seen })
      end
      close(moe.cat(steps, 2) * mask:unsqueeze(3), checkpoints.recorded(family)["out.padded_logits"], 1e-4, 0.5)
    end)

    it("continues a padded prompt as it does that prompt alone", function()
      local model, ids = model_and_ids()
      model.config.attn_scale = model.config.attn_scale and 0 -- Llama 4 counts from the row's start for this.
      local long, short = ids[1]:totable(), ids[2]:narrow(1, 1, 5):totable()
      local options = { max_new_tokens = 3, eos_token_id = {}, return_logprobs = true }
      for _, layer in ipairs(model.layers) do -- Through this bias, padding counts in transformers too.
        if layer.conv then layer.conv.in_proj.bias = nil end
      end
      local together, alone =
        select(2, model:generate({ long, short }, options)), select(2, model:generate(short, options))
      close(together[2], alone[1], 1e-4, 0.5)
    end)

    local where = HAS_OWN_CACHE[family] and on_each_device or it
    where("decodes in a graph as it does by ordinary calls", function()
      local model, ids = model_and_ids()
      local mask = checkpoints.recorded(family)["in.attention_mask"]
      local options = { max_new_tokens = 8, eos_token_id = {}, return_logprobs = true, attention_mask = mask }
      local function logprobs() return (select(2, model:generate(ids, options))) end
      local said, replayed = checkpoints.warnings(logprobs)
      assert.equal("", said)
      model.norm:register_forward_hook(function() end) -- A hook rules a graph out.
      close(replayed, logprobs(), 1e-5)
    end)

    it("keeps packed documents apart", function()
      local model, ids = model_and_ids()
      model.config.attn_scale = model.config.attn_scale and 0 -- Llama 4 counts from the row's start for this.
      local first, second = unpack(ids:split({ 4, 5 }, 2))
      local apart = moe.cat({ moe.no_grad(model, first), (moe.no_grad(model, second)) }, 2)
      local documents = integers { { 7, 7, 7, 7, 2, 2, 2, 2, 2 } }:expand(2, 9)
      close(moe.no_grad(model, ids, { document_ids = documents }), apart, 1e-4, 0.5)
      close(moe.no_grad(model, ids, { position_ids = integers { { 0, 1, 2, 3, 0, 1, 2, 3, 4 } } }), apart, 1e-4, 0.5)
    end)

    it("gives every parameter a gradient, and the same one under recompute", function()
      local model, ids = model_and_ids()
      local plain = gradients(model:train(), ids, {})
      model.gradient_checkpointing = true
      close(gradients(model, ids, {}), plain, 1e-5)
    end)

    it("learns in bfloat16 under another policy", function()
      local model, ids = model_and_ids { dtype = "bfloat16", policy = moe.policy.expert_choice {} }
      local optimizer, losses = moe.optim.AdamW(model:train(), { lr = 0.02 }), {}
      for step = 1, 5 do
        optimizer:zero_grad()
        local loss = model(ids, { labels = ids })
        loss:backward()
        optimizer:step()
        losses[step] = loss:item()
      end
      assert.is_true(losses[5] < 0.9 * losses[1])
    end)

    it("is saved as it is, pruned, and from nothing but its settings", function()
      local folder, model, ids = support.scratch_folder(finally), model_and_ids()
      local function check_saved()
        moe.hf.save(folder, model)
        equal(moe.no_grad(moe.hf.load(folder), ids), (moe.no_grad(model, ids)))
      end
      check_saved()
      moe.surgery.set_top_k(model, 2)
      local groups = model.config.n_group
      local count = math.max(model.config.num_experts - groups, 2 * groups)
      moe.surgery.prune(model, moe.surgery.usage(model, model, ids), { num_experts = count })
      check_saved()
      model._origin = nil
      check_saved()
    end)
  end)
end

describe("a published checkpoint", function()
  local function edit_config(folder, change)
    local config = json.decode(support.read_file(folder .. "/config.json"), json.null)
    change(config)
    support.write_file(folder .. "/config.json", json.encode(config))
  end

  it("has its extra prediction layers skipped with a notice, and other strays with a warning", function()
    local folder = checkpoints.copy("deepseek_v3", finally)
    local layers = load("deepseek_v3").config.num_hidden_layers
    checkpoints.edit_tensors(folder .. "/model.safetensors", function(tensors)
      tensors[("model.layers.%d.eh_proj.weight"):format(layers)], tensors["model.stray"] =
        moe.ones { 1 }, moe.ones { 1 }
    end)
    edit_config(folder, function(config) config.num_nextn_predict_layers = 1 end)
    local said = checkpoints.warnings(moe.hf.load, folder)
    assert.matches("has extra prediction layers, which luamoe neither runs nor saves", said)
    assert.matches("no place for 1 of the tensors, such as model.stray", said)
  end)

  it("may hold gpt-oss's experts as MXFP4, and is saved widened", function()
    local sizes = { vocab_size = 8, hidden_size = 32, intermediate_size = 32, num_attention_heads = 1, head_dim = 4 }
    sizes.model_type, sizes.num_hidden_layers, sizes.num_experts, sizes.num_experts_per_tok = "gpt_oss", 1, 2, 2
    local folder = support.scratch_folder(finally)
    moe.hf.save(folder, moe.models.Decoder(sizes))
    -- A byte holds two values. Rows take turns between 1 with 2, and 3 with 4, times a scale of a half.
    checkpoints.edit_tensors(folder .. "/model.safetensors", function(tensors)
      for name, rows in pairs { gate_up_proj = 64, down_proj = 32 } do
        name = "model.layers.0.mlp.experts." .. name
        local bytes = (moe.arange(rows):remainder(2) * (0x65 - 0x42) + 0x42):view(1, rows, 1, 1):expand(2, rows, 1, 16)
        tensors[name], tensors[name .. "_blocks"] = nil, bytes:to("uint8")
        tensors[name .. "_scales"] = moe.full({ 2, rows, 1 }, 126, { dtype = "uint8" })
      end
    end)
    edit_config(folder, function(config) config.quantization_config = { quant_method = "mxfp4" } end)
    for _ = 1, 2 do
      local model = moe.hf.load(folder)
      local experts = model.layers[1].mlp.experts
      equal(experts.w_gate:detach()[2][5]:narrow(1, 1, 2), { 0.5, 1 })
      equal(experts.w_up:detach()[2][5]:narrow(1, 1, 2), { 1.5, 2 })
      equal(experts.w_down:detach()[1]:narrow(1, 1, 2):narrow(2, 1, 2), { { 0.5, 1 }, { 1.5, 2 } })
      moe.hf.save(folder, model)
      assert.not_matches("quantization_config", support.read_file(folder .. "/config.json"))
    end
  end)

  it("is refused with the block that its family lacks", function()
    local folder = checkpoints.copy("mixtral", finally)
    edit_config(folder, function(config) config.model_type = "jamba" end)
    raises({ "'jamba'", "Mamba layers" }, moe.hf.load, folder)
  end)

  it("is refused when it loads if its groups cannot hold a token's experts", function()
    local folder = checkpoints.copy("deepseek_v2", finally)
    edit_config(folder, function(config) config.n_group = 3 end)
    raises({ "config.json", "must form n_group = 3" }, moe.hf.load, folder)
  end)

  it("gives its selection bias to a policy that has one, and warns if there is none", function()
    local own = load("minimax_m2").layers[1].mlp.policy.expert_bias
    local policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }
    equal(load("minimax_m2", { policy = policy }).layers[1].mlp.policy.expert_bias, own)
    local said = checkpoints.warnings(moe.hf.load, checkpoints.folder("minimax_m2"), { policy = moe.policy.topk {} })
    assert.matches("without the checkpoint's selection bias", said)
  end)
end)

describe("a cache with recurrent layers", function()
  on_each_device("goes back to the end of the prompt, or to nothing", function()
    local model, ids, cache = load("qwen3_next"), checkpoints.inputs("qwen3_next").input_ids, moe.models.KVCache()
    local function run(first, count)
      return (moe.no_grad(model, ids:narrow(2, first, count), { past_key_values = cache }))
    end
    run(1, 5)
    local sixth = run(6, 1)
    run(7, 1)
    raises("use crop", function() cache.length = 6 end)
    cache:crop(6)
    assert.equal(5, cache.length)
    equal(run(6, 1), sixth)
    cache:crop(4)
    assert.equal(0, cache.length)
    close(run(1, 6):narrow(2, 6, 1), sixth, 1e-4, 0.5)
  end)

  it("is left as it was by a call that fails", function()
    local model, ids, cache = load("lfm2_moe"), checkpoints.inputs("lfm2_moe").input_ids, moe.models.KVCache()
    moe.no_grad(model, ids:narrow(2, 1, 5), { past_key_values = cache })
    local hook = model.norm:register_forward_hook(function() error("interrupted") end)
    raises("interrupted", moe.no_grad, model, ids:narrow(2, 1, 2), { past_key_values = cache })
    hook:remove()
    local rest = moe.no_grad(model, ids:narrow(2, 6, 4), { past_key_values = cache })
    close(rest, checkpoints.recorded("lfm2_moe")["out.logits"]:narrow(2, 6, 4), 1e-4, 0.5)
  end)
end)

describe("a family of one's own", function()
  local Shift = moe.nn.Module:extend("Shift")
  function Shift:init(width) self.taps = moe.nn.CausalConv1d { channels = width, kernel_size = 2 } end
  function Shift:forward(x, call) return self.taps(x, call) end

  it("is built, generates, and is saved under its names", function()
    moe.models.register_family("shift_moe", {
      extends = "qwen3_moe",
      class = "ShiftMoeForCausalLM",
      settings = { shift_every = 2 },
      options = { shift_every = { "count" } },
      attention = { sinks = true },
      mixer = function(c, layer) return layer.id % c.shift_every == 0 and Shift(c.hidden_size) or nil, "mixer" end,
      names = { ["mixer.taps"] = "shift" },
    })
    local sizes = { vocab_size = 9, hidden_size = 8, intermediate_size = 4, num_attention_heads = 2, num_experts = 8 }
    sizes.model_type, sizes.num_hidden_layers, sizes.shift_every = "shift_moe", 3, 3
    local folder, model = support.scratch_folder(finally), moe.models.Decoder(sizes)
    moe.hf.save(folder, model)
    local tensors = moe.safetensors.load(folder .. "/model.safetensors")
    assert.truthy(tensors["model.layers.0.shift.weight"] and tensors["model.layers.2.self_attn.sinks"])
    local ids = moe.hf.load(folder):generate({ 1, 2 }, { max_new_tokens = 3 })
    equal(model(ids):argmax(-1):narrow(2, 2, 3), ids:narrow(2, 3, 3))
  end)

  it("is refused for a name that is taken, or a setting that nothing knows", function()
    local register = moe.models.register_family
    raises("a family mixtral already", register, "mixtral", { class = "A" })
    raises("mine needs its kind", register, "a", { class = "A", settings = { mine = 1 } })
    raises("no setting qk_nrom", register, "a", { class = "A", fixed = { qk_nrom = "head" } })
    raises("class must be", register, "a", {})
  end)
end)
