-- No public function takes an argument and ignores it.
local moe = require "moe"
local support = require "spec.support"
local topics = require "moe.cli.help.topics"

local raises = support.raises

-- An object of each class that has methods, or the class itself.
local function samples(folder)
  local layer = moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 2 }
  local x, world, context = moe.ones { 2, 2 }, moe.parallel.mesh().world, nil
  local function policy(logits, ctx)
    context = ctx
    return moe.policy.topk {}(logits, ctx)
  end
  local plan = moe.route.apply(policy, x)
  moe.safetensors.save(folder .. "/x", { x = x })
  support.write_file(folder .. "/clicks", "1" .. ("\t1"):rep(39) .. "\n")
  support.write_file(folder .. "/examples", '{"text": "a text"}\n')
  local handle = world:all_reduce(x, { async = true })
  handle:wait()
  return {
    Context = context,
    Corpus = moe.data.Corpus("spec/fixtures/megatron/items"),
    CorpusLoader = moe.data.CorpusLoader(
      moe.data.Corpus("spec/fixtures/megatron/items"),
      { batch_size = 1, length = 1 }
    ),
    Examples = moe.data.read_examples(folder .. "/examples", moe.hf.byte_tokenizer()),
    Experts = layer.experts,
    Gate = layer.gate,
    GradHook = layer.gate.weight:register_hook(print),
    Group = world,
    Handle = handle,
    Hook = layer:register_forward_hook(print),
    Loader = moe.data.Loader({ x }, { batch_size = 1 }),
    Module = moe.nn.Module,
    Optimizer = moe.optim.SGD(layer),
    Plan = plan,
    Profile = moe.profile(moe.exp, x),
    Progress = moe.Progress { total = 1 },
    Report = moe.Report(folder),
    SafetensorsFile = moe.safetensors.open(folder .. "/x"),
    Schedule = moe.optim.schedule.constant(),
    Tensor = x,
    WeightAverage = moe.optim.WeightAverage(layer),
    Tokenizer = moe.hf.byte_tokenizer(),
    ["data.ClickLog"] = moe.data.ClickLog(folder .. "/clicks", { batch_size = 1, buckets = 2 }),
    ["data.Texts"] = moe.data.Texts { "a" },
    ["models.KVCache"] = moe.models.KVCache(),
    ["models.Vision"] = moe.models.ViTMoE,
  }
end

local function find(path)
  local value = moe
  for key in path:gsub("^moe%.", ""):gmatch("[^.]+") do
    value = value and value[key]
  end
  return value
end

-- The base class's methods stand in for those of any subclass, and Sequential takes any number of layers.
local EXEMPT = { ["Module:forward"] = true, ["moe.nn.Module"] = true, ["moe.nn.Sequential"] = true }

describe("an argument too many", function()
  it("is refused by every public function and method", function()
    topics.set_library(moe)
    local objects, accepting, tried = samples(support.scratch_folder(finally)), {}, 0
    for name, topic in pairs(topics.all()) do
      local last = topic.params and topic.params[#topic.params]
      if topic.params and name == topic.name and not EXEMPT[name] and not (last and last.name == "...") then
        local class, method = name:match("^(.*):(.*)$")
        local object = class and assert(objects[class] or find(class), "no sample of " .. class)
        local values, count = { object }, #topic.params + (class and 2 or 1)
        values[count], tried = true, tried + 1
        local _, message = pcall(class and object[method] or find(name), unpack(values, 1, count))
        if not (tostring(message):find("no more arguments") or tostring(message):find("takes no arguments")) then
          accepting[#accepting + 1] = ("%s: %s"):format(name, tostring(message))
        end
      end
    end
    assert.equal("", table.concat(accepting, "\n"))
    assert.is_true(tried > 350)
  end)

  it("is refused where PyTorch would use it", function()
    local x, ids = moe.ones { 2, 2 }, moe.arange(2)
    for _, call in ipairs {
      { moe.bincount, ids, 2, x[1] },
      { moe.add, x, 2, x },
      { moe.sum, x, 1, false, x },
      { moe.stride, x, 1 },
      { moe.nonzero, x, true },
      { moe.gather, x, 1, ids:view(1, 2), true },
      { moe.dropout, x, 0.5, true, true },
      { moe.clamp_, x, 0, 1, x },
      { moe.view, x, { 4 }, "int32" },
      { moe.arange, 0, 4, 1, 2 },
      { moe.roc_auc, x[1], ids, x[1] },
      { moe.clone, x, nil, nil, nil, "cpu" },
      { moe.nn.Sequential, { moe.relu }, moe.tanh },
      { moe.nn.Linear(2, 2), x, { bias = false } },
    } do
      raises("no more arguments", unpack(call, 1, table.maxn(call)))
    end
    raises("true or false", moe.dropout, x, 0.5, 0)
    raises("true or false", moe.nn.Module.train, moe.nn.ReLU(), 0)
    raises("the key 'act'", moe.nn.Sequential, { moe.relu, act = moe.tanh })
    assert.same({ { 1, 1 }, { 1, 1 } }, { x:max(nil, true):shape(), x:argmin(nil, true):shape() })
  end)

  it("passes if it may be another result of a call, with a warning unless it is a plan or ids", function()
    local script = [[local moe = require "moe"
      local x, layer = moe.ones { 2, 2 }, moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 2 }
      moe.nn.Linear(2, 2)(moe.square(moe.relu(layer(x))), { mask = x:bool() })
      print(x:add(x:max(1)):sum():item(), (-x):sum():item(), x:clone(nil):numel())
      io.stdout:flush()
      x:matmul(x, x):exp():add(assert(x, 'x is missing'))]]
    local output, status = support.shell("luajit -e " .. support.quote(script))
    assert.equal(0, status, output)
    assert.matches(
      "^8\t%-4\t4\nluamoe: warning: matmul ignores an extra tensor[^\n]*\n[^\n]*add ignores an extra string[^\n]*\n$",
      output
    )
  end)
end)
