-- Whether a saved folder will compute what the live model does. A folder holds only weights and a config, so the model
-- must have the very modules that its config builds.
local check = require "moe.util.check"
local home = require "moe.util.home"
local meshes = require "moe.distributed.mesh"
local nested = require "moe.util.nested"
local parameter = require "moe.nn.parameter"
local tree = require "moe.nn.tree"

local verify = {}

-- Fields that do not change the logits, or that are saved in another way.
local SKIPPED = check.set [[
  training gradient_checkpointing recompute name sparse padding_idx policy load
  config generation_config preprocessor_config id2label
]]

local TRAINING_ONLY = check.set "dropout output_dropout rate router_jitter_noise"
local METHODS = { "__call", "forward", "run_held", "generate", "stream", "preprocess" }

local function body_of(module) return type(module) == "userdata" and debug.getfenv(module) or module end
local function label(key) return type(key) == "number" and key - 1 or key end
local function join(path, key) return (path == "" and "" or path .. ".") .. label(key) end
local function title(path) return path == "" and "the model" or path end
local function kind_of(value) return tree.is_module(value) and "a " .. value.class_name or check.describe(value) end

local function no_place(path, value)
  if value == nil then return ("%s is missing"):format(path) end
  return ("the format has no place for %s, %s"):format(path, kind_of(value))
end

local function refuse(reason) check.fail("hf.save: %s; moe.save keeps any model", reason) end

---Raises unless `module` is of this very class.
---@param path string
---@param module any
---@param class any
function verify.class(path, module, class)
  if getmetatable(module) ~= class then refuse(no_place(path, module)) end
end

-- Each of the functions below returns the first difference that it finds, in words.

local function replaced_method(path, live, context)
  for _, key in ipairs(METHODS) do
    local method = live[key]
    local is_foreign = method and (type(method) ~= "function" or not home.owns(debug.getinfo(method, "S").source))
    if is_foreign and not context.has_users_code or rawget(body_of(live), key) then
      return ("the method %s of %s has been replaced"):format(key, title(path))
    end
  end
end

-- An optional part, such as a norm, may be any callable. The model itself has none but its head.
local function added_part(path, live, built)
  if (live.bias ~= nil) ~= (built.bias ~= nil) then
    return ("%s differs from the config in having %s bias"):format(path, live.bias and "a" or "no")
  end
  for _, key in ipairs(check.sorted_keys(body_of(live))) do
    local value = live[key]
    local is_part = tree.is_module(value) or type(value) == "function" and path ~= ""
    if is_part and built[key] == nil and not tostring(key):find("^_") then return no_place(join(path, key), value) end
  end
end

local function tensor_difference(path, live, built, buffers)
  if not check.is_tensor(live) then return no_place(path, live) end
  local shape = check.shape_text(live:placement() and live:placement().whole or live:shape())
  if shape ~= check.shape_text(built:shape()) then
    return ("%s has shape %s, but the config gives %s"):format(path, shape, check.shape_text(built:shape()))
  end
  if buffers[built] and not live:to("cpu"):equal(built) then return ("%s is not what the config gives"):format(path) end
end

local function setting_difference(path, key, live, built, model)
  local setting = key == "eps" and (model.config.rms_norm_eps and "rms_norm_eps" or "layer_norm_eps")
  local text = ("%s is %s, but the config%s gives %s"):format(
    path,
    kind_of(live),
    setting and "'s " .. setting or "",
    check.describe(built)
  )
  if not (TRAINING_ONLY[key] and type(live) == "number") then return text end
  check.warn(("hf.save: %s, so the saved model will train differently"):format(text))
end

local function difference(path, key, live, built, context)
  if check.is_tensor(built) then return tensor_difference(path, live, built, context.buffers) end
  if type(built) ~= "table" and not tree.is_module(built) then
    return live ~= built and setting_difference(path, key, live, built, context.model) or nil
  end
  if type(live) ~= type(built) or getmetatable(live) ~= getmetatable(built) then return no_place(path, live) end
  if built._config and not nested.equal(live._config, context.model.config) then
    return ("%s follows another config than the model's"):format(path)
  end
  local found = tree.is_module(built) and (replaced_method(path, live, context) or added_part(path, live, built))
  for _, field in ipairs(check.sorted_keys(body_of(built))) do
    if found then break end
    local is_compared = not (SKIPPED[field] or tostring(field):find("^_"))
    found = is_compared and difference(join(path, field), field, live[field], built[field], context)
  end
  return found or nil
end

local function edits_of(model)
  local edited = {}
  for _, key in ipairs(check.sorted_keys(check.merge(model._built_from, model.config))) do
    if not nested.equal(model.config[key], model._built_from[key]) then edited[#edited + 1] = key end
  end
  if #edited == 0 then return "" end
  return (" (config.%s changed after the model was built)"):format(table.concat(edited, " and config."))
end

---A model with placeholders for its parameters, which can be inspected but not run.
---@param class any
---@param options table
---@return any
function verify.build_without_weights(class, options)
  -- The ranks number their sharded layers alike, so a model that only some of them build must not count.
  local mesh = meshes.required("hf.save")
  local count = mesh.layers_spread
  local function restore() mesh.layers_spread = count end
  return check.finally(restore, pcall(parameter.with_shapes_only, class, check.merge(options, { device = "cpu" })))
end

---Raises unless the model has the classes, methods, shapes, buffers and settings of one that is built from `options`.
---@param model moe.models.Decoder|moe.models.ViT
---@param options table What loading the saved config.json will give.
---@param family? moe.Family One that a user has registered may have methods of theirs.
---@return any built That one, without weights.
function verify.structure(model, options, family)
  local built, buffers = verify.build_without_weights(getmetatable(model), options), {}
  for _, member in ipairs(tree.members(built, { transient = true })) do
    buffers[member.value] = true
  end
  local context = { model = model, buffers = buffers, has_users_code = family and not family.is_built_in }
  local found = difference("", nil, model, built, context)
  if found then refuse(found .. edits_of(model)) end
  return built
end

return verify
