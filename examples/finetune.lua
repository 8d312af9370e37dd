-- Fine-tunes a pretrained model with LoRA:  ./run examples/finetune.lua --help
local argparse = require "argparse"
local moe = require "moe"
local here = debug.getinfo(1, "S").source:match("^@(.-)[^/]*$")
local memory, runs = dofile(here .. "finetune_memory.lua"), dofile(here .. "runs.lua")

local MAX_HELD_OUT, SURVEYED_ROWS, SHOWN_PLACES, IGNORED = 200, 8, 3, -100

local function number_that(is_fine, wanted)
  return function(text)
    local number = tonumber(text)
    if number and is_fine(number) then return number end
    return nil, ("'%s' is not %s"):format(text, wanted)
  end
end
local count = number_that(function(x) return x >= 1 and x % 1 == 0 end, "a whole number of at least 1")
local natural = number_that(function(x) return x >= 0 and x % 1 == 0 end, "a whole number")
local positive = number_that(function(x) return x > 0 and x < math.huge end, "a number above 0")
local share = number_that(function(x) return x >= 0 and x < 1 end, "at least 0 and below 1")

local parser = argparse("finetune.lua", "Fine-tunes a model with LoRA, on the answers of some examples.")
parser:argument("model", "A model's folder, or its name on the Hugging Face hub.")
parser
  :argument("data", "JSON Lines with `messages`, with `prompt` and `completion`, or with `text`.")
  :target("examples")
parser:option("--out", "Folder for the adapter, the report and the checkpoint.", "runs/finetune"):argname("<dir>")
parser:flag("--merge", "Also write the model with the adapter merged in, unquantized.")
parser:flag("--resume", "Go on from the checkpoint in --out, with its settings.")
parser:flag("--dry-run", "Only read the examples, and say how much memory the run would take.")
parser:group(
  "The examples",
  parser:option("--length", "Tokens in each packed row, and at most in an example.", "1024", count),
  parser:option("--too-long", "What becomes of a longer example.", "truncate"):choices { "truncate", "skip" },
  parser:flag("--raw-prompts", "Join each prompt and its completion without the chat template."),
  parser:option("--held-out", "The share to test on, up to 200 records. 0 tests nothing.", "0.05", share),
  parser:option("--test-data", "A file to test on instead."):argname("<file>"),
  parser:option("--encoding", "Of the files, if not UTF-8, UTF-16, UTF-32 or Windows-1252."):argname("<name>")
)
parser:group(
  "The adapter",
  parser:option("--rank", "Of each update.", "8", count),
  parser:option("--alpha", "An update is scaled by alpha / rank. (default: twice the rank)", nil, positive),
  parser:option("--dropout", "On the adapters' inputs.", "0", share),
  parser:option("--targets", "attention, experts, mlp, router or modules' names. (default: the first two)"):args("+"),
  parser:option("--top-experts", "Adapt only so many experts in a layer: those that are used most.", nil, count),
  parser:flag("--train-router", "Train the routers too, with their balance loss.")
)
parser:group(
  "Training",
  parser:option("--epochs", "Passes over the examples.", "1", count),
  parser:option("--steps", "Train for this many steps instead.", nil, count),
  parser:option("--batch-size", "Rows in each pass, on each rank.", "1", count),
  parser:option("--accumulate", "Passes in each step.", "1", count),
  parser:option("--lr", "The highest learning rate.", "2e-4", positive),
  parser:option("--seed", "Of the adapters, the dropout and the order of the rows.", "1", natural),
  parser:option("--test-every", "Steps between two tests. (default: a quarter of the run)", nil, count),
  parser:option("--save-every", "Steps between two checkpoints.", "20", count),
  parser:option("--expert-parallel", "Shard the experts over this many ranks.", "1", count),
  runs.add_sharding_flags(parser)
)
parser:group(
  "Memory",
  parser
    :option("--dtype", "Of the activations. auto is the model's own.", "auto")
    :choices { "auto", "float32", "bfloat16" },
  parser
    :option("--quantize", "The frozen weights' form. stored keeps FP8 and MXFP4.")
    :choices { "int8", "int4", "stored" },
  parser:option("--expert-cache", "Keep at most so much of the experts in memory, such as 2GB.", nil, memory.parse),
  parser:flag("--no-recompute", "Keep each layer's activations, which is faster and takes more memory."),
  parser:option("--memory", "What the run may take, such as 8GB. (default: what is free)", nil, memory.parse)
)
local args = parser:parse()

local function fail(text, ...) error(text:format(...), 0) end
local function say(text, ...) moe.parallel.print(text:format(...)) end

-- On the host the experts' buffers follow the number of tokens in a row, so idle ones of many sizes would pile up.
local function release_idle_memory()
  if moe.default_device() ~= "cpu" then return end
  collectgarbage()
  moe.empty_cache()
end

