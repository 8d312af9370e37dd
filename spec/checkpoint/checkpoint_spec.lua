local moe = require "moe"
local support = require "spec.support"

local equal, raises, read_file, write_file = support.equal, support.raises, support.read_file, support.write_file
local each = support.on_each_device(it)

local function scratch() return support.scratch_folder(finally) .. "/it's a päth" end

local function new_run(seed, dtype)
  moe.seed(seed)
  local policy = moe.policy.colossal_vit_top2 { capacity_factor = 1 }
  local model = moe.nn.MoE { d_model = 4, d_ff = 6, num_experts = 4, dropout = 0.1, policy = policy, dtype = dtype }
  local schedule = moe.optim.schedule.cosine { warmup = 2, steps = 8 }
  local data = moe.randn({ 20, 4 }, { seed = 1, dtype = dtype, device = "cpu" })
  local loader = moe.data.Loader({ data }, { batch_size = 8, shuffle = true })
  return {
    model = model,
    optimizer = moe.optim.AdamW(model, { lr = 0.01, schedule = schedule }),
    loader = loader,
    schedule = schedule,
  }
end

local function train(run, steps)
  for _ = 1, steps do
    local x = run.loader:next()
    local y, plan = run.model(x + moe.randn(x:shape(), { dtype = x.dtype }))
    run.optimizer:zero_grad()
    moe.backward(moe.mse_loss(y, x) + plan.loss)
    run.optimizer:step()
  end
  return run
end

