-- Lua code that runs in the middle of a call: backward functions, finalizers and coroutines.
local moe = require "moe"
local support = require "spec.support"

local raises, equal = support.raises, support.equal
local each = support.on_each_device(it)

local function leaf() return moe.tensor({ 1, 2 }, { requires_grad = true }) end

-- The identity, whose backward first calls `fn`.
local function calling(fn)
  return moe.autograd.Function {
    forward = function(_, x) return x * 1 end,
    backward = function(_, grad) return grad, fn() end,
  }
end

local function is_well()
  local x = leaf()
  x:square():sum():backward()
  equal(x.grad, { 2, 4 })
end

describe("a backward function", function()
  each("may free the tensors of the pass that runs it", function()
    local x, scale, loss = leaf(), moe.tensor { 3, 4 }, nil
    local view, seed = x:view(2), moe.tensor(2)
    loss = calling(function()
      for _, tensor in ipairs { loss, seed, scale, view } do
        tensor:free()
      end
    end)(view * scale):sum()
    loss:backward(seed)
    equal(x.grad, { 6, 8 })
  end)

  each("that raises or yields ends the pass, and no more", function()
    raises("on purpose", moe.backward, calling(function() error("on purpose") end)(leaf()):sum())
    raises("yield", coroutine.wrap(moe.backward), calling(coroutine.yield)(leaf()):sum())
    is_well()
  end)

  it("that starts another for ever meets a limit, in any number of coroutines", function()
    local function descend()
      coroutine.wrap(moe.enable_grad)(function() calling(descend)(leaf()):sum():backward() end)
    end
    assert.is_false(pcall(descend))
    is_well()
  end)

  it("cannot move a leaf whose earlier gradient is set aside", function()
    local x = leaf()
    local optimizer = moe.optim.SGD { x }
    local function move() x:to_("reference") end
    raises("being accumulated", optimizer.accumulate, optimizer, { 1 }, function() return calling(move)(x):sum() end)
  end)
end)

describe("a call that Lua itself breaks off", function()
  it("at the end of its stack leaves nothing behind, even if finalizers run there", function()
    local x, depth, eager_from = moe.ones { 1, 1, 1, 1, 1, 1, 1, 2 }, 0, math.huge
    local function set_collector(speed)
      collectgarbage("setpause", speed)
      collectgarbage("setstepmul", speed)
      collectgarbage()
    end
    finally(function() set_collector(200) end)
    local function recurse()
      depth = depth + 1
      if depth == eager_from then set_collector(0) end -- Each allocation now collects.
      return 1 + #x:exp():totable() + recurse()
    end
    local function overflow()
      local _, message = pcall(recurse)
      set_collector(200)
      assert.matches("stack overflow", message)
    end
    local before = support.memory_at_rest()
    overflow()
    depth, eager_from = 0, depth - 10
    overflow()
    assert.equal(before, support.memory_at_rest())
  end)

  it("by a finalizer's error leaves nothing behind", function()
    local x, is_armed = moe.ones { 4096, 1 }, false
    local before = support.memory_at_rest()
    local function convert()
      getmetatable(newproxy(true)).__gc = function() assert(not is_armed, "on purpose") end
      is_armed = true
      while true do
        x:expand(4096, 2):totable()
      end
    end
    jit.off(convert)
    raises("on purpose", convert)
    is_armed = false
    assert.equal(before, support.memory_at_rest())
  end)
end)

describe("a finalizer", function()
  it("may free a tensor while an allocation waits for memory", function()
    local MB = 2 ^ 20
    local held = moe.empty { MB }
    moe.set_memory_limit(support.memory_at_rest() + MB)
    finally(function() moe.set_memory_limit(nil) end)
    getmetatable(newproxy(true)).__gc = function() held:free() end
    assert.equal(MB, moe.empty({ MB }):numel())
  end)
end)

describe("coroutines", function()
  each("may each compute part of one graph, and die before its backward", function()
    local x = leaf()
    local next_power = coroutine.wrap(function()
      local power = x
      while true do
        power = calling(collectgarbage)(power) * x
        coroutine.yield(power)
      end
    end)
    local loss = (next_power() + next_power()):sum()
    next_power = nil -- luacheck: no unused
    coroutine.wrap(moe.backward)(loss)
    equal(x.grad, { 5, 16 })
  end)
end)
