-- The tokens that transformers adds to a tokenizer, from tokenizer_config.json and the two files of its older format.
local check = require "moe.util.check"
local check_id = require "moe.tokenizer.check_id"
local with_origin = require "moe.formats.with_origin"

local special_tokens = {}

local STANDARD = { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }
local IS_STANDARD = {}
for _, name in ipairs(STANDARD) do
  IS_STANDARD[name] = true
end

local FLAGS = { "lstrip", "rstrip", "single_word", "special", "normalized" }

local MAX_BYTES = 1024

-- A token is written as its text, which makes it special, or as an object with its flags.
local function read_token(origin, name, value)
  local token = { content = value, special = true, is_text = true }
  if type(value) == "table" then
    token = { content = value.content }
    for _, flag in ipairs(FLAGS) do
      if value[flag] ~= nil then token[flag] = check.value(origin, flag .. " of " .. name, "boolean", value[flag]) end
    end
  end
  if #check.value(origin, "the text of " .. name, "string", token.content) > MAX_BYTES then
    check.fail("%s: the added token %s... has over %d bytes", origin, check.describe(token.content), MAX_BYTES)
  end
  return token
end

local function read_list(origin, name, values)
  local tokens = {}
  for i, value in ipairs(check.value(origin, name, "table", values)) do
    tokens[i] = read_token(origin, "each of " .. name, value)
  end
  return tokens
end

