-- FP8 and MXFP4 checkpoints, against the formats' definitions an element at a time.
local checkpoints = require "spec.support.checkpoints"
local core = require "moe.core"
local json = require "dkjson"
local moe = require "moe"
local quantized = require "moe.hf.quantized"
local slices = require "moe.formats.slices"
local sources = require "moe.hf.sources"
local support = require "spec.support"
local with_weights = require "moe.hf.weights"

local equal, raises = support.equal, support.raises

local function count_of(shape) return moe.empty(shape):numel() end

local function stored_as(dtype, tensor) return { dtype = dtype, shape = tensor:shape(), values = tensor } end

-- No byte is a NaN of E4M3.
local function codes(dtype, shape)
  return stored_as(dtype, (moe.randint(127, shape) + 128 * moe.randint(2, shape)):to("uint8"))
end

local function exponents(dtype, shape) return stored_as(dtype, (moe.randint(20, shape) + 115):to("uint8")) end
local function scales(shape) return stored_as("F32", moe.rand(shape) + 0.1) end

local function with_file(tensors, config, use)
  local folder, header, data = support.shell("mktemp -d"):match("[^\n]+"), {}, ""
  for name, tensor in pairs(tensors) do
    local bytes = core.encode(tensor.values)
    local shape = setmetatable(tensor.shape, { __jsontype = "array" })
    header[name] = { dtype = tensor.dtype, shape = shape, data_offsets = { #data, #data + #bytes } }
    data = data .. bytes
  end
  local text = json.encode(header)
  support.write_file(
    folder .. "/model.safetensors",
    core.encode(moe.tensor(#text, { dtype = "int64" })) .. text .. data
  )
  local source = sources.open("test", folder, {})
  local ok, result = pcall(
    with_weights,
    source,
    nil,
    function(weights) return use(quantized.wrap(weights, "config.json", config), weights) end
  )
  support.shell("rm -r " .. support.quote(folder))
  if not ok then error(result, 0) end
  return result
end

local function e4m3(byte)
  local sign, exponent, fraction = byte < 128 and 1 or -1, math.floor(byte / 8) % 16, byte % 8 / 8
  return sign * (exponent == 0 and fraction * 2 ^ -6 or (1 + fraction) * 2 ^ (exponent - 7))
end

local function e2m1(bits)
  local sign, exponent, fraction = bits < 8 and 1 or -1, math.floor(bits / 2) % 4, bits % 2 / 2
  return sign * (exponent == 0 and fraction or (1 + fraction) * 2 ^ (exponent - 1))
end

local function scaled(values, shape, scale, block)
  local factors, rows, columns = scale.values:reshape(-1):totable(), shape[#shape - 1], shape[#shape]
  local down, across = math.ceil(rows / block[1]), math.ceil(columns / block[2])
  for i = 0, #values - 1 do
    local matrix, row, column = math.floor(i / (rows * columns)), math.floor(i / columns) % rows, i % columns
    local at = (matrix * down + math.floor(row / block[1])) * across + math.floor(column / block[2])
    local factor = factors[at % #factors + 1]
    values[i + 1] = values[i + 1] * (scale.values.dtype == "uint8" and 2 ^ (factor - 127) or factor)
  end
  return moe.tensor(values, { dtype = "float32" }):view(shape)
end

local function widened(weight, scale, block)
  local values = weight.values:reshape(-1):totable()
  for i, byte in ipairs(values) do
    values[i] = e4m3(byte)
  end
  return scaled(values, weight.shape, scale, block)
end

local function read(weights, name, dtype)
  weights:expect(name)
  local tensor = moe.empty(weights:header(name).shape, { dtype = dtype })
  weights:read_run(name, 0, tensor)
  return tensor
end

local FP8, MXFP4 = { quant_method = "fp8", weight_block_size = { 4, 8 } }, { quant_method = "mxfp4" }

local function compressed(weights, others)
  weights.type, weights.num_bits = weights.type or "float", weights.num_bits or 8
  local config = others or {}
  config.quant_method, config.config_groups = "compressed-tensors", { group_0 = { weights = weights } }
  config.format, config.quantization_status = config.format or "float-quantized", "compressed"
  return config
end

describe("a quantized checkpoint", function()
  it("shows each weight under its plain name, and hides the scales", function()
    local tensors = {
      ["a.weight"] = codes("F8_E4M3", { 6, 10 }),
      ["a.weight_scale_inv"] = exponents("F8_E8M0", { 2, 2 }),
      ["a.activation_scale"] = scales {},
      ["norm.weight"] = scales { 6 },
      ["norm.scale"] = scales { 1 },
    }
    with_file(tensors, FP8, function(weights)
      assert.same({ "a.weight", "norm.scale", "norm.weight" }, weights:names())
      assert.same({ "BF16", { 6, 10 } }, { weights:header("a.weight").dtype, weights:header("a.weight").shape })
      assert.is_nil(weights:header("a.weight_scale_inv"))
      assert.equal(6 * 10 * 2 + 7 * 4, weights:bytes())
      equal(read(weights, "norm.weight"), tensors["norm.weight"].values)
      assert.is_true(weights:are_equal("a.weight", "a.weight"))
      assert.is_false(weights:are_equal("a.weight", "norm.weight"))
      raises(
        "a.weight has shape [6, 10], but config.json needs [10, 6]",
        weights.expect,
        weights,
        "a.weight",
        { 10, 6 }
      )
    end)
  end)

  it("widens FP8 by block, by channel and by tensor", function()
    local per_tensor = { quant_method = "fp8", weight_block_size = false, activation_scheme = "static" }
    for _, case in ipairs {
      { FP8, { 8, 16 }, scales { 2, 2 }, { 4, 8 } },
      { FP8, { 6, 19 }, scales { 2, 3 }, { 4, 8 } },
      { FP8, { 6, 16 }, exponents("F8_E8M0", { 2, 2 }), { 4, 8 } },
      { FP8, { 3, 16 }, exponents("U8", { 3, 4 }), { 1, 4 } },
      { FP8, { 3, 6, 9 }, scales { 3, 2, 2 }, { 4, 8 } },
      { per_tensor, { 6, 9 }, scales {}, { 6, 9 } },
      { per_tensor, { 3, 6, 9 }, scales { 3 }, { 6, 9 } },
      { per_tensor, { 3, 6, 9 }, scales { 1 }, { 6, 9 } },
      { per_tensor, { 3, 6, 9 }, scales { 3, 2, 1 }, { 3, 9 } },
      { compressed { strategy = "channel" }, { 6, 6 }, scales { 6, 1 }, { 1, 6 } },
      { compressed { strategy = "tensor" }, { 6, 9 }, scales { 1 }, { 6, 9 } },
      { compressed { strategy = "block", block_structure = { 4, 8 } }, { 6, 9 }, scales { 2, 2 }, { 4, 8 } },
    } do
      local config, shape, scale, block = unpack(case)
      local weight, suffix = codes("F8_E4M3", shape), config.quant_method == "fp8" and "_scale_inv" or "_scale"
      with_file({ w = weight, ["w" .. suffix] = scale }, config, function(weights)
        equal(read(weights, "w"), widened(weight, scale, block))
        equal(read(weights, "w", "bfloat16"), widened(weight, scale, block):to("bfloat16"))
      end)
    end
  end)

  support.on_each_device(it)("reads any run or slice of FP8 and MXFP4", function()
    local fp8, grid = codes("F8_E4M3", { 3, 6, 20 }), scales { 3, 2, 3 }
    local blocks, powers, halves = codes("U8", { 3, 6, 2, 16 }), exponents("U8", { 3, 6, 2 }), {}
    for i, byte in ipairs(blocks.values:view(-1):totable()) do
      halves[2 * i - 1], halves[2 * i] = e2m1(byte % 16), e2m1(math.floor(byte / 16))
    end
    local packed = scaled(halves, { 3, 6, 64 }, powers, { 1, 32 })
    for _, case in ipairs {
      { { w = fp8, w_scale_inv = grid }, FP8, "read_run", widened(fp8, grid, { 4, 8 }) },
      { { w_blocks = blocks, w_scales = powers }, MXFP4, "read_transposed_run", packed },
      { { w_blocks = blocks, w_scales = powers }, MXFP4, "read_run", packed:transpose(2, 3):contiguous() },
    } do
      local tensors, config, method, want = unpack(case)
      with_file(tensors, config, function(weights)
        local function run(offset, shape, slice)
          local got = moe.empty(shape)
          weights[method](weights, "w", offset, got, slice)
          return got
        end
        local matrix = want[2]:shape()
        assert.same({ "w" }, weights:names())
        equal(run(0, want:shape()), want)
        equal(run(107, { 200 }), want:view(-1):narrow(1, 108, 200))
        local slice = { whole = matrix, dim = 2, first = 3, length = 2, blocks = 1 }
        equal(run(count_of(matrix), { matrix[1], 2 }, slice), want[2]:narrow(2, 3, 2))
      end)
    end
  end)

  it("reads only the expert that is asked for, in bounded pieces", function()
    local rows = slices.PIECE_ELEMENTS / 1024 + 4
    local ones = stored_as("F8_E4M3", moe.full({ 2, rows, 1024 }, 0x38, { dtype = "uint8" }))
    local grid = scales { 2, rows / 4, 128 }
    with_file({ w = ones, w_scale_inv = grid }, FP8, function(weights, stored)
      local read_bytes, reads, expert = stored.read_bytes, {}, moe.empty { rows, 1024 }
      function stored.read_bytes(self, name, offset, count)
        if name == "w" then table.insert(reads, { offset / 1024, count / 1024 }) end
        return read_bytes(self, name, offset, count)
      end
      weights:read_run("w", expert:numel(), expert)
      assert.same({ { rows, rows - 4 }, { 2 * rows - 4, 4 } }, reads)
      assert.is_true(expert:equal(grid.values[2]:repeat_interleave(4, 1):repeat_interleave(8, 2)))
    end)
  end)

  it("refuses by name what it does not read", function()
    for cause, config in pairs {
      ["'gptq'"] = { quant_method = "gptq" },
      ["'bitsandbytes'"] = { load_in_4bit = true },
      ["fmt must be"] = { quant_method = "fp8", fmt = "e5m2" },
      ["expert_dtype"] = { quant_method = "fp8", expert_dtype = "fp4" },
      ["weight_block_size"] = { quant_method = "fp8", weight_block_size = { 128, 0 } },
      ["'pack-quantized'"] = compressed({}, { format = "pack-quantized" }),
      ["type must be 'float', not 'int'"] = compressed { type = "int" },
      ["'group'"] = compressed { group_size = 32 },
      ["symmetric"] = compressed { symmetric = false },
      ["kv_cache_scheme"] = compressed({}, { kv_cache_scheme = { num_bits = 8 } }),
    } do
      raises({ "config.json: quantization_config", cause }, quantized.wrap, {}, "config.json", config)
    end
    local unknown = { quant_method = "mxfp4", bits = 3 }
    assert.matches("'bits'", (checkpoints.warnings(with_file, { w = scales { 1 } }, unknown, tostring)))
  end)

  it("names a weight that its scales do not fit", function()
    local weight, blocks = codes("F8_E4M3", { 6, 10 }), codes("U8", { 2, 3, 2, 16 })
    for cause, case in pairs {
      ["lacks the tensor w_scale_inv"] = { { w = weight }, FP8 },
      ["w_scale_inv has shape [4, 2]"] = { { w = weight, w_scale_inv = scales { 4, 2 } }, FP8 },
      ["w_scale has shape [1, 10]"] = {
        { w = weight, w_scale = scales { 1, 10 } },
        compressed { strategy = "channel" },
      },
      ["w is I8"] = { { w = codes("I8", { 6, 10 }), w_scale_inv = scales { 1 } }, FP8 },
      ["w is F8_E5M2"] = { { w = codes("F8_E5M2", { 6, 10 }), w_scale_inv = scales { 1 } }, FP8 },
      ["the type I8"] = { { w = weight, w_scale_inv = codes("I8", { 1 }) }, FP8 },
      ["lacks the tensor w_scales"] = { { w_blocks = blocks }, MXFP4 },
      ["w_scales has shape [2, 3, 1]"] = { { w_blocks = blocks, w_scales = exponents("U8", { 2, 3, 1 }) }, MXFP4 },
      ["MXFP4 needs U8"] = { { w_blocks = codes("U8", { 2, 3, 32 }) }, MXFP4 },
    } do
      raises(cause, with_file, case[1], case[2], function(weights) weights:expect("w") end)
    end
  end)
end)
