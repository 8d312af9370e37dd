-- Strings and plain values between ranks.
local core = require "moe.core"
local state = require "moe.formats.state"

local messages = {}

local function as_tensor(bytes) return core.decode(bytes, "U8", { #bytes }, "cpu") end

local function as_strings(tensor, lengths)
  local strings = tensor:split(lengths)
  for i, part in ipairs(strings) do
    strings[i] = core.encode(part)
  end
  return strings
end

---Sends the string `outgoing[r + 1]` to rank r, and returns those that arrive.
---@param group moe.Group
---@param outgoing string[]
---@param purpose string
---@return string[]
function messages.exchange(group, outgoing, purpose)
  if group.size == 1 then return outgoing end
  local lengths = {}
  for i, text in ipairs(outgoing) do
    lengths[i] = #text
  end
  local arriving = core.all_to_all(group, core.tensor(lengths, "int64", "cpu"), { purpose = purpose }):totable()
  local sizes = { send_sizes = lengths, receive_sizes = arriving, purpose = purpose }
  return as_strings(core.all_to_all(group, as_tensor(table.concat(outgoing)), sizes), arriving)
end

---Each rank's value: any nesting of tables, numbers, strings and booleans.
---@param group moe.Group
---@param value any
---@param purpose string
---@return any[]
function messages.gather(group, value, purpose)
  if group.size == 1 then return { value } end
  local text = state.encode(purpose, value)
  local lengths = core.all_gather(group, core.tensor({ #text }, "int64", "cpu"), { purpose = purpose }):totable()
  local values =
    as_strings(core.all_gather(group, as_tensor(text), { receive_sizes = lengths, purpose = purpose }), lengths)
  for i, encoded in ipairs(values) do
    values[i] = state.decode(purpose, encoded, error)
  end
  return values
end

return messages
