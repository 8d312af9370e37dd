-- An optimizer's state while parameters are frozen, and after an expert is reset.
local moe = require "moe"
local support = require "spec.support"

local each = support.on_each_device(it)

local function new_run(dtype)
  moe.seed(1)
  local model = moe.nn.Sequential { moe.nn.Linear(4, 4), moe.nn.Linear(4, 1) }:to(dtype or "float32")
  return { model = model, optimizer = moe.optim.AdamW(model, { lr = 0.01 }) }
end

local function train(run, first, last, is_frozen)
  for step = first, last do
    run.model[1]:requires_grad_(not is_frozen(step))
    run.optimizer:zero_grad()
    run.model(moe.randn({ 8, 4 }, { seed = step, dtype = run.model[1].weight.dtype })):square():mean():backward()
    run.optimizer:step()
  end
  return run
end

describe("a parameter that is frozen when a run is saved", function()
  local function for_a_while(step) return step == 3 or step == 4 end
  local function until_then(step) return step <= 4 end

  local LOADS = {
    ["moe.load"] = function(saved, run)
      local path = support.scratch_folder(finally) .. "/checkpoint"
      moe.save(path, saved)
      moe.load(path, run)
    end,
    load_state_dict = function(saved, run)
      run.model:load_state_dict(saved.model:state_dict())
      run.optimizer:load_state_dict(saved.optimizer:state_dict())
    end,
  }
  for how, load in pairs(LOADS) do
    for when, is_frozen in pairs { ["for a while"] = for_a_while, ["from the start"] = until_then } do
      each(("%s goes on as in the unbroken run, by %s"):format(when, how), function()
        for _, dtype in ipairs { "float32", "bfloat16" } do
          local want = train(new_run(dtype), 1, 7, is_frozen).optimizer:state_dict().tensors
          for _, frozen in ipairs { true, false } do
            for steps_before = 0, 1 do
              local run = train(new_run(dtype), 1, steps_before, function() return false end)
              run.model[1]:requires_grad_(not frozen)
              load(train(new_run(dtype), 1, 3, is_frozen), run)
              local got = train(run, 4, 7, is_frozen).optimizer:state_dict().tensors
              for name, tensor in pairs(want) do
                support.equal(got[name], tensor)
              end
            end
          end
        end
      end)
    end
  end

  it("has no tensors if it was never trained", function()
    local tensors = train(new_run(), 1, 2, until_then).optimizer:state_dict().tensors
    assert.is_nil(tensors["0.weight.exp_avg"])
    assert.truthy(tensors["1.weight.exp_avg"])
  end)

  it("starts afresh from a state that an earlier version has saved without its moments", function()
    local state = train(new_run(), 1, 3, for_a_while).optimizer:state_dict()
    for name in pairs(state.tensors) do
      if name:find("^0%.") then state.tensors[name] = nil end
    end
    local run = new_run()
    support.raises("'0.bias.exp_avg' is missing", run.optimizer.load_state_dict, run.optimizer, state)
    run.model[1]:requires_grad_(false)
    run.optimizer:load_state_dict(state)
    assert.same({ ["1.weight"] = 3, ["1.bias"] = 3 }, run.optimizer:state_dict().calls_with_grad)
  end)
end)

describe("resetting an expert", function()
  for _, rule in ipairs { "SGD", "AdamW", "Adagrad" } do
    for slot, group in pairs {
      exp_avg_sq = { rule = "AdamW" },
      sum = { rule = "Adagrad", initial_accumulator_value = 0.25 },
      momentum_buffer = { rule = "SGD", momentum = 0.5 },
    } do
      it(("follows a group's own rule, %s within %s"):format(group.rule, rule), function()
        moe.seed(1)
        local layer = moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 2 }
        group.params = layer.experts
        local optimizer = moe.optim[rule] { group, layer.gate }
        layer(moe.randn { 8, 4 }):sum():backward()
        optimizer:step()
        layer.experts:reset(0, optimizer)
        local moment, initial = optimizer:state_dict().tensors["0.w_up." .. slot], group.initial_accumulator_value or 0
        assert.same({ true, false }, moment:eq(initial):flatten(2):all(2):totable())
      end)
    end
  end
end)