describe("a checkpoint", function()
  for _, dtype in ipairs { "float32", "bfloat16" } do
    each("resumes a " .. dtype .. " run bit for bit", function()
      local path, unbroken = scratch(), train(new_run(1, dtype), 4)
      moe.save(path, unbroken)
      train(unbroken, 4)
      local resumed = new_run(2, dtype)
      moe.load(path, resumed)
      train(resumed, 4)
      for name, tensor in pairs(unbroken.model:state_dict()) do
        equal(resumed.model:state_dict()[name], tensor)
      end
    end)
  end

  it("gives plain values back exactly, and loads a subset", function()
    local path, run = scratch(), new_run(1)
    local values =
      { 0.1 + 0.2, 2 ^ 53 - 1, -math.huge, false, '\0\255é"\n', {}, { [1] = "a", ["1"] = "b", [2.5] = true } }
    moe.save(path .. "/", { model = run.model, loader = run.loader, values = values, mean = moe.tensor { 1, 2 } })
    local model = new_run(2).model
    local loaded = moe.load(path, { model = model })
    assert.same(values, loaded.values)
    equal(loaded.mean, { 1, 2 })
    equal(model.gate.weight, run.model.gate.weight)
    equal(moe.safetensors.load(path .. "/model.safetensors")["gate.weight"], run.model.gate.weight)
  end)

  it("fills bare tensors too", function()
    local path, target = scratch(), { w = moe.nn.Parameter { 2 } }
    moe.save(path, { bare = { w = moe.tensor { 1, 2 } } })
    raises("lacks other", moe.load, path, { bare = target, other = moe.ones { 1 } })
    equal(target.w, { 0, 0 })
    moe.load(path, { bare = target })
    equal(target.w, { 1, 2 })
  end)

  it("fills a slice of a parameter from the whole", function()
    local path, whole, part = scratch(), moe.nn.Module(), moe.nn.Module()
    whole.w = moe.nn.Parameter({ 4, 3 }, { normal = 1 })
    part.w = moe.nn.Parameter({ 4, 3 }, { slice = { dim = 2, first = 2, length = 2 } })
    moe.save(path, { model = whole })
    moe.load(path, { model = part })
    equal(part.w, whole.w:narrow(2, 2, 2))
    raises("only a slice", moe.save, path, { model = part })
  end)

  it("survives a failed save, and a save that died between two renames", function()
    local path = scratch()
    moe.save(path, { step = 1 })
    raises("step.0, a function, is no plain value", moe.save, path, { step = { print } })
    assert.equal(1, moe.load(path).step)
    assert(os.rename(path, (path:gsub("[^/]*$", ".%0.previous", 1))))
    assert.equal(1, moe.load(path).step)
    moe.save(path, { step = 2 })
    assert.equal(2, moe.load(path).step)
    assert.equal("it's a päth\n", support.shell("ls -A " .. support.quote(path .. "/..")))
  end)

  it("never replaces what is not its own", function()
    local path = scratch()
    moe.save(path, { step = 1 })
    write_file(path .. "/notes.txt", "mine")
    raises("holds notes.txt", moe.save, path, { step = 2 })
    raises("is a file", moe.save, path .. "/notes.txt", {})
    assert.equal("mine", read_file(path .. "/notes.txt"))
  end)

  it("may be missing if that is allowed, but not damaged or out of reach", function()
    local path, allowed = scratch(), { missing_ok = true }
    assert.same({}, moe.load(path, new_run(1), allowed))
    assert(require("lfs").mkdir(path))
    assert.same({}, moe.load(path, {}, allowed))
    moe.save(path, { step = 1 })
    assert.same({ step = 1 }, moe.load(path, {}, allowed))
    os.remove(path .. "/_index.safetensors")
    raises("not a luamoe checkpoint", moe.load, path, {}, allowed)
    assert(require("lfs").link("loop", path .. "/loop", true))
    raises("Too many levels of symbolic links", moe.load, path .. "/loop", {}, allowed)
  end)

  describe("that fails while it is being applied", function()
    -- It is the largest, and so comes last.
    local function refusing(state)
      return {
        state_dict = function() return { state, (" "):rep(9999) } end,
        load_state_dict = function(_, given) assert(given[1] == state, "that is not my state") end,
      }
    end

    local function goes_on_as(twin, run)
      moe.seed(5)
      train(twin, 2)
      moe.seed(5)
      train(run, 2)
      for name, tensor in pairs(twin.model:state_dict()) do
        equal(run.model:state_dict()[name], tensor)
      end
    end

    each("is undone: weights, moments, positions and random streams", function()
      local path, source = scratch(), train(new_run(1, "bfloat16"), 2)
      source.last = refusing("theirs")
      moe.save(path, source)
      local twin, draw = train(new_run(2, "bfloat16"), 1), moe.rand { 4 }
      local run = train(new_run(2, "bfloat16"), 1)
      run.last = refusing("mine")
      raises("that is not my state", moe.load, path, run)
      equal(moe.rand { 4 }, draw)
      goes_on_as(twin, run)
    end)

    it("is undone whenever memory runs out", function()
      local path, failures = scratch(), 0
      moe.save(path, train(new_run(1), 2))
      local run = train(new_run(2), 1)
      local used = support.memory_at_rest()
      moe.save(path .. "/../before", run)
      for room = 0, math.huge, 256 do
        moe.set_memory_limit(used + room)
        local ok, message = pcall(moe.load, path, run)
        moe.set_memory_limit(nil)
        if ok then break end
        assert.matches("out of memory", message)
        assert.not_matches("partly", message)
        moe.save(path .. "/../after", run)
        assert.equal("", (support.shell(("cd %s/.. && diff -r before after"):format(support.quote(path)))))
        failures = failures + 1
      end
      assert.is_true(failures > 5)
    end)

    it("leaves a large object for last, and says so if one without a backup was reached", function()
      local path, model = scratch(), moe.nn.Linear(100, 100)
      local before, none = model.weight:detach():clone(), { backup_bytes = 0 }
      moe.save(path, { a = moe.nn.Linear(100, 100), z = refusing("theirs") })
      assert.matches("not my state$", select(2, pcall(moe.load, path, { a = model, z = refusing("mine") }, none)))
      equal(model.weight, before)
      moe.save(path, { a = moe.nn.Linear(1, 1), z = refusing("theirs") })
      local things = { a = moe.nn.Linear(1, 1), z = refusing("mine") }
      raises({ "a could not be put back, and may be partly loaded", "not my state" }, moe.load, path, things, none)
    end)
  end)

  it("that is missing, foreign, damaged or unsuitable is refused by cause, and changes nothing", function()
    local path, run = scratch(), new_run(2)
    local before = run.model.gate.weight:detach():clone()
    local function refused(texts, things)
      raises(texts, moe.load, path, things or run)
      equal(run.model.gate.weight, before)
    end
    refused("there is no checkpoint at")
    moe.save(path, new_run(1))
    refused("holds no 'other'; it has: loader model optimizer schedule", { model = run.model, other = run.model })
    refused("the state is that of 'AdamW'", { model = run.model, optimizer = moe.optim.SGD(run.model) })
    refused(
      { "experts.w_down", "[4, 4, 6]", "[2, 4, 6]" },
      { model = moe.nn.MoE { d_model = 4, d_ff = 6, num_experts = 2 } }
    )
    refused("data of 20 rows", { model = run.model, loader = moe.data.Loader({ moe.ones { 3 } }, { batch_size = 1 }) })

    local file = path .. "/optimizer.safetensors"
    local good = read_file(file)
    for damaged, cause in pairs {
      [good:sub(1, -5)] = "truncated",
      [good:sub(1, 40)] = "truncated",
      [""] = "truncated",
      [good:sub(1, -2) .. string.char((good:byte(-1) + 1) % 256)] = "checksum",
      ["PK\3\4 some other format"] = "not a safetensors file",
    } do
      write_file(file, damaged)
      refused { "optimizer.safetensors", cause }
    end
    os.remove(file)
    refused { "optimizer.safetensors", "is missing" }

    local index = path .. "/_index.safetensors"
    write_file(index, (read_file(index):gsub('"version":"1"', '"version":"9"')))
    refused("format version 9")
    os.remove(index)
    refused("not a luamoe checkpoint")
  end)
end)

