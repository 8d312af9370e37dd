-- A saved folder keeps what was not changed, and computes what the live model does.
local checkpoints = require "spec.support.checkpoints"
local core = require "moe.core"
local json = require "moe.formats.json"
local moe = require "moe"
local stored_types = require "moe.hf.stored_types"
local support = require "spec.support"

local equal, raises, read_file, write_file = support.equal, support.raises, support.read_file, support.write_file
local on_each_device = support.on_each_device(it)

local function load(case, options) return moe.hf.load(checkpoints.folder(case), options) end
local function logits_of(model, case) return (moe.no_grad(model, (select(2, next(checkpoints.inputs(case)))))) end
local function config_in(folder) return json.decode(read_file(folder .. "/config.json")) end
local function exists(path) return core.path_kind(path) ~= nil end
local function text_of(path) return exists(path) and read_file(path):match("^(.-)%s*$") end

local function types_in(folder)
  local file, types = moe.safetensors.open(folder .. "/model.safetensors"), {}
  for name, header in pairs(file.tensors) do
    types[header.dtype] = types[header.dtype] and "several" or name
  end
  file:close()
  return types
end

describe("loading and saving keeps", function()
  it("the very text of each file, and adds none", function()
    local folder = support.scratch_folder(finally)
    for case in support.shell("ls spec/fixtures/cases"):gmatch("hf_(%S+)") do
      moe.hf.save(folder .. "/" .. case, load(case))
      for _, name in ipairs { "config.json", "generation_config.json", "preprocessor_config.json" } do
        local before, after = checkpoints.folder(case) .. "/" .. name, ("%s/%s/%s"):format(folder, case, name)
        local want = text_of(before)
        -- Of a multimodal model's config, only the part for text is saved.
        if not (want and want:find("text_config")) then assert.equal(want, text_of(after), after) end
      end
    end
  end)

  it("the other settings, with their types, when some change", function()
    local folder = checkpoints.copy("mixtral", finally)
    local mine = '"mine": {"real": 2.0, "whole": 2, "none": null, "empty": {}, "huge": Infinity},'
    write_file(folder .. "/config.json", (read_file(folder .. "/config.json"):gsub("{", "{" .. mine, 1)))
    local before = config_in(folder)
    local _, model = checkpoints.warnings(moe.hf.load, folder, { policy = moe.policy.topk { top_k = 3 } })
    model.generation_config.pad_token_id = 5
    moe.hf.save(folder, model)
    before.num_experts_per_tok, before.router_aux_loss_coef = 3, 0
    assert.same(before, config_in(folder))
    assert.matches(mine:gsub("%s", ""), read_file(folder .. "/config.json"):gsub("%s", ""), 1, true)
    assert.equal(5, json.decode(read_file(folder .. "/generation_config.json")).pad_token_id)
  end)

  it("the settings of generate in config.json, until they change", function()
    local folder = checkpoints.copy("qwen2", finally)
    os.remove(folder .. "/generation_config.json")
    checkpoints.edit_json(folder .. "/config.json", function(c) c.max_length = 7 end)
    local model = moe.hf.load(folder)
    moe.hf.save(folder, model)
    assert.is_false(exists(folder .. "/generation_config.json"))
    model.generation_config.max_length = nil
    moe.hf.save(folder, model)
    assert.same(model.generation_config, moe.hf.load(folder).generation_config)
  end)

  it("the code that auto_map names", function()
    local folder = checkpoints.copy("qwen2", finally)
    checkpoints.edit_json(folder .. "/config.json", function(c) c.auto_map = { AutoConfig = "mine.Config" } end)
    write_file(folder .. "/mine.py", "pass")
    local said, model = checkpoints.warnings(moe.hf.load, folder)
    moe.hf.save(folder .. "/again", model)
    assert.matches("auto_map", said)
    assert.equal("pass", read_file(folder .. "/again/mine.py"))
  end)

  for case, stored in pairs { mixtral_fused_f16 = "F16", mixtral_bf16_v4_window = "BF16" } do
    on_each_device(stored .. " weights while that loses nothing", function()
      local folder, model = support.shell("mktemp -d"):match("[^\n]+"), load(case)
      local function saved(options)
        moe.hf.save(folder, model, options)
        equal(logits_of(moe.hf.load(folder), case), logits_of(model, case))
        return { types_in(folder), config_in(folder).dtype or config_in(folder).torch_dtype }
      end
      assert.same({ { [stored] = "several" }, stored_types.NAMES[stored] }, saved())
      assert.same({ { F32 = "several" }, "float32" }, saved { dtype = "float32" })
      model.norm.weight:detach():mul_(1.0001)
      assert.same({ { [stored] = "several", F32 = "model.norm.weight" }, "float32" }, saved())
      model = load(case, { dtype = "float32" })
      assert.same({ { F32 = "several" }, "float32" }, saved())
      support.shell("rm -r " .. support.quote(folder))
    end)
  end

  it("every float16 value", function()
    local bits = moe.arange(2 ^ 16, { device = "cpu" })
    bits = bits[bits:remainder(2 ^ 15):le(0x7c00)]:unsqueeze(2) -- All but the NaNs.
    local bytes = moe.cat({ bits:remainder(256), bits:floor_divide(256) }, 2):to("uint8")
    assert.is_true(
      stored_types.convert(core.decode(core.encode(bytes), "F16", { #bits }, "cpu"), "float16"):equal(bytes)
    )
  end)
end)

describe("saving over another model", function()
  it("removes the settings that would stay in force, and refuses to go under an adapter", function()
    local folder = support.scratch_folder(finally)
    write_file(folder .. "/preprocessor_config.json", '{"size": 3}')
    write_file(folder .. "/processor_config.json", '{"image_processor": {"size": 3}}')
    moe.hf.save(folder, load("vit"))
    assert.same({}, moe.hf.load(folder).preprocessor_config)
    moe.hf.save(folder, load("mixtral"))
    local source = folder .. "/source"
    moe.hf.save(source, load("qwen2"))
    os.remove(source .. "/generation_config.json")
    moe.hf.save(folder, moe.hf.load(source))
    assert.is_nil(moe.hf.load(folder).generation_config.eos_token_id)
    write_file(folder .. "/adapter_config.json", "{}")
    raises("adapter_config.json", moe.hf.save, folder, load("qwen2"))
  end)
end)

describe("a changed model", function()
  local function refused(texts, case, change)
    it("is refused for " .. table.concat(texts, ", "), function()
      local folder, model = support.scratch_folder(finally) .. "/out", load(case)
      change(model, model.layers[1])
      raises(texts, moe.hf.check_savable, model)
      raises(texts, moe.hf.save, folder, model)
      assert.is_false(exists(folder))
    end)
  end

  local function hooked(fn)
    return function(_, layer) layer.mlp:register_forward_hook(fn) end
  end

  refused({ "hook on layers.0.mlp" }, "mixtral", hooked(function(_, _, y) return y:clamp(-1e9, 1e9) end))
  refused({ "hook on layers.0.mlp", "changes" }, "vit", hooked(function(_, _, y) y:add_(1) end))
  refused({ "has hooks", "mine" }, "qwen2", hooked(function() error("mine") end))
  refused({ "hook on norm" }, "qwen2", function(model)
    model.norm:register_forward_pre_hook(function(_, arguments) arguments[1] = arguments[1] + 1 end)
  end)
  refused({ "hook on one of the modules" }, "qwen2", function(model)
    model.norm:register_forward_pre_hook(function(norm) norm.eps = 1 end)
    model.norm:register_forward_hook(function(norm) norm.eps = model.config.rms_norm_eps end)
  end)
  refused({ "forward of layers.0.mlp" }, "qwen2", function(_, layer)
    layer.mlp.forward = function(_, x) return x end
  end)
  refused({ "forward of layers.0.mlp.gate" }, "mixtral", function(_, layer) layer.mlp.gate.forward = print end)
  refused({ "layers.0.mlp, a function" }, "qwen2", function(_, layer)
    layer.mlp = function(x) return x end
  end)
  refused({ "layers.0, a ReLU" }, "qwen2", function(model) model.layers[1] = moe.nn.ReLU() end)
  refused({ "q_norm, a function" }, "qwen2", function(_, layer) layer.self_attn.q_norm = moe.tanh end)
  refused({ "q_norm is missing" }, "qwen3", function(_, layer) layer.self_attn.q_norm = nil end)
  refused({ "mlp.activation" }, "qwen2", function(_, layer) layer.mlp.activation = "gelu" end)
  refused({ "lm_head.weight has shape" }, "qwen2", function(model) model.embed_tokens = moe.nn.Embedding(50, 16) end)
  refused({ "rotary.inv_freq" }, "qwen2", function(model) model.rotary.inv_freq:mul_(2) end)
  refused({ "rope_theta" }, "mixtral", function(model) model.config.rope_theta = 100 end)
  refused({ "rope_scaling" }, "llama_scaled_rope", function(model) model.config.rope_scaling.factor = 3 end)
  refused({ "hidden_act" }, "qwen2", function(model) model.config.hidden_act = "gelu" end)
  refused({ "config.hidden_act" }, "vit", function(model) model.config.hidden_act = "relu" end)
  refused({ "attention.causal" }, "vit", function(_, layer) layer.attention.causal = true end)
  refused({ "layer_norm_eps" }, "vit", function(model) model.layernorm.eps = 0.1 end)
  refused(
    { "another config" },
    "mistral_window",
    function(model) model.config = require("moe.util.check").merge(model.config, { sliding_window = 2 }) end
  )

  it("is refused for a method that has been replaced in a class", function()
    local model = load("qwen2")
    local class = getmetatable(model.norm)
    local forward = class.forward
    finally(function() class.forward = forward end)
    class.forward = function(norm, x) return 2 * forward(norm, x) end
    raises("forward of layers.0.input_layernorm", moe.hf.check_savable, model)
  end)

  for name, change in pairs {
    ["no window"] = function(model) model.config.sliding_window = nil end,
    ["a layer fewer"] = function(model) model.layers[2] = nil end,
    ["a layer twice"] = function(model) model.layers[3] = model.layers[1] end,
    ["hooks that watch"] = function(model)
      model.norm:register_forward_hook(function(_, _, y) return y end)
      model:register_forward_pre_hook(function() end)
    end,
    ["a larger vocabulary"] = function(model)
      local width = model.config.hidden_size
      model.embed_tokens, model.lm_head = moe.nn.Embedding(99, width), moe.nn.Linear(width, 99, { bias = false })
    end,
  } do
    it("is saved as it runs with " .. name, function()
      local folder, model = support.scratch_folder(finally), load("mistral_window")
      change(model)
      moe.hf.save(folder, model)
      equal(logits_of(moe.hf.load(folder), "mistral_window"), logits_of(model, "mistral_window"))
    end)
  end

  it("has only settings that transformers can load and run", function()
    local folder = support.scratch_folder(finally)
    moe.hf.save(folder, (moe.upcycle(load("llama_scaled_rope"))))
    assert.matches('"router_jitter_noise": 0.0', read_file(folder .. "/config.json"), 1, true)
    moe.hf.save(folder, load("qwen3_moe_fused_step2"))
    checkpoints.edit_json(folder .. "/config.json", function(c) c.output_router_logits = true end)
    local model = moe.hf.load(folder)
    model.layers = { model.layers[1] }
    moe.hf.save(folder, model)
    assert.is_false(config_in(folder).output_router_logits)
  end)

  it("gets a warning for what only training would miss, or an edit that it does not follow", function()
    local model = load("mixtral", { policy = moe.policy.topk { z_loss_coef = 0.1 } })
    model.config.num_experts_per_tok = 3
    model.layers[2].router_jitter_noise = 0.1
    model.norm:register_forward_hook(function() end)
    local said = checkpoints.warnings(moe.hf.check_savable, model)
    assert.matches("layers.1.router_jitter_noise", said)
    assert.matches("hooks, such as the one on norm", said)
    assert.matches("z_loss_coef", said)
    assert.matches("config.num_experts_per_tok", said)
  end)

  it("is not run for the hooks of a report", function()
    local model = load("mixtral")
    local report = moe.Report(support.scratch_folder(finally), { model = model })
    assert.is_table(model.layers[1].mlp._plan_hooks)
    assert.equal("", (checkpoints.warnings(moe.hf.check_savable, model)))
    report:close()
  end)

  it("is checked without memory for a second model, random numbers or a change of mode", function()
    local sizes = { model_type = "mixtral", vocab_size = 2 ^ 12, hidden_size = 256, intermediate_size = 512 }
    sizes.num_hidden_layers, sizes.num_attention_heads = 1, 2
    local model = moe.models.Decoder(sizes)
    model.norm:register_forward_hook(function() end)
    local before, streams = support.memory_at_rest(), core.random_state()
    moe.reset_peak_memory()
    moe.hf.check_savable(model)
    assert.is_true(moe.memory().peak - before < before / 4)
    assert.same({ streams, true }, { core.random_state(), model.layers[1].mlp.training })
  end)
end)
