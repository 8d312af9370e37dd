-- Einstein summation, as matmuls of two operands at a time from the left.
local check = require "moe.util.check"
local core = require "moe.core"

-- A term is a tensor with a label for each dimension. Letters are strings, and the dimensions of an ellipsis are the
-- numbers -1, -2, ... from its end, so that they broadcast.

local function labels_of(text, ellipsis_length)
  local labels = {}
  for label in text:gsub("%.%.%.", "."):gmatch(".") do
    for d = label == "." and ellipsis_length or 0, 1, -1 do
      labels[#labels + 1] = -d
    end
    labels[#labels + 1] = label ~= "." and label or nil
  end
  return labels
end

local function check_subscripts(text, equation)
  if not text:gsub("%.%.%.", "", 1):find("^%a*$") then
    check.fail("einsum: cannot read %s; each part has letters and at most one '...'", check.describe(equation))
  end
end

local function position_of(labels, wanted)
  for position, label in ipairs(labels) do
    if label == wanted then return position end
  end
end

local function filtered(labels, keeps)
  local kept = {}
  for _, label in ipairs(labels) do
    kept[#kept + 1] = keeps(label) and label or nil
  end
  return kept
end

local function joined(...)
  local all = {}
  for _, labels in ipairs { ... } do
    for _, label in ipairs(labels) do
      all[#all + 1] = label
    end
  end
  return all
end

local function arranged(term, labels)
  local order = {}
  for d, label in ipairs(labels) do
    order[d] = position_of(term.labels, label)
  end
  return term.tensor:permute(order)
end

-- Of a label that comes twice, only the diagonal is left.
local function without_repeats(term)
  for second, label in ipairs(term.labels) do
    local first, tensor = position_of(term.labels, label), term.tensor
    if first < second then
      local size = tensor:size(first)
      if size ~= tensor:size(second) then
        check.fail("einsum: '%s' has sizes %d and %d in one operand", label, size, tensor:size(second))
      end
      local order = {}
      for d = 1, #term.labels do
        if d ~= second then order[#order + 1] = d end
      end
      table.insert(order, first + 1, second)
      table.remove(term.labels, second)
      local ids = core.arange(size, tensor.device) * (size + 1)
      term.tensor = tensor:permute(order):flatten(first, first + 1):index_select(first, ids)
      return without_repeats(term)
    end
  end
  return term
end

local function summed(term, is_needed)
  local dims = {}
  for d, label in ipairs(term.labels) do
    dims[#dims + 1] = not is_needed(label) and d or nil
  end
  return { tensor = dims[1] and term.tensor:sum(dims) or term.tensor, labels = filtered(term.labels, is_needed) }
end

local function sizes_of(labels, sizes)
  local shape, product = {}, 1
  for d, label in ipairs(labels) do
    shape[d], product = sizes[label], product * sizes[label]
  end
  return shape, product
end

-- The term as [first, second, third], each a group of labels.
local function as_batch(term, sizes, ...)
  local labels, shape = joined(...), {}
  for d, group in ipairs { ... } do
    shape[d] = select(2, sizes_of(group, sizes))
  end
  return arranged(term, labels):expand((sizes_of(labels, sizes))):reshape(shape)
end

local function contracted(a, b, sizes, is_needed)
  local function in_a(label) return position_of(a.labels, label) end
  local function in_b(label) return position_of(b.labels, label) end
  a = summed(a, function(label) return is_needed(label) or in_b(label) end)
  b = summed(b, function(label) return is_needed(label) or in_a(label) end)
  local batch = filtered(a.labels, function(label) return in_b(label) and is_needed(label) end)
  local inner = filtered(a.labels, function(label) return not is_needed(label) end)
  local rows = filtered(a.labels, function(label) return not in_b(label) end)
  local columns = filtered(b.labels, function(label) return not in_a(label) end)
  local left, right = as_batch(a, sizes, batch, rows, inner), as_batch(b, sizes, batch, inner, columns)
  local labels = joined(batch, rows, columns)
  return {
    tensor = (inner[1] and left:matmul(right) or left * right):reshape((sizes_of(labels, sizes))),
    labels = labels,
  }
end

local function read_terms(inputs, operands, equation)
  local terms, sizes, uses = {}, {}, {}
  for text in (inputs .. ","):gmatch("(.-),") do
    check_subscripts(text, equation)
    local tensor = check.value("einsum", ("operand %d"):format(#terms + 1), "tensor", operands[#terms + 1])
    local labels = labels_of(text, tensor:dim() - #text:gsub("%.", ""))
    if #labels ~= tensor:dim() then
      check.fail(
        "einsum: '%s' does not fit operand %d, of shape %s",
        text,
        #terms + 1,
        check.shape_text(tensor:shape())
      )
    end
    for d, label in ipairs(labels) do
      local size, known = tensor:size(d), sizes[label] or 1
      if size ~= known and size ~= 1 and known ~= 1 then
        check.fail("einsum: '%s' has size %d and size %d", type(label) == "string" and label or "...", known, size)
      end
      sizes[label], uses[label] = size == 1 and known or size, (uses[label] or 0) + 1
    end
    terms[#terms + 1] = without_repeats { tensor = tensor, labels = labels }
  end
  if #terms < operands.n then
    check.fail("einsum: the equation has %d operands, but %d are given", #terms, operands.n)
  end
  return terms, sizes, uses
end

-- Without an arrow, the result has the ellipsis and then the letters that come once, in alphabetical order.
local function read_output(text, uses, equation)
  local all = check.sorted_keys(uses)
  if not text then
    return filtered(all, function(label) return type(label) == "number" or uses[label] == 1 end)
  end
  check_subscripts(text, equation)
  local labels = labels_of(text, type(all[1]) == "number" and -all[1] or 0)
  for d, label in ipairs(labels) do
    if not uses[label] then check.fail("einsum: the result's '%s' is in no operand", label) end
    if position_of(labels, label) < d then check.fail("einsum: the result has '%s' twice", label) end
  end
  return labels
end

---Sums products over the letters that the result lacks, as in `moe.einsum("tei,eoi->teo", x, w)`. Operands are
---multiplied from the left, so put first those that give a small product.
---@param equation string
---@param ... moe.Tensor
---@return moe.Tensor
return function(equation, ...)
  local text = check.value("einsum", "the equation", "string", equation):gsub("%s", "")
  local inputs, output = text:match("^(.-)%->(.*)$")
  local terms, sizes, uses = read_terms(inputs or text, check.pack(...), equation)
  local labels, result, taken = read_output(output, uses, equation), terms[1], 1
  local function is_needed(label)
    for i = taken + 1, #terms do
      if position_of(terms[i].labels, label) then return true end
    end
    return position_of(labels, label) ~= nil
  end
  while taken < #terms do
    taken = taken + 1
    result = contracted(result, terms[taken], sizes, is_needed)
  end
  return arranged(summed(result, is_needed), labels)
end
