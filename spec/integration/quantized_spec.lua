-- FP8 and MXFP4 weights beside transformers' dequantization, bit for bit. quantized_peer.py writes the cases.
local check = require "moe.util.check"
local checkpoints = require "spec.support.checkpoints"
local core = require "moe.core"
local moe = require "moe"
local quantized = require "moe.hf.quantized"
local sources = require "moe.hf.sources"
local python = require "spec.support.python"
local support = require "spec.support"
local with_weights = require "moe.hf.weights"

local function compare(folder, weights)
  for _, dtype in ipairs { "float32", "bfloat16" } do
    local wanted = moe.safetensors.load(("%s/%s.safetensors"):format(folder, dtype))
    assert.same(check.sorted_keys(wanted), weights:names())
    for name, want in pairs(wanted) do
      local got = moe.empty(want:shape(), { dtype = dtype })
      weights:expect(name, want:shape())
      weights:read_run(name, 0, got)
      assert(core.encode(got) == core.encode(want), ("%s differs in %s"):format(name, dtype))
    end
  end
end

describe("quantized weights", function()
  it("widen to the values of transformers", function()
    local root = support.scratch_folder(finally)
    python.run("quantized_peer.py", root)
    for _, case in ipairs { "fine_grained", "mxfp4", "compressed_experts" } do
      local folder = root .. "/" .. case
      local config = checkpoints.read_json(folder .. "/config.json")
      with_weights(
        sources.open("test", folder, {}),
        nil,
        function(weights) compare(folder, quantized.wrap(weights, "config.json", config)) end
      )
    end
  end)
end)
