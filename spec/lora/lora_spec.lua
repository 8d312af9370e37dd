-- Adapters in a model: their arithmetic, what trains, merging and checkpoints.
local checkpoints = require "spec.support.checkpoints"
local lora = require "spec.support.lora"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local it_on_each_device = support.on_each_device(it)

local function load(case, options) return moe.hf.load(checkpoints.folder(case or "mixtral"), options) end
local function batch() return moe.arange(12):view(2, 6) * 7 % 23 end

local function trained_names(model)
  local names = {}
  for name, parameter in model:named_parameters() do
    names[#names + 1] = parameter.requires_grad and name:match("^layers%.0%.(.*)") or nil
  end
  return table.concat(names, " ")
end

describe("adapters on experts", function()
  for name, options in pairs {
    gated = { gated = true, activation = "silu" },
    ["with biases"] = { activation = "gelu", bias = true },
    ["in halves"] = { activation = "swiglu" },
    clamped = { activation = "clamped_swiglu", swiglu_limit = 0.3, bias = true },
  } do
    it_on_each_device("have the outputs and gradients of the summed weights: " .. name, function()
      options.d_model, options.d_ff, options.num_experts = 6, 5, 3
      local layer, x = moe.nn.MoE(options), moe.randn({ 7, 6 }):requires_grad_(true)
      local before = layer(x)
      close(moe.lora.apply(layer, { rank = 2, alpha = 3 })(x), before)
      local merged = moe.lora.merge(lora.disturb(layer):clone()):requires_grad_(true)
      local y, other_x = layer(x), x:detach():clone():requires_grad_(true)
      close(y, (merged(other_x)))
      assert(lora.differ(y, before))
      y:square():sum():backward()
      merged(other_x):square():sum():backward()
      close(x.grad, other_x.grad)
      local adapter, grad = layer.experts.lora_down, merged.experts.w_down.grad
      close(adapter.A.grad, 1.5 * adapter.B:transpose(2, 3):matmul(grad))
      close(adapter.B.grad, 1.5 * grad:matmul(adapter.A:transpose(2, 3)))
      close(
        layer.experts.lora_up.B.grad,
        1.5 * merged.experts.w_up.grad:matmul(layer.experts.lora_up.A:transpose(2, 3))
      )
      assert.is_nil(layer.experts.w_down.grad)
    end)
  end

  it("form no update of the weights' size", function()
    local layer = moe.lora.apply(moe.nn.MoE { d_model = 256, d_ff = 256, num_experts = 16 }, { rank = 2 })
    local x = moe.randn { 4, 256 }
    layer(x):sum():backward()
    local used = support.memory_at_rest()
    moe.reset_peak_memory()
    layer(x):sum():backward()
    assert(moe.memory().peak - used < 4 * 256 * 256)
  end)

  it("go on a GroupedLinear", function()
    local experts = moe.nn.Module:extend("Own")()
    experts.linear = moe.nn.GroupedLinear(3, 4, 4)
    function experts:forward(x, plan) return moe.route.combine(self.linear(moe.route.dispatch(x, plan), plan), plan) end
    local layer, x = moe.nn.MoE { d_model = 4, experts = experts }, moe.randn { 5, 4 }
    local before, y = layer(x), lora.disturb(moe.lora.apply(layer))(x)
    assert(lora.differ(y, before))
    close(moe.lora.merge(layer)(x), y)
  end)

  it("can be limited to some of them, which alone then change", function()
    local base, model = load(), moe.lora.apply(load(), { experts = { ["layers.1.mlp"] = moe.tensor { 1, 3 } } })
    assert.is_nil(model.layers[1].mlp.experts.lora_up)
    lora.train(model, moe.optim.AdamW(model, { lr = 0.01 }), batch(), 3)
    local change = moe.lora.merge(model).layers[2].mlp.experts.w_up - base.layers[2].mlp.experts.w_up
    assert.same({ false, true, false, true }, change:abs():flatten(2):sum(2):gt(0):totable())
  end)
end)

describe("adapters on a quantized or cached base", function()
  local function adapted(options, targets)
    moe.seed(1)
    return lora.disturb(moe.lora.apply(load("mixtral", options), { rank = 2, targets = targets }))
  end

  it("train to the same bits with a cache as without", function()
    local losses = {}
    for i, cache in ipairs { false, 4096 } do
      local model = adapted { quantize = "int4", expert_cache = cache or nil }
      model.gradient_checkpointing = true
      losses[i] = lora.train(model:train(), moe.optim.AdamW(model, { lr = 0.01 }), batch(), 3)
    end
    assert.equal(losses[1], losses[2])
  end)

  it("merge into ordinary weights, and load on the unquantized base", function()
    local folder = support.scratch_folder(finally)
    local model = adapted({ quantize = "int8", expert_cache = 4096 }, { "q_proj", "down_proj" })
    local before = model(batch())
    moe.lora.save(folder, model)
    equal(moe.lora.load(folder, load())(batch()), (adapted(nil, { "q_proj", "down_proj" })(batch())))
    close(moe.lora.merge(model)(batch()), before, 1e-4)
    assert.is_nil(moe.expert_cache_stats(model))
    assert(moe.is_quantized(model.layers[1].self_attn.k_proj.weight))
  end)
end)

describe("lora.apply", function()
  it("adapts attention and experts, and freezes the rest", function()
    local attention = ("self_attn.X_proj.lora.A self_attn.X_proj.lora.B "):rep(4)
    local experts = "mlp.experts.lora_up.A mlp.experts.lora_up.B_gate mlp.experts.lora_up.B mlp.experts.lora_down.A"
    local names = trained_names(moe.lora.apply(load())):gsub("%.%l_proj", ".X_proj")
    assert.equal(attention .. experts .. " mlp.experts.lora_down.B", names)
  end)

  it("takes groups, the ends of names, and a router that trains", function()
    local model = moe.lora.apply(load(), { targets = { "v_proj" }, train_router = true })
    assert.equal("self_attn.v_proj.lora.A self_attn.v_proj.lora.B mlp.gate.weight", trained_names(model))
    assert.equal("mlp.gate.lora.A mlp.gate.lora.B", trained_names(moe.lora.apply(load(), { targets = { "router" } })))
    local dense = moe.lora.apply(load("qwen2"), { targets = { "mlp" } })
    assert.equal(6, select(2, trained_names(dense):gsub("mlp%.fc", "")))
  end)

  it("refuses what it cannot do, and then leaves the model alone", function()
    local model = load()
    raises({ "'qproj'", "q_proj" }, moe.lora.apply, model, { targets = { "attention", "qproj" } })
    raises("no expert 4", moe.lora.apply, model, { experts = { ["layers.0.mlp"] = { 4 } } })
    raises("'layers.0'", moe.lora.apply, model, { experts = { ["layers.0"] = { 1 } } })
    raises("train_router", moe.lora.apply, model, { targets = { "router" }, train_router = true })
    raises("train_router", moe.lora.apply, load("qwen2"), { train_router = true })
    raises("has no adapter", moe.lora.merge, model)
    assert.equal(trained_names(load()), trained_names(model))
    raises("has an adapter already", moe.lora.apply, moe.lora.apply(model))
    raises("moe.lora.merge", moe.hf.check_savable, model)
    raises("moe.lora.merge", moe.surgery.prune, model, moe.surgery.usage(model, model, batch()), { num_experts = 2 })
    raises("moe.lora.merge", moe.upcycle, moe.lora.apply(load("qwen2"), { targets = { "mlp" } }))
    moe.hf.check_savable(moe.lora.merge(model))
  end)

  it("drops inputs only in training", function()
    local model = lora.disturb(moe.lora.apply(load(), { dropout = 0.5 }))
    equal(model(batch()), (model(batch())))
    assert(lora.differ(model:train()(batch()), (model(batch()))))
  end)
end)

describe("training adapters", function()
  local function start(options)
    moe.seed(1)
    local model = moe.lora.apply(load("mixtral", options), { rank = 2, dropout = 0.1, train_router = true }):train()
    return model, moe.optim.AdamW(model, { lr = 0.01 })
  end

  it("lowers the loss, and gives the same bits under recompute", function()
    for _, dtype in ipairs { "float32", "bfloat16" } do
      local model, optimizer = start { dtype = dtype }
      local first, last = lora.train(model, optimizer, batch(), 1), lora.train(model, optimizer, batch(), 8)
      assert(last < first - 0.3, last)
      model, optimizer = start { dtype = dtype }
      model.gradient_checkpointing, model.layers[1].mlp.recompute = true, true
      assert.equal(last, lora.train(model, optimizer, batch(), 9))
    end
  end)

  it_on_each_device("can be captured in a graph, which notices a merge", function()
    local function run(wrap)
      moe.seed(1)
      local layer = moe.lora.apply(moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 2 }, { rank = 1 })
      local optimizer, x = moe.optim.SGD(layer, { lr = 0.5 }), moe.randn { 3, 4 }
      local step, infer =
        wrap(function()
          optimizer:zero_grad()
          moe.mse_loss(layer(x), x):backward()
          optimizer:step()
        end), wrap(function() return (moe.no_grad(layer, x)) end)
      for _ = 1, 3 do
        step()
        infer()
      end
      moe.lora.merge(layer)
      return infer()
    end
    equal(run(moe.graph), run(function(fn) return fn end))
  end)

  it("resumes bit for bit from a checkpoint of only what trains", function()
    local folder, model, optimizer = support.scratch_folder(finally), start()
    lora.train(model, optimizer, batch(), 2)
    moe.save(folder, { model = moe.lora.trainable(model), optimizer = optimizer })
    local want, saved = lora.train(model, optimizer, batch(), 3), moe.safetensors.load(folder .. "/model.safetensors")
    assert(saved["layers.0.mlp.gate.weight"] and not saved["layers.0.mlp.experts.w_up"])
    model, optimizer = start()
    moe.load(folder, { model = moe.lora.trainable(model), optimizer = optimizer })
    assert.equal(want, lora.train(model, optimizer, batch(), 3))
    raises("no place", moe.load, folder, { model = moe.lora.trainable(moe.lora.apply(load(), { rank = 2 })) })
  end)

  for _, mode in ipairs { "expert", "tensor", "both" } do
    support.it_if(it, pending)(
      not require("lfs").attributes("BUNDLE"),
      ("under %s parallelism is as on one rank"):format(mode),
      function() ranks.pass(mode == "both" and 4 or 2, "lora", mode .. " " .. support.scratch_folder(finally)) end
    )
  end
end)
