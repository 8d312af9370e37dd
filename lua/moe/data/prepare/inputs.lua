-- The files to be tokenized: their order, their formats, and what tells them from others.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"

local COMPRESSED, JSON = check.set "gz zst zstd xz bz2", check.set "json jsonl ndjson"
local NOT_TEXT = check.set "7z arrow docx lz4 parquet pdf rar safetensors tar tgz zip"

---@class moe.CorpusInput
---@field path string
---@field format "text"|"jsonl"
---@field bytes integer
---@field bytes_before integer In the earlier files.
---@field checksum integer Of the names, lengths and times of change of this file and the earlier ones.

local function extension_of(path)
  local stem, extension = path:lower():match("([^/]*)%.([^./]*)$")
  return COMPRESSED[extension] and stem:match("%.([^.]*)$") or extension or ""
end

local function is_within(path, folder)
  return folder and (core.real_path(path) or ""):sub(1, #folder + 1) == folder .. "/"
end

local function list_paths(given, out)
  local paths, real_out = {}, core.real_path(out)
  for _, path in ipairs(given) do
    check.value("prepare_corpus", "each input", "string", path)
    local count = #paths
    for _, found in ipairs(files.below((path:gsub("([^/])/+$", "%1")))) do
      if found == path or not is_within(found, real_out) then paths[#paths + 1] = found end
    end
    if #paths == count then check.fail("%s has no files to read", path) end
  end
  if #paths == 0 then check.fail("prepare_corpus: there are no inputs") end
  return paths
end

---@param given string[] Files, and folders of them.
---@param out string The corpus's folder, which may lie in one of those.
---@param format? "text"|"jsonl"
---@return moe.CorpusInput[]
return function(given, out, format)
  local inputs, total, checksum = {}, 0, 0
  for i, path in ipairs(list_paths(given, out)) do
    local bytes, changed = core.file_info(path)
    if not bytes then check.fail("cannot read %s", changed) end
    if core.is_special_file(path) then check.fail("%s is no ordinary file, so it could not be read again", path) end
    local extension = extension_of(path)
    if NOT_TEXT[extension] and not format then
      check.fail("%s is a .%s file; unpack it, or convert it to text or JSON Lines", path, extension)
    end
    checksum = core.crc32(checksum, ("%s %.0f %s\n"):format(path:match("[^/]*$"), bytes, changed))
    inputs[i] = { path = path, bytes = bytes, bytes_before = total, checksum = checksum }
    inputs[i].format, total = format or JSON[extension] and "jsonl" or "text", total + bytes
  end
  return inputs
end
