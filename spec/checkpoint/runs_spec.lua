-- The examples that train: a resumed run is the same run, and no run harms another.
local moe = require "moe"
local support = require "spec.support"

local STOP_AT_STEP_2 = [[
  local moe, calls = require "moe", 0
  function moe.stop_requested()
    calls = calls + 1
    return calls == 2 and "SIGTERM" or nil
  end]]

-- Returns a new folder, and a function that runs the example in it and checks its status.
local function prepare(script)
  local folder = support.scratch_folder(finally)
  support.write_file(folder .. "/stop.lua", STOP_AT_STEP_2)
  support.write_file(folder .. "/text", ("one two three\n"):rep(20))
  for _, class in ipairs { "cats", "dogs" } do
    support.shell(("mkdir -p %s/data/%s"):format(folder, class))
    for i = 1, 4 do
      moe.data.write_png(("%s/data/%s/%d.png"):format(folder, class, i), moe.randint(256, { 3, 9, 9 }):to("uint8"))
    end
  end
  return folder,
    function(wanted_status, flags, stops)
      local prefix = stops and ("LUA_INIT=@%s/stop.lua"):format(folder) or ""
      local command = ("%s MOE_DEVICE=cpu luajit examples/%s %s"):format(prefix, script, flags):gsub("HERE", folder)
      local output, status = support.shell(command)
      assert.equal(wanted_status, status, output)
      return output
    end
end

for name, example in pairs {
  train = {
    script = "train.lua",
    flags = "--data HERE/data --size 8 --policy topk --label-smoothing 0.1 --seed 3 --steps 4",
    weights = "/checkpoint/model.safetensors",
    conflict = "--policy=switch --seed 3 --label-smoothing 0",
    message = "%-%-label%-smoothing 0 conflicts .* 0.1; %-%-policy switch conflicts [^;]* %-%-policy topk\n",
    new_data = "cp data/cats/1.png data/cats/2.png && cp data/cats/1.png data/cats/3.png",
  },
  train_lm = {
    script = "train_lm.lua HERE/text",
    flags = "--batch-size 1 --length 4 --experts 3 --top-k 1 --train moe --dtype bfloat16 --lr 0.01 --steps 4",
    weights = "/model.safetensors",
    conflict = "--top-k 2 --experts 3 --upcycle",
    message = "%-%-top%-k 2 conflicts .* 1; %-%-upcycle conflicts [^;]* no %-%-upcycle\n",
    new_data = "sed -i 1s/one/eno/ text",
  },
} do
  describe(name, function()
    it("resumes with the checkpoint's settings, and refuses other settings or data", function()
      local folder, run = prepare(example.script)
      run(0, example.flags .. " --out HERE/whole")
      run(0, example.flags .. " --out HERE/out", true)
      assert.matches(example.message, run(1, "--out HERE/out --resume " .. example.conflict))
      assert.matches("at step 2, beyond %-%-steps 1", run(1, "--out HERE/out --resume --steps 1"))
      run(0, "--out HERE/out --resume")
      local weights = support.read_file(folder .. "/out" .. example.weights)
      assert.is_true(weights == support.read_file(folder .. "/whole" .. example.weights))
      assert.matches("%-%-steps was 4 and is now 5", run(0, "--out HERE/out --resume --steps 5"))
      support.shell(("cd %s && %s"):format(folder, example.new_data))
      assert.matches("holds other .* than the checkpoint", run(1, "--out HERE/out --resume"))
    end)

    it("sets an earlier run aside, and keeps out of a folder that is in use", function()
      local folder, run = prepare(example.script)
      assert.falsy(run(0, example.flags .. " --out HERE/out", true):find("set aside"))
      local weights = support.read_file(folder .. "/out" .. example.weights)
      local unlock = moe.lock_folder(folder .. "/out")
      assert.matches("/out is in use by another run", run(1, example.flags .. " --out HERE/out"))
      unlock()
      for number = 1, 2 do
        assert.matches("set aside in [^\n]*/out/previous%-" .. number, run(0, example.flags .. " --out HERE/out"))
      end
      assert.is_true(weights == support.read_file(folder .. "/out/previous-1" .. example.weights))
      assert.equal(2, moe.load(folder .. "/out/previous-1/checkpoint", {}, { random = false }).step)
    end)
  end)
end

describe("train_lm, from the model in its own --out", function()
  it("keeps a copy of that model", function()
    local folder, run = prepare("train_lm.lua HERE/text --batch-size 1 --length 4 --steps 1 --out HERE/out")
    run(0, "--experts 2")
    local weights = support.read_file(folder .. "/out/model.safetensors")
    run(0, "--from HERE/out/.")
    assert.is_true(weights == support.read_file(folder .. "/out/previous-1/model.safetensors"))
    assert.is_true(weights ~= support.read_file(folder .. "/out/model.safetensors"))
  end)
end)

describe("train, from a checkpoint that has a recipe but no settings", function()
  it("takes the recipe's, and refuses other classes", function()
    local folder, run = prepare("train.lua --data HERE/data --out HERE/out")
    local path = folder .. "/out/checkpoint"
    run(0, "--size 8 --policy topk --steps 2")
    local values = moe.load(path, {}, { random = false })
    local model = dofile("examples/classifier.lua").build(values.recipe)
    local rows = #moe.data.read_folder(folder .. "/data", { size = 8 }).labels
    local loader = moe.data.Loader({ moe.zeros { rows } }, { batch_size = 128 })
    local old = { model = model, optimizer = moe.optim.AdamW(model), loader = loader, recipe = values.recipe, step = 2 }
    moe.save(path, old)

    assert.matches("%-%-policy switch conflicts", run(1, "--resume --policy switch"))
    support.shell(("cd %s/data && mv cats lions"):format(folder))
    assert.matches("has the classes dogs, lions, but the checkpoint was trained on cats, dogs", run(1, "--resume"))
    support.shell(("cd %s/data && mv lions cats"):format(folder))
    assert.matches("does not record all its flags.*from step 2", run(0, "--resume --steps 3"))
    assert.equal("topk", moe.load(path, {}, { random = false }).recipe.policy)
  end)
end)
