-- One turn of a run that is resumed under other numbers of ranks:  corpus.lua FOLDER TURN
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local folder, turn, BATCHES = arg[1], tonumber(arg[2]), 9
local world = moe.parallel.init().world

-- In the first turn all ranks ask for the shards at once.
local options = { tokenizer = moe.hf.byte_tokenizer(), document = "line", shard_tokens = 50 }
local sources = { moe.data.prepare_corpus(folder .. "/text", folder .. "/shards", options) }
sources[2] = moe.data.Corpus("spec/fixtures/megatron/sentences")

-- With 4 ranks, one has no rows.
local function new_loader(shard, seed)
  return moe.data.CorpusLoader(sources, { batch_size = 3, length = 4, weights = { 3, 1 }, shard = shard, seed = seed })
end

harness.test("the ranks' shares are one rank's batch", function()
  local alone, shared = new_loader(false, 1), new_loader(true, turn)
  if turn > 1 then moe.load(folder .. "/checkpoint", { loader = shared }, { random = false }) end
  for _ = 1, (turn - 1) * BATCHES do
    alone:next()
  end
  for _ = 1, BATCHES do
    local whole = { alone:next() }
    for i, share in ipairs { shared:next() } do
      local counts = world:all_gather(moe.tensor({ #share }, { dtype = "int64" }))
      local before = counts:narrow(1, 1, world.rank):sum():item()
      assert(counts:sum():item() == #whole[i] and counts:max():item() - counts:min():item() <= 1)
      support.equal(share, whole[i]:narrow(1, before + 1, #share))
    end
  end
  moe.save(folder .. "/checkpoint", { loader = shared })
end)

harness.finish()
