-- The stages around a tokenizer's model. Each kind maps its part of tokenizer.json to a function.
local byte_level = require "moe.tokenizer.byte_level"
local check = require "moe.util.check"
local check_id = require "moe.tokenizer.check_id"
local patterns = require "moe.tokenizer.patterns"
local texts = require "moe.util.text"

-- Each step may multiply the length of what it is given, so without limits a small file could fill the memory.
local MAX_STEPS, MAX_LENGTH, MAX_GROWTH, SLACK = 64, 64, 64, 4096

local function field(definition, name, kind) return check.value(definition.type, name, kind, definition[name]) end

-- A field that is a string, a list or a count, and is within MAX_LENGTH.
local function short_field(definition, name, kind)
  local value = field(definition, name, kind)
  local length = kind == "natural" and value or #value
  if length > MAX_LENGTH then
    check.fail("%s: %s is %.0f long, and the limit is %d", definition.type, name, length, MAX_LENGTH)
  end
  return value
end

local function map(list, change)
  local changed = {}
  for i, value in ipairs(list) do
    changed[i] = change(value, i)
  end
  return changed
end

local function prepend_scheme(definition)
  if definition.add_prefix_space == false then return "never" end
  return check.value(
    "Metaspace",
    "prepend_scheme",
    { "always", "first", "never" },
    definition.prepend_scheme or "always"
  )
end

-- ---- Normalizers: text to text
-- Metaspace can mark only the pieces that come from the input's first character. So each step also takes and returns
-- `head`, the number of bytes at the start of its text that come from that character.

local normalizers = {}

-- A replacement comes from the last character that it replaces.
local function head_after_replacing(head, bounds, content)
  local growth = 0
  for i = 1, head > 0 and #bounds or 0, 2 do
    local first, last = bounds[i], bounds[i + 1]
    if last > head then return math.min(head, first - 1) + growth end
    growth = growth + #content - (last - first + 1)
  end
  return head + growth
end

local function replace_step(find, content)
  return function(text, head)
    local bounds = find(text)
    return patterns.replace(function() return bounds end, text, content), head_after_replacing(head, bounds, content)
  end
end

