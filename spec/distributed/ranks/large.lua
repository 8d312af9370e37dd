-- Tensors of more than 2^31 bytes, and files of many pieces:  large.lua FOLDER
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"

local world = moe.parallel.init().world

local function marked(count, value)
  local x = moe.zeros({ count }, { dtype = "int64" })
  x[1]:fill_(value)
  x[-1]:fill_(value + 1)
  return x
end

local function check_marks(x, first, last)
  assert.same({ first, last, first + last }, { x[1]:item(), x[-1]:item(), x:sum():item() })
  x:free()
end

if arg[2] == "huge" then
  harness.test("more than 2^31 bytes", function()
    local count = 2 ^ 28 + 3
    local x = marked(count, 10 * (world.rank + 1))
    check_marks(world:all_reduce(x), 30, 32)
    check_marks(world:broadcast(x, { root = 1 }), 20, 21)
    local theirs = 10 * (2 - world.rank)
    check_marks(
      world:all_to_all(x, { send_sizes = { world.rank * count, (1 - world.rank) * count } }),
      theirs,
      theirs + 1
    )
  end)
end

harness.test("slices that take many pieces of a file", function()
  local function build(layout, seed)
    moe.parallel.init(layout)
    moe.seed(seed)
    return moe.Experts { d_model = 700, d_ff = 801, num_experts = 2, activation = "swiglu" }
  end
  local whole = build({}, 1):state_dict()
  for i, layouts in ipairs { { { expert = 2 }, { tensor = 2 } }, { { tensor = 2 }, { expert = 2 } } } do
    moe.save(arg[1], { experts = build(layouts[1], 1) })
    local loaded = build(layouts[2], 1 + i)
    moe.load(arg[1], { experts = loaded })
    for name, part in pairs(loaded:state_dict()) do
      assert.is_true(part:equal(harness.part_of(whole[name], part)))
    end
  end
end)

harness.finish()
