-- Pretrained models with their experts on several ranks:  pretrained.lua expert|tensor|both FOLDER
local checkpoints = require "spec.support.checkpoints"
local harness = require "spec.distributed.ranks.harness"
local kinds = require "spec.reference.kinds"
local moe = require "moe"
local support = require "spec.support"

local mode, folder = arg[1], arg[2]
local mesh, test = moe.parallel.init(harness.SHARDED[mode]), harness.test

local function load(case) return moe.hf.load(checkpoints.folder(case)) end

local paths, names = kinds.list("spec/fixtures/cases")
for _, name in ipairs(names) do
  if name:find("^hf_") then
    test(name, function()
      local results, case, metadata = kinds.replay(paths[name])
      local rtol, atol = tonumber(metadata.rtol), tonumber(metadata.atol)
      for _, key in ipairs { "out.logits", "out.loss", "out.greedy", "out.router_grad" } do
        if case[key] then support.close(results[key], case[key], rtol, atol / rtol) end
      end
    end)
  end
end

test("each rank holds its share of the experts' weights", function()
  local weight = load("mixtral").layers[1].mlp.experts.w_down
  assert(mesh.size / mesh.data.size * weight:numel() == moe.empty(weight:placement().whole):numel())
end)

test("a rank whose text has ended still serves the others", function()
  local recorded, row, count = checkpoints.recorded("mixtral"), mesh.rank % 2 + 1, mesh.rank % 2 == 0 and 2 or 7
  local ids = load("mixtral"):generate(recorded["in.input_ids"][row], { max_new_tokens = count })
  support.equal(ids[1]:narrow(1, 11, count), recorded["out.greedy"][row]:narrow(1, 1, count))
end)

test("ranks stay in step when their caches hold different amounts, and a stop string ends one", function()
  local recorded, row = checkpoints.recorded("mixtral"), mesh.rank % 2 + 1
  local model, prompt, want = load("mixtral"), recorded["in.input_ids"][row], recorded["out.greedy"][row]
  local options = { past_key_values = moe.models.KVCache(), max_new_tokens = row, tokenizer = moe.hf.byte_tokenizer() }
  model:generate(prompt:narrow(1, 1, 4 * row), options)
  options.max_new_tokens, options.stop_strings = 5, row == 1 and string.char(want[1]:item()) or nil
  local count, ids = row == 1 and 1 or 5, model:generate(prompt, options)[1]
  support.equal(ids:narrow(1, 11, #ids - 10), want:narrow(1, 1, count))
end)

test("saving gives the whole tensors, wherever the experts have moved", function()
  for _, case in ipairs { "mixtral", "granitemoe_v4_tied", "gpt_oss" } do
    local model = load(case)
    if mode ~= "tensor" then
      local sharding = model.layers[1].mlp.experts._sharding
      sharding.load = (moe.arange(sharding.count):lt(2) * 100 + 1):long()
      moe.parallel.rebalance(model)
      assert(table.concat(sharding:held_ids()) ~= "01" and table.concat(sharding:held_ids()) ~= "23")
    end
    moe.hf.save(folder, model)
    local got = moe.safetensors.load(folder .. "/model.safetensors")
    for name, want in pairs((moe.safetensors.load(checkpoints.folder(case) .. "/model.safetensors"))) do
      assert(want:equal(got[name]), name)
    end
    mesh.world:barrier()
  end
end)

test("the ranks agree on the stored types, and on trying a hook that only one of them has", function()
  local model = load("mixtral_bf16_v4_window")
  if mesh.rank % 2 == 1 then model.layers[1].mlp.experts.w_up:detach():mul_(1.0001) end
  if mesh.rank == 0 then model.norm:register_forward_hook(function() end) end
  moe.hf.save(folder, model)
  assert(moe.hf.load(folder).layers[1].mlp.experts.w_up:equal(model.layers[1].mlp.experts.w_up))
  if mesh.rank == 1 then model.norm:register_forward_hook(function(_, _, y) return 2 * y end) end
  support.raises("a hook on norm", moe.hf.save, folder, model)
end)

test("quantized and cached experts give the results of their values", function()
  local function passes(model)
    local ids = checkpoints.recorded("mixtral")["in.input_ids"]
    local loss = model(ids, { labels = ids })
    loss:backward()
    return moe.cat { loss:detach():view(1), model.layers[1].input_layernorm.weight.grad }
  end
  local model = moe.hf.load(checkpoints.folder("mixtral"), { quantize = "int4", expert_cache = 1e5 })
  local plain = moe.quantize(load("mixtral"), "int4")
  support.equal(passes(model), passes(plain:clone()))
  for _, parameter in plain:named_parameters() do
    parameter:dequantize_()
  end
  model:zero_grad()
  support.close(passes(model), passes(plain), 1e-4)
  support.raises("must be whole", moe.hf.save, folder .. "/quantized", model)
  if mode ~= "expert" then return support.raises("tensor parallelism", moe.hf.load, "spec/formats/quantized/1") end
  local sharding = model.layers[1].mlp.experts._sharding
  sharding.load = (moe.arange(sharding.count):lt(2) * 100 + 1):long()
  support.raises("cannot move between ranks", moe.parallel.rebalance, model)
  local sample = moe.hf.load("spec/formats/quantized/1", { expert_cache = 1e5 })
  assert(#sample.layers[1].mlp.experts.w_up == 2)
  local wanted = moe.safetensors.load("spec/formats/quantized/1/logits.safetensors").logits
  support.close(sample(moe.arange(9):view(1, 9)), wanted, 1e-4)
end)

test("upcycling keeps the output", function()
  local recorded = checkpoints.recorded("llama_tied_biases")
  for count = 3, 4 do
    local model = moe.upcycle(load("llama_tied_biases"), { num_experts = count })
    support.close(model(recorded["in.input_ids"]), recorded["out.logits"], 1e-4)
  end
end)

test(
  "a folder that rank 0 cannot write is an error on all",
  function() support.raises("is a file", moe.hf.save, folder .. "/config.json", load("mixtral")) end
)

harness.finish()
