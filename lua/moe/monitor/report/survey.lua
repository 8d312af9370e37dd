-- Which experts the tokens of labelled samples go to: in sum for each class, and patch by patch for a few images.
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local collect = require "moe.routing.collect"
local core = require "moe.core"
local create = require "moe.tensor.create"
local layer_names = require "moe.monitor.report.layer_names"
local meshes = require "moe.distributed.mesh"
local metadata_of = require("moe.routing.plan").metadata

---@class moe.Survey
---@field layers { name: string, routes: moe.Tensor, patches: integer[][][]? }[] Routes by class and expert; and each
---image's leading expert, or -1, by row and column.
---@field images? moe.Tensor uint8 [images, channels, height, width]
---@field labels integer[] The images'.
---@field classes? string[]

-- A layer of the user's own may route anything, so it is no error if its plan does not fit the samples.
local function leave_out(plan, cause)
  local layer = metadata_of(plan).router.layer
  if layer and layer._router then check.fail("survey: %s", cause) end
  check.warn(("survey: %s, so the page leaves that out"):format(cause))
end

-- [samples, tokens of a sample, experts]: 1 plus the size of its weight for each route that was kept, and else 0.
local function dense_routes(plan, samples)
  local experts = plan.experts
  local tokens = plan.tokens or core.arange(plan.num_tokens, experts.device):unsqueeze(2)
  local cells = (tokens * plan.num_experts + experts:maximum(0)):flatten()
  local dense = core.zeros({ plan.num_tokens * plan.num_experts }, "float32", experts.device, 0)
  local marks = (1 + plan.weights:abs()):where(plan.kept, 0):flatten()
  -- Ranks that share a batch each route a run of its tokens.
  local own = dense:index_add(1, cells, marks):view(plan.num_tokens, plan.num_experts):to("cpu")
  local all = meshes.required("survey").shared_batch:all_gather(own, { ragged = true, purpose = "a survey" })
  if #all % samples ~= 0 then
    return leave_out(plan, ("the %d tokens of %s cannot be shared among %d samples"):format(#all, plan.name, samples))
  end
  return all:view(samples, -1, plan.num_experts)
end

local function each_plan(model, inputs, o, visit)
  local plans, names = autograd.no_grad(collect, model, o.prepare(inputs:to(core.device_name()))), {}
  for i, plan in ipairs(plans) do
    names[i] = tostring(plan.name)
  end
  for i, name in ipairs(layer_names(names)) do
    local dense = dense_routes(plans[i], #inputs)
    if dense then visit(i, name, dense, plans[i]) end
  end
end

local function count_routes(model, inputs, labels, o)
  local layers, classes = {}, math.max(o.classes and #o.classes or 0, labels:max():item() + 1)
  local label_batches = labels:split(o.batch_size)
  for batch, part in ipairs(inputs:split(o.batch_size)) do
    each_plan(model, part, o, function(i, name, dense)
      layers[i] = layers[i] or { name = name, routes = core.zeros({ classes, dense:size(3) }, "float32", "cpu", 0) }
      layers[i].routes = layers[i].routes:index_add(1, label_batches[batch], dense:gt(0):sum(2):float())
    end)
  end
  return layers
end

-- The ids of `count` samples: the first of each class, then the second of each, and so on.
local function choose_images(labels, count)
  local seen, turns = {}, labels:totable()
  for i, label in ipairs(turns) do
    seen[label] = (seen[label] or 0) + 1
    turns[i] = seen[label] * 2 ^ 24 + label
  end
  return core.tensor(turns, "int64", "cpu"):argsort():narrow(1, 1, math.min(count, #turns))
end

local function as_bytes(images)
  if images.dtype == "uint8" then return images end
  local floats = images:detach():float()
  local low, high = floats:min(), floats:max()
  return (255 * (floats - low) / (high - low):maximum(1e-30)):round():to("uint8")
end

-- Tokens beyond the grid, such as a class token, are taken to come first.
local function add_images(survey, model, inputs, labels, o)
  local patch = model.patch and model.patch.rows and { model.patch.weight:size(3), model.patch.weight:size(4) }
  patch = o.patch_size and { o.patch_size, o.patch_size } or patch
  if not patch or o.num_images == 0 or inputs:dim() ~= 4 or inputs:size(2) > 4 then return end
  local ids = choose_images(labels, o.num_images)
  local chosen = inputs[ids:to(inputs.device)]
  local rows, columns = math.floor(chosen:size(3) / patch[1]), math.floor(chosen:size(4) / patch[2])
  survey.images = as_bytes(chosen:narrow(3, 1, rows * patch[1]):narrow(4, 1, columns * patch[2])):to("cpu")
  survey.labels = labels[ids]:totable()
  each_plan(model, chosen, o, function(i, name, dense, plan)
    if dense:size(2) < rows * columns then
      return leave_out(
        plan,
        ("%s has %d tokens for an image of %d x %d patches"):format(name, dense:size(2), rows, columns)
      )
    end
    if not survey.layers[i] then return end
    local marks, experts = dense:narrow(2, -rows * columns, rows * columns):max(3)
    survey.layers[i].patches = experts:where(marks:gt(0), -1):view(#chosen, rows, columns):totable()
  end)
end

local function in_evaluation(model, fn)
  local modes = {}
  for _, module in model:named_modules() do
    modes[module] = module.training
  end
  local function restore()
    for module, training in pairs(modes) do
      module.training = training
    end
  end
  model:eval()
  return check.finally(restore, pcall(fn))
end

---@param model moe.Module
---@param inputs moe.Tensor
---@param labels moe.Tensor|integer[]
---@param o moe.SurveyOptions
---@return moe.Survey
return function(model, inputs, labels, o)
  check.value("survey", "the inputs", "tensor", inputs)
  labels = check.is_tensor(labels) and labels:to("cpu") or create.tensor(labels, { dtype = "int64", device = "cpu" })
  if
    labels:dim() ~= 1
    or #labels ~= #inputs
    or #labels == 0
    or labels:is_floating_point()
    or labels:min():item() < 0
  then
    check.fail("survey: there must be one label, from 0 up, for each of the %d inputs, and at least one", #inputs)
  end
  o.prepare = o.prepare or function(batch) return batch end
  return (
    in_evaluation(model, function()
      local survey = { layers = count_routes(model, inputs, labels:long(), o), labels = {}, classes = o.classes }
      add_images(survey, model, inputs, labels, o)
      local layers = {}
      for i, position in ipairs(check.sorted_keys(survey.layers)) do
        layers[i] = survey.layers[position]
      end
      survey.layers = layers
      return survey
    end)
  )
end
