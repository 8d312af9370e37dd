-- A model on the Hugging Face hub, in the cache that the Python clients use:
--   models--OWNER--NAME/refs/REVISION          the commit
--                       blobs/ETAG             a file's content
--                       snapshots/COMMIT/FILE  a link to the blob
--                       .no_exist/COMMIT/FILE  a note that there is no such file
local check = require "moe.util.check"
local core = require "moe.core"
local download = require "moe.hf.download"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local json = require "moe.formats.json"
local variables = require "moe.hf.variables"

local hub = {}

---@class moe.hf.Repository: moe.hf.Source
---@field package _client moe.hf.Client
---@field package _cache string
---@field package _folder string Within the cache.
---@field package _revision string
---@field package _commit? string Known after the first file, so that all come from one.
---@field package _offline? string Why the hub is not asked.
---@field package _has_answered? boolean Whether the hub has said of any file that it is there or not.
---@field package _has_failed? boolean Whether it has only failed so far, so that the cache serves.
---@field package _has_downloaded? boolean
---@field package _has_warned? boolean
local Repository = {}
Repository.__index = Repository

local function is_commit(text) return text ~= nil and #text == 40 and not text:find("%X") end
local function escaped(text, kept)
  return (text:gsub(kept, function(byte) return ("%%%02X"):format(byte:byte()) end))
end
local function path_of(self, ...) return table.concat({ self._cache, self._folder, ... }, "/") end

local function with_parent(path)
  folders.make(path:match("^(.*)/"))
  return path
end

local function url_of(self, revision, file)
  return ("%s/%s/resolve/%s/%s"):format(
    self._client.endpoint,
    self.name,
    escaped(revision, "[^%w._~-]"),
    escaped(file, "[^%w._~/-]")
  )
end

-- ---- The cache

local function cached_commit(self)
  local ref = path_of(self, "refs", self._revision)
  return core.path_kind(ref) == "file" and files.read(ref):match("%x+") or nil
end

-- The file's path; false if it is known not to exist; nil if nothing is known.
local function cached(self, commit, file)
  if not commit then return nil end
  local path = path_of(self, "snapshots", commit, file)
  if core.path_kind(path) == "file" then return path end
  if core.path_kind(path_of(self, ".no_exist", commit, file)) then return false end
end

local function with_lock(self, name, fn)
  download.locked(with_parent(("%s/.locks/%s/%s.lock"):format(self._cache, self._folder, name)), fn)
end

-- Refs and notes of missing files only save requests, so a read-only cache serves without them.
local function pin_commit(self, commit)
  if self._commit then return end
  self._commit = commit
  if cached_commit(self) == commit then return end
  local function write() files.replace(with_parent(path_of(self, "refs", self._revision)), commit) end
  pcall(with_lock, self, "refs", write)
end

local function note_missing(self, file)
  pcall(function() files.append(with_parent(path_of(self, ".no_exist", self._commit, file)), "") end)
end

local function store(self, file, url, found)
  local blob, link = with_parent(path_of(self, "blobs", found.etag)), path_of(self, "snapshots", self._commit, file)
  local target = ("../"):rep(2 + select(2, file:gsub("/", ""))) .. "blobs/" .. found.etag
  with_lock(self, found.etag, function()
    if core.path_kind(with_parent(link)) then return end
    if not core.path_kind(blob) then download.fetch(self._client, url, found, blob, file) end
    os.remove(link) -- A link whose blob has been deleted.
    if not variables.is_on("HF_HUB_DISABLE_SYMLINKS") and core.link_path(target, link) then return end
    local renamed, cause = os.rename(blob, link)
    if not renamed then check.fail("cannot write %s", cause) end
  end)
  self._has_downloaded = true
  return link
end

-- ---- The hub's answers

