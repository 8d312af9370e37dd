-- hf.load with `quantize` and `expert_cache`, and the saved form.
local checkpoints = require "spec.support.checkpoints"
local core = require "moe.core"
local json = require "dkjson"
local moe = require "moe"
local support = require "spec.support"

local each, raises = support.on_each_device(it), support.raises

local FILE, SAMPLE = "/quantized.safetensors", "spec/formats/quantized/1"

local function load(folder, options) return select(2, checkpoints.warnings(moe.hf.load, folder, options)) end
local function logits(model) return (moe.no_grad(model, moe.arange(9):view(1, 9))) end

local function assert_same_weights(got, wanted)
  local others = wanted:state_dict()
  for name, tensor in pairs(got:state_dict()) do
    assert.equal(others[name]:encoding(), tensor:encoding(), name)
    assert.is_true(tensor:dequantize():equal(others[name]:dequantize()), name)
  end
end

describe("quantizing while loading", function()
  local CASES =
    [[mixtral_bf16_v4_window qwen2_moe_v4_sharded granitemoe_v4_tied gpt_oss llama4_text deepseek_v3 qwen3_next
    gemma4_text llama_tied_biases]]
  for case in CASES:gmatch("%S+") do
    it("gives what quantizing afterwards does, and saves it: " .. case, function()
      local source, folder = checkpoints.folder(case), support.scratch_folder(finally)
      local cache = not case:find("^llama_") and 1e5 or nil
      local model = load(source, { quantize = "int4", expert_cache = cache })
      assert_same_weights(model, moe.quantize(load(source), "int4"))
      moe.hf.save(folder, model)
      for _, options in ipairs { {}, { quantize = "int4", expert_cache = cache } } do
        local again = load(folder, options)
        assert_same_weights(again, model)
        assert.is_true(logits(again):equal(logits(model)))
      end
      local ids = model:generate({ 1, 2, 3 }, { max_new_tokens = 2, do_sample = false, eos_token_id = {} })
      assert.equal(moe.no_grad(model, ids:narrow(2, 1, 4))[1][4]:argmax():item(), ids[1][5]:item())
    end)
  end

  each("with int8 stays close to the model, and a cache changes nothing", function()
    local source, folder = checkpoints.folder("mixtral"), support.scratch_folder(finally)
    local plain, model = load(source), load(source, { quantize = "int8" })
    assert.is_true((logits(model) - logits(plain)):norm():item() < 0.05 * logits(plain):norm():item())
    moe.hf.save(folder, model)
    local options = { max_new_tokens = 4, do_sample = false, eos_token_id = {} }
    for uncached, cached in pairs {
      [plain] = load(source, { expert_cache = 1e5 }),
      [model] = load(folder, { expert_cache = 1e5 }),
    } do
      assert.is_true(logits(cached):equal(logits(uncached)))
      assert.is_true(cached:generate({ 1, 2 }, options):equal(uncached:generate({ 1, 2 }, options)))
      assert.is_true(assert(moe.expert_cache_stats(cached)).hits > 0)
    end
  end)

  it("leaves the random streams where a plain load does", function()
    local function next_values(options)
      moe.seed(1)
      load(checkpoints.folder("mixtral"), options)
      return moe.nn.Linear(2, 2).weight
    end
    assert.is_true(next_values():equal(next_values { quantize = "int4" }))
  end)

  it("serves a ViT, and saves cached experts that are not quantized as transformers does", function()
    local vit, folder = load(checkpoints.folder("vit"), { quantize = "int8" }), support.scratch_folder(finally)
    assert.equal("int8", vit.layers[1].mlp.fc1.weight:encoding())
    raises("only a decoder", moe.hf.save, folder, vit)
    moe.hf.save(folder, load(checkpoints.folder("mixtral"), { expert_cache = 1e5 }))
    assert_same_weights(load(folder), load(checkpoints.folder("mixtral")))
  end)

  it("refuses by name what it cannot do", function()
    local mixtral = checkpoints.copy("mixtral", finally)
    raises("quantize", load, mixtral, { quantize = "nf4" })
    raises("needs a quantized checkpoint", load, mixtral, { quantize = "stored" })
    raises("too small", load, mixtral, { expert_cache = 10 })
    raises("offload_folder", load, mixtral, { offload_folder = "." })
    raises("no stacked experts", load, checkpoints.folder("qwen2"), { expert_cache = 1e6 })
    raises("quantized to 'int4' already", load, SAMPLE, { quantize = "int8" })
    raises("would be lost", moe.hf.save, mixtral, load(SAMPLE))
    raises("max_shard_size", moe.hf.save, mixtral .. "/new", load(SAMPLE), { max_shard_size = 100 })
  end)
end)

