-- The JSON files of a model's folder.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local json = require "moe.formats.json"

local documents = {}

local MAX_BYTES, POINTER = 2 ^ 27, "version https://git-lfs"

---Raises if a clone made without Git LFS has left a pointer where the file should be.
---@param path string
function documents.check_not_pointer(path)
  local file = files.open(path, "rb")
  local start = file:read(#POINTER)
  file:close()
  if start == POINTER then check.fail("%s is a Git LFS pointer, and not the file itself; run `git lfs pull`", path) end
end

---A text file of the folder, as transformers wants it: in UTF-8, with no byte order mark.
---@param path string
---@return string
function documents.read_text(path)
  documents.check_not_pointer(path)
  return core.read_text(path, MAX_BYTES)
end

---@param path string
---@param null? any What null becomes, if not nil: false or `json.null`.
---@return table object
---@return string text
function documents.read(path, null)
  local text = documents.read_text(path)
  local object, cause = json.decode(text, null)
  if type(object) ~= "table" or #object > 0 then
    check.fail("%s is not a JSON object%s", path, cause and ": " .. cause or "")
  end
  return object, text
end

-- Lua has one kind of number, but transformers refuses 1 where it wants 1.0. For a setting that no file has
-- given a type, the end of its name decides.
local FLOAT_ENDINGS = [[alpha attn_scale beta_fast beta_slow clip_qkv coef dropout eps factor limit multiplier noise
  norm_min p penalty prob scaling softcapping temperature theta]]

local function is_float(name)
  for ending in FLOAT_ENDINGS:gmatch("%S+") do
    if ("_" .. name):find("_" .. ending .. "$") then return true end
  end
  return false
end

local function with_floats(object)
  local copy = {}
  for name, value in pairs(object) do
    copy[name] = name == "rope_scaling" and type(value) == "table" and value ~= json.null and with_floats(value)
      or value
    if type(value) == "number" and is_float(name) then copy[name] = json.real(value) end
  end
  return json.object(copy)
end

---@param object table
---@param original? string The text that the object was read from. Its order of keys and its types of number are kept.
---@return string
function documents.encode(object, original) return json.encode(with_floats(object), true, original) .. "\n" end

return documents
