-- The emulator stands witness for the parts of the CUDA back end that no result shows: its devices, waits and errors.
local emulator = require "spec.support.emulator"
local moe = require "moe"
local support = require "spec.support"

if not emulator then return end

local run, assert_failed = emulator.run, emulator.assert_failed

describe("the CUDA back end #cuda", function()
  local CUDA = { device = "cuda" }

  local count = emulator.count

  local function with_devices(capabilities, script)
    return emulator.in_new_process(("CUDA_EMU_DEVICES='%s'"):format(capabilities), script)
  end

  before_each(moe.synchronize)

  it("finds no devices without a driver", function()
    assert.same({ "0\n", 0 }, { with_devices("", "print(moe.device_count 'cuda')") })
    assert_failed("no cuda device", with_devices("", "moe.ones({ 1 }, { device = 'cuda' })"))
  end)

  it("says so if the driver is too old, and takes any of the same major version", function()
    local function with_driver(version)
      return emulator.in_new_process("CUDA_EMU_DRIVER=" .. version, "moe.ones({ 1 }, { device = 'cuda' })")
    end
    assert_failed("the NVIDIA driver is for CUDA 12.4, but this build needs one for CUDA 13", with_driver(12040))
    assert.same({ "", 0 }, { with_driver(13020) })
  end)

  it("keeps nothing of a device that it could not open, and opens it later", function()
    local script = [[
      for call = 1, 5 do
        emu.cuda_emu_run_out_at(call)
        local _, message = pcall(moe.set_default_device, "cuda")
        assert(message:find("out of memory") or message:find("allocation failed"), message)
        assert(emu.cuda_emu_resources() == 0)
      end
      moe.set_default_device("cuda")
      print(moe.ones({ 2 }):matmul(moe.ones { 2 }):item())]]
    assert.same({ "2\n", 0 }, { emulator.in_new_process("", script) })
  end)

  it("does not take a kernel's crash for a lack of memory", function()
    local script = [[
      emu.cuda_emu_crash()
      local x = moe.ones({ 1 }, { device = "cuda" })
      print(select(2, pcall(x.item, x)))
      print(select(2, pcall(moe.empty, { 1000 }, { device = "cuda" })))]]
    local line =
      "[^\n]*cuda:0: CUDA: an illegal memory access was encountered; only a new process can use the GPU again\n"
    assert.matches("^" .. line .. line .. "$", (emulator.in_new_process("", script)))
  end)

  it("refuses an old GPU, and still uses a new one beside it", function()
    local output = with_devices(
      "75 90",
      "print(pcall(moe.ones, { 1 }, { device = 'cuda:0' })) print(moe.ones({ 7 }, { device = 'cuda:1' }):sum():item())"
    )
    assert.matches("^false.*compute capability 7%.5, but the CUDA back end needs 8%.0.*\n7\n$", output)
  end)

  it("keeps two devices apart", function()
    local first, second = moe.full({ 2, 2 }, 1, CUDA), moe.full({ 2, 2 }, 2, { device = "cuda:1" })
    first, second = first:matmul(first), second:matmul(second)
    support.equal(first + second:to("cuda:0"), { { 10, 10 }, { 10, 10 } })
    support.equal(first:to("cuda:1") - second, { { -6, -6 }, { -6, -6 } })
  end)

  it("works on after running out of memory", function()
    support.raises("out of memory on cuda:0", moe.zeros, { 2 ^ 31 }, CUDA)
    assert.equal(3, moe.ones({ 3 }, CUDA):matmul(moe.ones({ 3 }, CUDA)):item())
  end)

  it("waits for an upload's buffer if no more memory can be pinned", function()
    local script = [[
      local host, copy = moe.ones { 2 ^ 20 }, moe.empty({ 2 ^ 20 }, { device = "cuda" })
      local twos = moe.tensor({ 2 }, { device = "cuda" })
      for call = 1, 2 do -- The buffer, and its event.
        copy = nil
        collectgarbage()
        twos:mul_(-1):mul_(-1) -- Keeps the device busy.
        local resources = emu.cuda_emu_resources()
        emu.cuda_emu_run_out_at(call)
        copy = host:to("cuda")
        assert(emu.cuda_emu_run_out_at(0) == 0 and emu.cuda_emu_resources() == resources)
        print(twos:matmul(copy:narrow(1, #copy, 1)):item())
      end]]
    assert.same({ "2\n2\n", 0 }, { emulator.in_new_process("", script) })
  end)

  it("multiplies a batch of more than 65,535 matrices", function()
    local a = moe.arange(70000):float():view(-1, 1, 1)
    assert.is_true(a:to("cuda"):matmul((a % 7):to("cuda")):to("cpu"):equal(a * (a % 7)))
  end)

  it("uploads without waiting until 256 MiB are on their way, and then reuses its buffers", function()
    local host = moe.empty({ 3 * 2 ^ 20 + 1 }, { dtype = "uint8", device = "cpu" })
    local firsts, lasts = {}, {}
    local function upload(times)
      for _ = 1, times do
        local number = #firsts + 1
        local copy = host:fill_(number):to("cuda")
        firsts[number], lasts[number] = copy[1]:long(), copy[-1]:long()
      end
    end
    assert.equal(0, count("host_syncs", function() upload(80) end))
    assert.is_true(count("host_syncs", function() upload(30) end) > 0)
    support.equal(moe.stack(firsts), moe.arange(110, { device = "cpu" }) + 1)
    support.equal(moe.stack(lasts), moe.stack(firsts))
    collectgarbage()
    support.on("cuda", moe.empty_cache)
  end)

  -- AddressSanitizer would write a gigabyte of its own for each of these tensors.
  if support.sanitized then
    pending "reaches elements past 2^31"
  else
    it(
      "reaches elements past 2^31",
      function() assert.same({ "", 0 }, { run("CUDA_EMU_POISON=0 luajit spec/backends/emulator/far_offsets.lua") }) end
    )

    it("reaches the experts' activations and gradients past 2^31", function()
      local folder = support.quote(os.getenv("MOE_BUILD") .. "/spec/emulated")
      local variables = "CUDA_EMU_POISON=0 CUDA_EMU_DEVICES=90 MOE_FAST_PATHS=all=on"
      local output, status = run("%s %s/far_experts %s/libmoe_cuda.so", variables, folder, folder)
      assert(status == 0 and select(2, output:gsub(": same\n", "")) == 13, output)
    end)
  end

  it("counts a download as a wait", function()
    assert.is_true(count("host_syncs", function() moe.ones({ 1 }):item() end) > 0)
  end)

  it("reports a fault once, and then the next one", function()
    local rows = moe.ones({ 3 }, CUDA)
    local function pick(id) return rows:index_select(1, moe.tensor({ id }, { dtype = "int64", device = "cuda" })) end
    for _, id in ipairs { 5, 6 } do
      support.raises(("index %d is out of range"):format(id), function() return pick(id), pick(9) end)
      assert.equal(1, pick(2):item())
    end
  end)

  it("skips every step that is queued behind a fault", function()
    support.on("cuda", function()
      local weight = moe.nn.Parameter({ 1 }, { constant = 8 })
      local optimizer = moe.optim.SGD({ weight }, { lr = 1 })
      local function step()
        optimizer:zero_grad()
        weight:sum():backward()
        optimizer:step()
      end
      step()
      moe.ones({ 1 }):index_select(1, moe.tensor({ 1 }, { dtype = "int64" }))
      step()
      step()
      support.raises("out of range", moe.synchronize)
      assert.equal(7, weight:item())
      step()
      assert.equal(6, weight:item())
    end)
  end)

  it("runs the experts in a few launches, however many there are", function()
    for _, number in ipairs { 2, 40 } do
      local x, plan, experts, grad
      support.on("cuda", function()
        x, grad = moe.randn({ 9, 8 }, { requires_grad = true }), moe.randn { 9, 8 }
        local weights = moe.rand({ 9, 2 }, { requires_grad = true })
        plan = moe.route.plan { experts = moe.randint(number, { 9, 2 }), weights = weights, num_experts = number }
        experts = moe.Experts { num_experts = number, d_model = 8, d_ff = 8, gated = true, bias = true }
        experts(x, plan) -- Draws the weights.
      end)
      local y
      assert.equal(3, count("launches", function() y = experts(x, plan) end))
      assert.equal(4, count("launches", function() y:backward(grad) end))
    end
  end)
end)

describe("the emulator, without and with CUDA_EMU_AS_GPU, #cuda", function()
  local function prints(without, with, script)
    script = support.quote("package.path = './?/init.lua;' .. package.path; moe = require 'moe' " .. script)
    for value, wanted in pairs { [0] = without, [1] = with } do
      assert.same({ wanted .. "\n", 0 }, { run("MOE_DEVICE=cuda CUDA_EMU_AS_GPU=%d luajit -e %s", value, script) })
    end
  end

  it("shows itself to the specs, or passes for one GPU", function()
    local script = "print(require('spec.support').emulator ~= nil, moe.device_count 'cuda')"
    prints("true\t2", "false\t1", script)
  end)

  it("runs a kernel late, or at once", function()
    local script = [[
      local weight = moe.nn.Parameter({ 1 }, { constant = 1 })
      local optimizer = moe.optim.SGD({ weight }, { lr = 1 })
      weight:sum():backward()
      moe.ones({ 1 }):index_select(1, moe.tensor({ 1 }, { dtype = "int64" }))
      print(not pcall(optimizer.step, optimizer))]] -- A step reports the faults that the host can see.
    prints("false", "true", script)
  end)

  it("gives a row the same sums in any batch, or not", function()
    local script = [[
      local a, b, same = moe.randn { 9, 64 }, moe.randn { 64, 8 }, true
      for rows = 2, 9 do same = same and a:narrow(1, 1, rows):matmul(b)[1]:equal(a:narrow(1, 1, 1):matmul(b)[1]) end
      print(same)]]
    prints("true", "false", script)
  end)

  it("rounds a function's result correctly, or to within one more unit", function()
    local script = [[
      local worst = 0
      for i, got in ipairs((moe.arange(64) / 128):exp():totable()) do
        worst = math.max(worst, math.abs(got - math.exp((i - 1) / 128)) * 2 ^ 23)
      end
      print(math.floor(worst + 0.49))]]
    prints("0", "1", script)
  end)
end)

describe("a transfer of NCCL that fails #cuda", function()
  local WAITS = { synchronize = "moe.synchronize", empty_cache = "moe.empty_cache", item = "function() x:item() end" }
  for name, wait in pairs(WAITS) do
    it(("stops all communicators with an error, where %s would wait for ever"):format(name), function()
      local script = [[
        local world = moe.parallel.init().world
        local other, x = world:split(0), moe.ones { 1 }
        world:all_reduce(other:all_reduce(x)):item()
        emu.cuda_emu_cut_network()
        world:all_reduce(x, { async = true })
        other:all_reduce(x, { async = true })
        moe.empty({ 1000 }):free()
        print(select(2, pcall(%s)))
        print(select(2, pcall(other.all_reduce, other, x)))
        print(x:item())]]
      local variables = "MOE_DEVICE=cuda MOE_GPU_TRANSPORT=nccl CUDA_EMU_NCCL_SECONDS=0"
      local output, status = emulator.in_new_process(variables, script:format(wait))
      assert.matches(
        "'world': remote process exited.*: the network is cut\n.*NCCL was stopped in all_reduce.*\n1\n$",
        output
      )
      assert.equal(0, status)
    end)
  end
end)