local function say_of(places, what)
  if #places == 0 then return end
  local more = #places > SHOWN_PLACES and (" and %d more"):format(#places - SHOWN_PLACES) or ""
  say("%d %s: %s%s", #places, what, table.concat(places, ", ", 1, math.min(#places, SHOWN_PLACES)), more)
end

local function read(path, tokenizer)
  local options = { max_length = args.length, too_long = args.too_long, raw_prompts = args.raw_prompts }
  options.encoding = args.encoding
  local examples = moe.data.read_examples(path, tokenizer, options)
  say(
    "%s: %d examples, %d tokens, %d in answers",
    path,
    examples.count,
    examples.num_tokens,
    examples.num_answer_tokens
  )
  local fate = args.too_long == "skip" and "left out" or "truncated, or split if a text"
  say_of(examples.too_long, ("longer than --length %d, and %s"):format(args.length, fate))
  say_of(examples.no_answer, "with no answer left, and left out")
  return examples
end

-- The packed rows by name, and what tells the files from others.
local function read_rows()
  local tokenizer = moe.hf.tokenizer(args.model)
  local train, test = read(args.examples, tokenizer), args.test_data and read(args.test_data, tokenizer)
  local rows, checksum = {}, ("%d %d"):format(train.checksum, test and test.checksum or 0)
  if not test and args.held_out > 0 then
    train, test = train:split(args.held_out, MAX_HELD_OUT)
  end
  for name, examples in pairs { train = train, test = test } do
    rows[name .. ".ids"], rows[name .. ".labels"], rows[name .. ".documents"] = examples:pack()
  end
  local text = "%d examples to learn from, in %d rows that are %.0f%% full, and %d held out"
  say(
    text,
    train.count,
    #rows["train.ids"],
    100 * train.num_tokens / rows["train.ids"]:numel(),
    test and test.count or 0
  )
  return rows, checksum
end

local function loader_of(rows, name, shuffle)
  local tensors = { rows[name .. ".ids"], rows[name .. ".labels"], rows[name .. ".documents"] }
  local batch_size = args.batch_size * moe.parallel.mesh().size
  return tensors[1] and moe.data.Loader(tensors, { batch_size = batch_size, shuffle = shuffle })
end

-- The mean loss on the answers, the routing loss, and the number of the answers' tokens.
local function losses(model, ids, labels, documents)
  local loss, routing_loss = model(ids, { labels = labels, document_ids = documents, attention_mask = documents:gt(0) })
  return loss, routing_loss, labels:ne(IGNORED):sum()
end

-- The held-out loss, and for each MoE layer the share of the held-out routes that each expert takes.
local function test(model, loader)
  local total, tokens, shares = moe.zeros {}, moe.zeros {}, {}
  model:eval()
  for ids, labels, documents in loader:epoch() do
    local plans, loss, _, answers = moe.no_grad(moe.collect, losses, model, ids, labels, documents)
    total, tokens = total + moe.where(answers:gt(0), loss * answers, 0), tokens + answers
    for i, plan in ipairs(plans) do
      shares[i] = { name = plan.name, of = plan.counts:float() + (shares[i] and shares[i].of or 0) }
    end
  end
  model:train()
  release_idle_memory()
  for _, layer in ipairs(shares) do
    local counts = moe.parallel.sum(layer.of):to("cpu")
    layer.of = counts / counts:sum()
  end
  return moe.parallel.sum(total):item() / moe.parallel.sum(tokens):item(), shares
end

-- A layer's shift is the share of its load that has moved to other experts since the start.
local function log_test(report, step, loss, shares, first)
  local values, shift = { ["loss/held out"] = loss }, 0
  for i, layer in ipairs(shares) do
    local moved = (layer.of - first.shares[i].of:to("cpu")):abs():sum():item() / 2
    values["routing shift/" .. layer.name], shift = moved, shift + moved / #shares
  end
  report:log(step, values)
  report:write()
  local routing = step > 0 and shares[1] and ("; %.1f%% of the experts' load has moved"):format(100 * shift) or ""
  return ("step %d: held-out loss %.4f%s"):format(step, loss, routing)
end

local function most_used_experts(model, rows)
  local loader, chosen = loader_of(rows, "train", true), {}
  local function survey()
    for _ = 1, math.min(loader.num_batches, math.ceil(SURVEYED_ROWS / args.batch_size)) do
      losses(model, loader:next())
    end
  end
  for _, layer in ipairs(moe.surgery.usage(model, survey)) do
    chosen[layer.name] = select(2, layer.counts:topk(math.min(args.top_experts, #layer.counts))):totable()
  end
  return chosen
end

local function take_checkpoint(checkpoint)
  local saved = moe.load(checkpoint, {}, { random = false })
  if not saved.base then fail("%s is not a checkpoint of finetune.lua", checkpoint) end
  if saved.base ~= args.model then
    fail("--resume: the checkpoint was trained on %s, not %s", saved.base, args.model)
  end
  runs.take_settings(args, saved.settings)
  if runs.is_given("epochs") and not runs.is_given("steps") then args.steps = nil end
  return saved
end

-- Returns whether the run has reached its end.
local function train(model, rows, run, checkpoint)
  local loader, test_loader = loader_of(rows, "train", true), loader_of(rows, "test", false)
  local schedule = moe.optim.schedule.cosine { warmup = math.floor(args.steps / 10), steps = args.steps }
  local optimizer = moe.optim.AdamW(model, { lr = args.lr, weight_decay = 0, schedule = schedule, max_grad_norm = 1 })
  run.model, run.optimizer, run.loader = moe.lora.trainable(model), optimizer, loader
  if args.resume then moe.load(checkpoint, { model = run.model, optimizer = optimizer, loader = loader }) end
  local report = moe.Report(args.out, { model = model, title = args.model, done = run.step })
  local loss_now
  if not args.resume then
    if test_loader then
      run.first.loss, run.first.shares = test(model, test_loader)
    end
    moe.save(checkpoint, run)
  end
  if test_loader and run.step == 0 then say("%s", log_test(report, 0, run.first.loss, run.first.shares, run.first)) end

  local function loss_of(batch)
    local loss, routing_loss, answers = losses(model, unpack(batch))
    release_idle_memory()
    return args.train_router and loss + routing_loss or loss, answers
  end

  local progress = moe.Progress { total = args.steps, done = run.step, unit = "tokens" }
  for step = run.step + 1, args.steps do
    local batches, tokens, is_last = {}, 0, step == args.steps
    for i = 1, args.accumulate do
      batches[i] = { loader:next() }
      tokens = tokens + loader.batch_rows * args.length
    end
    local loss = optimizer:accumulate(batches, loss_of)
    optimizer:step()
    release_idle_memory()
    report:log(step, { ["loss/train"] = loss })
    progress:update(step, tokens, function() return ("loss %.3f"):format(loss:item()) end)
    if test_loader and (step % (args.test_every or math.ceil(args.steps / 4)) == 0 or is_last) then
      local shares
      loss_now, shares = test(model, test_loader)
      progress:print(log_test(report, step, loss_now, shares, run.first))
    end
    local signal = not is_last and moe.stop_requested()
    run.step = step
    if signal or is_last or step % args.save_every == 0 then moe.save(checkpoint, run) end
    if signal then
      report:close()
      progress:print(("stopped by %s, and saved at step %d; --resume goes on"):format(signal, step))
      return false
    end
  end
  moe.release_signals()
  progress:finish()
  if loss_now then say("held-out loss %.4f, from %.4f", loss_now, run.first.loss) end
  say("the report is %s", report:close())
  return true
end

-- Returns whether the run has reached its end.
local function tune()
  local checkpoint, rows_file = args.out .. "/checkpoint", args.out .. "/rows.safetensors"
  if not args.dry_run then moe.lock_folder(args.out) end
  local saved = args.resume and take_checkpoint(checkpoint)
  moe.seed(args.seed)
  local rows, checksum = read_rows()
  if saved and checksum ~= saved.checksum then fail("--resume: the examples are not those of the checkpoint") end
  -- A chat template may write today's date, so a resumed run takes the rows that the first has packed.
  if saved then rows = moe.safetensors.load(rows_file, { device = "cpu" }) end
  args.steps = args.steps or math.ceil(args.epochs * loader_of(rows, "train").num_batches / args.accumulate)
  if saved then runs.check_length(saved, args.steps) end
  memory.check(args)
  if args.dry_run then return false end

  local model =
    moe.hf.load(args.model, { dtype = args.dtype, quantize = args.quantize, expert_cache = args.expert_cache })
  local run =
    { base = args.model, settings = runs.settings(args), checksum = checksum, step = saved and saved.step or 0 }
  run.first = saved and saved.first or { experts = args.top_experts and most_used_experts(model, rows) }
  moe.lora.apply(model:train(), {
    rank = args.rank,
    alpha = args.alpha or (2 * args.rank),
    dropout = args.dropout,
    targets = args.targets,
    experts = run.first.experts,
    train_router = args.train_router,
  })
  release_idle_memory()
  model.gradient_checkpointing = not args.no_recompute
  if not saved then
    runs.set_aside(args.out, nil, { "adapter", "merged", "rows.safetensors" })
    if moe.parallel.mesh().rank == 0 then moe.parallel.propagate_errors(moe.safetensors.save, rows_file, rows) end
  end
  local has_ended = train(model, rows, run, checkpoint)
  if args.expert_cache then say("%s", tostring(moe.expert_cache_stats(model))) end
  moe.lora.save(args.out .. "/adapter", model)
  say("the adapter is in %s/adapter", args.out)
  return has_ended
end

local function main()
  runs.init_ranks(args, { expert = args.expert_parallel })
  if not (tune() and args.merge) then return end
  collectgarbage()
  moe.empty_cache()
  local model = moe.lora.load(args.out .. "/adapter", moe.hf.load(args.model, { dtype = args.dtype, device = "cpu" }))
  for _, weight in ipairs(model:parameters()) do
    weight:dequantize_()
  end
  moe.hf.save(args.out .. "/merged", moe.lora.merge(model), { tokenizer = moe.hf.tokenizer(args.model) })
  say("the merged model is in %s/merged", args.out)
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
