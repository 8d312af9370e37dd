-- Lines in each encoding, and all that reads them: records, labelled texts with their n-grams, fortunes and clicks.
local fuzz = require "spec.fuzz.support"
local moe = require "moe"
local unicode = require "moe.unicode"

local TABLE = 'Reviews\n\nid,text,label\n1,"one, ""two""\nthree",b\n2,café 5,a\n'
local CLICK = "1" .. ("\t3"):rep(12) .. "\t-1.0" .. ("\t68fd"):rep(25) .. "\t\n"

local JSON_LINES = '{"label": "a", "text": "b\\u0000"}\n'
local seeds = { JSON_LINES, "First\n%\nSecond\n", 'x\t"Go, he said\ny\tand left\n', "label,text\na,caf\233\n" }
for _, text in ipairs { TABLE, CLICK:rep(3), "Clicks\n" .. CLICK:gsub("^1", "label") .. CLICK } do
  local ascii = text:gsub("é", "e")
  seeds[#seeds + 1] = text
  seeds[#seeds + 1] = "\239\187\191" .. text:gsub("[,\t]", ";"):gsub("\n", "\r\n")
  seeds[#seeds + 1] = "\255\254" .. ascii:gsub(".", "%0\0")
  seeds[#seeds + 1] = fuzz.gzipped((ascii:gsub(".", "\0%0")))
end

local function read_labelled(read, path, options)
  local data = fuzz.try(read, path, options)
  if not data then return end
  fuzz.expect(data.texts.count == #data.labels, "each text has a label")
  local ids = data.texts:ngrams(moe.arange(math.min(data.texts.count, 8)), { buckets = 97, word_ngrams = 3 })
  fuzz.expect(#ids == 0 or (ids:min():item() >= 0 and ids:max():item() < 97), "each n-gram has a bucket")
end

local function read_clicks(path)
  local log = moe.data.ClickLog(path, { batch_size = 2, buckets = 97 })
  for labels, counts in log.next, log do
    fuzz.expect(labels:max():item() <= 1 and counts:isfinite():all():item(), "a click has a label and finite counts")
  end
end

-- Blank lines that bring the end of the reader's first chunk into the input.
local PADDING = ("\n" .. (" "):rep(1022) .. "\n"):rep(63) .. ("\n"):rep(1000)

local function run(input)
  local path = fuzz.file("input", #input % 16 == 0 and input:find("^%w%Z") and PADDING .. input or input)
  local text, refusal = fuzz.try(moe.data.read_text, path)
  fuzz.expect(not text or not (unicode.find_invalid(text) or text:find("[%z\r]")), "text is UTF-8 with plain newlines")
  read_labelled(moe.data.read_labelled, path)
  read_labelled(moe.data.read_labelled, path, { label_column = 1, text_column = 2 })
  read_labelled(moe.data.read_fortunes, fuzz.folder)
  fuzz.try(read_clicks, path)
  return text, refusal
end

local WORDS =
  { "sep=;\n", '""', "\r\n", "\n%\n", "\194\160", "\237\160\128", "\240\159\152\128", "\0\216", "1e5", ".000" }

return { seeds = seeds, run = run, sources = { "moe.data.labelled.csv", "moe.data.labelled.columns" }, words = WORDS }
