-- Random sequences of all that a program can do to a cached table, each beside a plain table that must agree exactly.
local moe = require "moe"
local support = require "spec.support"

local ROWS, WIDTH, STEPS = 13, 3, 40

-- Its own generator, so that a seed means the same everywhere.
local function chooser(seed)
  local function below(limit)
    seed = seed * 48271 % 2147483647
    return math.floor(seed / 7) % limit
  end
  return below, function(choices) return choices[below(#choices) + 1] or nil end
end

local RULES = {
  { "SGD", { lr = 0.1 } },
  { "SGD", { lr = 0.1, momentum = 0.5, weight_decay = 0.1 } },
  { "Adagrad", { lr = 0.1, initial_accumulator_value = 0.5 } },
  { "RowWiseAdagrad", { lr = 0.1, max_grad_norm = 1 } },
  { "AdamW", { lr = 0.1, max_grad_norm = 1 } },
}

local Trial = {}
Trial.__index = Trial

function Trial:side(class, values, options)
  for name, value in pairs(self.options) do
    options[name] = value
  end
  local bag = class.from_pretrained(values, options)
  return { bag = bag, optimizer = moe.optim[self.rule[1]](bag, self.rule[2]) }
end

function Trial:cached_side(values)
  local pick, place = self.pick, self.pick { "memory", "pinned", "file" }
  return self:side(moe.nn.CachedEmbeddingBag, values, {
    cache_rows = pick { 1, 1, 2, 5, ROWS },
    evict_strategy = pick { "lfu", "dataset" },
    ids_freq_mapping = pick { false, moe.randint(4, { ROWS }) },
    warmup_ratio = pick { 0, 0.5, 1 },
    buffer_size = pick { 0, 1, 3 },
    pin_weight = place == "pinned",
    path = place == "file" and self.folder or nil,
  })
end

local function new_trial(seed, folder)
  local below, pick = chooser(seed * 7919)
  local self = setmetatable({ below = below, pick = pick, folder = folder, prepared = {}, pending = {} }, Trial)
  local mode = pick { "sum", "sum", "mean", "max" }
  self.rule, self.dtype = RULES[seed % #RULES + 1], pick { "float32", "float32", "bfloat16" }
  self.options = { mode = mode, freeze = false, sparse = true, padding_idx = pick { false, 2 } }
  self.options.max_norm, self.options.scale_grad_by_freq = pick { false, false, 1.5 }, mode ~= "max" and below(3) == 0
  moe.seed(seed)
  local values = moe.randn({ ROWS, WIDTH }):to(self.dtype)
  self.plain, self.cached = self:side(moe.nn.EmbeddingBag, values, {}), self:cached_side(values)
  return self
end

function Trial:batch() return moe.randint(ROWS, { self.below(8) }, { device = self.pick { false, "cpu" } }) end

function Trial:prefetch() table.insert(self.prepared, self.cached.bag:prepare_ids(self:batch())) end

function Trial:look_up()
  local indices = self.below(2) == 0 and table.remove(self.prepared, 1) or self:batch()
  local offsets = moe.tensor({ 0, self.below(#indices + 1) }, { dtype = "int32", device = indices.device })
  local weights, call = self.options.mode == "sum" and self.below(2) == 0 and moe.randn { #indices }, {}
  for i, side in ipairs { self.plain, self.cached } do
    local own = weights and weights:clone():requires_grad_() or nil
    call[i] = { weights = own, bags = side.bag(indices, offsets, own) }
  end
  support.equal(call[2].bags, call[1].bags)
  table.insert(self.pending, call)
end

function Trial:backward()
  if #self.pending == 0 then self:look_up() end
  local call, grad = table.remove(self.pending, self.below(#self.pending) + 1), moe.randn { 2, WIDTH }
  call[1].bags:backward(grad)
  call[2].bags:backward(grad)
  if call[1].weights then support.equal(call[2].weights.grad, call[1].weights.grad) end
end

function Trial:update()
  support.equal(self.cached.optimizer:step(), self.plain.optimizer:step())
  if self.below(4) == 0 then return end
  self.cached.optimizer:zero_grad()
  self.plain.optimizer:zero_grad()
end

function Trial:flush() self.cached.bag:flush() end

function Trial:switch_cache_op() self.cached.bag:set_cache_op(self.below(2) == 0) end

function Trial:overwrite_a_row()
  local row, values = self.below(ROWS), moe.randn { WIDTH }
  self.cached.bag.weight:detach():at(row):copy_(values)
  self.plain.bag.weight:detach():at(row):copy_(values)
end

function Trial:compare()
  support.equal(self.cached.bag.weight, self.plain.bag.weight)
  local got = self.cached.optimizer:state_dict().tensors
  for name, want in pairs(self.plain.optimizer:state_dict().tensors) do
    if not name:find("master") then support.equal(got[name], want) end -- A cached master is filled in as rows are used.
  end
end

-- The run goes on in the same bag, whose cache is then out of date, or in a new one with other settings.
function Trial:save_and_load()
  local path = self.folder .. "/checkpoint"
  moe.save(path, self.cached)
  moe.save(path .. "-plain", self.plain)
  self:backward()
  self:update()
  if self.below(2) == 0 then
    self.cached, self.pending = self:cached_side(moe.zeros({ ROWS, WIDTH }):to(self.dtype)), {}
    self.plain.optimizer:zero_grad()
  end
  moe.load(path, self.cached, { random = false })
  moe.load(path .. "-plain", self.plain, { random = false })
end

-- The common ones are listed more than once.
local ACTIONS = { "flush", "switch_cache_op", "overwrite_a_row", "compare", "save_and_load" }
for round = 1, 7 do
  for _, action in ipairs { "look_up", "backward", "update", round <= 3 and "prefetch" or nil } do
    ACTIONS[#ACTIONS + 1] = action
  end
end

local function run_trial(seed, folder)
  local trial, history = new_trial(seed, folder), {}
  for step = 1, STEPS + 1 do
    history[step] = step > STEPS and "compare" or trial.pick(ACTIONS)
    local ok, problem = pcall(trial[history[step]], trial)
    assert(
      ok,
      ("seed %d, after %s: %s"):format(
        seed,
        table.concat(history, " "),
        type(problem) == "table" and problem.message or problem
      )
    )
  end
end

describe("a cached table agrees with a plain one", function()
  for _, device in ipairs(support.devices) do
    it("through random sequences #" .. device, function()
      local folder, seed = support.scratch_folder(finally), 0
      local trials = tonumber(os.getenv("MOE_TEST_TRIALS")) or (device == "cpu" and 60 or support.sanitized and 2 or 5)
      support.in_every_order(device, function()
        for _ = 1, trials do
          seed = seed + 1
          run_trial(seed, folder)
        end
      end)
    end)
  end
end)
