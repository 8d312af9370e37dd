-- The files to save beside a model. The class that transformers picks depends on the model's config, so the files that
-- were loaded may mean another tokenizer there.
local auto = require "moe.tokenizer.auto"
local check = require "moe.util.check"
local classes = require "moe.tokenizer.classes"
local json = require "moe.formats.json"

-- The generic class, under the name that transformers 4 knows too.
local PORTABLE_GENERIC = "PreTrainedTokenizerFast"

local STAGES = { "normalizer", "pre_tokenizer", "post_processor", "decoder" }

local function parse_all(texts)
  local files = {}
  for _, name in ipairs(auto.JSON_FILES) do
    files[name] = auto.parse(name, texts[name])
  end
  return files
end

local function encode(object) return json.encode(json.object(object), true) .. "\n" end

-- Edits the text of tokenizer_config.json, since new tokens are numbered in the order of its keys.
local function with_class(text, class)
  local name = ('"tokenizer_class": "%s"'):format(class == classes.GENERIC and PORTABLE_GENERIC or class)
  for _, old in ipairs { '"tokenizer_class"%s*:%s*"[^"]*"', '"tokenizer_class"%s*:%s*null' } do
    if text:find(old) then return (text:gsub(old, { [text:match(old)] = name })) end
  end
  local start, rest = text:match("^(%s*{)(.*)$")
  return ("%s\n  %s%s%s"):format(start, name, rest:find("^%s*}") and "\n" or ",", rest)
end

local function flags_of(token, normalized)
  local flags = check.merge(token, { normalized = normalized })
  flags.decodes_normalized = nil
  return flags
end

-- An empty Lua table would be written as a list.
local function with_objects(processor)
  local copy = check.merge(processor)
  if copy.special_tokens then copy.special_tokens = json.object(copy.special_tokens) end
  copy.processors = processor.processors and {}
  for i, member in ipairs(processor.processors or {}) do
    copy.processors[i] = with_objects(member)
  end
  return json.object(copy)
end

local function generic_definition(definition)
  local listed = {}
  for i, token in ipairs(definition.added_tokens) do
    listed[i] = json.object(flags_of(token, token.decodes_normalized))
  end
  local model =
    json.object(check.merge(definition.model, { type = "BPE", vocab = json.object(definition.model.vocab) }))
  local copy = check.merge(definition, { version = "1.0", added_tokens = listed, model = model })
  copy.post_processor = definition.post_processor and with_objects(definition.post_processor) or nil
  return copy
end

local function generic_settings(settings, definition, tokens, class)
  local decoder, named, extras = {}, {}, {}
  for _, token in ipairs(definition.added_tokens) do
    decoder[tostring(token.id)] = flags_of(token, token.normalized)
    decoder[tostring(token.id)].id = nil
  end
  for key in pairs(settings) do
    if key:find("_token$") or key == "model_specific_special_tokens" then settings[key] = nil end
  end
  settings.pad_token = json.null -- Or the padding of tokenizer.json would give one.
  for name, token in pairs(tokens.named) do
    (name:find("_token$") and settings or named)[name] = token.content
  end
  for i, token in ipairs(tokens.extras) do
    extras[i] = token.content
  end
  settings.extra_special_tokens, settings.additional_special_tokens = json.object(named), extras
  settings.added_tokens_decoder, settings.tokenizer_class = json.object(decoder), PORTABLE_GENERIC
  if class.pads_left and not definition.padding then settings.padding_side = settings.padding_side or "left" end
  return settings
end

-- Spells out in the files all that a class does, so that the generic class reads the same tokenizer.
local function for_generic_class(texts, class)
  local files, changed = parse_all(texts), check.merge(texts)
  local definition, tokens = auto.resolve(files, class)
  changed["tokenizer.json"] = encode(generic_definition(definition))
  changed["tokenizer_config.json"] =
    encode(generic_settings(auto.settings(files), definition, tokens, classes.BY_NAME[class]))
  changed["special_tokens_map.json"], changed["added_tokens.json"] = nil, nil
  return changed
end

-- A text that is the same for two parts of a definition if they act the same.
local function signature(value, ignored)
  if type(value) ~= "table" then return tostring(value or false) end
  local parts = {}
  for _, key in ipairs(check.sorted_keys(value)) do
    if value[key] and value[key] ~= "" and not ignored[key] then
      parts[#parts + 1] = key .. "=" .. signature(value[key], ignored)
    end
  end
  return "{" .. table.concat(parts, ",") .. "}"
end

local IGNORED = {
  pre_tokenizer = { trim_offsets = true },
  decoder = { trim_offsets = true, add_prefix_space = true, use_regex = true },
  model = { vocab = true, merges = true },
}

local function differing_parts(texts, class, other_class)
  local files, names = parse_all(texts), {}
  local ours, theirs = auto.resolve(files, class), auto.resolve(files, other_class)
  for _, name in ipairs { "model", "added_tokens", unpack(STAGES) } do
    local ignored = IGNORED[name] or {}
    if signature(ours[name], ignored) ~= signature(theirs[name], ignored) then names[#names + 1] = name end
  end
  return names
end

local function class_beside(texts, config)
  local settings = auto.parse("tokenizer_config.json", texts["tokenizer_config.json"]).values
  return classes.choose(settings, config, "", texts["tokenizer.json"])
end

---@param texts table<string, string> The files that were loaded.
---@param class string The class that they were read with.
---@param config table The content of the config.json that they go with.
---@return table<string, string>
return function(texts, class, config)
  if class_beside(texts, config) == class then return check.merge(texts) end
  local settings = texts["tokenizer_config.json"] or "{}\n"
  local named = check.merge(texts, { ["tokenizer_config.json"] = with_class(settings, class) })
  local chosen = class_beside(named, config)
  if chosen == class then return named end
  if chosen == classes.GENERIC then return classes.BY_NAME[class] and for_generic_class(texts, class) or named end
  local parts = differing_parts(texts, class, chosen)
  if #parts > 0 then
    local text = "hf.save: beside a %s model, transformers and hf.tokenizer ignore tokenizer_class and use %s, "
      .. "which changes this tokenizer's %s"
    check.warn(text:format(config.model_type, chosen, table.concat(parts, ", ")))
  end
  return named
end
