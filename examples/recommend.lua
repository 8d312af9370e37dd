-- Predicts clicks with a DLRM (Naumov et al., 2019) whose top network is an MoE:  ./run examples/recommend.lua --help
local argparse = require "argparse"
local moe = require "moe"
local tables = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "tables.lua")

local COUNTS, CATEGORIES, WIDTH, HIDDEN, HOLD_OUT_EVERY = 13, 26, 16, 64, 10
local FEATURES = 1 + CATEGORIES

local parser = argparse("recommend.lua", "Trains on a click log in one pass, and tests on every tenth batch of it.")
parser
  :option("--data", "A log in Criteo's format, gzipped or not. Without one, a synthetic log is made.")
  :argname("<file>")
parser:option("--encoding", "Of the log, if not UTF-8, UTF-16, UTF-32 or Windows-1252."):argname("<name>")
parser:option("--synthetic-lines", "The length of the synthetic log.", "200000", tables.at_least(1))
parser:option("--batch-size", "Lines in a step.", "256", tables.at_least(1))
tables.add_options(parser, 4000000)
local args = parser:parse()

local ROWS_EACH, NAMES = math.ceil(args.rows / CATEGORIES), {}
for i = 1, CATEGORIES do
  NAMES[i] = "C" .. i
end

local DLRM = moe.nn.Module:extend("DLRM")

-- Each category has a table, into which its values are hashed. The tables share one cache.
function DLRM:init()
  local configs = {}
  for i, name in ipairs(NAMES) do
    configs[i] = { name = name, num_embeddings = ROWS_EACH, embedding_dim = WIDTH }
  end
  self.tables = tables.new_collection(args, configs)
  self.bottom = moe.nn.Sequential { moe.nn.Linear(COUNTS, HIDDEN), moe.nn.ReLU(), moe.nn.Linear(HIDDEN, WIDTH) }
  self.mix = moe.nn.Linear(WIDTH + FEATURES * (FEATURES - 1) / 2, HIDDEN)
  self.top = moe.nn.MoE {
    d_model = HIDDEN,
    d_ff = 2 * HIDDEN,
    num_experts = 8,
    policy = moe.policy.topk { top_k = 2, aux_loss_coef = 0.01 },
  }
  self.head = moe.nn.Linear(HIDDEN, 1)
  self:register_buffer("pairs", moe.ones({ FEATURES, FEATURES }):triu(1):flatten():nonzero():flatten(), false)
end

-- The top network sees the dot product of each pair of features.
function DLRM:forward(counts, ids)
  local dense = self.bottom(counts:to(moe.default_device()))
  local categories = {}
  for i, name in ipairs(NAMES) do
    categories[name] = ids:narrow(2, i, 1)
  end
  local rows = self.tables(categories):view(-1, CATEGORIES, WIDTH)
  local features = moe.cat({ dense:unsqueeze(2), rows }, 2)
  local dots = features:matmul(features:transpose(2, 3)):flatten(2):index_select(2, self.pairs)
  local x = self.mix(moe.cat({ dense, dots }, 2))
  local y, plan = self.top(x)
  return self.head(x + y):flatten(), plan.loss
end

-- Categories are skewed, as real ones are, and each value has a fixed effect on the chance of a click.
local function write_synthetic_log(path)
  local file = assert(io.open(path, "w"))
  math.randomseed(args.seed)
  for _ = 1, args.synthetic_lines do
    local fields, logit = {}, -2
    for i = 1, COUNTS do
      local count = math.floor(1000 ^ math.random())
      fields[1 + i], logit = math.random() < 0.2 and "" or count, logit + (i <= 2 and 0.1 * math.log(count) or 0)
    end
    for i = 1, CATEGORIES do
      local value = math.floor((10 ^ (1 + i % 6)) ^ math.random())
      fields[1 + COUNTS + i], logit = ("%08x"):format(value), logit + 0.4 * math.sin(1000 * i + 7 * value ^ 2)
    end
    fields[1] = math.random() < 1 / (1 + math.exp(-logit)) and 1 or 0
    assert(file:write(table.concat(fields, "\t"), "\n"))
  end
  assert(file:close())
end

-- Calls `fn` on the batches that are held out, or on the others.
local function for_batches(log, held_out, fn)
  log:rewind()
  local batch = 0
  for labels, counts, ids in log.next, log do
    batch = batch + 1
    if (batch % HOLD_OUT_EVERY == 2) == held_out then fn(labels, counts, ids) end
  end
end

local function train(model, log)
  local dense = { model.bottom, model.mix, model.top, model.head }
  local optimizer = moe.optim.AdamW(
    { tables = { params = model.tables, rule = "RowWiseAdagrad", lr = 0.05 }, dense = dense },
    { lr = 2e-3, max_grad_norm = 1 }
  )
  local lines, started, shown = 0, moe.clock(), moe.clock()
  for_batches(log, false, function(labels, counts, ids)
    local logits, routing_loss = model(counts, ids)
    local loss = moe.binary_cross_entropy_with_logits(logits, labels:to(logits.device)) + routing_loss
    optimizer:zero_grad()
    loss:backward()
    optimizer:step()
    lines = lines + #labels
    if moe.clock() - shown > 5 then
      shown = moe.clock()
      print(("%.0f lines  loss %.3f  %.0f lines/s"):format(lines, loss:item(), lines / (shown - started)))
    end
  end)
  print(("trained on %.0f lines"):format(lines))
end

local function test(model, log)
  local scores, clicks = {}, {}
  for_batches(log, true, function(labels, counts, ids)
    scores[#scores + 1], clicks[#clicks + 1] = moe.no_grad(model, counts, ids):to("cpu"), labels:clone()
  end)
  if #scores == 0 then
    error("the log ends before its second batch, which is the first held out; lower --batch-size", 0)
  end
  local labels = moe.cat(clicks)
  local result = "held-out AUC %.4f on %d %s lines"
  print(result:format(moe.roc_auc(moe.cat(scores), labels), #labels, args.data and "of the log's" or "synthetic"))
end

local function main(path)
  if not args.data then
    print("There is no --data, so this log is synthetic. Its results say nothing about real clicks.")
    write_synthetic_log(path)
  end
  moe.seed(args.seed)
  local log = moe.data.ClickLog(path, { batch_size = args.batch_size, buckets = ROWS_EACH, encoding = args.encoding })
  local model = DLRM()
  train(model, log)
  print(tables.cache_report(model.tables))
  test(model:eval(), log)
end

local path = args.data or os.tmpname()
local ok, problem = pcall(main, path)
if not args.data then os.remove(path) end
tables.exit(ok, problem)
