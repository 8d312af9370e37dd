-- 26 tables behind one cache, beside TorchRec with none, on one rank of a CPU:  ./run bench/collection.lua --help
-- A step is the look-up, the backward pass and the update. No batch comes twice. peer_collection.py is the other side.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local embedding = require "embedding"
local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"

local TARGET = 1.5

-- The numbers of categories in the 26 features of Criteo's Kaggle log.
-- stylua: ignore
local ROWS = {
  1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
  27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
}

local parser = argparse("collection.lua", "Times a collection of tables beside TorchRec, and fails if it is too slow.")
parser:argument("case", "EXAMPLES,BAG_SIZE,WIDTH. (default: 4096,1,16 4096,1,64 1024,10,64)"):args("*")
parser:option("--rule", "The optimizer.", "RowWiseAdagrad"):choices { "SGD", "RowWiseAdagrad" }
parser:option("--cache-ratio", "The share of the rows that luamoe caches.", "0.01", tonumber)
parser:option("--rounds", "Turns for each side. The lowest median counts.", "2", tonumber)
parser:flag("--alone", "Leave TorchRec out.")
local args = parser:parse()

-- The cache is full after the warm steps, so each timed one evicts.
local WARM_STEPS, STEPS = 100, 101

local function new_ids(case)
  local parts = {}
  for i, rows in ipairs(ROWS) do
    parts[i] = embedding.batch { rows = rows, bags = case.examples, bag_size = case.bag_size }
  end
  return moe.cat(parts):flatten()
end

local function our_ms(case)
  local keys, tables = {}, {}
  for i, rows in ipairs(ROWS) do
    keys[i], tables[i] = "C" .. i, { name = "C" .. i, num_embeddings = rows, embedding_dim = case.width }
  end
  local collection = moe.nn.EmbeddingBagCollection { tables = tables, cache_ratio = args.cache_ratio }
  local optimizer = moe.optim[case.rule](collection, { lr = 0.01 })
  local gradient = moe.randn { case.examples, collection.output_dim }
  local lengths, times = moe.full({ #ROWS * case.examples }, case.bag_size, { dtype = "int64" }), {}
  for step = 1, WARM_STEPS + STEPS do
    local ids = new_ids(case)
    local start = moe.clock()
    optimizer:zero_grad()
    collection(moe.nn.KeyedJaggedTensor { keys = keys, values = ids, lengths = lengths }):backward(gradient)
    optimizer:step()
    if step > WARM_STEPS then times[#times + 1] = 1e3 * (moe.clock() - start) end
  end
  return timing.median(times)
end

local function parse(text)
  local examples, bag_size, width = text:match("^([1-9]%d*),([1-9]%d*),([1-9]%d*)$")
  if not examples then parser:error(("'%s' is not EXAMPLES,BAG_SIZE,WIDTH"):format(text)) end
  local case = { examples = tonumber(examples), bag_size = tonumber(bag_size), width = tonumber(width) }
  case.rows, case.rule, case.warm_steps, case.steps = ROWS, args.rule, WARM_STEPS, STEPS
  return case
end

moe.set_default_device("cpu")
local python = not args.alone and timing.last_line_of { folder .. "/../tools/find-torchrec" }
for _, text in ipairs(args.case[1] and args.case or { "4096,1,16", "4096,1,64", "1024,10,64" }) do
  local case, ours, theirs = parse(text), math.huge, { ms = math.huge }
  for _ = 1, args.rounds do
    ours = math.min(ours, our_ms(case))
    collectgarbage()
    if python then
      local answer = json.decode(timing.last_line_of { python, folder .. "/peer_collection.py", json.encode(case) })
      theirs = answer.ms < theirs.ms and answer or theirs
    end
  end
  if python then
    local line, ratio = "%s takes %.2f ms, and %.2f in TorchRec %s: a ratio of %.2f; the target is %g", theirs.ms / ours
    timing.verdict(ratio >= TARGET, line, text, ours, theirs.ms, theirs.version, ratio, TARGET)
  else
    print(("%s takes %.2f ms"):format(text, ours))
  end
end
timing.finish()
