-- Each file and key of a checkpoint is honoured, refused by name, or warned of.
local checkpoints = require "spec.support.checkpoints"
local json = require "moe.formats.json"
local moe = require "moe"
local support = require "spec.support"

local equal, raises, warnings = support.equal, support.raises, checkpoints.warnings
local on_each_device = support.on_each_device(it)

local ABSENT = {}

local function edited(case, changes, finally)
  local folder = checkpoints.copy(case, finally)
  local config = json.decode(support.read_file(folder .. "/config.json"), json.null)
  for key, value in pairs(changes) do
    config[key] = value
    if value == ABSENT then config[key] = nil end
  end
  support.write_file(folder .. "/config.json", json.encode(config))
  return folder
end

describe("config.json", function()
  on_each_device("makes pad_token_id the row that look-ups give no gradient", function()
    local function silent_rows(case, pad)
      local remove_folder
      local model = moe.hf.load(edited(case, { pad_token_id = pad }, function(fn) remove_folder = fn end))
      remove_folder()
      model(moe.arange(model.config.vocab_size):unsqueeze(1)):square():sum():backward()
      return model.embed_tokens.weight.grad:eq(0):all(2):nonzero():flatten():totable()
    end
    assert.same({ 2 }, silent_rows("qwen2", 2))
    assert.same({ 47 }, silent_rows("qwen2", -1))
    assert.same({}, silent_rows("qwen2", json.null))
    assert.same({ 1 }, silent_rows("olmoe", ABSENT))
  end)

  it("has router_jitter_noise scale the input of the MoE layers in training, alike under recompute", function()
    local model, ratios = moe.hf.load(edited("mixtral", { router_jitter_noise = 0.1 }, finally)), nil
    local layer, ids, normed = model.layers[1], checkpoints.inputs("mixtral").input_ids, nil
    layer.post_attention_layernorm:register_forward_hook(function(_, _, y) normed = y end)
    layer.mlp:register_forward_pre_hook(function(_, arguments) ratios = (arguments[1] / normed):detach() end)
    model(ids)
    equal(ratios, moe.ones_like(ratios))
    local function gradient(recomputes)
      moe.seed(1)
      model:train():zero_grad()
      model.gradient_checkpointing = recomputes
      model(ids, { labels = ids }):backward()
      return model.embed_tokens.weight.grad:clone()
    end
    support.close(gradient(true), gradient(false))
    support.close(moe.stack { ratios:min(), ratios:max() }, { 0.9, 1.1 }, 0.005)
  end)

  it("takes the defaults of transformers for absent keys", function()
    local folder = edited("mixtral", { max_position_embeddings = ABSENT }, finally)
    assert.equal(131072, moe.hf.load(folder).config.max_position_embeddings)
  end)

  it("reads each spelling of the rotary settings", function()
    local scaling = { type = "llama3", factor = 8, low_freq_factor = 1, high_freq_factor = 4, rope_theta = 50 }
    local folder = edited("qwen2", { rope_parameters = scaling, rope_scaling = json.object {} }, finally)
    local config = moe.hf.load(folder).config
    assert.same({ 50, 32768 }, { config.rope_theta, config.rope_scaling.original_max_position_embeddings })
    checkpoints.edit_json(folder .. "/config.json", function(c) c.original_max_position_embeddings = 16 end)
    assert.equal(16, moe.hf.load(folder).config.rope_scaling.original_max_position_embeddings)
  end)

  for name, infinity in pairs { bare = math.huge, tagged = { __float__ = "Infinity" } } do
    it("takes a " .. name .. " Infinity for no clipping", function()
      local folder = edited("olmoe_v4_clip", { clip_qkv = infinity }, finally)
      assert.is_false(moe.hf.load(folder).config.clip_qkv)
    end)
  end

  it("gives its type under dtype = 'auto'", function()
    local folder = edited("qwen2", { dtype = ABSENT, torch_dtype = "bfloat16" }, finally)
    assert.equal("bfloat16", moe.hf.load(folder, { dtype = "auto" }).norm.weight.dtype)
  end)

  it("has the settings of generate only where generation_config.json is missing", function()
    local folder = edited("qwen2", { eos_token_id = 21, repetition_penalty = 2 }, finally)
    support.write_file(folder .. "/generation_config.json", '{"top_k": 5}')
    assert.same({ top_k = 5 }, moe.hf.load(folder).generation_config)
    os.remove(folder .. "/generation_config.json")
    local settings = moe.hf.load(folder).generation_config
    assert.same({ 21, 2 }, { settings.eos_token_id, settings.repetition_penalty })
  end)

  it("may name other weights, within the folder", function()
    local folder = edited("qwen2", { transformers_weights = "tuned.safetensors" }, finally)
    raises({ "transformers_weights", "is missing" }, moe.hf.load, folder)
    local tensors = moe.safetensors.load(folder .. "/model.safetensors")
    tensors["model.norm.weight"]:fill_(3)
    moe.safetensors.save(folder .. "/tuned.safetensors", tensors)
    equal(moe.hf.load(folder).norm.weight:detach(), tensors["model.norm.weight"])
    checkpoints.edit_json(folder .. "/config.json", function(c) c.transformers_weights = "../model.safetensors" end)
    raises({ "transformers_weights", "within the folder" }, moe.hf.load, folder)
  end)

  for _, case in ipairs {
    { "llama_tied_biases", "sliding_window", 3 },
    { "qwen2", "per_layer_config", { ["1"] = { intermediate_size = 4 } } },
    { "qwen2", "configuration_files", { "config.4.0.0.json" } },
    { "qwen2", "attention_chunk_size", 4 },
    { "vit", "head_dim", 2 },
    { "vit", "is_causal", true },
  } do
    it("is refused for " .. case[2], function()
      local folder = edited(case[1], { [case[2]] = case[3] }, finally)
      raises({ case[2], "not supported" }, moe.hf.load, folder)
    end)
  end
end)

