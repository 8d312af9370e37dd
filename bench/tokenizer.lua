-- What streamed decoding costs:  ./run bench/tokenizer.lua
-- It fails unless the time is linear in the ids, whatever they are.
package.path = (arg[0]:match("^(.*)/") or ".") .. "/?.lua;" .. package.path

local moe = require "moe"
local timing = require "timing"

local tokenizer = moe.hf.byte_tokenizer()

---@param name string
---@param cycle integer[] The ids, which repeat.
local function check_linear(name, cycle)
  local function streaming(count)
    return function()
      local decode = tokenizer:decode_stream()
      for i = 0, count - 1 do
        decode(cycle[i % #cycle + 1])
      end
      decode()
    end
  end
  local few_ms, many_ms = timing.best_ms({ streaming(2000), streaming(20000) }, 2)
  local text = "2,000 and 20,000 ids of %s take %.2f and %.2f ms, a ratio of %.1f; the limit is 15"
  timing.verdict(many_ms <= 15 * few_ms, text, name, few_ms, many_ms, many_ms / few_ms)
end

check_linear("text", tokenizer:encode("Größe in €: "))
check_linear("no token", { 300 })
check_linear("stray bytes", { 255 })
check_linear("U+FFFD", { 239, 191, 189 })
timing.finish()
