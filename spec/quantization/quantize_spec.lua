local core = require "moe.core"
local moe = require "moe"
local support = require "spec.support"

local each = support.on_each_device(it)

local function round_trip(values, encoding)
  local rows = core.quantize_rows(values, encoding)
  return core.dequantize_rows(rows, encoding, values:size(-1), "float32")
end

local function decoder()
  return moe.models.Decoder {
    model_type = "qwen3_moe",
    vocab_size = 24,
    hidden_size = 32,
    intermediate_size = 32,
    num_hidden_layers = 1,
    num_attention_heads = 2,
    num_key_value_heads = 1,
    head_dim = 16,
    num_experts = 4,
    num_experts_per_tok = 2,
    moe_intermediate_size = 16,
  }
end

describe("quantizing", function()
  it("errs less than rounding on a symmetric grid", function()
    local values = moe.randn({ 64, 600 }, { seed = 1 })
    local function error_of(encoding) return (round_trip(values, encoding) - values):square():mean():sqrt():item() end
    assert.is_true(error_of("int4") < 0.076) -- Rounding to 16 steps of an eighth of a block's extreme gives 0.086.
    assert.is_true(error_of("int8") < 0.0056)
  end)

  it("keeps zeros, constants, blocks of one sign, outliers and extreme sizes", function()
    local noise = moe.rand({ 32 }, { seed = 1 })
    local spike = moe.where(moe.arange(32):eq(5), -50, noise)
    local values =
      moe.stack { 0 * noise, 0 * noise + 3, 1 + noise / 50, -1 - noise, spike, noise * 1e30, noise * 1e-25 }
    for encoding, bound in pairs { int4 = 1 / 14, int8 = 1 / 250 } do
      local errors = (round_trip(values, encoding) - values):abs():max(2)
      assert.is_true(errors:le(bound * values:abs():max(2)):all():item(), encoding)
    end
  end)

  each("leaves routers and norms, and keeps the vocabulary in 8 bits", function()
    local model, encodings = decoder(), {}
    local count = model:num_parameters()
    assert.equal(model, moe.quantize(model, "int4"))
    for name, parameter in model:named_parameters() do
      encodings[name:match("([^.]+)%.weight$") or name:match("[^.]+$")] = parameter:encoding()
      assert.equal(not moe.is_quantized(parameter), parameter.requires_grad)
    end
    local wanted = { embed_tokens = "int8", lm_head = "int8" }
    for name in ("q_proj k_proj v_proj o_proj w_gate w_up w_down"):gmatch("%S+") do
      wanted[name] = "int4"
    end
    assert.same(wanted, encodings)
    assert.equal(count, model:num_parameters())
  end)

  each("gives a model that trains what is left, and generates as its values do", function()
    local model = moe.quantize(decoder(), "int4")
    local plain, ids = model:clone(), moe.randint(24, { 1, 6 })
    for _, parameter in plain:named_parameters() do
      parameter:dequantize_()
    end
    local options = { max_new_tokens = 5, do_sample = false }
    assert.same(plain:eval():generate(ids, options):totable(), model:eval():generate(ids, options):totable())
    local losses = {}
    for _, each_model in ipairs { model, plain } do
      local optimizer = moe.optim.SGD(each_model:train(), { lr = 0.5 })
      local step = moe.graph(function(tokens)
        local loss = each_model(tokens, { labels = tokens })
        optimizer:zero_grad()
        loss:backward()
        optimizer:step()
        return loss
      end)
      losses[each_model] = moe.stack { step(ids), step(ids), step(ids) }:detach()
    end
    support.close(losses[model], losses[plain], 1e-4)
    assert.is_true(losses[model][3]:item() < losses[model][1]:item())
  end)

  each("survives moves between devices and types", function(device)
    local layer = moe.quantize(moe.nn.Linear(40, 8, { bias = false }), "int4")
    local values = layer.weight:dequantize()
    layer:to("reference", "bfloat16")
    assert.same({ "reference", "bfloat16" }, { layer.weight.device, layer.weight.dtype })
    assert.is_true(layer:to(device, "float32").weight:dequantize():equal(values))
  end)

  it("makes every other use of the weight an error", function()
    local layer = moe.quantize(moe.nn.Linear(40, 8), "int8")
    local weight, folder = layer.weight, support.scratch_folder(finally)
    for _, use in ipairs {
      function() return weight + 1 end,
      function() return weight:t() end,
      function() return weight:totable() end,
      function() return moe.ones({ 2, 8 }):matmul(weight) end,
      function() return moe.linear(weight, moe.ones { 2, 40 }) end,
      function() return weight:detach():zero_() end,
      function() return weight:to_dlpack() end,
      function() return layer:requires_grad_() end,
      function() return moe.save(folder .. "/checkpoint", { layer = layer }) end,
    } do
      support.raises({ "quantized to int8", "dequantize" }, use)
    end
    assert.equal("int8 weight (float32 [8, 40] on cpu)", tostring(weight))
  end)

  it("refuses bad input, and then has changed nothing", function()
    local model = moe.nn.Sequential(moe.nn.Linear(8, 8), moe.nn.Linear(8, 8))
    model[2].weight:detach()[3]:fill_(0 / 0)
    support.raises({ "1.weight", "NaN" }, moe.quantize, model, "int4")
    assert.is_false(moe.is_quantized(model[1].weight))
    support.raises("int8", moe.quantize, model, "nf4")
    support.raises("expected a module", moe.quantize, model[1].weight, "int4")
    support.raises("no experts", moe.quantize, moe.nn.LayerNorm(4), "int4")
    support.raises({ "weight", "quantized to int4" }, moe.quantize, moe.quantize(model[1], "int4"), "int8")
    local experts = moe.quantize(moe.Experts { d_model = 8, d_ff = 8, num_experts = 2 }, "int8")
    experts.w_up:dequantize_()
    local plan = moe.route.plan { experts = moe.randint(2, { 3, 1 }), weights = moe.ones { 3, 1 }, num_experts = 2 }
    support.raises("quantized and cached alike", experts, moe.ones { 3, 8 }, plan)
  end)
end)