local function identity(token)
  local parts = { token.is_text and "text" or "object" }
  for _, flag in ipairs(FLAGS) do
    local is_set = token[flag] or (flag == "normalized" and token[flag] == nil and not token.special)
    parts[#parts + 1] = is_set and flag or ""
  end
  return table.concat(parts, " ") .. " " .. token.content
end

local function append_distinct(list, tokens)
  local has = {}
  for _, token in ipairs(list) do
    has[identity(token)] = true
  end
  for _, token in ipairs(tokens) do
    if not has[identity(token)] then list[#list + 1] = token end
    has[identity(token)] = true
  end
  return list
end

-- ---- Named tokens. New ones are numbered in the order of their keys in the file, which a Lua table does not keep.

local function ordered() return { names = {}, by_name = {} } end

local function put(map, name, token)
  if map.by_name[name] == nil then map.names[#map.names + 1] = name end
  map.by_name[name] = token
end

-- The keys of the file's object, or of the object under one of its keys, in the order of the text.
local function keys_in_order(file, parent)
  local object = parent and check.value(file.path, parent, "table", file.values[parent]) or file.values
  local from, place_of, keys = parent and file.text:find('"' .. parent .. '"%s*:') or 1, {}, {}
  for at, key in file.text:sub(from):gmatch('()"([%w_]+)"%s*:') do
    place_of[key] = place_of[key] or at
  end
  for key in pairs(object) do
    keys[#keys + 1] = check.value(file.path, "each name of a token", "string", key)
  end
  table.sort(keys, function(a, b)
    if place_of[a] == place_of[b] then return a < b end
    return (place_of[a] or math.huge) < (place_of[b] or math.huge)
  end)
  return keys
end

local function put_all(map, file, parent)
  for _, name in ipairs(keys_in_order(file, parent)) do
    put(map, name, read_token(file.path, name, file.values[parent][name]))
  end
end

-- An object names its tokens, and a list does not. They differ even when empty.
local function has_named_extras(file)
  return file.values.extra_special_tokens ~= nil and file.text:find('"extra_special_tokens"%s*:%s*{') ~= nil
end

local function read_extras(file, name)
  if file.values[name] then return read_list(file.path, name, file.values[name]) end
  return file.is_null[name] and {} or nil
end

-- ---- The files, in the order in which transformers reads them

local function read_config(state, file)
  local values = file.values
  for _, name in ipairs(STANDARD) do
    if file.is_null[name] then state.standard[name] = false end
    if values[name] then state.standard[name] = read_token(file.path, name, values[name]) end
  end
  for _, name in ipairs(keys_in_order(file)) do
    local value = name:find("_token$") and not IS_STANDARD[name] and values[name]
    if type(value) == "string" then put(state.specific, name, read_token(file.path, name, value)) end
    if type(value) == "table" and value.__type == "AddedToken" then
      put(state.others, name, read_token(file.path, name, value))
    end
  end
  local has_extras = values.extra_special_tokens
    and next(check.value(file.path, "extra_special_tokens", "table", values.extra_special_tokens))
  state.additional = read_extras(file, "additional_special_tokens")
  if state.additional and not has_extras then
    state.extras, state.additional = state.additional, nil
  elseif has_named_extras(file) then
    put_all(state.specific, file, "extra_special_tokens")
  else
    state.extras = read_extras(file, "extra_special_tokens")
  end
  if #state.specific.names == 0 and values.model_specific_special_tokens then
    put_all(state.specific, file, "model_specific_special_tokens")
  end
end

local function read_map(state, file)
  for _, name in ipairs(keys_in_order(file)) do
    local value = file.values[name]
    if name == "add_bos_token" or name == "add_eos_token" then
      check.fail("%s: %s is not supported", file.path, name)
    end
    if name:find("_token$") then
      local token = check.merge(read_token(file.path, name, value), { special = true, is_from_map = true })
      if IS_STANDARD[name] then
        state.standard[name] = token
      else
        put(state.others, name, token)
      end
    end
  end
  for name in pairs(file.is_null) do
    if IS_STANDARD[name] then state.standard[name] = false end
    if state.others.by_name[name] then state.others.by_name[name] = false end
  end
  state.additional = read_extras(file, "additional_special_tokens") or state.additional
  if has_named_extras(file) then
    put_all(state.specific, file, "extra_special_tokens")
    state.extras = nil
  elseif file.is_null.extra_special_tokens then
    state.extras = {}
  elseif file.values.extra_special_tokens then
    local extras = read_extras(file, "extra_special_tokens") or {}
    for _, token in ipairs(extras) do
      token.special, token.is_from_map = true, true
    end
    state.extras = append_distinct(state.extras or {}, extras)
  end
end

local function declare(state, id, token)
  state.by_id[id], state.by_content[token.content] = token, token
end

local function read_added_tokens(state, file)
  -- transformers has not yet parsed the objects of tokenizer_config.json here, so they do not count.
  local is_special = {}
  for _, tokens in ipairs { state.standard, state.extras or {} } do
    for _, token in pairs(tokens) do
      if token and (token.is_text or token.is_from_map) then is_special[token.content] = true end
    end
  end
  for _, content in ipairs(check.sorted_keys(file.values)) do
    local token = read_token(file.path, "each token", { content = content, special = is_special[content] == true })
    token.normalized = not token.special
    declare(state, check.value(file.path, "each id", "natural", file.values[content]), token)
  end
end

local function read_decoder(state, file)
  local decoder, keys = check.value(file.path, "added_tokens_decoder", "table", file.values.added_tokens_decoder), {}
  for key in pairs(decoder) do
    keys[check.value(file.path, "each key of added_tokens_decoder", "natural", tonumber(key) or key)] = key
  end
  for _, id in ipairs(check.sorted_keys(keys)) do
    local name = "each of added_tokens_decoder"
    declare(state, id, read_token(file.path, name, check.value(file.path, name, "table", decoder[keys[id]])))
  end
end

---The added tokens of tokenizer.json, checked.
---@param file moe.TokenizerFile
---@return moe.AddedToken[]
function special_tokens.of_definition(file)
  local tokens = {}
  for i, value in ipairs(check.value(file.path, "added_tokens", "table", file.values.added_tokens or {})) do
    tokens[i] = read_token(file.path, "an added token", check.value(file.path, "an added token", "table", value))
    tokens[i].id = with_origin(file.path, check_id, value.content, value.id)
  end
  return tokens
end

---@class moe.SpecialTokens
---@field declared moe.AddedToken[] Those that the files list with ids, in that order.
---@field named table<string, moe.AddedToken> Such as `eos_token`.
---@field names string[] The keys of `named`, in order.
---@field extras moe.AddedToken[] The special tokens that have no name.

---@param files table<string, moe.TokenizerFile>
---@param defaults table<string, string> The class's own special tokens.
---@return moe.SpecialTokens
function special_tokens.read(files, defaults)
  local config = files["tokenizer_config.json"]
  local state = { standard = {}, others = ordered(), specific = ordered(), by_id = {}, by_content = {} }
  read_config(state, config)
  if config.values.added_tokens_decoder then
    read_decoder(state, config)
  else
    read_map(state, files["special_tokens_map.json"])
    read_added_tokens(state, files["added_tokens.json"])
    for _, token in ipairs(special_tokens.of_definition(files["tokenizer.json"])) do
      declare(state, token.id, token)
    end
  end
  local named = ordered()
  for _, name in ipairs(STANDARD) do
    local token = state.standard[name]
    if token == nil and defaults[name] then token = read_token(files["tokenizer.json"].path, name, defaults[name]) end
    put(named, name, state.standard[name] and state.by_content[token.content] or token or false)
  end
  for _, map in ipairs { state.others, state.specific } do
    for _, name in ipairs(map.names) do
      if map.by_name[name] then put(named, name, map.by_name[name]) end
    end
  end
  local tokens = { declared = {}, named = {}, names = {}, extras = state.extras or state.additional or {} }
  for i, id in ipairs(check.sorted_keys(state.by_id)) do
    tokens.declared[i] = state.by_id[id]
  end
  for _, name in ipairs(named.names) do
    if named.by_name[name] then
      tokens.names[#tokens.names + 1], tokens.named[name] = name, named.by_name[name]
    end
  end
  return tokens
end

---What transformers adds to a tokenizer: the declared tokens, and then the special ones that are not yet there.
---@param tokens moe.SpecialTokens
---@param present moe.AddedToken[] What the tokenizer already has.
---@return moe.AddedToken[]
function special_tokens.to_add(tokens, present)
  local is_present, is_named, missing = {}, {}, {}
  for _, list in ipairs { present, tokens.declared } do
    for _, token in ipairs(list) do
      is_present[token.content] = true
    end
  end
  for _, name in ipairs(tokens.names) do
    local token = tokens.named[name]
    is_named[token.content] = true
    if not is_present[token.content] then missing[#missing + 1] = token end
  end
  for _, token in ipairs(tokens.extras) do
    if not is_present[token.content] then missing[#missing + 1] = token end
  end
  local all = check.merge(tokens.declared)
  for _, token in ipairs(append_distinct({}, missing)) do
    all[#all + 1] = token
  end
  for i, token in ipairs(all) do
    if is_named[token.content] then all[i] = check.merge(token, { special = true }) end
  end
  return all
end

---All the special tokens again, with no flag but `special`.
---@param tokens moe.SpecialTokens
---@return moe.AddedToken[]
function special_tokens.without_flags(tokens)
  local all = {}
  for _, token in pairs(tokens.named) do
    all[#all + 1] = { content = token.content, special = true }
  end
  for _, token in ipairs(tokens.extras) do
    all[#all + 1] = { content = token.content, special = true }
  end
  return all
end

return special_tokens
