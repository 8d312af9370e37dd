-- Adapters beside peft, both ways, on a tiny model of each family. lora_peer.py is the other side.
local checkpoints = require "spec.support.checkpoints"
local files = require "moe.formats.files"
local lora = require "spec.support.lora"
local moe = require "moe"
local python = require "spec.support.python"
local support = require "spec.support"

describe("beside peft", function()
  local root, remove_root

  local function peer(command) return python.run("lora_peer.py", command, root) end

  local function base_of(name)
    local _, model = checkpoints.warnings(moe.hf.load, ("%s/%s/base"):format(root, name))
    return model
  end

  setup(function()
    root = support.scratch_folder(function(remove) remove_root = remove end)
    peer("make")
  end)

  teardown(function() remove_root() end)

  it("loads its adapters, and merges them", function()
    local faults, count = {}, 0
    local function compare(name, folder)
      local want, model = moe.safetensors.load(folder .. "/logits.safetensors"), moe.lora.load(folder, base_of(name))
      support.close(moe.no_grad(model, want.input_ids), want.logits, 2e-4, want.logits:abs():max():item())
      moe.lora.merge(model)
      support.close(moe.no_grad(model, want.input_ids), want.logits, 2e-4, want.logits:abs():max():item())
    end
    for _, name in ipairs(files.list(root)) do
      for _, kind in ipairs(files.list(root .. "/" .. name)) do
        if kind:find("^peft") then
          local ok, fault = pcall(compare, name, ("%s/%s/%s"):format(root, name, kind))
          faults[#faults + 1], count = not ok and ("%s, %s: %s"):format(name, kind, fault) or nil, count + 1
        end
      end
    end
    assert(#faults == 0, table.concat(faults, "\n"))
    assert(count > 50)
  end)

  it("writes adapters that it loads", function()
    local count = 0
    local function save(name, kind, model)
      local folder, ids = ("%s/%s/luamoe-%s"):format(root, name, kind), moe.randint(30, { 2, 7 })
      moe.lora.save(folder, lora.disturb(model))
      moe.safetensors.save(folder .. "/logits.safetensors", { input_ids = ids, logits = moe.no_grad(model, ids) })
      count = count + 1
    end
    for _, name in ipairs(files.list(root)) do
      local model = base_of(name)
      local options = { rank = 2, alpha = 3, dropout = 0.1, train_router = model.config.num_experts ~= nil }
      save(name, "new", moe.lora.apply(model, options))
      save(name, "again", moe.lora.load(("%s/%s/peft-all"):format(root, name), base_of(name)))
    end
    save("mixtral", "modules", moe.lora.load(root .. "/mixtral/peft-modules", base_of("mixtral")))
    assert.equal(count .. " checked\n", peer("check"))
  end)
end)
