-- Loading and saving in the format of transformers. reference_spec.lua holds the models' numbers to the recorded ones.
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local on_each_device = support.on_each_device(it)

local function load(case, options) return moe.hf.load(checkpoints.folder(case), options) end
local function logits_of(model, case) return (moe.no_grad(model, (select(2, next(checkpoints.inputs(case)))))) end
local function listing(folder) return (support.shell("ls -A " .. support.quote(folder)):gsub("\n", " ")) end

describe("loading", function()
  on_each_device("goes straight into the chosen type, in which routers and angles stay float32", function()
    local case = "qwen3_moe_bf16_v4_sharded"
    local model = load(case, { dtype = "auto" })
    local layer = model.layers[1].mlp
    assert.same({ "bfloat16", "float32" }, { layer.experts.w_up.dtype, layer.gate.weight.dtype })
    assert.is_false(layer.training)
    equal(logits_of(model, case), logits_of(load(case):to("bfloat16"), case))
    assert.is_true((logits_of(model, case) - checkpoints.recorded(case)["out.logits"]):abs():mean():item() < 0.05)
    assert.equal("float32", load("mixtral_fused_f16", { dtype = "auto" }).norm.weight.dtype)
  end)

  it("holds one piece beside the model, however large a tensor is", function()
    local folder = support.scratch_folder(finally)
    local sizes = { model_type = "llama", vocab_size = 2 ^ 16, hidden_size = 64, intermediate_size = 8 }
    sizes.num_hidden_layers, sizes.num_attention_heads = 1, 2
    local saved = moe.models.Decoder(sizes)
    moe.hf.save(folder, saved)
    support.memory_at_rest()
    moe.reset_peak_memory()
    local model, peak = moe.hf.load(folder), moe.memory().peak
    assert.is_true(peak - support.memory_at_rest() < 4.1 * 2 ^ 20)
    assert.is_true(model.lm_head.weight:equal(saved.lm_head.weight))
  end)

  it("takes another policy", function()
    local model = load("mixtral", { policy = moe.policy.topk { top_k = 3 } })
    assert.same({ 20, 3 }, moe.collect(logits_of, model, "mixtral")[2].experts:shape())
    raises("moe.upcycle", load, "qwen2", { policy = moe.policy.topk {} })
  end)

  it("ties a stored head only if it is the embedding table", function()
    local case = "qwen3_moe_tied"
    local folder, want = checkpoints.copy(case, finally), checkpoints.recorded(case)["out.logits"]
    local function with(change)
      checkpoints.edit_tensors(folder .. "/model.safetensors", change)
      return moe.hf.load(folder)
    end
    assert.is_nil(with(function(t) t["lm_head.weight"] = t["model.embed_tokens.weight"] end).lm_head)
    close(logits_of(with(function(t) t["lm_head.weight"] = 2 * t["lm_head.weight"] end), case), 2 * want, 1e-4)
    local function keep_the_head(t)
      t["lm_head.weight"], t["model.embed_tokens.weight"] = t["model.embed_tokens.weight"], nil
    end
    close(logits_of(with(keep_the_head), case), want, 1e-4)
  end)

  it("tells a null window from an absent one", function()
    local folder = checkpoints.copy("mistral_window", finally)
    checkpoints.edit_json(folder .. "/config.json", function(c) c.sliding_window = require("dkjson").null end)
    assert.is_false(moe.hf.load(folder).config.sliding_window)
    checkpoints.edit_json(folder .. "/config.json", function(c) c.sliding_window = nil end)
    assert.equal(4096, moe.hf.load(folder).config.sliding_window)
  end)

  it("reads a config with a byte order mark, or in UTF-16", function()
    local folder = checkpoints.copy("qwen2", finally)
    local text = support.read_file(folder .. "/config.json"):gsub("\n", "\r\n")
    for _, saved in ipairs { "\239\187\191" .. text, "\255\254" .. text:gsub(".", "%0\0") } do
      support.write_file(folder .. "/config.json", saved)
      assert.same(load("qwen2").config, moe.hf.load(folder).config)
    end
  end)

  it("gives a ViT its labels, and images as it expects them", function()
    local model = load("vit")
    assert.equal("émeu", model.id2label[2])
    model.preprocessor_config = { image_mean = { 0, 0.5, 1 }, image_std = { 0.5, 0.5, 0.25 } }
    local path = support.scratch_folder(finally) .. "/white.png"
    moe.data.write_png(path, moe.full({ 1, 5, 20 }, 255, { dtype = "uint8", device = "cpu" }))
    close(model:preprocess(path), moe.tensor({ 2, 1, 0 }):view(1, 3, 1, 1):expand(1, 3, 8, 8))
  end)
end)

