-- A chat template, and messages and tools as JSON text.
local fuzz = require "spec.fuzz.support"
local moe = require "moe"
local text = require "moe.util.text"

local MESSAGES =
  [=[[{"role":"user","content":" é \"a\"\n"},{"role":"assistant","content":[{"text":"b"}],"thinking":"c"}]]=]
local TOOLS = [=[[{"name":"f","parameters":{"a":[1,2.5,null,true,1e30],"b":{}}}]]=]

local seeds = {}
for _, example in ipairs(require "spec.tokenizer.template_examples") do
  seeds[#seeds + 1] = fuzz.joined { example[1], MESSAGES, TOOLS }
end

-- The hooks that measure coverage slow each step, and a run that uses all its steps must not count as slow.
require("moe.jinja.limits").MAX_STEPS = 2 ^ 16

local tokenizer = moe.hf.byte_tokenizer()

local function run(input)
  local parts = fuzz.parts(input, 3)
  local options = { chat_template = parts[1], tools = parts[3], tokenize = false }
  local ok, result = pcall(tokenizer.apply_chat_template, tokenizer, parts[2], options)
  if ok then
    fuzz.expect(text.lossy(result) == result, "the text is UTF-8")
    return result
  end
  fuzz.expect(tostring(result):find("apply_chat_template: ", 1, true), "an error is a refusal: " .. tostring(result))
  return nil, result
end

local SOURCES = {}
for name in
  ("access evaluate execute expressions filters format json lexer methods operators parse strings values"):gmatch("%S+")
do
  SOURCES[#SOURCES + 1] = "moe.jinja." .. name
end
local WORDS =
  { "{{", "}}", "{%-", "-%}", "{#", "[::-1]", " is ", " in ", " if ", "none", "messages", "tools", "|tojson" }

return { seeds = seeds, run = run, sources = SOURCES, words = WORDS }
