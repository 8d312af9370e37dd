-- Reading a checkpoint's tensors into a model. What this rank does not hold is never read.
local check = require "moe.util.check"
local core = require "moe.core"
local layout = require "moe.hf.layout"
local slices = require "moe.distributed.slices"

local function read_in_place(weights, entry, frozen)
  local offset = 0
  for _, part in ipairs(entry.parts) do
    if frozen and frozen:has(part) then
      frozen:read_part(entry, offset, part)
    else
      local held, slice = layout.held(part)
      if held then weights:read_run(entry.name, offset, held, slice) end
    end
    offset = offset + layout.count(part.shape)
  end
end

-- One expert's share of a stacked tensor, with its outputs first.
local function read_expert(weights, entry, expert, dtype)
  local shape, offset = { unpack(entry.shape, 2) }, expert * layout.count(entry.shape) / entry.shape[1]
  if entry.transposed and weights:header(entry.name).is_transposed then
    local values = core.empty({ shape[2], shape[1] }, dtype, "cpu", 0)
    weights:read_transposed_run(entry.name, offset, values)
    return values
  end
  local values = core.empty(shape, dtype, "cpu", 0)
  weights:read_run(entry.name, offset, values)
  return entry.transposed and values:t() or values
end

local function read_rearranged(weights, entry, frozen)
  if frozen and frozen:has(entry.parts[1]) then
    return frozen:read_rearranged(entry, function(...) return read_expert(weights, entry, ...) end)
  end
  local pieces = {}
  for i, part in ipairs(entry.parts) do
    local index, held, slice = (i - 1) % entry.parts_per_expert + 1, layout.held(part)
    if held and index == 1 then pieces = layout.split(entry, read_expert(weights, entry, part.expert, held.dtype)) end
    if held then held:copy_((slice and slices.own(pieces[index], slice) or pieces[index]):to(held.device)) end
  end
end

-- Parts of a checkpoint that are no part of a decoder, by a word of their names.
local OTHER_PARTS = {
  ["a vision tower"] = "visual vision_model vision_tower embed_vision multi_modal_projector",
  ["an audio tower"] = "audio_tower embed_audio",
  ["extra prediction layers"] = "mtp mtp_block mtp_emb_norm mtp_hidden_norm mtp_linear_proj",
}

local function other_part(name, layers, extra_layers)
  local id = tonumber(name:match("layers%.(%d+)%.") or -1)
  for part, words in pairs(OTHER_PARTS) do
    for word in words:gmatch("%S+") do
      if ("." .. name):find("." .. word .. ".", 1, true) then return part end
    end
  end
  return id >= layers and id < layers + extra_layers and "extra prediction layers" or nil
end

local function warn_of_unused(weights, entries, o)
  local used, unused, skipped = { [o.head or ""] = true }, {}, {}
  for _, entry in ipairs(entries) do
    used[entry.name] = true
  end
  for _, name in ipairs(weights:names()) do
    if not used[name] and not name:find("rotary_emb%.inv_freq$") then
      local part = other_part(name, o.layers, o.extra_layers or 0)
      skipped[part or ""], unused[#unused + 1] = part, not part and name or nil
    end
  end
  if next(skipped) then
    local parts = table.concat(check.sorted_keys(skipped), " and ")
    check.warn(("%s has %s, which luamoe neither runs nor saves"):format(weights.name, parts))
  end
  if #unused == 0 then return end
  check.warn(
    ("%s: config.json has no place for %d of the tensors, such as %s"):format(weights.name, #unused, unused[1])
  )
end

---@param weights moe.hf.Weights
---@param entries moe.hf.Entry[]
---@param o { layers: integer, extra_layers: integer?, head: string? } The head's tensor may go unused, if it is tied.
---@param freeze? fun(): moe.hf.FrozenWeights For a model with deferred matrices.
return function(weights, entries, o, freeze)
  for _, entry in ipairs(entries) do
    if #entry.parts > 0 then weights:expect(entry.name, entry.shape) end
  end
  warn_of_unused(weights, entries, o)
  local cleared, frozen = {}, freeze and freeze()
  for _, entry in ipairs(entries) do
    for _, part in ipairs(entry.parts) do
      -- Clearing a parameter keeps its first piece from triggering the random initialization of the rest.
      local is_plain = not (frozen and frozen:has(part))
      if is_plain and not cleared[part.parameter] then cleared[part.parameter] = part.parameter:detach():zero_() end
    end
    local read = layout.is_rearranged(entry) and read_rearranged or read_in_place
    read(weights, entry, frozen)
  end
end
