-- An adapter's folder. spec/integration/lora_spec.lua compares it with peft's.
local checkpoints = require "spec.support.checkpoints"
local lora = require "spec.support.lora"
local moe = require "moe"
local support = require "spec.support"

local equal, raises = support.equal, support.raises

local function load(case, options) return moe.hf.load(checkpoints.folder(case or "mixtral"), options) end
local function logits(model) return (moe.no_grad(model, moe.arange(12):view(2, 6))) end

local function saved(finally, options)
  local folder, model = support.scratch_folder(finally), lora.disturb(moe.lora.apply(load(), options))
  moe.lora.save(folder, model)
  return folder, model
end

local function with_config(folder, changes, fn)
  local path = folder .. "/adapter_config.json"
  local text = support.read_file(path)
  checkpoints.edit_json(path, function(config)
    for key, value in pairs(changes) do
      config[key] = value
    end
  end)
  fn()
  support.write_file(path, text)
end

describe("an adapter's folder", function()
  support.on_each_device(it)("gives back the model, its dropout and its router that trains", function()
    local folder, model = saved(finally, { rank = 2, alpha = 5, dropout = 0.1, train_router = true })
    local loaded = moe.lora.load(folder, load())
    equal(logits(loaded), logits(model))
    assert.equal(0.1, loaded.layers[1].mlp.experts.lora_up.dropout)
    assert(loaded.layers[1].mlp.gate.weight.requires_grad and not loaded.norm.weight.requires_grad)
    moe.lora.save(folder, loaded:requires_grad_(false))
    equal(moe.lora.load(folder, load()).layers[2].mlp.gate.weight, model.layers[2].mlp.gate.weight)
  end)

  it("has the names and shapes of peft", function()
    local folder, model = saved(finally, { rank = 2 })
    local config, sizes = checkpoints.read_json(folder .. "/adapter_config.json"), model.config
    assert.same({ "k_proj", "o_proj", "q_proj", "v_proj" }, config.target_modules)
    assert.same({ "mlp.experts.down_proj", "mlp.experts.gate_up_proj" }, config.target_parameters)
    assert.equal(checkpoints.folder("mixtral"), config.base_model_name_or_path)
    local tensors = moe.safetensors.load(folder .. "/adapter_model.safetensors")
    local B = tensors["base_model.model.model.layers.1.mlp.experts.base_layer.lora_B.weight"]
    assert.same({ 2 * sizes.intermediate_size, 2 * sizes.num_experts }, B:shape())
  end)

  it("is refused for another base, by name, and the model stays as it was", function()
    local folder, other = saved(finally), load()
    raises({ "hf_mixtral,", "hf_olmoe", "shape" }, moe.lora.load, folder, load("olmoe"))
    local deeper, shallower = load(), load()
    deeper.layers[3], shallower.layers[2] = deeper.layers[1]:clone(), nil
    raises("nothing for model.layers.2.self_attn.q_proj", moe.lora.load, folder, deeper)
    raises("no place for model.layers.1", moe.lora.load, folder, shallower)
    other.norm.weight:detach():mul_(1.1)
    raises({ "hf_mixtral", "other weights" }, moe.lora.load, folder, other)
    assert(other.norm.weight.requires_grad and not other.layers[1].self_attn.q_proj.lora)
    moe.lora.load(folder, other, { check_base = false })
    moe.lora.load(folder, load("mixtral", { dtype = "bfloat16" }))
  end)

  it("goes by the base's name on the hub where it has no checksum", function()
    local folder, model = saved(finally), load()
    checkpoints.edit_tensors(folder .. "/adapter_model.safetensors", function() end)
    model._origin.name = "mirror/Tiny"
    local function refused() raises({ "maker/tiny-instruct", "mirror/Tiny" }, moe.lora.load, folder, model) end
    with_config(folder, { base_model_name_or_path = "maker/tiny-instruct" }, refused)
    with_config(folder, { base_model_name_or_path = "maker/tiny" }, function() moe.lora.load(folder, model) end)
  end)

  it("has each setting that is not built refused by name", function()
    local folder, model = saved(finally), load()
    for key, value in pairs {
      peft_type = "IA3",
      task_type = "SEQ_CLS",
      bias = "all",
      use_dora = true,
      lora_bias = true,
      layer_replication = { { 0, 1 } },
      trainable_token_indices = { 1 },
      init_lora_weights = "pissa",
      use_something_new = true,
      r = 0,
      target_modules = { 1 },
      rank_pattern = { q_proj = "8" },
    } do
      with_config(folder, { [key] = value }, function() raises(key, moe.lora.load, folder, model) end)
    end
    with_config(
      folder,
      { r = 4 },
      function() raises("q_proj.lora_A.weight has shape", moe.lora.load, folder, model) end
    )
    with_config(
      folder,
      { exclude_modules = { "k_proj" } },
      function() raises("k_proj", moe.lora.load, folder, model) end
    )
    with_config(folder, { use_dora = false, loftq_config = {} }, function() moe.lora.load(folder, model) end)
  end)

  it("is refused if it is cut, a pickle, or given to hf.load", function()
    local folder = saved(finally)
    local path = folder .. "/adapter_model.safetensors"
    raises("moe.lora.load", moe.hf.load, folder)
    support.write_file(path, support.read_file(path):sub(1, -9))
    raises(path, moe.lora.load, folder, load())
    os.rename(path, folder .. "/adapter_model.bin")
    raises("pickle", moe.lora.load, folder, load())
  end)

  it("is not written over a model, or without a weight that has trained", function()
    local folder, model = saved(finally)
    support.write_file(folder .. "/config.json", "{}")
    raises("holds a model", moe.lora.save, folder, model)
    model.layers[1].mlp.experts.w_up:requires_grad_(true)
    raises("layers.0.mlp.experts.w_up trains", moe.lora.save, folder, model)
  end)

  it("holds the adapters of any module", function()
    local function new()
      moe.seed(1)
      return moe.nn.MoE { d_model = 4, d_ff = 3, num_experts = 2, num_shared_experts = 1 }
    end
    local folder, layer, x = support.scratch_folder(finally), lora.disturb(moe.lora.apply(new())), moe.randn { 3, 4 }
    moe.lora.save(folder, layer)
    equal(moe.lora.load(folder, new())(x), (layer(x)))
  end)
end)
