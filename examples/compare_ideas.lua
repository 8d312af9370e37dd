-- Trains a small vision transformer with each layer of ideas/ in turn:  ./run examples/compare_ideas.lua --help
local argparse = require "argparse"
local moe = require "moe"

local nn, HERE = moe.nn, debug.getinfo(1, "S").source:match("^@(.-)[^/]*$")
local WIDTH, D_FF, EXPERTS, DEPTH, GRID, BATCH = 32, 64, 8, 2, 4, 64
local ALL = {
  "top2",
  "remoe",
  "soft_moe",
  "mixture_of_depths",
  "zero_experts",
  "latent_moe",
  "sparse_mixer",
  "default_vectors",
  "switch_head",
  "autonomy_of_experts",
  "token_rounding",
}

local function count(text) return tonumber(text:match("^[1-9]%d*$")) end

local parser = argparse("compare_ideas.lua", "Trains one model with each of several layers, and compares the runs.")
parser:argument("idea", "top2, a name in ideas/, or a .lua file like those; all by default."):args("*")
parser:option("--steps", "Steps for each run.", "300", count)
parser:option("--seeds", "Runs for each idea.", "3", count)
parser:option("--data", "Folder of IDX files.", "/usr/share/datasets/fashion-mnist"):argname("<dir>")
parser:option("--out", "Folder for the reports.", "runs/ideas"):argname("<dir>")
local args = parser:parse()

local function top2(d_model, d_ff, experts)
  local policy = moe.policy.topk { aux_loss_coef = 0.01, aux_divide_by_k = true }
  return nn.MoE { d_model = d_model, d_ff = d_ff, num_experts = experts, activation = "gelu", policy = policy }
end

local function attention(d_model) return nn.SelfAttention { d_model = d_model, num_heads = 2 } end

local ideas, taken = {}, {}
for i, idea in ipairs(#args.idea > 0 and args.idea or ALL) do
  local name = idea:match("([^/]+)%.lua$") or idea
  local chunk, problem = loadfile(name == idea and HERE .. "ideas/" .. name .. ".lua" or idea)
  if not chunk and idea ~= "top2" then parser:error(problem) end
  if taken[name] then parser:error("two ideas are called " .. name) end
  ideas[i], taken[name] = { name = name, attention = attention, feed = top2 }, true
  if chunk then ideas[i][name == "switch_head" and "attention" or "feed"] = chunk() end
end

local found, train, test, num_classes = pcall(moe.data.read_idx_folder, args.data)
if not found then parser:error(train) end
local rows, columns = math.floor(train.images:size(3) / GRID), math.floor(train.images:size(4) / GRID)
if rows * columns == 0 then parser:error(("the images must be at least %d pixels each way"):format(GRID)) end

local Model = nn.Module:extend("Model")

function Model:init(idea)
  self.patches, self.positions = nn.Linear(rows * columns, WIDTH), nn.Parameter({ GRID ^ 2, WIDTH }, { normal = 0.02 })
  self.layers, self.norms = {}, {}
  for i = 1, 2 * DEPTH do
    self.layers[i] = (i % 2 == 1 and idea.attention or idea.feed)(WIDTH, D_FF, EXPERTS)
    self.norms[i] = nn.LayerNorm(WIDTH)
  end
  self.head = nn.Sequential { nn.LayerNorm(WIDTH), nn.Linear(WIDTH, num_classes) }
end

function Model:forward(images)
  images = images:narrow(3, 1, GRID * rows):narrow(4, 1, GRID * columns)
  local patches = (images / 128 - 1):reshape(-1, GRID, rows, GRID, columns):transpose(3, 4)
  local x = self.patches(patches:reshape(#images, GRID ^ 2, -1)) + self.positions
  for i, layer in ipairs(self.layers) do
    x = x + layer(self.norms[i](x))
  end
  return self.head(x:mean(2))
end

local function accuracy(model)
  local hits = {}
  for images, labels in moe.data.Loader({ test.images, test.labels }, { batch_size = 500 }):epoch() do
    hits[#hits + 1] = moe.no_grad(model:eval(), images):argmax(-1):eq(labels)
  end
  return moe.cat(hits):mean():item()
end

-- Returns the test accuracy, and the number of parameters.
local function fit(idea, seed, folder)
  moe.seed(seed)
  local model = Model(idea)
  local loader = moe.data.Loader({ train.images, train.labels }, { batch_size = BATCH, shuffle = true })
  local schedule = moe.optim.schedule.cosine { warmup = math.floor(args.steps / 10), steps = args.steps }
  local optimizer = moe.optim.AdamW(model, { lr = 5e-3, schedule = schedule })
  local report, losses = moe.Report(folder, { model = model }), {}
  for step = 1, args.steps do
    local images, labels = loader:next()
    local plans, logits = moe.collect(model, images)
    local loss = moe.cross_entropy(logits, labels)
    local total = loss + plans.loss
    optimizer:zero_grad()
    total:backward()
    optimizer:step()
    table.insert(losses, loss:detach())
    if step % 20 == 0 or step == args.steps then
      report:log(step, { ["loss/train"] = moe.stack(losses):mean() })
      losses = {}
    end
  end
  local score = accuracy(model)
  report:log(args.steps, { accuracy = score })
  report:close()
  return score, model:num_parameters()
end

local groups = {}
print(("%-20s %8s %9s %10s"):format("idea", "accuracy", "deviation", "parameters"))
for _, idea in ipairs(ideas) do
  local folders, scores, parameters = {}, {}, nil
  for seed = 1, args.seeds do
    folders[seed] = ("%s/%s/%d"):format(args.out, idea.name, seed)
    scores[seed], parameters = fit(idea, seed, folders[seed])
  end
  groups[idea.name] = folders
  local percent = 100 * moe.tensor(scores)
  local deviation = args.seeds > 1 and ("%.2f"):format(percent:std():item()) or "-"
  print(("%-20s %7.2f%% %9s %10d"):format(idea.name, percent:mean():item(), deviation, parameters))
  io.stdout:flush()
end
print(moe.compare_reports(args.out .. "/report.html", groups, { title = "Ideas compared" }))
