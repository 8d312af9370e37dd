-- Random checkpoints of each MoE family beside transformers: running them, and saving them as they are, from nothing
-- but their settings, and after surgery. MOE_DIFFERENTIAL_SEED chooses the cases, and MOE_DIFFERENTIAL_ROUNDS how many
-- each family gets.
local checkpoints = require "spec.support.checkpoints"
local kinds = require "spec.reference.kinds"
local moe = require "moe"
local python = require "spec.support.python"
local support = require "spec.support"

local ROUNDS = tonumber(os.getenv("MOE_DIFFERENTIAL_ROUNDS") or 2)
local SEED = tonumber(os.getenv("MOE_DIFFERENTIAL_SEED") or 1)

local EXPECTED_WARNINGS = { "has a vision tower", "normalizing a token's only route" }

local function compare(path)
  local warnings, results = checkpoints.warnings(kinds.replay, path)
  for key, want in pairs((moe.safetensors.load(path))) do
    local error = key:find("^out") and (results[key]:to("cpu") - want):abs():max():item() or 0
    assert(error <= 2e-4 * want:abs():max():item() + 1e-7, ("%s differs by %g"):format(key, error))
  end
  for warning in warnings:gmatch("[^\n]+") do
    assert(warning:find(EXPECTED_WARNINGS[1]) or warning:find(EXPECTED_WARNINGS[2]), warning)
  end
end

local function prune(model, ids)
  local groups = model.config.n_group
  local count = math.max(model.config.num_experts - groups, 2 * groups)
  moe.surgery.set_top_k(model, 2)
  moe.surgery.prune(model, moe.surgery.usage(model, model, ids), { num_experts = count })
end

local CHANGES = {
  as_loaded = function() end,
  anew = function(model) model._origin = nil end,
  pruned = prune,
  -- Gemma's layers depend on their number and their order.
  shorter = function(model) return model.config.global_head_dim or table.remove(model.layers, 1) end,
}

local function save_changed(folder)
  local ids = moe.safetensors.load(folder .. "/case.safetensors")["in.input_ids"]:long()
  for name, change in pairs(CHANGES) do
    local model, saved = moe.hf.load(folder), ("%s/saved-%s"):format(folder, name)
    change(model, ids)
    local ok, fault = pcall(moe.hf.save, saved, model)
    -- ERNIE cannot say that its first layer has experts, and only every second one.
    assert(ok or name == "shorter" and fault:find("ernie4_5_moe in mlp_only_layers"), ("%s: %s"):format(name, fault))
    if ok then
      moe.safetensors.save(saved .. "/logits.safetensors", { input_ids = ids, logits = moe.no_grad(model, ids) })
    end
  end
end

it("each family computes what transformers does, before and after saving", function()
  local root = os.getenv("MOE_DIFFERENTIAL_KEEP") or support.scratch_folder(finally)
  python.run("family_peer.py", "make", root, SEED, ROUNDS)
  local faults, paths, names = {}, kinds.list(root)
  for _, name in ipairs(names) do
    local ok, fault = pcall(compare, paths[name])
    if ok then
      ok, fault = pcall(checkpoints.warnings, save_changed, root .. "/" .. name)
    end
    faults[#faults + 1] = not ok and ("%s: %s"):format(name, fault) or nil
  end
  local agrees, output = pcall(python.run, "family_peer.py", "check", root)
  faults[#faults + 1] = not agrees and tostring(output) or nil
  print(("\n%d checkpoints from seed %d"):format(#names, SEED))
  assert(#faults == 0 and #names > 0, table.concat(faults, "\n"))
end)