-- What an answer says: "file", "missing", "busy", "unreachable", "refused", or "foreign" if it is not the hub's.
local function kind_of(self, found)
  if not found then return "unreachable" end
  if download.is_busy(found.status) then return "busy" end
  if found.status == 404 and found.code ~= "RepoNotFound" and found.code ~= "RevisionNotFound" then
    -- A mirror's bare 404 is about the file only if the repository is known to be there.
    if found.code == "EntryNotFound" or found.commit or (self._commit and not self._has_failed) then
      return "missing"
    end
  end
  if found.status >= 400 then return "refused" end
  local is_safe = found.etag and #found.etag <= 200 and found.etag:find("^[^.%c/\\][^%c/\\]*$")
  return is_commit(found.commit) and is_safe and "file" or "foreign"
end

local function cause_of(self, kind, file, found, cause)
  local host = self._client.host
  if kind == "unreachable" then return ("%s cannot be reached: %s"):format(host, cause) end
  if kind == "busy" then
    local wait = found.wait and (", and asks for a wait of %.0f s"):format(found.wait) or ""
    return ("%s cannot be reached: it answers %d for %s%s"):format(host, found.status, file, wait)
  end
  if kind == "refused" then return ("%s answers %d for %s"):format(host, found.status, file) end
  if is_commit(found.commit) then return ("%s gives no usable ETag for %s"):format(host, file) end
  return ("%s does not answer as the hub does"):format(host)
end

local function refuse(self, found, why)
  if found.code == "RevisionNotFound" then check.fail("%s has no revision %s: %s", self.name, self._revision, why) end
  local token = self._client.token and "a token that has access" or "a token in HF_TOKEN"
  if found.code == "GatedRepo" then
    check.fail("%s is gated: accept its terms on the hub, and give %s", self.name, token)
  end
  check.fail("%s is neither a folder nor an open model on the hub (%s); a private one needs %s", self.name, why, token)
end

local function go_offline(self, why)
  self._offline, self._commit = why, self._commit or cached_commit(self)
  if not self._commit then check.fail("%s is neither a folder nor in the cache, and %s", self.name, why) end
end

local function warn_of_unknown(self, name, why)
  if self._has_warned then return end
  self._has_warned = true
  check.warn(("%s: %s, so what the cache lacks is taken not to exist, starting with %s"):format(self.name, why, name))
end

-- Asks by the branch's name, which every mirror knows, and by the commit only if the branch has moved since.
local function look_up(self, file, is_needed)
  -- No wait for a file that the cache can serve, nor for an optional one if there is still no connection.
  local function may_retry(is_busy)
    if cached(self, self._commit or cached_commit(self), file) ~= nil then return false end
    return is_busy or is_needed or not self._has_failed
  end
  local url = url_of(self, self._revision, file)
  local found, cause = download.look_up(self._client, url, may_retry)
  if found and found.commit and self._commit and found.commit ~= self._commit then
    url = url_of(self, self._commit, file)
    found, cause = download.look_up(self._client, url, may_retry)
  end
  return url, found, cause
end

-- Returns the file's path, false if it does not exist, or nil if the hub does not say.
local function ask(self, file, is_needed)
  local url, found, cause = look_up(self, file, is_needed)
  local kind = kind_of(self, found)
  if found and (kind == "file" or kind == "missing") then
    self._has_answered, self._has_failed = true, false
    if is_commit(found.commit) then pin_commit(self, found.commit) end
    if kind == "file" then return cached(self, self._commit, file) or store(self, file, url, found) end
    if self._commit and found.commit == self._commit then note_missing(self, file) end
    return false
  end
  local why = cause_of(self, kind, file, found, cause)
  if found and found.code == "RevisionNotFound" then refuse(self, found, why) end
  self._commit, self._has_failed = self._commit or cached_commit(self), not self._has_answered
  local path = cached(self, self._commit, file)
  if path ~= nil then return path end
  if kind == "refused" and (is_needed or not self._commit) then refuse(self, found, why) end
  local is_down = kind == "busy" or kind == "unreachable"
  if not self._commit or (is_down and self._has_failed) then go_offline(self, why) end
  -- A download that has begun must not lose a file to an outage.
  if is_needed or (is_down and self._has_answered) then
    check.fail("%s: the cache lacks %s, and %s", self.name, file, why)
  end
  warn_of_unknown(self, file, why)
