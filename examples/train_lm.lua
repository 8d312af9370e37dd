-- Trains a language model on a text file or on token shards:  ./run examples/train_lm.lua --help
local argparse = require "argparse"
local moe = require "moe"
local here = debug.getinfo(1, "S").source:match("^@(.-)[^/]*$")
local open_data, runs = dofile(here .. "lm_data.lua"), dofile(here .. "runs.lua")

local TESTS, IGNORED = 4, -100

local function whole_number(least)
  return function(text)
    local number = tonumber(text)
    if number and number >= least and number % 1 == 0 then return number end
    return nil, ("'%s' is not a whole number of at least %d"):format(text, least)
  end
end

local parser = argparse("train_lm.lua", "Trains a small MoE language model, or fine-tunes or upcycles a checkpoint.")
parser
  :argument("text", "Text files, folders from `prepare`, or Megatron's .bin files. Their ends are held out.")
  :args("+")
parser:option("--weights", "The share of each of those in the batches. (default: by size)", nil, tonumber):args("+")
parser:option("--tokenizer", "A folder or a name on the hub. (default: the shards', or the bytes)"):argname("<model>")
parser:option("--encoding", "Of the text, if not UTF-8, UTF-16, UTF-32 or Windows-1252."):argname("<name>")
parser:option("--from", "A model's folder, or its name on the Hugging Face hub."):argname("<model>")
parser:flag("--upcycle", "Turn the dense MLPs of that model into experts.")
parser:option("--layers", "Upcycle only the layers with these ids.", nil, whole_number(0)):args("+")
parser:option("--experts", "The experts in each new MoE layer.", "8", whole_number(2))
parser:option("--top-k", "How many of them each token takes.", "2", whole_number(1))
parser:option("--train", "What learns; the rest is frozen.", "all"):choices { "all", "moe", "routers" }
parser:option("--steps", "Steps of the optimizer.", "300", whole_number(1))
parser:option("--batch-size", "Sequences in each step. (default: 16, or 4 with --from)", nil, whole_number(1))
parser:option("--length", "Tokens in each sequence.", "128", whole_number(1))
parser:option("--lr", "The highest learning rate. (default: 3e-3, or 1e-4 with --from)", nil, tonumber)
parser:option("--dtype", "The type of the weights.", "float32"):choices { "float32", "bfloat16" }
parser:option("--seed", "Seed of the new weights and of the order of the data.", "1", whole_number(0))
parser:option("--expert-parallel", "Shard the experts over this many ranks.", "1", whole_number(1))
runs.add_sharding_flags(parser)
parser:option("--out", "Folder for the model, which transformers can load.", "runs/lm"):argname("<dir>")
parser:option("--save-every", "Steps between two checkpoints. A signal saves one too.", "1000", whole_number(1))
parser:flag("--resume", "Go on from the checkpoint in --out, with its settings.")
local args = parser:parse()
if not args.resume then
  if args.upcycle and not args.from then parser:error("--upcycle needs a model: give --from") end
  if args.from and args.tokenizer then parser:error("--tokenizer is for a new model; --from brings its own") end
  if args.weights and #args.weights ~= #args.text then parser:error("--weights needs one number for each input") end
  if args.layers and not args.upcycle then parser:error("--layers goes with --upcycle") end
end

local function new_model(tokenizer)
  return moe.models.Decoder {
    model_type = "mixtral",
    vocab_size = tokenizer.vocab_size,
    hidden_size = 128,
    intermediate_size = 128,
    num_hidden_layers = 4,
    num_attention_heads = 4,
    num_key_value_heads = 2,
    max_position_embeddings = args.length,
    rope_theta = 1e4,
    num_experts = args.experts,
    num_experts_per_tok = args.top_k,
    router_aux_loss_coef = 0.01,
    dtype = args.dtype,
  }
end

local function freeze_the_rest(model)
  local learners = 0
  model:requires_grad_(false)
  for _, layer in ipairs(model.layers) do
    if layer.mlp.gate then
      (args.train == "moe" and layer.mlp or layer.mlp.gate):requires_grad_(true)
      learners = learners + 1
    end
  end
  if learners == 0 then error(("--train %s needs a model with experts; add --upcycle"):format(args.train), 0) end
end

local function whole_size(parameter)
  local size = 1
  for _, length in ipairs(parameter:placement() and parameter:placement().whole or parameter:shape()) do
    size = size * length
  end
  return size
end

-- The usual count: 6 for each weight that a token meets, or 4 if it is frozen, and causal attention over the whole row.
local function flops_per_token(model, length, upcycled_top_k)
  local config, shares = model.config, { [model.embed_tokens.weight] = model.lm_head and 0 or 1 }
  for _, layer in ipairs(model.layers) do
    local experts = layer.mlp.experts
    for _, parameter in ipairs(experts and experts:parameters() or {}) do
      shares[parameter] = (config.num_experts_per_tok or upcycled_top_k) / experts.num_experts
    end
  end
  local width = config.num_attention_heads * (config.head_dim or config.hidden_size / config.num_attention_heads)
  local flops = 6 * #model.layers * length * width
  for _, parameter in ipairs(model:parameters()) do
    flops = flops + (parameter.requires_grad and 6 or 4) * (shares[parameter] or 1) * whole_size(parameter)
  end
  return flops