-- SentencePiece's style replaces every space, which is too often for a search by Oniguruma.
local function replace_plain_step(find, plain, content)
  local pattern, replacement = plain:gsub("%p", "%%%0"), content:gsub("%%", "%%%%")
  return function(text, head)
    local start = text:sub(1, head + #plain) .. (text:match("^[\128-\191]*", head + #plain + 1) or "")
    return (text:gsub(pattern, replacement)), head_after_replacing(head, find(start), content)
  end
end

local function mapping_step(change)
  return function(text, head)
    local start = head > 0 and text:sub(1, head) .. text:match("^[\128-\191]*", head + 1)
    return change(text), start and #change(start) or 0
  end
end

function normalizers.Replace(definition)
  local find, content = patterns.compile(definition.pattern), short_field(definition, "content", "string")
  local plain = not definition.pattern.Regex and definition.pattern.String:match("^%Z+$")
  return plain and replace_plain_step(find, plain, content) or replace_step(find, content)
end

for _, form in ipairs { "NFC", "NFD", "NFKC", "NFKD" } do
  normalizers[form] = function()
    return mapping_step(function(text) return patterns.unicode().normalize(text, form) end)
  end
end

function normalizers.Lowercase() return mapping_step(patterns.unicode().lower) end

function normalizers.Strip(definition)
  local strip_start, strip_end =
    patterns.stripper(definition.strip_left, false), patterns.stripper(false, definition.strip_right)
  return function(text, head)
    local rest = strip_start(text)
    return strip_end(rest), math.max(0, head - (#text - #rest))
  end
end

function normalizers.Prepend(definition)
  local prefix = short_field(definition, "prepend", "string")
  return function(text, head)
    if text == "" then return text, 0 end
    return prefix .. text, head > 0 and head + #prefix or 0
  end
end

-- ---- Pre-tokenizers: pieces to smaller pieces. They run for each word, so each kind gives a list of the steps of
-- bindings/unicode/words.c instead of a function.

local pre_tokenizers = {}

local BEHAVIORS = { "Contiguous", "Isolated", "MergedWithNext", "MergedWithPrevious", "Removed" }

local function split(source, behavior, invert)
  local step = { kind = "Split", source = source, pattern = patterns.compiled(source), invert = invert == true }
  step.behavior = check.value("Split", "behavior", BEHAVIORS, behavior)
  return step
end

function pre_tokenizers.Split(definition)
  return { split(patterns.source_of(definition.pattern), definition.behavior, definition.invert) }
end

function pre_tokenizers.Digits(definition)
  return { split(definition.individual_digits and [[\p{N}]] or [[\p{N}+]], "Isolated") }
end

function pre_tokenizers.Punctuation(definition)
  return { split([=[[\p{P}!-/:-@\[-`{-~]]=], definition.behavior or "Isolated") }
end

function pre_tokenizers.WhitespaceSplit() return { split([[\s+]], "Removed") } end

function pre_tokenizers.ByteLevel(definition)
  local steps = { definition.add_prefix_space and { kind = "PrefixSpace" } or nil }
  steps[#steps + 1] = definition.use_regex ~= false and split(byte_level.WORDS, "Isolated") or nil
  steps[#steps + 1] = { kind = "ByteLevel" }
  return steps
end

function pre_tokenizers.Metaspace(definition)
  local mark = short_field(definition, "replacement", "string")
  return {
    { kind = "Metaspace", mark = mark, scheme = prepend_scheme(definition) },
    definition.split ~= false and split(patterns.source_of { String = mark }, "MergedWithNext") or nil,
  }
end

-- ---- Post-processors: ids to ids with the special tokens

local post_processors = {}

function post_processors.ByteLevel()
  return function(ids) return ids end
end

local function special_ids(definition, name)
  local special = field(definition, "special_tokens", "table")[name or false]
  if type(special) ~= "table" then check.fail("the template's token %s is not defined", check.describe(name)) end
  local ids = short_field({ type = definition.type, ids = special.ids }, "ids", "table")
  return map(ids, function(id) return check_id(name, id) end)
end

function post_processors.TemplateProcessing(definition)
  local template = map(short_field(definition, "single", "table"), function(item)
    local token = check.value(definition.type, "each item of single", "table", item).SpecialToken
    if not token then return "the text" end
    return special_ids(definition, check.value(definition.type, "SpecialToken", "table", token).id)
  end)
  return function(ids)
    local all = {}
    for _, part in ipairs(template) do
      for _, id in ipairs(part == "the text" and ids or part) do
        all[#all + 1] = id
      end
    end
    return all
  end
end

function post_processors.RobertaProcessing(definition)
  local first = check_id("cls", field(definition, "cls", "table")[2])
  local last = check_id("sep", field(definition, "sep", "table")[2])
  return function(ids)
    table.insert(ids, 1, first)
    table.insert(ids, last)
    return ids
  end
end

-- ---- Decoders: tokens to pieces of text

local decoders = {}

local function for_each(change)
  return function(tokens) return map(tokens, change) end
end

function decoders.Replace(definition)
  local find, content = patterns.compile(definition.pattern), short_field(definition, "content", "string")
  return for_each(function(token) return patterns.replace(find, token, content) end)
end

function decoders.Fuse()
  return function(tokens) return { table.concat(tokens) } end
end

function decoders.ByteLevel()
  return function(tokens) return { texts.lossy(table.concat(map(tokens, byte_level.decode))) } end
end

-- A run of bytes that is not UTF-8 gives one piece, U+FFFD, for each of them.
function decoders.ByteFallback()
  return function(tokens)
    local pieces, run = {}, {}
    for i = 1, #tokens + 1 do
      local byte = tokens[i] and tokens[i]:match("^<0x(%x%x)>$")
      if not byte and #run > 0 then
        local bytes = table.concat(run)
        local is_valid = not patterns.unicode().find_invalid(bytes)
        for _ = 1, is_valid and 1 or #bytes do
          pieces[#pieces + 1] = is_valid and bytes or texts.REPLACEMENT
        end
        run = {}
      end
      if tokens[i] then table.insert(byte and run or pieces, byte and string.char(tonumber(byte, 16)) or tokens[i]) end
    end
    return pieces
  end
end

function decoders.Strip(definition)
  local content = field(definition, "content", "string")
  local from_start, from_end = short_field(definition, "start", "natural"), short_field(definition, "stop", "natural")
  return for_each(function(token)
    for _ = 1, math.min(from_start, #token) do
      if token:sub(1, #content) == content then token = token:sub(#content + 1) end
    end
    for _ = 1, math.min(from_end, #token) do
      if token:sub(-#content) == content then token = token:sub(1, -#content - 1) end
    end
    return token
  end)
end

function decoders.Metaspace(definition)
  local find, scheme = patterns.compile { String = definition.replacement }, prepend_scheme(definition)
  return for_each(
    function(token, i) return patterns.replace(find, token, i == 1 and scheme ~= "never" and "" or " ") end
  )
end

-- ---- Chains

local STAGES = {
  normalizer = { kinds = normalizers, members = "normalizers" },
  pre_tokenizer = { kinds = pre_tokenizers, members = "pretokenizers" },
  post_processor = { kinds = post_processors, members = "processors" },
  decoder = { kinds = decoders, members = "decoders" },
}

local function add_steps(steps, used, stage, definition)
  local kinds, kind = STAGES[stage].kinds, check.value("a stage", stage, "table", definition).type
  if kind == "Sequence" then
    for _, member in ipairs(field(definition, STAGES[stage].members, "table")) do
      add_steps(steps, used, stage, member)
    end
  elseif kinds[kind or false] then
    if #steps == MAX_STEPS then check.fail("the %s has over %d steps", stage, MAX_STEPS) end
    steps[#steps + 1], used[kind] = kinds[kind](definition), true
  else
    local known = table.concat(check.sorted_keys(kinds), ", ")
    check.fail("the %s %s is not supported; %s and Sequence are", stage, check.describe(kind), known)
  end
end

-- The bytes of a text or of its pieces, or the number of ids.
local function length_of(value)
  if type(value) == "string" or type(value[1]) ~= "string" then return #value end
  local length = 0
  for _, piece in ipairs(value) do
    length = length + #piece
  end
  return length
end

local function fail_growth(stage) check.fail("the %s makes the text over %d times as long", stage, MAX_GROWTH) end

local function chain_with_model(lists)
  local unicode, steps = patterns.unicode(), {}
  for _, list in ipairs(lists) do
    for _, step in ipairs(list) do
      steps[#steps + 1] = step
    end
  end
  local compiled = unicode.new_pre_tokenizer(steps)
  return function(text, head, model, id_bytes)
    local ids, culprit, cause =
      unicode.encode(model.compiled, compiled, text, head, id_bytes, MAX_GROWTH * #text + SLACK)
    if ids then return ids end
    if cause then patterns.fail(steps[culprit].source, cause) end
    if steps[culprit] then fail_growth("pre_tokenizer") end
    check.fail(
      "the vocabulary has neither %s nor its unk_token %s",
      check.describe(culprit),
      check.describe(model.unk_token)
    )
  end
end

---A stage of tokenizer.json as one function, and the set of the kinds in it. An absent one changes nothing. The
---pre-tokenizer also takes the model and the bytes for each id, and gives the packed ids of its words.
---@param stage "normalizer"|"pre_tokenizer"|"post_processor"|"decoder"
---@param definition? table
---@return function
---@return table<string, true>
return function(stage, definition)
  local steps, used = {}, {}
  if definition then add_steps(steps, used, stage, definition) end
  if stage == "pre_tokenizer" then return chain_with_model(steps), used end
  return function(value, head)
    local limit = MAX_GROWTH * length_of(value) + SLACK
    for i, step in ipairs(steps) do
      if i > 1 and length_of(value) > limit then fail_growth(stage) end
      value, head = step(value, head)
    end
    return value, head
  end,
    used
end
