local json = require "dkjson"
local moe = require "moe"
local support = require "spec.support"

local it_if = support.it_if(it, pending)
local each = support.on_each_device(it)

local function by_name(profile)
  local named = {}
  for _, operation in ipairs(profile.operations) do
    named[operation.name] = operation
  end
  return named
end

describe("a profile", function()
  each("counts each operation's calls and bytes, forward and backward, and passes the results on", function()
    local x = moe.randn({ 100, 10 }, { requires_grad = true })
    local profile, first, second = moe.profile(function(times)
      local y = x
      for _ = 1, times do
        y = y:exp():tanh()
      end
      y:sum():backward()
      return x:shape()[1], "done"
    end, 3)
    assert.same({ 100, "done" }, { first, second })
    local named, sum = by_name(profile), 0
    assert.same({ 3, 3, 12000 }, { named.exp.calls, named.exp.kernels, named.exp.bytes })
    assert.equal(3, named["tanh backward"].calls)
    assert.is_nil(named.shape)
    for i, operation in ipairs(profile.operations) do
      assert.is_true(operation.seconds >= 0 and operation.seconds <= profile.operations[math.max(1, i - 1)].seconds)
      sum = sum + operation.seconds
    end
    assert.is_true(sum <= profile.seconds)
    assert.matches("\nexp +[%d.]+ +[%d.]+%% +3 +0.01\n", tostring(profile))
    assert.matches("\ntotal +[%d.]+ +100.0%%$", tostring(profile))
  end)

  it("is written as a Chrome trace, in which a backward pass holds its parts", function()
    local layer, path =
      moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 2, recompute = true }, support.scratch_folder(finally) .. "/t"
    moe.profile(function() layer(moe.ones { 3, 4 }):sum():backward() end):export_chrome_trace(path)
    local events = {}
    for _, event in ipairs(json.decode(support.read_file(path)).traceEvents) do
      assert.equal("X", event.ph)
      events[event.name] = event
    end
    local whole, part = events.backward, events["experts backward"]
    assert.is_true(0 < whole.ts and whole.ts < part.ts and part.ts + part.dur < whole.ts + whole.dur)
  end)

  it("ends with an error in its function, and cannot be taken inside another", function()
    support.raises("no luck", moe.profile, error, "no luck")
    support.raises("being taken already", moe.profile, moe.profile, print)
    assert.same({}, moe.profile(function() end).operations)
  end)

  it_if(support.emulator, "has its names on the GPU's launches as NVTX ranges", function()
    local ffi = require "ffi"
    ffi.cdef "const char *cuda_emu_take_ranges(void);"
    local x = moe.ones({ 2 }, { device = "cuda", requires_grad = true })
    support.emulator.cuda_emu_take_ranges()
    x:exp():backward(x:detach())
    assert.matches("^%(exp%)%(exp backward%)", ffi.string(support.emulator.cuda_emu_take_ranges()))
  end)
end)
