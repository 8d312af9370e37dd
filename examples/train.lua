-- Trains a ViT-MoE on Fashion-MNIST, or on images of your own:  ./run examples/train.lua --help
local argparse = require "argparse"
local moe = require "moe"
local here = debug.getinfo(1, "S").source:match("^@(.-)[^/]*$")
local classifier, runs = dofile(here .. "classifier.lua"), dofile(here .. "runs.lua")

local BATCH, SAVE_EVERY, LOG_EVERY, MAX_TESTS, SURVEYED = 128, 100, 20, 10, 1000
local DEFAULT_EPOCHS, DEFAULT_MIN_STEPS = 3, 300
local FASHION = { "T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot" }

local function names_of(map)
  local names = {}
  for name in pairs(map) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

local function at_least(least)
  return function(text)
    local number = tonumber(text)
    if number and number >= least and number % 1 == 0 then return number end
    return nil, ("'%s' is not a whole number of at least %d"):format(text, least)
  end
end

local parser = argparse("train.lua", "Trains a vision transformer with mixture-of-experts layers on labelled images.")
parser:option("--model", "The architecture.", "vit_moe"):choices(names_of(classifier.MODELS))
parser:option("--policy", "The routing preset.", "colossal_vit_top2"):choices(names_of(classifier.POLICIES))
parser:option("--label-smoothing", "The share of the target that is spread over all classes.", "0", tonumber)
parser:option("--epochs", "Passes over the training set. (default: 3, or enough for 300 steps)", nil, at_least(1))
parser:option("--steps", "Train for this many steps instead.", nil, at_least(1))
parser:option("--seed", "Seed of the weights, the order of the data and the routing noise.", "1", at_least(0))
local FORMS = "Folder with a subfolder of PNG or JPEG files for each class, or with IDX files or CIFAR-10's."
parser:option("--data", FORMS, "/usr/share/datasets/fashion-mnist"):argname("<dir>")
parser:option("--size", "The side of the square that PNG and JPEG files are scaled and cropped to.", "32", at_least(1))
parser:option("--out", "Folder for the checkpoint and the report.", "runs/train"):argname("<dir>")
parser:option("--expert-parallel", "Shard the experts over this many ranks.", "1", at_least(1))
parser:option("--tensor-parallel", "Slice each expert between this many ranks.", "1", at_least(1))
parser:option("--mp", "Let this many ranks share a batch.", "1", at_least(1))
parser:option("--overlap", "Compute during each exchange: true, or in this many chunks.", "1", function(text)
  if text == "true" then return true end
  return at_least(1)(text)
end)
parser:option("--rebalance-every", "Even out the ranks' loads after this many steps.", nil, at_least(1))
runs.add_sharding_flags(parser)
parser:flag(
  "--resume",
  "Go on from the checkpoint in --out, with its settings. Ctrl-C and SIGTERM bring it up to date."
)
local args = parser:parse()

-- At the top level, so that `-i` leaves them in view.
local train, test, model, normalize, optimizer, loader, report

