-- Trains to a step from a checkpoint or from the start, and saves:
--   resume.lua KIND LAYOUT STEPS TO [FROM], where LAYOUT is such as "expert=2,mp=2"
local moe = require "moe"

local kind, steps, to, from, layout = arg[1], tonumber(arg[3]), arg[4], arg[5], {}
for name, value in arg[2]:gmatch("(%w+)=(%d+)") do
  layout[name] = tonumber(value)
end
local mesh = moe.parallel.init(layout)
moe.seed(from and 99 or 1)

local options = { d_model = 6, d_ff = 5, num_experts = 8, activation = "swiglu", bias = true }
options.policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 2, topk_group = 2, bias_update_rate = 0.01 }
if kind == "fewer" then options.num_experts = 4 end
if kind == "noisy" then
  options.dropout, options.dtype = 0.2, "bfloat16"
end
if kind == "modules" then
  options = { d_model = 6, policy = options.policy, experts = {} }
  for i = 1, 8 do
    options.experts[i] = moe.nn.MLP { d_model = 6, d_ff = i }
  end
end
local model = moe.nn.MoE(options)
if kind == "noisy" then model:register_buffer("seen", moe.zeros {}) end
local optimizer = moe.optim.AdamW(
  kind == "modules" and model:parameters() or model,
  { lr = 0.01, eps = 1e-4, schedule = moe.optim.schedule.cosine { steps = 10 } }
)
local loader = moe.data.Loader({ moe.arange(240):float():sin():view(40, 6) }, { batch_size = 11, shuffle = true })

local run = { model = model, optimizer = optimizer, loader = loader }
local values = from and moe.load(from, run) or { step = 0 }
assert(kind ~= "noisy" or not from or values.rank == mesh.rank)
for step = values.step + 1, steps do
  optimizer:accumulate({ loader:next():to(options.dtype or "float32") }, function(x)
    if model.seen then model.seen:add_(x:float():sum()) end
    return moe.mse_loss(model(x), x), #x
  end)
  optimizer:step()
  if kind == "noisy" and step % 3 == 0 then moe.parallel.rebalance(model, optimizer, { tolerance = 0 }) end
end
run.step, run.rank = steps, kind == "noisy" and mesh.rank or nil
moe.save(to, run)
