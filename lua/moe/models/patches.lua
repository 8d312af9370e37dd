local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"

local function pair(name, size)
  if type(size) ~= "table" then size = { size, size } end
  return check.value("Patches", name, "count", size[1]), check.value("Patches", name, "count", size[2])
end

---Cuts images into patches, row by row, and maps each to a token. Pixels left over at the edges are unused.
---@class moe.models.Patches: moe.Module
---@field weight moe.Tensor [d_model, channels, patch height, patch width]
---@field bias moe.Tensor
---@field picture integer[] [channels, height, width]
---@field rows integer
---@field columns integer
---@overload fun(images: moe.Tensor): moe.Tensor
local Patches = Module:extend("Patches")

function Patches:init(o)
  local height, width = pair("img_size", o.img_size)
  local patch_height, patch_width = pair("patch_size", o.patch_size)
  self.picture = { o.in_chans, height, width }
  self.rows, self.columns = math.floor(height / patch_height), math.floor(width / patch_width)
  if self.rows * self.columns == 0 then check.fail("Patches: patch_size is larger than img_size") end
  local bound = (o.in_chans * patch_height * patch_width) ^ -0.5
  self.weight = parameter.placed(o, { o.d_model, o.in_chans, patch_height, patch_width }, { uniform = bound })
  self.bias = parameter.placed(o, { o.d_model }, { uniform = bound })
end

---@nodoc
function Patches:forward(images)
  local shape, wanted = check.value("Patches", "the input", "tensor", images):shape(), table.concat(self.picture, ", ")
  if #shape ~= 4 or table.concat(shape, ", ", 2) ~= wanted or not images:is_floating_point() then
    check.fail(
      "Patches: the input must be floats [batch, %s], not %s %s",
      wanted,
      images.dtype,
      check.shape_text(shape)
    )
  end
  local _, channels, height, width = unpack(self.weight:shape())
  local patches = images
    :narrow(3, 1, self.rows * height)
    :narrow(4, 1, self.columns * width)
    :reshape(shape[1], channels, self.rows, height, self.columns, width)
    :permute(1, 3, 5, 2, 4, 6)
    :reshape(shape[1], self.rows * self.columns, channels * height * width)
  return core.linear(patches:to(self.weight.dtype), self.weight:flatten(2), self.bias)
end

function Patches:summary() return ("%d x %d"):format(self.rows, self.columns) end

return Patches --[[@as fun(options: table): moe.models.Patches]]
