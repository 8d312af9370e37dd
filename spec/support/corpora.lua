-- Small corpora for the tests.
local moe = require "moe"
local support = require "spec.support"

local corpora = {}

-- One of spec/fixtures/tokenizers, or the bytes.
local loaded = {}
function corpora.tokenizer(style)
  style = style or "bytes"
  loaded[style] = loaded[style]
    or style == "bytes" and moe.hf.byte_tokenizer()
    or moe.hf.tokenizer("spec/fixtures/tokenizers/" .. style)
  return loaded[style]
end

-- Writes a file and prepares it beside itself, by default with the bytes as tokens.
function corpora.prepare(path, content, options)
  support.write_file(path, content)
  options = options or {}
  options.tokenizer = options.tokenizer or corpora.tokenizer()
  return moe.data.prepare_corpus(path, path .. ".out", options)
end

-- The ids of each document.
function corpora.documents(corpus)
  local ids, starts = corpus:read(1, corpus.num_tokens)
  local firsts, documents = starts:nonzero():flatten():totable(), {}
  for i, first in ipairs(firsts) do
    documents[i] = ids:narrow(1, first + 1, (firsts[i + 1] or #ids) - first):totable()
  end
  return documents
end

-- The text of each document of a corpus of bytes.
function corpora.texts(corpus)
  local texts = {}
  local ids, starts = corpus:read(1, corpus.num_tokens)
  local text, firsts = require("moe.core").encode(ids:to("uint8")), starts:nonzero():flatten():totable()
  for i, first in ipairs(firsts) do
    texts[i] = text:sub(first + 1, firsts[i + 1])
  end
  return texts
end

-- Lines of 2 to 12 bytes, each of one letter from `first` on, which changes with each line.
function corpora.lines(count, first)
  local lines = {}
  for i = 1, count do
    lines[i] = string.char(first:byte() + i % 10):rep(2 + i * 7 % 11) .. "\n"
  end
  return table.concat(lines)
end

return corpora
