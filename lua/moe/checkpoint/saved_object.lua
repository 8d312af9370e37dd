-- Reading one object of a checkpoint, from the files of all the ranks that saved it.
local check = require "moe.util.check"
local messages = require "moe.distributed.messages"
local parts = require "moe.checkpoint.parts"
local state = require "moe.formats.state"

---@class moe.SavedObject: moe.StateSource
---@field package _files moe.SafetensorsFile[] Where two have the same tensor, the earlier one counts.
---@field package _path string For messages.
local SavedObject = {}
SavedObject.__index = SavedObject

local function file_with(self, name)
  for _, file in ipairs(self._files) do
    if file.tensors[name] then return file end
  end
end

---@param name string A tensor's.
---@return boolean
function SavedObject:has(name) return file_with(self, name) ~= nil end

---Raises unless there is a tensor of the right shape for each target.
---@param owner string
---@param targets table<string, moe.Tensor>
function SavedObject:check_targets(owner, targets)
  for _, name in ipairs(check.sorted_keys(targets)) do
    local file, target = file_with(self, name), targets[name]
    if not file then check.fail("load: %s lacks %s, which this %s needs", self._path, name, owner) end
    local stored = check.shape_text(file.tensors[name].shape)
    local wanted = check.shape_text(parts.of(target).shape)
    if stored ~= wanted then
      check.fail("load: %s in %s has shape %s, but this %s needs %s", name, file.path, stored, owner, wanted)
    end
  end
end

---Raises if a tensor is no rank's target.
---@param owner string
---@param targets table<string, moe.Tensor>
---@param world moe.Group
function SavedObject:check_all_wanted(owner, targets, world)
  local unwanted = {}
  for _, file in ipairs(self._files) do
    for name in pairs(file.tensors) do
      unwanted[name] = not targets[name] or nil
    end
  end
  local by_rank = messages.gather(world, unwanted, "loading " .. owner)
  for _, name in ipairs(check.sorted_keys(unwanted)) do
    local wanted = false
    for _, theirs in ipairs(by_rank) do
      wanted = wanted or not theirs[name]
    end
    if not wanted then check.fail("load: %s holds %s, for which this %s has no place", self._path, name, owner) end
  end
end

---@param targets table<string, moe.Tensor>
function SavedObject:fill(targets)
  for name, target in pairs(targets) do
    parts.read(file_with(self, name), name, target)
  end
end

---The saved state, with the targets in the places of its tensors. Others are read.
---@param targets table<string, moe.Tensor>
---@return any
function SavedObject:values(targets)
  for _, file in ipairs(self._files) do
    if file.metadata.state then
      local read = check.merge(targets) -- Each once, however often the state names it.
      return state.decode(file.path, file.metadata.state, function(name)
        read[name] = read[name] or (file_with(self, name) or file):read(name)
        return read[name]
      end)
    end
  end
  check.fail("%s: the saved state is missing or damaged", self._path)
end

local ELSEWHERE = {}

local function add_missing(to, from)
  for key, value in pairs(from) do
    if to[key] == nil then
      to[key] = value
    elseif type(value) == "table" and type(to[key]) == "table" then
      add_missing(to[key], value)
    end
  end
end

local function prune(value)
  for key, inner in pairs(type(value) == "table" and value or {}) do
    if prune(inner) == ELSEWHERE then value[key] = nil end
  end
  return value
end

---The saved state without the tensors that are other ranks'. Under another layout, the targets may have been in the
---states of several ranks, which are then joined.
---@param targets table<string, moe.Tensor>
---@param joins_all? boolean Whether to join every rank's state, even once all the targets are found.
---@return any
function SavedObject:state(targets, joins_all)
  local missing, joined = check.merge(targets), nil
  local function tensor_named(name)
    missing[name] = nil
    return targets[name] or ELSEWHERE
  end
  for _, file in ipairs(self._files) do
    if file.metadata.state and (joined == nil or joins_all or next(missing)) then
      local decoded = state.decode(file.path, file.metadata.state, tensor_named)
      if joined == nil then
        joined = decoded
      elseif type(joined) == "table" then
        add_missing(joined, decoded)
      end
    end
  end
  if joined == nil then check.fail("%s: the saved state is missing or damaged", self._path) end
  return prune(joined)
end

---@param files moe.SafetensorsFile[]
---@param path string
---@return moe.SavedObject
return function(files, path) return setmetatable({ _files = files, _path = path }, SavedObject) end
