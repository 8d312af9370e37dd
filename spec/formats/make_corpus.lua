-- Writes the sample of a new version of token shards. That of a released one is never written again.
--   ./run spec/formats/make_corpus.lua spec/formats/corpus/2
package.path = "./?/init.lua;" .. package.path
local corpora = require "spec.support.corpora"
local moe = require "moe"
local support = require "spec.support"

local text = os.tmpname()
support.write_file(text, corpora.lines(12, "a"))
local options = { tokenizer = corpora.tokenizer(), document = "line", shard_tokens = 51 }
local corpus = moe.data.prepare_corpus(text, arg[1] .. "/shards", options)
os.remove(text)

local function loader_after_a_batch()
  local loader = moe.data.CorpusLoader(corpus, { batch_size = 40, length = 4, seed = 7 })
  loader:next()
  return loader
end
moe.save(arg[1] .. "/checkpoint", { loader = loader_after_a_batch(), next_ids = (loader_after_a_batch():next()) })