local function class_names(count)
  local names = train.classes or (count == #FASHION and args.data:lower():find("fashion") and FASHION) or {}
  for label = #names, count - 1 do
    names[label + 1] = tostring(label)
  end
  return names
end

local function evaluate()
  local correct, loss = 0, moe.zeros {}
  model:eval()
  for images, labels in moe.data.Loader({ test.images, test.labels }, { batch_size = 2 * BATCH }):epoch() do
    local logits = moe.no_grad(model, normalize(images))
    correct = correct + logits:argmax(-1):eq(labels):sum()
    loss = loss + moe.cross_entropy(logits, labels, { reduction = "sum" })
  end
  model:train()
  local function mean(total) return moe.parallel.sum(total):item() / #test.labels end
  return { ["accuracy/test"] = mean(correct), ["loss/test"] = mean(loss) }
end

-- Each expert's share of its layer's routes since the last report.
local function print_load(progress)
  for name, layer in model:named_modules() do
    if layer.gate then
      local line, load = ("  %s expert load"):format(name), moe.parallel.mesh().world:all_reduce(layer.gate.load)
      for _, share in ipairs((load / load:sum()):totable()) do
        line = line .. (" %4.1f%%"):format(100 * share)
      end
      progress:print(line)
      layer.gate:reset_load()
    end
  end
end

local function survey(classes)
  local count = math.min(#test.labels, SURVEYED)
  local ids = (moe.arange(count, { device = "cpu" }) * #test.labels):floor_divide(count)
  report:survey(test.images[ids], test.labels[ids], { classes = classes, prepare = normalize })
end

-- Returns the scores, or nothing if a signal has stopped it.
local function fit(run, done, steps)
  local progress = moe.Progress { total = steps, done = done, unit = "images" }
  progress:print(("%d parameters on %s, from step %d"):format(model:num_parameters(), moe.default_device(), done))
  local test_every = loader.num_batches * math.ceil(steps / loader.num_batches / MAX_TESTS)
  local correct, seen, losses, scores = 0, 0, {}, nil

  local function loss_of(batch)
    local images, labels = unpack(batch)
    local logits, routing_loss = model(normalize(images))
    correct, seen = correct + logits:detach():argmax(-1):eq(labels):sum(), seen + #labels
    return moe.cross_entropy(logits, labels, { label_smoothing = args.label_smoothing }) + routing_loss, #labels
  end

  for step = done + 1, steps do
    local loss = optimizer:accumulate({ { loader:next() } }, loss_of)
    optimizer:step()
    if args.rebalance_every and step % args.rebalance_every == 0 then moe.parallel.rebalance(model, optimizer) end

    losses[#losses + 1] = loss
    progress:update(step, loader.batch_rows, function() return ("loss %.3f"):format(loss:item()) end)
    if step % LOG_EVERY == 0 or step == steps or step == 1 then
      local accuracy = moe.parallel.sum(correct) / moe.parallel.sum(seen)
      report:log(step, { ["loss/train"] = moe.stack(losses):mean(), ["accuracy/train"] = accuracy })
      correct, seen, losses = 0, 0, {}
    end
    if step % test_every == 0 or step == steps then
      progress:print(("epoch %.4g"):format(step / loader.num_batches))
      print_load(progress)
      scores = evaluate()
      report:log(step, scores)
      report:write()
    end
    local signal = moe.stop_requested()
    if signal or step % SAVE_EVERY == 0 or step == steps or step == 1 then
      run.step = step
      moe.save(args.out .. "/checkpoint", run)
    end
    if signal then
      report:write()
      return progress:print(("stopped by %s, and saved at step %d; --resume goes on"):format(signal, step))
    end
  end
  moe.release_signals()
  progress:finish()
  return scores or evaluate()
end

-- Returns the checkpoint's plain values, once `args` has its settings.
local function take_settings()
  local saved = moe.load(args.out .. "/checkpoint", {}, { random = false })
  local recipe = saved.recipe or error(args.out .. "/checkpoint is not one of train.lua's", 0)
  runs.take_settings(args, saved.settings or { model = recipe.model, policy = recipe.policy }, not saved.settings)
  if not saved.settings and not runs.is_given("size") then args.size = recipe.picture[2] end
  if runs.is_given("epochs") and not runs.is_given("steps") then args.steps = nil end
  return saved
end

local function check_same_data(saved, recipe, checksum)
  local function refuse(what, now, before)
    error(("--resume: %s has the %s %s, but the checkpoint was trained on %s"):format(args.data, what, now, before), 0)
  end
  local now, before = table.concat(recipe.classes, ", "), table.concat(saved.recipe.classes, ", ")
  if now ~= before then refuse("classes", now, before) end
  now, before = table.concat(recipe.picture, " x "), table.concat(saved.recipe.picture, " x ")
  if now ~= before then refuse("image size", now, before) end
  if checksum ~= (saved.checksum or checksum) then
    error(("--resume: --data %s holds other images or labels than the checkpoint was trained on"):format(args.data), 0)
  end
end

local function main()
  local expert, tensor = args.expert_parallel, args.tensor_parallel
  runs.init_ranks(args, { expert = expert, tensor = tensor, mp = args.mp, overlap = args.overlap })
  moe.lock_folder(args.out)
  local saved = args.resume and take_settings()
  moe.seed(args.seed)
  local num_classes
  train, test, num_classes = moe.data.read_folder(args.data, { size = args.size })
  if #test.labels == 0 then error(args.data .. " has one image in each class, which leaves none to test on", 0) end

  local recipe = classifier.recipe(args.model, args.policy, train.images, class_names(num_classes))
  local checksum = runs.checksum(train.images, train.labels)
  if saved then check_same_data(saved, recipe, checksum) end
  recipe = saved and saved.recipe or recipe
  loader = moe.data.Loader({ train.images, train.labels }, { batch_size = BATCH, shuffle = true })
  local epochs = args.epochs or math.max(DEFAULT_EPOCHS, math.ceil(DEFAULT_MIN_STEPS / loader.num_batches))
  local steps = args.steps or epochs * loader.num_batches
  if saved then runs.check_length(saved, steps) end
  args.steps = steps
  model, normalize = classifier.build(recipe)
  optimizer = moe.optim.AdamW(model, { lr = 3e-3, schedule = moe.optim.schedule.cosine { warmup = 50, steps = steps } })

  local run = { model = model, optimizer = optimizer, loader = loader, recipe = recipe, checksum = checksum }
  run.settings = runs.settings(args)
  if not saved then runs.set_aside(args.out) end
  local done = args.resume and moe.load(args.out .. "/checkpoint", run).step or 0
  report = moe.Report(args.out, { model = model, title = ("%s with %s"):format(args.model, args.policy), done = done })
  moe.empty_cache() -- Reading the data has left blocks of sizes that training never asks for.
  local scores = fit(run, done, steps)
  if not scores then return end
  survey(recipe.classes)
  moe.parallel.print("wrote " .. report:write())
  moe.parallel.print(("test accuracy %.2f%%"):format(100 * scores["accuracy/test"]))
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write("\n", tostring(message), "\n")
  os.exit(1)
end
