-- Activation checkpointing gives the plain result, whatever a block shares with the outside or changes as it runs.
local moe = require "moe"
local support = require "spec.support"

local each = support.on_each_device(it)

local function plainly(fn, ...) return fn(...) end

-- `story(call)` returns the tensors to compare.
local function same_as_plain(story)
  moe.seed(1)
  local want = { story(plainly) }
  moe.seed(1)
  local got = { story(moe.recompute) }
  assert.is_true(#want > 0)
  assert.equal(#want, #got)
  for i = 1, #want do
    support.close(got[i], want[i])
  end
end

describe("recompute with a tensor computed outside", function()
  for name, loss_of in pairs {
    ["in two blocks"] = function(call, block, x) return call(block, call(block, x)):sum() end,
    ["also before the block"] = function(call, block, x) return call(block, block(x)):sum() end,
    ["also after the block"] = function(call, block, x) return block(call(block, x)):sum() end,
    ["as an argument too"] = function(call, block, _, w) return call(block, w):sum() end,
    ["in nested blocks"] = function(call, block, x)
      local function outer(h) return block(call(block, call(block, h))) end
      return call(outer, call(outer, x)):sum()
    end,
    ["as the result"] = function(call, _, _, w)
      local function get() return w end
      return (call(get) * call(get)):sum()
    end,
  } do
    each("gives the plain gradients: " .. name, function()
      same_as_plain(function(call)
        local p, source = moe.nn.Parameter({ 4, 4 }, { normal = 1 }), moe.nn.Linear(4, 4)
        local w = call(source, p:tanh()):sigmoid()
        local loss = loss_of(call, function(h) return h:matmul(w):tanh() end, moe.randn { 3, 4 }, w)
        loss:backward(nil, { retain_graph = true })
        loss:backward()
        return p.grad, source.weight.grad
      end)
    end)
  end

  each("uses an upvalue as it was at the call", function()
    same_as_plain(function(call)
      local layer, h = moe.nn.Linear(4, 4), moe.randn { 3, 4 }
      for _ = 1, 3 do
        h = call(function() return layer(h):tanh() end)
      end
      h:sum():backward()
      return layer.weight.grad, h
    end)
  end)

  it("names a tape that an earlier backward has released, and a changed parameter", function()
    local p = moe.nn.Parameter({ 2 }, { normal = 1 })
    local w = p:tanh()
    local y = moe.recompute(function() return w * w end):sum()
    w:sum():backward()
    support.raises("retain_graph", y.backward, y)
    y = moe.recompute(function() return p * p end):sum()
    p:detach():add_(1)
    support.raises("changed in place", y.backward, y)
  end)
end)

describe("recompute of a block with state", function()
  for name, scale_of in pairs {
    ["a buffer that is read and then changed"] = function(self) return self.run:clone(), self.run:add_(1) end,
    ["a view of a buffer"] = function(self) return self.run:clone(), self.run[2]:mul_(3) end,
    ["a buffer that is replaced"] = function(self)
      self.run = self.run + 1
      return self.run
    end,
    ["a count in a nested table"] = function(self)
      self._stats.calls = self._stats.calls + 1
      return self._stats.calls
    end,
    ["a tensor of no module"] = function(_, outside) return outside:mul_(2):clone() end,
    ["a parameter that it changes"] = function(self) return self.linear.bias:detach():mul_(0.5):clone() end,
  } do
    each("changes it once, and has the plain gradients: " .. name, function()
      same_as_plain(function(call)
        local block, outside = moe.nn.Module:extend("Running")(), moe.ones { 4 }
        block.linear, block._stats = moe.nn.Linear(4, 4), { calls = 0 }
        block:register_buffer("run", moe.ones { 4 })
        function block:forward(x) return (scale_of(self, outside) * x:matmul(self.linear.weight)):tanh() end
        local y = call(block, moe.randn { 3, 4 })
        if not name:find("parameter") then y = call(function(h) return call(block, call(block, h)) end, y) end
        y:sum():backward()
        return block.linear.weight.grad, block.linear.bias, block.run, outside, moe.tensor(block._stats.calls)
      end)
    end)
  end

  each("leaves a buffer valid for the operations that have saved it", function()
    same_as_plain(function(call)
      local p, run = moe.nn.Parameter({ 4 }, { normal = 1 }), moe.ones { 4 }
      local early = p * 1
      local y = call(function() return p * run:add_(1) end)
      local later = call(function() return early * run end) + early * run
      y:sum():backward()
      later:sum():backward()
      return p.grad, run
    end)
  end)

  each("does not see what has changed between forward and backward", function()
    same_as_plain(function(call)
      local model = moe.nn.Sequential { moe.nn.Linear(4, 4), moe.nn.Dropout(0.5), moe.nn.Linear(4, 4), moe.nn.Tanh() }
      local shift = moe.ones { 4 }
      model[3]:requires_grad_(false)
      local y = call(function(x) return model(x + shift) end, moe.randn { 3, 4 })
      model[2].rate, model[4] = 0, moe.nn.ReLU()
      model:requires_grad_()
      shift:fill_(5)
      y:sum():backward()
      assert.is_nil(model[3].weight.grad)
      assert.same({ 0, "ReLU", true }, { model[2].rate, model[4].class_name, model[3].weight.requires_grad })
      return model[1].weight.grad, shift
    end)
  end)

  each("updates a policy that was assigned just before", function()
    same_as_plain(function(call)
      local layer = moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 4 }
      local optimizer = moe.optim.SGD(layer)
      layer.policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 2, topk_group = 2, bias_update_rate = 0.1 }
      call(layer, moe.randn { 9, 4 }):sum():backward()
      optimizer:step()
      assert.is_true(layer.policy.expert_bias:ne(0):any():item())
      return layer.policy.expert_bias, layer.gate.weight.grad
    end)
  end)
end)
