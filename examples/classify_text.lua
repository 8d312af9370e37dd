-- Classifies texts by hashed n-grams, with a cached table and an MoE head:  ./run examples/classify_text.lua --help
local argparse = require "argparse"
local moe = require "moe"
local tables = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "tables.lua")

local FORTUNES = "/usr/share/games/fortunes"
local WIDTH, BATCH, HELD_OUT = 64, 32, 0.2

local function column(text) return tonumber(text) or text end

local parser = argparse("classify_text.lua", "Learns the classes of labelled texts, and tests on a fifth of them.")
parser:option("--data", "A CSV, TSV or JSON Lines file, or a folder of fortune files.", FORTUNES):argname("<path>")
parser:option("--label-column", "Its name, or its position from 1.", nil, column)
parser:option("--text-column", "The same for the text.", nil, column)
parser:mutex(
  parser:flag("--header", "With two positions: the first row has names."),
  parser:flag("--no-header", "With two positions: the first row is data."):target("header"):action("store_false")
)
parser:option("--encoding", "Of the data, if not UTF-8, UTF-16, UTF-32 or Windows-1252."):argname("<name>")
parser:option("--epochs", "Passes over the training texts.", "4", tables.at_least(1))
tables.add_options(parser, 2000000)
local args = parser:parse()

local Classifier = moe.nn.Module:extend("Classifier")

function Classifier:init(classes)
  self.table = tables.new(args, WIDTH, "mean")
  self.experts = moe.nn.MoE {
    d_model = WIDTH,
    d_ff = 2 * WIDTH,
    num_experts = 4,
    policy = moe.policy.topk { top_k = 2, aux_loss_coef = 0.01 },
  }
  self.head = moe.nn.Linear(WIDTH, classes)
end

function Classifier:forward(indices, offsets)
  local x = self.table(indices, offsets)
  local y, plan = self.experts(x)
  return self.head(x + y), plan.loss
end

local function read_data()
  local folder = io.open(args.data .. "/.")
  local options = { label_column = args.label_column, text_column = args.text_column, header = args.header }
  options.encoding = args.encoding
  return (folder and folder:close() and moe.data.read_fortunes or moe.data.read_labelled)(args.data, options)
end

local function main()
  moe.seed(args.seed)
  local data = read_data()
  local count, classes = data.texts.count, #data.classes
  if classes < 2 then error(("%s: every text has the label '%s'"):format(args.data, data.classes[1]), 0) end
  local order, tested = moe.randperm(count, { device = "cpu" }), math.ceil(HELD_OUT * count)
  local test, train = order:narrow(1, 1, tested), order:narrow(1, tested + 1, count - tested)
  print(("%d texts in %d classes, of which %d are held out"):format(count, classes, tested))

  local model = Classifier(classes)
  local function predict(ids) return model(data.texts:ngrams(ids, { buckets = args.rows })) end
  local loader = moe.data.Loader({ train }, { batch_size = BATCH, shuffle = true, device = "cpu" })
  local steps = args.epochs * loader.num_batches
  local optimizer = moe.optim.AdamW({
    table = { params = model.table, rule = "RowWiseAdagrad", lr = 0.3 },
    dense = { model.experts, model.head },
  }, { lr = 3e-3, schedule = moe.optim.schedule.cosine { warmup = 0, steps = steps } })

  local progress = moe.Progress { total = steps, unit = "texts" }
  for step = 1, steps do
    local ids = loader:next()
    local logits, routing_loss = predict(ids)
    local loss = moe.cross_entropy(logits, data.labels[ids]:to(logits.device)) + routing_loss
    optimizer:zero_grad()
    loss:backward()
    optimizer:step()
    progress:update(step, #ids, function() return ("loss %.3f"):format(loss:item()) end)
  end
  progress:finish()
  print(tables.cache_report(model.table))

  model:eval()
  local correct = 0
  for ids in moe.data.Loader({ test }, { batch_size = BATCH, device = "cpu" }):epoch() do
    correct = correct + moe.no_grad(predict, ids):argmax(-1):to("cpu"):eq(data.labels[ids]):sum():item()
  end
  local commonest = data.labels[train]:bincount(classes):argmax(1):item()
  local baseline = data.labels[test]:eq(commonest):sum():item()
  local result = "held-out accuracy %.2f%%; the majority class, '%s', gives %.2f%%"
  print(result:format(100 * correct / tested, data.classes[commonest + 1], 100 * baseline / tested))
end

tables.exit(pcall(main))