end

-- The weights are in one file or in shards, so the index is needed unless the one file is known about.
local function is_shard_or_index(self, file)
  if file == "model.safetensors.index.json" then return cached(self, self._commit, "model.safetensors") == nil end
  return file:find("%-of%-") ~= nil
end

---Offline, a file of which the cache knows nothing is taken not to exist, unless it is needed.
---@param file string
---@param is_needed? boolean
---@return string?
function Repository:find(file, is_needed)
  is_needed = is_needed or is_shard_or_index(self, file)
  local path = cached(self, self._commit, file)
  if path == nil and not self._offline then path = ask(self, file, is_needed) end
  if path == nil and is_needed then check.fail("%s: the cache lacks %s, and %s", self.name, file, self._offline) end
  return path or nil
end

-- The names in a folder on the hub, or nil if the hub does not say. Many mirrors have no API.
local function ask_for_list(self, folder)
  local url = ("%s/api/models/%s/tree/%s/%s"):format(self._client.endpoint, self.name, self._commit, folder)
  -- With the other files already in the cache, these very likely are too, and the wait is not worth it.
  local response, body = download.get(self._client, url, function() return self._has_downloaded == true end)
  if not response or download.is_busy(response.status) then
    if self._has_failed then return nil end -- The cache serves every other file too.
    local why = ("%s cannot be reached: %s"):format(
      self._client.host,
      response and ("it answers %d"):format(response.status) or body
    )
    return warn_of_unknown(self, folder, why)
  end
  local entries, names = json.decode(body), {}
  if response.status ~= 200 or type(entries) ~= "table" then return nil end
  for _, entry in ipairs(entries) do
    local path = type(entry) == "table" and entry.type == "file" and tostring(entry.path) or ""
    if path:sub(1, #folder + 1) == folder .. "/" then
      names[#names + 1] = path:match("^[^.%c/][^%c/]*$", #folder + 2)
    end
  end
  table.sort(names)
  return names
end

---Call it after `find`, which settles the commit.
---@param folder string
---@return string[]
function Repository:list(folder)
  if not self._commit then return {} end
  local names = not self._offline and ask_for_list(self, folder)
  local path = path_of(self, "snapshots", self._commit, folder)
  return names or core.path_kind(path) == "folder" and files.list(path) or {}
end

---Whether a text has the form OWNER/NAME or NAME.
---@param name string
---@return boolean
function hub.is_name(name)
  local is_plain = name:find("^[%w_][%w._-]*$") or name:find("^[%w_][%w._-]*/[%w_][%w._-]*$")
  return is_plain ~= nil and #name <= 193 and not name:find("%.%.") and not name:find("%-%-")
end

---@param name string
---@param options moe.hf.HubOptions
---@return moe.hf.Source
function hub.open(name, options)
  local revision = options.revision --[[@as string]]
  if not revision:find("^[%w_][^%c\\]*$") or revision:find("%.%.") then
    check.fail("%s is no branch, tag or commit", check.describe(revision))
  end
  local self =
    setmetatable({ name = name, _revision = revision, _folder = "models--" .. name:gsub("/", "--") }, Repository)
  self._client, self._cache = variables.client(options.token), variables.cache(options.cache_dir)
  self._commit = is_commit(revision) and revision or nil
  if options.local_files_only then
    go_offline(self, "local_files_only is set")
  elseif variables.is_on("HF_HUB_OFFLINE") or variables.is_on("TRANSFORMERS_OFFLINE") then
    go_offline(self, "HF_HUB_OFFLINE is set")
  end
  return self
end

return hub
