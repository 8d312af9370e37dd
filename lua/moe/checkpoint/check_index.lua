-- The form of a checkpoint's index. Its checksum shows damage, but not that some other program has written it.
local check = require "moe.util.check"

---Returns what an index holds, or raises.
---@param path string
---@param index any
---@return table
return function(path, index)
  local function expect(name, kind, value) return check.value(path, name, kind, value) end
  local function expect_integers(name, list)
    for key in pairs(expect(name, "table", list)) do
      expect("each of " .. name, "integer", type(key) == "number" and list[key] or nil)
    end
  end
  for stem, file in pairs(expect("files", "table", expect("the index", "table", index).files)) do
    expect(expect("a file's name", "string", stem) .. "'s bytes", "natural", expect(stem, "table", file).bytes)
  end
  for rank = 1, math.max(1, #expect("ranks", "table", index.ranks)) do
    expect_integers("random", expect("each rank", "table", index.ranks[rank]).random)
  end
  for _, sets in pairs(expect("balance", "table", index.balance)) do
    for _, set in pairs(expect("a model's balance", "table", sets)) do
      expect_integers("load", expect("a layer's balance", "table", set).load)
      expect_integers("seated", set.seated)
    end
  end
  return index
end
