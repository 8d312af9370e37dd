-- Quantized weights give what their values give as ordinary weights on the reference device.
local moe = require "moe"
local quantized = require "spec.support.quantized"
local support = require "spec.support"

local each = support.on_each_device(it)

local function agree(got, wanted, dtype)
  assert.equal(#wanted, #got)
  for i, want in ipairs(wanted) do
    local error = (got[i]:to("cpu"):float() - want:to("cpu")):abs():max():item()
    local bound = (dtype == "bfloat16" and 3e-2 or 2e-5) * want:abs():max():item()
    assert(error <= bound, ("result %d is off by %g, and may be by %g"):format(i, error, bound))
  end
end

-- `build(dtype)` makes a module, and `run(module, dtype)` lists results.
local function compare(encoding, dtype, build, run)
  local module, plain = build(dtype), support.on("reference", build, "float32")
  local twins = plain:state_dict()
  for name, parameter in module:named_parameters() do
    local is_matrix = name:find("weight$") or name:find("^w_")
    twins[name]:detach():copy_(is_matrix and quantized.encode(parameter, encoding) or parameter:detach())
    assert.equal(is_matrix and encoding or nil, parameter:encoding())
  end
  agree(run(module, dtype), support.on("reference", run, plain, "float32"), dtype)
end

-- MXFP4 has only whole blocks.
local function width_for(encoding, width) return encoding == "mxfp4" and math.ceil(width / 32) * 32 or width end

for number, encoding in ipairs(quantized.ENCODINGS) do
  local dtypes = number % 2 == 0 and { "float32", "bfloat16" } or { "bfloat16", "float32" }

  describe(encoding .. " weights", function()
    each("dequantize exactly", function()
      for _, inputs in ipairs { 1, 33, 1100 } do
        local weight = moe.nn.Linear(width_for(encoding, inputs), 3).weight
        local values = quantized.encode(weight, encoding)
        assert.is_true(weight:dequantize():to("cpu"):equal(values))
        assert.is_true(weight:dequantize(2):to("cpu"):equal(values:at(2)))
      end
    end)

    each("serve a linear layer, with few rows and with many", function()
      for i, sizes in ipairs { { 7, 1096, 16 }, { 1, 77, 5 }, { 13, 168, 136 }, { 9, 35, 67 } } do
        local rows, inputs, outputs = sizes[1], width_for(encoding, sizes[2]), sizes[3]
        compare(
          encoding,
          dtypes[i % 2 + 1],
          function(dtype) return moe.nn.Linear(inputs, outputs, { dtype = dtype }) end,
          function(layer, dtype) return quantized.both_passes(layer, { rows, inputs }, dtype, layer) end
        )
      end
    end)

    each("serve the experts, fused and step by step", function()
      local cases = {
        { tokens = 2, d_model = 64, d_ff = 72, activation = "silu", gated = true },
        { tokens = 17, d_model = 37, d_ff = 70, activation = "swiglu" },
        { tokens = 11, d_model = 40, d_ff = 32, activation = moe.tanh },
      }
      for i, case in ipairs(cases) do
        local d_model, d_ff = width_for(encoding, case.d_model), width_for(encoding, case.d_ff)
        local function build(dtype)
          local options = { d_model = d_model, d_ff = d_ff, num_experts = 3, bias = true, dtype = dtype }
          options.activation, options.gated = case.activation, case.gated
          return moe.Experts(options)
        end
        compare(encoding, dtypes[i % 2 + 1], build, function(experts, dtype)
          local plan, weights = quantized.plan(case.tokens, 3, 2)
          local function run(x) return experts(x, plan, { recompute = i == 2 }), weights end
          return quantized.both_passes(experts, { case.tokens, d_model }, dtype, run)
        end)
      end
    end)
  end)
end

describe("a quantized table", function()
  each("serves look-ups and the fused loss", function()
    compare("int8", "float32", function() return moe.nn.Embedding(21, 40) end, function(table, dtype)
      local ids = moe.randint(21, { 2, 130 }, { device = "cpu", seed = 3 }):to(moe.default_device())
      return quantized.both_passes(
        table,
        { 2, 130, 40 },
        dtype,
        function(x) return moe.linear_cross_entropy(0.1 * (x + table(ids)), table.weight, ids) end
      )
    end)
  end)

  each("reports a bad id", function()
    local table = moe.quantize(moe.nn.Embedding(4, 8), "int8")
    support.raises("4", table, moe.tensor({ 4 }, { dtype = "int64" }))
  end)
end)

describe("the CPU's quantized kernels", function()
  local SCRIPT = [[
    local moe, core = require "moe", require "moe.core"
    local quantized, checksum, worst = require "spec.support.quantized", 0, 0
    for _, encoding in ipairs(quantized.ENCODINGS) do
      local layer = moe.nn.Sequential(moe.nn.Linear(1120, 192), moe.nn.Linear(192, 70))
      local experts = moe.Experts { d_model = 160, d_ff = 288, num_experts = 3, gated = true }
      local plain_layer, plain_experts = layer:clone(), experts:clone()
      for i = 1, 2 do plain_layer[i].weight:detach():copy_(quantized.encode(layer[i].weight, encoding)) end
      for _, key in ipairs { "w_gate", "w_up", "w_down" } do
        plain_experts[key]:detach():copy_(quantized.encode(experts[key], encoding))
      end
      for _, rows in ipairs { 7, 300 } do
        local plan = quantized.plan(rows, 3, 2)
        local function run(dense, stacked)
          local results = quantized.both_passes(dense, { rows, 1120 }, "float32", dense)
          local more = quantized.both_passes(stacked, { rows, 160 }, "float32", function(x)
            return stacked(x, plan:with_weights(plan.weights:detach()))
          end)
          return { results[1], results[2], more[1], more[2] }
        end
        local wanted = run(plain_layer, plain_experts)
        for i, got in ipairs(run(layer, experts)) do
          checksum = core.crc32(checksum, (core.encode(got)))
          local error = ((got - wanted[i]):abs():max() / wanted[i]:abs():max()):item()
          worst = (error > worst or error ~= error) and error or worst
        end
      end
    end
    -- In bfloat16, rows may be rounded to integers. These sizes end in part of a vector, a block or a tile.
    local worst_rounded, BFLOAT16 = 0, { dtype = "bfloat16" }
    local function compare(got, want)
      checksum = core.crc32(checksum, (core.encode(got)))
      local error = ((got:float() - want):abs():max() / want:abs():max()):item()
      worst_rounded = (error > worst_rounded or error ~= error) and error or worst_rounded
    end
    local SIZES = { { 1, 96 }, { 3, 736 }, { 8, 4200 }, { 2, 4896 }, { 9, 70 }, { 40, 300 }, { 171, 1130 } }
    for _, encoding in ipairs { "int4", "int8" } do
      for _, sizes in ipairs(SIZES) do
        local layer = moe.quantize(moe.nn.Linear(sizes[2], 37, BFLOAT16), encoding)
        local x = moe.randn(sizes, BFLOAT16)
        compare(layer(x), moe.linear(x:float(), layer.weight:dequantize():float(), layer.bias:float()))
        x[1]:narrow(1, 5, 1):fill_(0 / 0)
        assert(layer(x)[1]:isnan():all():item() and layer(x):isnan():sum():item() == 37)
      end
      local options = { d_model = 96, d_ff = 610, num_experts = 3, gated = true, bias = true, dtype = "bfloat16" }
      local experts = moe.Experts(options)
      local plain = experts:clone():to("float32")
      for _, key in ipairs { "w_gate", "w_up", "w_down" } do
        plain[key]:detach():copy_(quantized.encode(experts[key], encoding))
      end
      for _, rows in ipairs { 10, 330 } do
        local x, plan = moe.randn({ rows, 96 }, BFLOAT16), quantized.plan(rows, 3, 2)
        compare(experts(x, plan), plain(x:float(), plan))
      end
      -- The largest codes times the largest inputs, of either sign, overflow no partial sum.
      for _, case in ipairs { { 1, 1, 1 }, { 1, -1, 1 }, { -1, 1, 1 }, { -1, -1, 1 }, { 1, 1, 9 }, { 1, -1, 9 } } do
        local layer = moe.nn.Linear(64, 3, { dtype = "bfloat16", bias = false })
        layer.weight:detach():fill_(case[1]):narrow(2, 1, 1):fill_(0)
        local x = moe.ones({ case[3], 64 }, BFLOAT16) * case[2]
        compare(moe.quantize(layer, encoding)(x), moe.linear(x:float(), layer.weight:dequantize():float()))
      end
    end
    print(checksum, worst < 2e-5 and worst_rounded < 2e-2)
  ]]
  SCRIPT = 'package.path = "./?/init.lua;" .. package.path\n' .. SCRIPT

  it("are right in each instruction set, and the same for any number of threads", function()
    for _, set in ipairs { "portable", "avx2", "avx512" } do
      local function run(threads)
        return support.shell(("MOE_CPU_ISA=%s MOE_THREADS=%d luajit -e %s"):format(set, threads, support.quote(SCRIPT)))
      end
      local output = run(1)
      if not output:find("on this processor it must be") then
        assert.matches("^%d+\ttrue\n$", output)
        assert.equal(output, (run(3)))
      end
    end
  end)
end)