describe("a checkpoint", function()
  it("is refused if an adapter lies beside its weights, or in their place", function()
    local folder = checkpoints.copy("qwen2", finally)
    support.write_file(folder .. "/adapter_config.json", "{}")
    raises("adapter_config.json", moe.hf.load, folder)
    os.remove(folder .. "/config.json")
    raises("adapter_config.json", moe.hf.load, folder)
  end)

  it("gets a warning for an unknown key in any file, or another family's setting", function()
    local folder = edited("mixtral", { mine = 1, norm_topk_prob = false, attention_bias = false }, finally)
    support.write_file(folder .. "/generation_config.json", '{"yours": 1}')
    local said = warnings(moe.hf.load, folder)
    for _, text in ipairs { "/config.json.*'mine'", "'norm_topk_prob'", "generation_config.json.*'yours'" } do
      assert.matches(text, said)
    end
    assert.not_matches("attention_bias", said)
  end)

  it("gets no warning as transformers 4 or 5 wrote it", function()
    for case in support.shell("ls spec/fixtures/cases"):gmatch("hf_(%S+)") do
      local said = warnings(moe.hf.load, checkpoints.folder(case))
      local is_multimodal = support.read_file(checkpoints.folder(case) .. "/config.json"):find("vision_config")
      assert.matches(is_multimodal and "^[^\n]* has a vision tower, which [^\n]*$" or "^$", said)
    end
  end)

  it("has its image settings in processor_config.json first, and null switches a step off", function()
    local folder = checkpoints.copy("vit", finally)
    support.write_file(folder .. "/preprocessor_config.json", '{"size": 5, "do_normalize": null, "theirs": 1}')
    local said, model = warnings(moe.hf.load, folder)
    assert.matches("preprocessor_config.json: the unknown key 'theirs'", said)
    assert.is_true(model:preprocess("spec/fixtures/samples/rgb.png"):min():item() >= 0)
    support.write_file(folder .. "/processor_config.json", '{"image_processor": {"size": 6}}')
    assert.same({ 1, 3, 6, 6 }, moe.hf.load(folder):preprocess("spec/fixtures/samples/rgb.png"):shape())
  end)
end)

on_each_device("an Embedding's padding_idx starts as zeros and gets no gradient", function()
  for _, sparse in ipairs { false, true } do
    local embedding = moe.nn.Embedding(3, 2, { padding_idx = -2, sparse = sparse })
    local rows = embedding(moe.tensor({ 1, 2, 2, 1 }, { dtype = "int64" }))
    rows:sum():backward()
    equal(rows[1]:detach(), { 0, 0 })
    equal(embedding.weight.grad, { { 0, 0 }, { 0, 0 }, { 2, 2 } })
  end
  raises("padding_idx is 3", moe.nn.Embedding, 3, 2, { padding_idx = 3 })
end)
