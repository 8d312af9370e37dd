-- Results recorded from other implementations. Each file's metadata names its source.
local json = require "dkjson"
local kinds = require "spec.reference.kinds"
local support = require "spec.support"

local paths, names = kinds.list("spec/fixtures/cases")

describe("the recorded case", function()
  for _, name in ipairs(names) do
    support.on_each_device(it)(name, function()
      local results, case, metadata = kinds.replay(paths[name])
      local rtol, atol = tonumber(metadata.rtol), tonumber(metadata.atol)
      assert.truthy(next(results))
      -- Another placement may be as good as the recorded one.
      if metadata.kind == "balance" then
        local bar = math.max(case["out.imbalance_after"]:item(), json.decode(metadata.options).tolerance) + atol
        assert.is_true(results["out.imbalance_after"]:item() <= bar)
        case = { ["out.imbalance_before"] = case["out.imbalance_before"] }
      end
      -- A cache may miss less often than the recorded one.
      if metadata.kind == "embedding_hits" then
        for _, key in ipairs { "out.lfu.total_misses", "out.dataset.total_misses" } do
          assert.is_true(results[key]:item() <= case[key]:item() * (1 + rtol))
        end
        case = { ["out.distinct"] = case["out.distinct"] }
      end
      case["out.column_bounds"] = nil -- Only several ranks have them.
      for key, want in pairs(case) do
        if key:match("^out%.") then
          local ok, problem =
            pcall(support.close, results[key], want, want.dtype == "float32" and rtol or 0, atol / rtol)
          assert(ok, key .. ": " .. tostring(problem))
        end
      end
    end)
  end
end)
