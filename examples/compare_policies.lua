-- Trains the model of train.lua under each policy in turn:  ./run examples/compare_policies.lua --help
local argparse = require "argparse"
local moe = require "moe"

local POLICIES = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "policies.lua")
local BATCH = 128

local function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

local parser = argparse("compare_policies.lua", "Trains one model under several routing policies.")
parser:argument("policy", "The presets to compare; all by default."):args("*"):choices(sorted_keys(POLICIES))
parser:option("--steps", "Steps for each.", "469", function(text) return tonumber(text:match("^[1-9]%d*$")) end)
parser:option("--data", "Folder of IDX files.", "/usr/share/datasets/fashion-mnist"):argname("<dir>")
local args = parser:parse()

local found, train, test, num_classes = pcall(moe.data.read_idx_folder, args.data)
if not found then parser:error(train) end

local function normalize(images) return images / 128 - 1 end

-- Returns the images per second, and each layer's plans from the last tenth of the steps.
local function fit(model)
  local loader = moe.data.Loader({ train.images, train.labels }, { batch_size = BATCH, shuffle = true })
  local schedule = moe.optim.schedule.cosine { warmup = 50, steps = args.steps }
  local optimizer = moe.optim.AdamW(model, { lr = 3e-3, schedule = schedule })
  local by_layer, seen, started = { {}, {} }, 0, moe.clock()
  for step = 1, args.steps do
    local images, labels = loader:next()
    local plans, logits = moe.collect(model, normalize(images))
    local loss = moe.cross_entropy(logits, labels) + plans.loss
    optimizer:zero_grad()
    loss:backward()
    optimizer:step()
    seen = seen + #labels
    for layer = 1, step > 0.9 * args.steps and #plans or 0 do
      table.insert(by_layer[layer], plans[layer])
    end
  end
  moe.synchronize()
  return seen / (moe.clock() - started), by_layer
end

local function accuracy(model)
  local hits = {}
  for images, labels in moe.data.Loader({ test.images, test.labels }, { batch_size = BATCH }):epoch() do
    hits[#hits + 1] = moe.no_grad(model, normalize(images)):argmax(-1):eq(labels)
  end
  return moe.cat(hits):mean():item()
end

print(("%-18s %8s %8s %9s %10s  %s"):format("policy", "accuracy", "dropped", "imbalance", "images/s", "options"))
for _, name in ipairs(#args.policy > 0 and args.policy or sorted_keys(POLICIES)) do
  moe.seed(1)
  local options = { patch_size = 7, d_model = 64, num_heads = 4, d_kv = 16, d_ff = 128, depth = 4, num_experts = 8 }
  options.img_size, options.in_chans = { train.images:size(3), train.images:size(4) }, 1
  options.num_classes, options.drop_rate, options.policy = num_classes, 0, moe.policy[name](POLICIES[name])
  local model = moe.models.ViTMoE(options)
  local speed, by_layer = fit(model)

  local dropped, imbalance, settings = 0, 0, {}
  for _, plans in ipairs(by_layer) do
    local stats = moe.route.stats(plans)
    dropped, imbalance = dropped + stats.dropped / #by_layer, math.max(imbalance, stats.imbalance)
  end
  for i, key in ipairs(sorted_keys(POLICIES[name])) do
    settings[i] = ("%s=%s"):format(key, POLICIES[name][key])
  end
  local row = "%-18s %7.2f%% %7.2f%% %9.2f %10.0f  %s"
  print(row:format(name, 100 * accuracy(model:eval()), 100 * dropped, imbalance, speed, table.concat(settings, " ")))
  io.stdout:flush()
end
