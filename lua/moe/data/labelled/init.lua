-- Labelled texts, from a table in a file or from a folder of fortune files.
local Texts = require "moe.data.texts"
local check = require "moe.util.check"
local columns = require "moe.data.labelled.columns"
local core = require "moe.core"
local json_lines = require "moe.data.labelled.json_lines"
local read_csv = require "moe.data.labelled.csv"
local schemas = require "moe.util.schemas"
local read_text = require("moe.formats.files").read_text

local labelled = {}

---@class moe.data.LabelledTexts
---@field texts moe.data.Texts
---@field labels moe.Tensor int64, on the CPU: label 0 is `classes[1]`.
---@field classes string[] In sorted order.

---@return moe.data.LabelledTexts
local function data_set(path, texts, names)
  if #texts == 0 then check.fail("%s: there are no texts", path) end
  local ids, labels = {}, {}
  for _, name in ipairs(names) do
    ids[name] = true
  end
  local classes = check.sorted_keys(ids)
  local spellings = {}
  for position, name in ipairs(classes) do
    local twin = spellings[name:lower()]
    if twin then check.warn(("%s: '%s' and '%s' count as two classes"):format(path, twin, name)) end
    ids[name], spellings[name:lower()] = position - 1, name
  end
  for i, name in ipairs(names) do
    labels[i] = ids[name]
  end
  return { texts = Texts(texts), labels = core.tensor(labels, "int64", "cpu"), classes = classes }
end

---@class moe.LabelledOptions
---@field label_column? string|integer Its name, or its position from 1.
---@field text_column? string|integer
---@field header? boolean Whether the first row has names. It matters when both columns are positions.
---@field delimiter? string
---@field encoding? string Needed unless the file is UTF-8, UTF-16, UTF-32 or Windows-1252.

local OPTIONS = {
  label_column = { "any" },
  text_column = { "any" },
  header = { "boolean" },
  delimiter = { "string" },
  encoding = { "string" },
}
schemas.register(OPTIONS, "moe.data.read_labelled")

local function table_options(options)
  local o = check.options("read_labelled", OPTIONS, options)
  for _, name in ipairs { "label_column", "text_column" } do
    if o[name] ~= nil and type(o[name]) ~= "string" then check.value("read_labelled", name, "count", o[name]) end
  end
  if o.delimiter and not o.delimiter:match('^[^"\n\128-\255]$') then
    check.fail("read_labelled: the delimiter must be one ASCII character, not %s", check.describe(o.delimiter))
  end
  return o
end

---Reads labelled texts from a CSV, TSV or JSON Lines file. Unless the columns are given, they are found by their usual
---names.
---@param path string
---@param options? moe.LabelledOptions
---@return moe.data.LabelledTexts
function labelled.read(path, options)
  local o = table_options(options)
  local text = read_text(path, { encoding = o.encoding })
  return data_set(path, (json_lines.matches(text) and json_lines.read or read_csv)(path, text, o))
end

local FORTUNES_OPTIONS = { encoding = { "string" } }
schemas.register(FORTUNES_OPTIONS, "moe.data.read_fortunes")

---Reads a folder of the `fortune` program's files, whose texts are separated by lines of one "%". A file is a class.
---@param folder string
---@param options? { encoding: string? }
---@return moe.data.LabelledTexts
function labelled.read_fortunes(folder, options)
  local o = check.options("read_fortunes", FORTUNES_OPTIONS, options)
  local files, problem = core.list_folder(check.value("read_fortunes", "the folder", "string", folder))
  if not files then check.fail("read_fortunes: %s", problem) end
  table.sort(files --[[@as string[] ]])
  local texts, names = {}, {}
  for _, name in ipairs(files or {}) do
    local path = folder .. "/" .. name
    if not name:find(".", 1, true) and core.path_kind(path) == "file" then
      for fortune in (("\n" .. read_text(path, o)):gsub("\n%%[ \t]*%f[\n]", "\0")):gmatch("%Z+") do
        if fortune:find("%S") then
          texts[#texts + 1], names[#names + 1] = columns.trim(fortune), name
        end
      end
    end
  end
  return data_set(folder, texts, names)
end

return labelled
