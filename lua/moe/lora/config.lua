-- adapter_config.json, with the meaning that peft 0.22 gives it.
local check = require "moe.util.check"
local documents = require "moe.hf.documents"
local names = require "moe.lora.names"
local patterns = require "moe.tokenizer.patterns"

---@class moe.lora.Config
---@field path string
---@field r integer
---@field lora_alpha number
---@field lora_dropout number
---@field use_rslora boolean
---@field base_model_name_or_path? string
---@field target_modules? string|string[]
---@field target_parameters? string[]
---@field exclude_modules? string|string[]
---@field modules_to_save? string[]
---@field layers_to_transform? integer[]
---@field layers_pattern? string[]
---@field rank_pattern [string, integer][] In the file's order, since the first that matches counts.
---@field alpha_pattern [string, number][]
---@field package _finders table<string, moe.Finder>
local Config = {}
Config.__index = Config

local SCALARS = {
  r = { "count", 8 },
  lora_alpha = { "number", 8 },
  lora_dropout = { "rate", 0 },
  use_rslora = { "boolean", false },
  base_model_name_or_path = { "string" },
  peft_type = { { "LORA" }, required = true },
  task_type = { { "CAUSAL_LM", "FEATURE_EXTRACTION" } },
  bias = { { "none" } },
}

-- The kind of each entry, and whether a lone string is a regular expression.
local LISTS = {
  target_modules = { "string", true },
  exclude_modules = { "string", true },
  target_parameters = { "string" },
  modules_to_save = { "string" },
  layers_pattern = { "string" },
  layers_to_transform = { "natural" },
}

local PATTERNS = { rank_pattern = "count", alpha_pattern = "number" }

-- They describe the file, or how training began, or act only with a setting that is refused. peft itself overrules
-- fan_in_fan_out for a Linear.
local HARMLESS = check.set [[
  auto_mapping peft_version revision inference_mode runtime_config fan_in_fan_out megatron_core qalora_group_size
  loftq_config eva_config corda_config astra_config lora_ga_config ensure_weight_tying init_lora_weights
]]

-- The other ways to start change the base's weights, or what trains.
local PLAIN_STARTS = check.set "true false nil gaussian eva orthogonal nora"

local function check_keys(path, stored)
  for _, key in ipairs(check.sorted_keys(stored)) do
    local value = stored[key]
    local is_off = value == false or type(value) == "table" and next(value) == nil
    if not (SCALARS[key] or LISTS[key] or PATTERNS[key] or HARMLESS[key] or is_off) then
      check.fail("%s: %s is not supported", path, key)
    end
  end
  local start = stored.init_lora_weights
  if not PLAIN_STARTS[tostring(start):lower()] then
    local text = "%s: init_lora_weights = %s is not supported; have peft convert it to a plain LoRA adapter"
    check.fail(text, path, check.describe(start))
  end
end

local function list_of(path, key, value)
  if value == nil or type(value) == "string" and LISTS[key][2] then return value end
  local list = type(value) == "table" and value or { value }
  for _, entry in pairs(list) do
    check.value(path, "each entry of " .. key, LISTS[key][1], entry)
  end
  return list[1] and list or nil
end

local function in_file_order(path, key, map, text)
  local list, start = {}, text:find('"' .. key .. '"', 1, true)
  for pattern, value in pairs(check.value(path, key, "table", map or {})) do
    local spelling = '"' .. check.value(path, "each key of " .. key, "string", pattern):gsub("\\", "\\\\") .. '"'
    check.value(path, "each value of " .. key, PATTERNS[key], value)
    list[#list + 1] = { pattern, value, position = text:find(spelling, start, true) or #text }
  end
  table.sort(list, function(a, b) return a.position < b.position end)
  return list
end

local function matches(self, pattern, name)
  self._finders[pattern] = self._finders[pattern] or patterns.regex(("\\A(?:%s)\\z"):format(pattern))
  return #self._finders[pattern](name) > 0
end

local function is_listed(self, selection, name)
  if type(selection) == "string" then return matches(self, selection, name) end
  for _, ending in ipairs(selection or {}) do
    if names.ends_with(name, ending) then return true end
  end
  return false
end

local function has(list, value)
  for _, entry in ipairs(list) do
    if entry == value then return true end
  end
  return false
end

local function is_in_layers(self, name)
  for start, id in name:gmatch("()%.(%d+)%f[.]") do
    local is_layer = not self.layers_pattern
    for _, pattern in ipairs(self.layers_pattern or {}) do
      is_layer = is_layer or matches(self, "(.*\\.)?" .. pattern, name:sub(1, start - 1))
    end
    if is_layer then return has(self.layers_to_transform, tonumber(id)) end
  end
  return false
end

---Whether a module, or a tensor, is within one of `modules_to_save`.
---@param name string
---@return boolean
function Config:saves(name)
  for _, module in ipairs(self.modules_to_save or {}) do
    if ("." .. name .. "."):find("." .. module .. ".", 1, true) then return true end
  end
  return false
end

---@param name string
---@return boolean
function Config:selects_module(name)
  local wanted = self.target_modules
  if is_listed(self, self.exclude_modules, name) or self:saves(name) then return false end
  if wanted == "all-linear" then return not names.ends_with(name, "lm_head") end
  if not is_listed(self, wanted, name) then return false end
  return type(wanted) == "string" or has(wanted, name) or not self.layers_to_transform or is_in_layers(self, name)
end

---@param name string
---@return boolean
function Config:selects_parameter(name) return is_listed(self, self.target_parameters, name) end

local function by_pattern(self, list, name)
  for _, entry in ipairs(list) do
    local is_name = not entry[1]:find("[^%w_.]")
    if is_name and names.ends_with(name, entry[1]) then return entry[2] end
    if not is_name and matches(self, ("(.*\\.)?(%s)"):format(entry[1]), name) then return entry[2] end
  end
end

---@param name string A module's or a parameter's.
---@return integer rank
---@return number alpha That which gives its scale when divided by the rank.
function Config:rank_and_alpha(name)
  local rank = by_pattern(self, self.rank_pattern, name) or self.r
  local alpha = by_pattern(self, self.alpha_pattern, name) or self.lora_alpha
  return rank, self.use_rslora and alpha * math.sqrt(rank) or alpha
end

---@param path string
---@return moe.lora.Config
return function(path)
  local stored, text = documents.read(path)
  local scalars = {}
  for key in pairs(SCALARS) do
    scalars[key] = stored[key]
  end
  local self = check.options(path, SCALARS, scalars)
  check_keys(path, stored)
  for key in pairs(LISTS) do
    self[key] = list_of(path, key, stored[key])
  end
  for key in pairs(PATTERNS) do
    self[key] = in_file_order(path, key, stored[key], text)
  end
  self.path, self._finders = path, {}
  return setmetatable(self, Config)
end
