local moe = require "moe"
local image_files = require "spec.support.image_files"
local support = require "spec.support"

local it_if = support.it_if(it, pending)
local quote, raises = support.quote, support.raises

local function small_vit(changes)
  local options = { img_size = 8, patch_size = 4, in_chans = 1, num_classes = 3, num_experts = 4, capacity_factor = 1 }
  options.depth, options.d_model, options.num_heads, options.d_kv, options.d_ff = 2, 16, 2, 8, 16
  options.drop_rate, options.attention_drop, options.drop_path = 0.1, 0.1, 0.1
  for key, value in pairs(changes or {}) do
    options[key] = value
  end
  return moe.models.ViTMoE(options)
end

-- Ten steps with all that a real one has: a loader, dropout, noise, drops, clipping and a schedule.
local function ten_losses(dtype, around_step)
  around_step = around_step or function(step) step() end
  moe.seed(1)
  local labels = moe.randint(3, { 16 }, { device = "cpu" })
  local images = moe.randn({ 16, 1, 8, 8 }, { device = "cpu" }) + labels:view(16, 1, 1, 1)
  local loader, model =
    moe.data.Loader({ images, labels }, { batch_size = 8, shuffle = true }), small_vit { dtype = dtype }
  local schedule = moe.optim.schedule.cosine { warmup = 2, steps = 20 }
  local optimizer, losses = moe.optim.AdamW(model, { lr = 0.02, max_grad_norm = 1, schedule = schedule }), {}
  local function step()
    local x, y = loader:next()
    local logits, routing_loss = model(x)
    local loss = moe.cross_entropy(logits, y) + routing_loss
    optimizer:zero_grad()
    loss:backward()
    optimizer:step()
    losses[#losses + 1] = loss:detach()
  end
  for _ = 1, 10 do
    around_step(step)
  end
  return moe.stack(losses)
end

describe("ViTMoE", function()
  for _, device in ipairs(support.devices) do
    it("trains to the same ten losses as on the CPU and the reference #" .. device, function()
      local on_cpu, on_reference = support.on("cpu", ten_losses), support.on("reference", ten_losses)
      assert.near(math.log(3) + 0.01, on_cpu[1]:item(), 0.002)
      assert.is_true(on_cpu[10]:item() < 0.8)
      support.in_every_order(device, function()
        local losses = ten_losses()
        support.close(losses, on_cpu, 1e-5)
        support.close(losses, on_reference, 1e-5)
      end)
    end)
  end

  support.on_each_device(it)("learns in bfloat16, and repeats bit for bit", function()
    local losses = ten_losses("bfloat16")
    support.close(losses, support.on("cpu", ten_losses), 0.05)
    support.equal(ten_losses("bfloat16"), losses)
  end)

  it_if(support.emulator, "never waits for the device inside a step #cuda", function()
    local function waits(fn)
      local before = support.emulator.cuda_emu_host_syncs()
      fn()
      return tonumber(support.emulator.cuda_emu_host_syncs() - before)
    end
    local losses = support.on("cuda", ten_losses, nil, function(step) assert.equal(0, waits(step)) end)
    assert.is_true(waits(function() losses:totable() end) > 0)
  end)

  it("has the published size at its defaults", function()
    local model = moe.models.ViTMoE { num_experts = 4, capacity_factor = 1, device = "cpu" }
    assert.same({ 171589864, 158 }, { model:num_parameters(), #model:parameters() })
  end)

  it("refuses options and images that do not fit", function()
    raises("depth must be even", small_vit, { depth = 3 })
    raises("at least 2", small_vit, { num_experts = 1 })
    raises("cannot go with `policy`", small_vit, { policy = moe.policy.topk() })
    raises("[batch, 1, 8, 8], not float32 [2, 1, 8, 9]", small_vit(), moe.ones { 2, 1, 8, 9 })
  end)
end)

describe("WideNet", function()
  it("has the published size at its defaults, with one name for each shared tensor", function()
    local model = moe.models.WideNet { num_experts = 4, capacity_factor = 1, device = "cpu" }
    assert.same({ 29134568, 76 }, { model:num_parameters(), #model:parameters() })
    assert.equal(model.blocks[12].moe.experts.w_up, model:state_dict()["shared.experts.fc1.weight"])
  end)
end)

describe("the examples", function()
  local function prepared()
    local folder = support.scratch_folder(finally)
    image_files.write_folder(folder, 24)
    return folder,
      ("MOE_DEVICE=cpu exec luajit examples/train.lua --data %s --out %s/"):format(quote(folder), quote(folder))
  end

  it("train, and resume after a kill to the same weights", function()
    local folder, train = prepared()
    local output, status = support.shell(train .. "whole --steps 130")
    assert.equal(0, status)
    assert.matches("step 130/130  loss [%d.]+  %d+ images/s .*expert load.*\ntest accuracy 100.00%%\n$", output)
    assert.is_nil(output:find("\r"))

    local killer = [[
      local moe, ffi, steps = require "moe", require "ffi", 0
      ffi.cdef "int raise(int)"
      local cross_entropy = moe.cross_entropy
      function moe.cross_entropy(...)
        steps = steps + 1
        if steps == 115 then ffi.C.raise(9) end
        return cross_entropy(...)
      end]]
    support.write_file(folder .. "/killer.lua", killer)
    assert.equal(
      137,
      select(2, support.shell("export LUA_INIT=@" .. quote(folder) .. "/killer.lua; " .. train .. "killed --steps 130"))
    )
    assert.matches("from step 100\n", (support.shell(train .. "killed --steps 130 --resume")))
    for _, name in ipairs { "model", "optimizer" } do
      local file = "/checkpoint/" .. name .. ".safetensors"
      assert.is_true(support.read_file(folder .. "/whole" .. file) == support.read_file(folder .. "/killed" .. file))
    end
  end)

  it("explain a bad flag, missing data and a missing checkpoint", function()
    local _, train = prepared()
    for flags, cause in pairs {
      ["--steps 1.5"] = "not a whole number",
      ["--data /nowhere"] = "there is no folder /nowhere",
      ["--resume"] = "there is no checkpoint",
    } do
      local output, status = support.shell(train .. "out " .. flags)
      assert.equal(1, status)
      assert.matches(cause, output)
      assert.is_nil(output:find("traceback"))
    end
  end)

  it("take another model and another policy", function()
    local _, train = prepared()
    local output = support.shell(train .. "w --steps 130 --model widenet --policy expert_choice --label-smoothing 0.1")
    assert.matches("blocks.2.moe expert load 12.5%% 12.5%%.*test accuracy 100.00%%\n$", output)
  end)

  it("train on a folder of images, report on it, and label new ones", function()
    local folder = support.scratch_folder(finally)
    support.shell(("cd %s && mkdir -p 'data/<b>&\"' 'data/é 2' new"):format(quote(folder)))
    for i = 1, 4 do
      support.write_file(
        ('%s/data/<b>&"/%d.png'):format(folder, i),
        support.read_file("spec/fixtures/samples/grey.png")
      )
      support.write_file(("%s/data/é 2/%d.JPG"):format(folder, i), support.read_file("spec/fixtures/samples/rgb.jpg"))
    end
    local train = "MOE_DEVICE=cpu luajit examples/train.lua --size 8 --steps 60 --data %s/data --out %s/run"
    assert.matches("test accuracy 100.00%%\n$", (support.shell(train:format(quote(folder), quote(folder)))))
    local page = support.read_file(folder .. "/run/report.html")
    for _, part in ipairs {
      "loss/test",
      "accuracy/train",
      "load of blocks.3.moe",
      "Dropped",
      "&lt;b&gt;&amp;&quot;",
      "<rect",
    } do
      assert.matches(part, page, 1, true)
    end

    support.write_file(folder .. "/new/a.png", "broken")
    support.write_file(folder .. "/new/b.png", support.read_file("spec/fixtures/samples/palette.png"))
    local predict =
      "MOE_DEVICE=cpu luajit examples/predict.lua --run %s/run spec/fixtures/samples/sixteen-bit.png %s/new"
    local output, status = support.shell(predict:format(quote(folder), quote(folder)))
    assert.matches('sixteen%-bit.png\t<b>&"\t[01].%d+\n', output)
    assert.matches("/new/b.png\té 2\t[01].%d+\n", output)
    assert.matches("/new/a.png is neither a PNG nor a JPEG file\n", output)
    assert.equal(1, status)
  end)

  it("compare every preset", function()
    local command = "MOE_DEVICE=cpu luajit examples/compare_policies.lua --steps 2 --data "
    local output, status = support.shell(command .. quote((prepared())))
    assert.equal(0, status)
    for name in pairs(moe.policy) do
      assert.matches("\n" .. name .. " +[%d.]+%% +[%d.]+%% +[%d.]+ +%d+ ", output)
    end
  end)

  it("compare every idea of the gallery, and one in a file", function()
    local data, names = prepared(), require("spec.support.ideas").names
    local command = "MOE_DEVICE=cpu luajit examples/compare_ideas.lua --steps 2 --data %s --out %s %s"
    local out = data .. "/runs"
    local output, status = support.shell(command:format(quote(data), quote(out), "--seeds 1"))
    assert.equal(0, status, output)
    for _, name in ipairs(names) do
      assert.matches("\n" .. name .. " +[%d.]+%% ", output)
      assert.matches(name, support.read_file(out .. "/report.html"))
    end
    output = support.shell(command:format(quote(data), quote(out), "--seeds 2 examples/ideas/remoe.lua"))
    assert.matches("\nremoe +[%d.]+%% +[%d.]+ +%d+\n", output)
  end)

  it("learn with a policy of their own", function()
    local output = support.shell("MOE_DEVICE=cpu luajit examples/custom_policy.lua")
    local first, last = output:match("step   1  loss ([%d.]+).*step 600  loss ([%d.]+)")
    assert.is_true(tonumber(last) < tonumber(first) / 20)
  end)

  it("include the README's program, which learns", function()
    local program = support.read_file("README.md"):match("```lua\n(.-)```")
    local output = support.shell("MOE_DEVICE=cpu luajit -e " .. quote(program))
    assert.is_true(tonumber(output:match("\n300\t([%d.]+)\tPlan")) < 0.5)
  end)

  it("even the load out with a policy that has state", function()
    local output = support.shell("MOE_DEVICE=cpu luajit examples/stateful_policy.lua")
    local first, last = output:match("step   1 .- imbalance ([%d.]+).*step 200 .- imbalance ([%d.]+)")
    assert.is_true(tonumber(last) < tonumber(first) / 3)
  end)
end)