end

-- The mean loss on a batch, the routing loss, and the number of labels.
local function losses(model, inputs, labels, documents)
  local loss, routing_loss = model(inputs, { shift_labels = labels, document_ids = documents })
  return loss, routing_loss, labels:ne(IGNORED):sum()
end

local function held_out_loss(model, tests, batch_size)
  local total, count = moe.zeros {}, moe.zeros {}
  model:eval()
  for _, test in ipairs(tests) do
    for inputs, labels, documents in moe.data.Loader(test, { batch_size = batch_size }):epoch() do
      local loss, _, labelled = moe.no_grad(losses, model, inputs, labels, documents)
      total, count = total + moe.where(labelled:gt(0), loss * labelled, 0), count + labelled
    end
  end
  model:train()
  return moe.parallel.sum(total):item() / moe.parallel.sum(count):item()
end

-- The time of a call, without the work that the device still has from before it.
local function seconds_of(fn, ...)
  moe.synchronize()
  local started = moe.clock()
  fn(...)
  return moe.clock() - started
end

local function main()
  runs.init_ranks(args, { expert = args.expert_parallel })
  moe.lock_folder(args.out)
  local checkpoint = args.out .. "/checkpoint"
  local saved = args.resume and moe.load(checkpoint, {}, { random = false })
  if saved and saved.recipe then error(checkpoint .. " is one of train.lua's", 0) end
  if saved then
    runs.take_settings(args, saved.settings or {}, not saved.settings)
    runs.check_length(saved, args.steps)
  end
  moe.seed(args.seed)
  local data = open_data(args, saved or nil)
  local tokenizer = data.tokenizer
  local model = args.from and moe.hf.load(args.from, { dtype = args.dtype }) or new_model(tokenizer)
  if args.upcycle then moe.upcycle(model, { num_experts = args.experts, top_k = args.top_k, layers = args.layers }) end
  if args.train ~= "all" then freeze_the_rest(model) end
  moe.hf.check_savable(model)

  local batch_size, lr = args.batch_size or (args.from and 4 or 16), args.lr or (args.from and 1e-4 or 3e-3)
  args.batch_size, args.lr = batch_size, lr
  local loader = data.new_loader(batch_size)
  local schedule = moe.optim.schedule.cosine { warmup = math.floor(args.steps / 10), steps = args.steps }
  local optimizer = moe.optim.AdamW(model, { lr = lr, schedule = schedule, max_grad_norm = 1 })
  local summary, held_out = "%d parameters on %s, %.0f tokens to learn from and %d held out", 0
  for _, test in ipairs(data.tests) do
    held_out = held_out + test[1]:numel()
  end
  moe.parallel.print(summary:format(model:num_parameters(), moe.default_device(), data.num_tokens, held_out))
  local run = { model = model, optimizer = optimizer, loader = loader, settings = runs.settings(args) }
  run.checksum, run.corpus_checksums = data.identity.checksum, data.identity.corpus_checksums
  if not saved then runs.set_aside(args.out, { from = args.from }) end
  local done = args.resume and moe.load(checkpoint, run).step or 0
  local first_loss = held_out_loss(model, data.tests, batch_size)
  moe.parallel.print(("step %d: held-out loss %.4f"):format(done, first_loss))

  local function loss_of(batch)
    local loss, routing_loss, count = losses(model, unpack(batch))
    return loss + routing_loss, count
  end

  local progress, last_loss = moe.Progress { total = args.steps, done = done, unit = "tokens" }, first_loss
  local function test_and_save(step)
    last_loss = held_out_loss(model, data.tests, batch_size)
    progress:print(("step %d: held-out loss %.4f"):format(step, last_loss))
    moe.hf.save(args.out, model, { tokenizer = tokenizer })
  end

  local teraflop, tokens, started, paused = flops_per_token(model, data.length, args.top_k) / 1e12, 0, moe.clock(), 0
  for step = done + 1, args.steps do
    local loss = optimizer:accumulate({ { loader:next() } }, loss_of)
    optimizer:step()
    local signal = step < args.steps and moe.stop_requested()
    if signal or step % args.save_every == 0 then
      run.step = step
      paused = paused + seconds_of(moe.save, checkpoint, run)
    end
    if signal then
      moe.hf.save(args.out, model, { tokenizer = tokenizer })
      return progress:print(("stopped by %s, and saved at step %d; --resume goes on"):format(signal, step))
    end
    local new_tokens = (loader.batch_rows or batch_size) * data.length
    tokens = tokens + new_tokens
    progress:update(step, new_tokens, function()
      local value = loss:item()
      return ("loss %.3f  %.3g TFLOP/s"):format(value, teraflop * tokens / (moe.clock() - started))
    end)
    if step % math.ceil(args.steps / TESTS) == 0 or step == args.steps then
      paused = paused + seconds_of(test_and_save, step)
    end
  end
  moe.release_signals()
  progress:finish()
  local rate = tokens / (moe.clock() - started - paused)
  moe.parallel.print(("%.0f tokens/s and %.3g TFLOP/s, without testing and saving"):format(rate, rate * teraflop))
  moe.parallel.print(("held-out loss %.4f, from %.4f; saved in %s"):format(last_loss, first_loss, args.out))
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