describe("loading names the cause of", function()
  local SHARD, INDEX = "/model-00002-of-00003.safetensors", "/model.safetensors.index.json"
  local EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"

  it("a missing shard, or a tensor that is not in its shard", function()
    local folder = checkpoints.copy("qwen2_moe_v4_sharded", finally)
    checkpoints.edit_tensors(folder .. SHARD, function(t) t[next(t)] = nil end)
    raises({ SHARD .. " lacks the tensor model." }, moe.hf.load, folder)
    os.remove(folder .. SHARD)
    raises({ "lacks the shard", SHARD:sub(2) }, moe.hf.load, folder)
    os.remove(folder .. INDEX)
    raises("has neither model.safetensors nor", moe.hf.load, folder)
  end)

  it("a tensor that is missing, or of the wrong shape or type", function()
    local folder = checkpoints.copy("mixtral", finally)
    local function with(tensor)
      checkpoints.edit_tensors(folder .. "/model.safetensors", function(t) t[EXPERT] = tensor end)
      moe.hf.load(folder)
    end
    local shape = moe.safetensors.load(folder .. "/model.safetensors")[EXPERT]:shape()
    raises("lacks the tensor " .. EXPERT, with, nil)
    raises({ EXPERT, "has shape [3, 5], but config.json needs" }, with, moe.zeros { 3, 5 })
    raises({ EXPERT, "the type U8" }, with, moe.zeros(shape, { dtype = "uint8" }))
  end)

  it("a Git LFS pointer, or a file that is cut short", function()
    local folder = checkpoints.copy("qwen2_moe_v4_sharded", finally)
    support.write_file(folder .. SHARD, support.read_file(folder .. SHARD):sub(1, -9))
    raises({ SHARD, "truncated" }, moe.hf.load, folder)
    support.write_file(folder .. SHARD, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    raises({ SHARD, "Git LFS pointer" }, moe.hf.load, folder)
  end)

  it("an index that names a file outside the folder", function()
    local folder = checkpoints.copy("qwen2_moe_v4_sharded", finally)
    for _, name in ipairs { folder .. SHARD, "../" .. folder:match("[^/]*$") .. SHARD, "a/../../b", "..", "..\\b" } do
      checkpoints.edit_json(folder .. INDEX, function(index) index.weight_map["model.norm.weight"] = name end)
      raises({ "model.norm.weight", "outside the folder" }, moe.hf.load, folder)
    end
  end)

  it("a setting that is not supported, or makes no sense", function()
    local folder = checkpoints.copy("qwen2_moe", finally)
    local text = support.read_file(folder .. "/config.json")
    for _, case in ipairs {
      { "quantization_config", { bits = 4 } },
      { "rope_scaling", { type = "dynamic", factor = 2 }, "'dynamic'" },
      { "rope_parameters", { rope_type = "longrope" }, "'longrope'" },
      { "rope_parameters", { full_attention = { rope_theta = 5 } }, "full_attention" },
      { "partial_rotary_factor", 0.5 },
      { "use_sliding_window", true },
      { "layer_types", { "full_attention", "sliding_attention" } },
      { "hidden_act", "gelu", "'gelu'" },
      { "model_type", "gpt2", "'gpt2'" },
      { "num_experts_per_tok", 99 },
      { "num_key_value_heads", 3 },
      { "hidden_size", "24" },
      { "num_hidden_layers", 1e12 },
    } do
      support.write_file(folder .. "/config.json", text)
      checkpoints.edit_json(folder .. "/config.json", function(config) config[case[1]] = case[2] end)
      raises({ "config.json", case[1], case[3] }, moe.hf.load, folder)
    end
    support.write_file(folder .. "/config.json", text:sub(1, 100))
    raises("config.json is not a JSON object", moe.hf.load, folder)
    raises("is a file", moe.hf.load, folder .. "/config.json")
    raises("there is no folder", moe.hf.load, folder .. "/absent")
  end)
end)

describe("saving", function()
  for i, variant in ipairs(checkpoints.VARIANTS) do
    it(("writes %s as %s (%d)"):format(variant.case, variant.family, i), function()
      local folder, model = support.scratch_folder(finally), checkpoints.variant(variant)
      moe.hf.save(folder, model, { max_shard_size = i % 2 == 0 and 8000 or nil })
      local again = moe.hf.load(folder)
      assert.equal(variant.family, again.config.model_type)
      assert.same(model.generation_config, again.generation_config)
      assert.same(model.id2label, again.id2label)
      equal(logits_of(again, variant.case), logits_of(model, variant.case))
    end)
  end

  on_each_device("gives the tensors that transformers wrote", function()
    for _, case in ipairs { "mixtral", "qwen2_moe", "granitemoe_v4_tied", "vit" } do
      local folder = support.shell("mktemp -d"):match("[^\n]+")
      moe.hf.save(folder, load(case))
      local got = moe.safetensors.load(folder .. "/model.safetensors")
      support.shell("rm -r " .. support.quote(folder))
      for name, want in pairs((moe.safetensors.load(checkpoints.folder(case) .. "/model.safetensors"))) do
        assert.is_true(want:equal(got[name]), name)
        got[name] = nil
      end
      assert.same({}, got)
    end
  end)

  it("writes a whole number as a float where transformers wants one", function()
    local folder, model = support.scratch_folder(finally), load("granitemoe_fused", { policy = moe.policy.topk {} })
    model.generation_config.temperature, model.generation_config.top_k = 2, 5
    moe.hf.save(folder, model)
    local text = support.read_file(folder .. "/config.json") .. support.read_file(folder .. "/generation_config.json")
    local want = { router_aux_loss_coef = "0.0", embedding_multiplier = "2.0", rope_theta = "10000.0", top_k = "5" }
    want.attention_dropout, want.temperature, want.num_experts_per_tok = "0.0", "2.0", "2"
    for name, spelling in pairs(want) do
      assert.equal(spelling, text:match('"' .. name .. '": ([%d.]+)'), name)
    end
  end)

  it("replaces an earlier model's weights, and keeps the folder's other files", function()
    local folder, model = support.scratch_folder(finally), load("qwen2")
    support.write_file(folder .. "/README.md", "mine")
    moe.hf.save(folder, model)
    moe.hf.save(folder, model, { max_shard_size = 6000, dtype = "bfloat16" })
    assert.not_matches("model.safetensors ", listing(folder), 1, true)
    assert.equal("bfloat16", moe.hf.load(folder, { dtype = "auto" }).norm.weight.dtype)
    moe.hf.save(folder, model)
    assert.same({ 4, "mine" }, { select(2, listing(folder):gsub(" ", "")), support.read_file(folder .. "/README.md") })
    moe.save(folder .. "/ours", { model = model })
    raises("would be lost", moe.hf.save, folder .. "/ours", model)
  end)

  it("refuses by name what the format cannot express, and writes nothing", function()
    local folder = support.scratch_folder(finally)
    local function refuses(texts, case, change)
      local model = load(case)
      change(model, model.layers[2].mlp)
      raises(texts, moe.hf.save, folder .. "/out", model)
      raises(texts, moe.hf.check_savable, model)
    end
    local function policy(new)
      return function(_, layer) layer:set_policy(new) end
    end
    refuses({ "layers.1.mlp", "expert_choice" }, "mixtral", policy(moe.policy.expert_choice {}))
    refuses("differ in n_group", "mixtral", policy(moe.policy.deepseek_v3 { top_k = 2, n_group = 2, topk_group = 1 }))
    refuses("topk with drop_tokens", "mixtral", policy(moe.policy.topk { drop_tokens = true }))
    refuses("the policy at pretrained_spec.lua", "mixtral", policy(function() end))
    refuses("the policy topk", "mixtral", policy(moe.route.named("topk", function() end)))
    refuses("differ in num_experts_per_tok", "mixtral", policy(moe.policy.topk { top_k = 3 }))
    refuses("a function as its gate", "mixtral", function(_, layer) layer.gate = moe.tanh end)
    refuses("num_zero_experts", "mixtral", function(model, layer)
      local d_model = layer.gate.weight:size(2)
      model.layers[2].mlp = moe.nn.MoE { d_model = d_model, experts = layer.experts, num_zero_experts = 1 }
    end)
    refuses("parameter extra", "mixtral", function(model) model.extra = moe.nn.Parameter { 2 } end)
    refuses("rms_norm_eps", "mixtral", function(model) model.norm.eps = 0.5 end)
    refuses("residual_multiplier", "mixtral", function(model) model.layers[1].residual_multiplier = 2 end)
    refuses(
      "lm_head differs from the config in having a bias",
      "mixtral",
      function(model) model.lm_head = moe.nn.Linear(model.config.hidden_size, model.config.vocab_size) end
    )
    refuses(
      "norm, a Mine",
      "mixtral",
      function(model) model.norm = moe.nn.RMSNorm:extend("Mine")(model.config.hidden_size) end
    )
    refuses(
      { "mixtral in mlp_only_layers", "qwen2_moe in sliding_window" },
      "mistral_window",
      function(model) moe.upcycle(model, { layers = { 0 } }) end
    )
    refuses("no ViT with experts", "vit", function(model) moe.upcycle(model) end)
    raises("Decoder or ViT", moe.hf.save, folder .. "/out", moe.nn.Linear(1, 1))
    assert.equal("", listing(folder))
  end)
end)

describe("on ranks, models load, generate, upcycle and save", function()
  local on_ranks = io.open("BUNDLE") and pending or it
  for _, layout in ipairs { { 2, "expert" }, { 4, "tensor" }, { 4, "both" } } do
    on_ranks(
      ("with %s parallelism on %d ranks"):format(layout[2], layout[1]),
      function() ranks.pass(layout[1], "pretrained", layout[2] .. " " .. support.scratch_folder(finally)) end
    )
  end
end)
