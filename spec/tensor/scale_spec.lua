-- Long runs and large sizes. MOE_THOROUGH=1 runs them in full.
local moe = require "moe"
local support = require "spec.support"

local MIB = 2 ^ 20

describe("memory under changing batch sizes", function()
  local function long_run(steps, count, ballast)
    local command = ("MOE_DEVICE=cpu luajit spec/support/long_run.lua %d %d %d"):format(steps, count, ballast)
    local output, status = support.shell(command)
    local reports = {}
    for resident, pool, peak, kept, heap in output:gmatch(("(%d+)%s"):rep(5)) do
      reports[#reports + 1] =
        { resident = resident + 0, pool = pool + 0, peak = peak + 0, kept = kept + 0, heap = heap + 0 }
    end
    assert(status == 0 and #reports == count, output)
    if support.thorough then print("\n" .. output) end
    return reports
  end

  local steps = support.thorough and 20000 or support.sanitized and 100 or 200

  for name, ballast in pairs { small = 0, large = support.thorough and 200 or 4 } do
    it(("is flat over %d steps, with a %s Lua heap"):format(steps, name), function()
      local reports = long_run(steps, support.thorough and 10 or 2, ballast)
      local first, middle, last = reports[1], reports[#reports / 2], reports[#reports]
      for _, report in ipairs(reports) do
        assert.equal(first.kept, report.kept)
        assert.is_true(math.abs(report.heap - first.heap) < 2048)
        -- The limit at which the bindings collect, with room for what one step holds while they do.
        assert.is_true(report.peak < 4 * report.heap + 16 * MIB + 8 * MIB)
      end
      if support.thorough then
        assert.is_true(last.pool < 1.1 * middle.pool and last.resident < 1.1 * middle.resident)
        assert.is_true(last.resident - last.pool < 1.05 * (middle.resident - middle.pool) + MIB)
      end
    end)
  end
end)

describe("a batch", function()
  -- In full, the routed rows have more than 2^31 elements, and the test needs 12 GB.
  local TOKENS, WIDTH, TOP_K, LAST = support.thorough and 33000 or 33, 8192, 8, 16

  local function last_tokens(layer, x)
    x = x:detach():requires_grad_()
    local y, plan = layer(x)
    assert.equal(TOP_K * #x, plan.counts:sum():item())
    y:backward(x:detach())
    return { y:detach():narrow(1, -LAST, LAST):clone(), x.grad:narrow(1, -LAST, LAST):clone() }
  end

  local function compare()
    moe.seed(1)
    local options = { d_model = WIDTH, d_ff = 8, num_experts = 8, bias = true, dtype = "bfloat16" }
    options.policy = moe.policy.topk { top_k = TOP_K, aux_loss_coef = 0 }
    local layer, x = moe.nn.MoE(options), moe.randn({ TOKENS, WIDTH }, { dtype = "bfloat16" })
    local got = last_tokens(layer, x)
    for i, want in ipairs(last_tokens(layer, x:narrow(1, -LAST, LAST))) do
      local size = want:float():abs():mean():item()
      assert.is_true(size > 0)
      support.close(got[i], want, 2 ^ -7, size)
    end
  end

  for _, device in ipairs(support.devices) do
    -- The emulator is too slow for it, and has spec/backends/emulator/far_offsets.lua instead.
    local test = device == "cuda" and support.emulator and pending or it
    test(("of %d wide tokens gives the last ones what they get alone #%s"):format(TOKENS, device), function()
      support.on(device, compare)
      support.memory_at_rest()
      moe.empty_cache(device)
    end)
  end
end)