describe('quantize = "stored"', function()
  -- A checkpoint of a small model, in which `encode` replaces some tensors. It gives { type, values } by name.
  local function checkpoint(folder, model_type, quantization_config, encode)
    local sizes = { model_type = model_type, vocab_size = 16, hidden_size = 64, intermediate_size = 160 }
    sizes.num_hidden_layers, sizes.num_attention_heads, sizes.num_key_value_heads, sizes.head_dim = 1, 2, 1, 16
    sizes.num_experts, sizes.num_experts_per_tok = 3, 2
    moe.hf.save(folder, moe.models.Decoder(sizes))
    local header, data = {}, ""
    for name, tensor in pairs((moe.safetensors.load(folder .. "/model.safetensors"))) do
      for stored_name, stored in pairs(encode(name, tensor:shape()) or { [name] = { "F32", tensor } }) do
        local bytes = core.encode(stored[2])
        header[stored_name] = { dtype = stored[1], shape = stored[2]:shape(), data_offsets = { #data, #data + #bytes } }
        data = data .. bytes
      end
    end
    local text = json.encode(header)
    support.write_file(
      folder .. "/model.safetensors",
      core.encode(moe.tensor(#text, { dtype = "int64" })) .. text .. data
    )
    checkpoints.edit_json(
      folder .. "/config.json",
      function(config) config.quantization_config = quantization_config end
    )
    return folder
  end

  local function bytes(limit, shape, low) return (moe.randint(limit, shape) + (low or 0)):to("uint8") end

  local function fp8(folder, block)
    return checkpoint(folder, "mixtral", { quant_method = "fp8", weight_block_size = block }, function(name, shape)
      if not (name:find("_proj") or name:find("experts")) then return nil end
      local grid = { math.ceil(shape[1] / block[1]), math.ceil(shape[2] / block[2]) }
      local codes = bytes(127, shape) + 128 * bytes(2, shape)
      return { [name] = { "F8_E4M3", codes }, [name .. "_scale_inv"] = { "F32", moe.rand(grid) / 1000 } }
    end)
  end

  local function mxfp4(folder)
    return checkpoint(folder, "gpt_oss", { quant_method = "mxfp4" }, function(name, shape)
      if not name:find("experts.*_proj$") then return nil end
      local experts, blocks, rows = shape[1], shape[2] / 32, shape[3]
      return {
        [name .. "_blocks"] = { "U8", bytes(256, { experts, rows, blocks, 16 }) },
        [name .. "_scales"] = { "U8", bytes(4, { experts, rows, blocks }, 120) },
      }
    end)
  end

  for encoding, make in pairs {
    fp8 = function(folder) return fp8(folder, { 24, 128 }) end,
    fp8_32 = function(folder) return fp8(folder, { 64, 64 }) end,
    mxfp4 = mxfp4,
  } do
    it("keeps the values that widening gives, also through the saved form: " .. encoding, function()
      local folder = make(support.scratch_folder(finally))
      local widened, kept = load(folder), load(folder, { quantize = "stored", expert_cache = 1e5 })
      moe.hf.save(folder .. "/saved", kept)
      for _, model in ipairs { kept, (load(folder .. "/saved")) } do
        assert.equal(encoding, model.layers[1].mlp.experts.w_up:encoding())
        assert.equal(encoding ~= "mxfp4", moe.is_quantized(model.layers[1].self_attn.q_proj.weight))
        assert.is_false(moe.is_quantized(model.embed_tokens.weight))
        local wanted = widened:state_dict()
        for name, tensor in pairs(model:state_dict()) do
          assert.is_true(tensor:dequantize():equal(wanted[name]), name)
        end
        support.close(logits(model), logits(widened), 1e-4)
      end
      assert_same_weights(load(folder, { quantize = "int4" }), moe.quantize(widened, "int4"))
    end)
  end

  it(
    "refuses blocks that the kernels cannot read",
    function()
      raises({ "cannot keep", "8 wide" }, load, fp8(support.scratch_folder(finally), { 8, 8 }), { quantize = "stored" })
    end
  )
end)

describe("the quantized file", function()
  each("of version 1 gives the logits that it gave when it was written", function()
    local model = load(SAMPLE)
    support.close(logits(model), moe.safetensors.load(SAMPLE .. "/logits.safetensors").logits, 1e-4)
    local encodings = {}
    for _, parameter in model:named_parameters() do
      encodings[parameter:encoding() or "none"] = true
    end
    assert.same({ none = true, int8 = true, int4 = true, mxfp4 = true, fp8 = true, fp8_32 = true }, encodings)
  end)

  it("is written today as it was then", function()
    local folder = support.scratch_folder(finally)
    moe.hf.save(folder, load(SAMPLE))
    assert.is_true(support.read_file(folder .. FILE) == support.read_file(SAMPLE .. FILE))
  end)

  it(
    "is mapped, and not copied",
    function() assert.is_true(core.is_mapped(core.stored_rows(load(SAMPLE).layers[1].mlp.experts.w_up))) end
  )

  it("is refused by name when it is cut or damaged, or does not fit its config", function()
    local folder, whole = support.scratch_folder(finally), support.read_file(SAMPLE .. FILE)
    support.shell(("cp %s/* %s"):format(SAMPLE, support.quote(folder)))
    local function refused(cause, content)
      support.write_file(folder .. FILE, content)
      raises({ folder .. FILE, cause }, load, folder, { expert_cache = 1e6 })
    end
    for _, length in ipairs { 0, 100, #whole / 2, #whole - 1 } do
      refused("truncated", whole:sub(1, length))
    end
    for at = #whole, #whole / 2, -997 do
      refused("wrong checksum", whole:sub(1, at - 1) .. string.char((whole:byte(at) + 1) % 256) .. whole:sub(at + 1))
    end
    refused("list of tensors", (whole:gsub("int4", "int8", 1)))
    refused("version 2", (whole:gsub('("version":%s*")1', "%12")))
    refused("not a quantized model", (whole:gsub("luamoe%-quantized", "luamoe-something")))
    checkpoints.edit_json(folder .. "/config.json", function(config) config.intermediate_size = 33 end)
    refused("config.json needs", whole)
  end)

  it("is an error, and no crash, if it is cut while cached experts wait in it", function()
    local folder = support.scratch_folder(finally)
    local layer = moe.nn.MoE { d_model = 64, d_ff = 64, num_experts = 4 }
    moe.safetensors.save(folder .. FILE, layer.experts:state_dict())
    local file, cache = moe.safetensors.open(folder .. FILE), core.new_expert_cache(1e5, "cpu")
    for name, weight in layer.experts:named_parameters() do
      core.set_stored_rows(weight, nil, file:map(name), cache)
    end
    file:close()
    support.write_file(folder .. FILE, "")
    raises("cut short", layer, moe.randn { 8, 64 })
  end)
end)