describe("a safetensors file", function()
  local function file_of(header, data)
    local path = scratch()
    write_file(path, string.char(#header % 256, math.floor(#header / 256), 0, 0, 0, 0, 0, 0) .. header .. data)
    return path
  end

  each("holds every type, views, scalars and empty tensors", function()
    local path, tensors =
      scratch(), { scalar = moe.tensor(3), empty = moe.ones { 0, 2 }, ['a "name"'] = moe.randn({ 3, 2 }):t() }
    for _, dtype in ipairs { "bool", "uint8", "int32", "int64", "bfloat16" } do
      tensors[dtype] = moe.arange(3):to(dtype)
    end
    moe.safetensors.save(path, tensors, { note = "é" })
    local loaded, metadata = moe.safetensors.load(path)
    assert.same({ note = "é" }, metadata)
    for name, tensor in pairs(tensors) do
      assert.equal(tensor.dtype, loaded[name].dtype)
      equal(loaded[name], tensor)
    end
  end)

  it("passes a large tensor through in pieces", function()
    local path, tensor = scratch(), moe.randn({ 2 ^ 20 + 3, 2 }, { device = "cpu" }):t()
    moe.safetensors.save(path, { t = tensor })
    assert.is_true(moe.safetensors.load(path, { device = "cpu" }).t:equal(tensor))
  end)

  it("has other float types converted", function()
    local header =
      '{"h":{"dtype":"F16","shape":[3],"data_offsets":[0,6]},"d":{"dtype":"F64","shape":[],"data_offsets":[6,14]}}'
    local tensors = moe.safetensors.load(file_of(header, "\0\60\1\0\0\252\0\0\0\0\0\0\4\192"))
    equal(tensors.h, { 1, 2 ^ -24, -math.huge })
    equal(tensors.d, -2.5)
  end)

  it("is checked against its length before anything is allocated", function()
    for entry, cause in pairs {
      ['{"dtype":"F32","shape":[1e12],"data_offsets":[0,4e12]}'] = "truncated",
      ['{"dtype":"F32","shape":[1e12],"data_offsets":[0,4]}'] = "has 4 bytes",
      ['{"dtype":"F32","shape":[-1],"data_offsets":[4,0]}'] = "malformed",
      ['{"dtype":"F8_E5M2","shape":[4],"data_offsets":[0,4]}'] = "'F8_E5M2' cannot be read",
      ['{"dtype":'] = "header is damaged",
      [("["):rep(5000)] = "nests more than",
    } do
      raises(cause, moe.safetensors.load, file_of('{"t":' .. entry .. "}", "1234"))
    end
  end)
end)
