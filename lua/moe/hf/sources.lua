-- Where a model's files come from: a folder, or the hub by way of its cache.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local schemas = require "moe.util.schemas"

---@class moe.hf.Source
---@field name string
---@field find fun(self, file: string, is_needed: boolean?): string? The path of one of its files, if it has it.
---@field list fun(self, folder: string): string[] The sorted names in one of its folders, if it has that folder.

---@class moe.hf.HubOptions
---@field revision? string A branch, a tag or a commit.
---@field token? string For a private or gated model. By default HF_TOKEN, or the one that `hf auth login` stored.
---@field cache_dir? string By default HF_HUB_CACHE, or `hub` in HF_HOME.
---@field local_files_only? boolean Uses only the cache, as HF_HUB_OFFLINE does.

local sources = {}

---@type moe.Schema
sources.OPTIONS = {
  revision = { "string", "main" },
  token = { "any" },
  cache_dir = { "string" },
  local_files_only = { "boolean", false },
}
schemas.register(sources.OPTIONS, "moe.hf.tokenizer")

local function find_in_folder(self, file)
  local path = self.name .. "/" .. file
  return core.path_kind(path) == "file" and path or nil
end

local function list_in_folder(self, folder)
  local path = self.name .. "/" .. folder
  return core.path_kind(path) == "folder" and files.list(path) or {}
end

---@param owner string
---@param name string
---@param options moe.hf.HubOptions
---@return moe.hf.Source
function sources.open(owner, name, options)
  local kind = core.path_kind(check.value(owner, "the name", "string", name))
  if kind == "folder" then return { name = name:gsub("(.)/+$", "%1"), find = find_in_folder, list = list_in_folder } end
  if kind then check.fail("%s: %s is a file; give the folder that it is in", owner, name) end
  local hub = require "moe.hf.hub" -- Loaded on first use.
  if not hub.is_name(name) then check.fail("%s: there is no folder %s, and that is no name on the hub", owner, name) end
  return hub.open(name, options)
end

---@param source moe.hf.Source
---@param file string
---@return string path
function sources.need(source, file)
  return source:find(file, true) or check.fail("%s has no %s", source.name, file) --[[@as string]]
end

return sources
