-- The Tensor userdata's fields and operators. Its methods come from the runtime and from the files beside this one.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local format = require "moe.tensor.format"
local subscript = require "moe.tensor.subscript"
require "moe.tensor.compose"
require "moe.tensor.grad_hooks"
require "moe.tensor.linalg"
require "moe.tensor.rearrange"
require "moe.tensor.statistics"
require "moe.tensor.stored_weights"

local Tensor, metatable = core.Tensor, core.Tensor_metatable

local getters = {
  dtype = core.dtype,
  device = core.device,
  grad = core.grad,
  requires_grad = core.requires_grad,
  is_leaf = core.is_leaf,
}

local setters = {
  grad = core.set_grad,
  requires_grad = function(tensor, required)
    tensor:requires_grad_(check.value("tensor", "requires_grad", "boolean", required))
  end,
}

function metatable.__index(tensor, key)
  local method = Tensor[key]
  if method then return method end
  if type(key) ~= "string" then return subscript.read(tensor, key) end
  return getters[key] and getters[key](tensor)
end

function metatable.__newindex(tensor, key, value)
  if type(key) ~= "string" then return subscript.write(tensor, key, value) end
  if not setters[key] then check.fail("tensor: cannot set '%s'; only grad and requires_grad can be set", key) end
  setters[key](tensor, value)
end

metatable.__add, metatable.__sub, metatable.__mul, metatable.__div = Tensor.add, Tensor.sub, Tensor.mul, Tensor.div
metatable.__pow, metatable.__mod = Tensor.pow, Tensor.remainder
metatable.__tostring = format

-- Lua passes the operand twice.
function metatable.__unm(tensor) return Tensor.neg(tensor) end

function metatable.__len(tensor) return tensor:size(1) end

-- Lua would turn the mask into a plain `true`.
function metatable.__lt() check.fail("tensors cannot be compared with < or >; use :lt(), :le(), :gt() or :ge()") end
metatable.__le = metatable.__lt

-- The methods that are written in C, by their number of parameters with the tensor itself.
local IN_C = {
  [[abs ceil clone contiguous cos data_ptr detach dim erf exp expm1 floor gelu grad_rows is_contiguous item log log1p
    neg nonzero numel placement relu retain_grad round rsqrt shape sigmoid sign silu sin softplus sqrt stride tanh
    to_dlpack to_dlpack_versioned totable version]],
  [[add add_ copy_ cumsum div div_ eq fill_ floor_divide ge gt le log_softmax lt matmul maximum minimum mul mul_ ne
    one_hot pow remainder requires_grad_ size softmax sub sub_ unsqueeze]],
  "argmax argmin at gather index_select logsumexp max mean min select sort split sum transpose",
  "index_add narrow scatter scatter_add topk",
}

local counts = {}
for count, names in ipairs(IN_C) do
  for name in names:gmatch("%S+") do
    counts[name] = count
  end
end
arguments.limit(Tensor, counts)

return Tensor
