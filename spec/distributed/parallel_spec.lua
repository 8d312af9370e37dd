-- Jobs of several real processes. The scripts in spec/distributed/ranks hold the checks that run on each rank.
local lfs = require "lfs"
local moe = require "moe"
local image_files = require "spec.support.image_files"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local quote = support.quote

-- A bundle has no MPI.
local on_ranks = lfs.attributes("BUNDLE") and pending or it
local on_emulated_ranks = support.emulator and on_ranks or pending

describe("collectives", function()
  for count = 1, 4 do
    on_ranks(
      ("work on %d ranks"):format(count),
      function() ranks.pass(count, "collectives", count > 1 and "mpi" or "none") end
    )
  end

  on_emulated_ranks("go through NCCL with a GPU for each rank", function()
    for _, order in ipairs { "forward", "reverse", "1" } do
      ranks.pass(2, "collectives", "nccl", { device = "cuda", env = "CUDA_EMU_ORDER=" .. order })
    end
  end)

  on_emulated_ranks(
    "go through host memory where ranks share a GPU",
    function() ranks.pass(3, "collectives", "'mpi through host memory'", { device = "cuda" }) end
  )

  on_emulated_ranks("go through host memory where NCCL cannot be loaded, with one warning from each rank", function()
    local folder = support.scratch_folder(finally)
    support.write_file(folder .. "/libmoe_nccl.so", "no library")
    support.write_file(
      folder .. "/job.lua",
      [[local ffi, moe = require "ffi", require "moe"
        ffi.cdef "int setenv(const char *, const char *, int);"
        ffi.C.setenv("MOE_BACKEND_PATH", arg[1] .. ":" .. os.getenv("MOE_BACKEND_PATH"), 1)
        local world = moe.parallel.init().world
        local sum = world:split(0):all_reduce(world:all_reduce(moe.ones { 1 }))
        io.write(("%d by %s\n"):format(sum:item(), world:transport()))]]
    )
    local job = ("%s/job.lua %s"):format(folder, folder)
    local output, status = ranks.start(2, job, { device = "cuda" })
    assert(status == 0, output)
    assert.equal(2, select(2, output:gsub("4 by mpi through host memory\n", "")))
    assert.equal(2, select(2, output:gsub("warning: [^\n]*host memory: cannot load the nccl library", "")))

    output, status = ranks.start(2, job, { device = "cuda", env = "MOE_GPU_TRANSPORT=nccl" })
    assert(status ~= 0 and output:find("cannot load the nccl library") and not output:find("warning"), output)
  end)

  local gpu = support.devices[#support.devices]:match("^cuda.*")
  local on_gpu = gpu and it or pending
  on_gpu(
    "go through NCCL on one rank, if asked to #cuda #nccl",
    function() ranks.pass(1, "collectives", "nccl", { device = gpu, env = "MOE_GPU_TRANSPORT=nccl" }) end
  )

  on_ranks(
    "carry large tensors",
    function() ranks.pass(2, "large", support.scratch_folder(finally) .. (support.sanitized and "/c" or "/c huge")) end
  )
end)

describe("resetting an expert and reporting", function()
  on_ranks("give what one rank gives", function() ranks.pass(2, "inspection", support.scratch_folder(finally)) end)
end)

describe("layers of the routed blocks", function()
  for _, count in ipairs { 2, 4 } do
    on_ranks(("on %d ranks"):format(count), function() ranks.pass(count, "blocks", support.scratch_folder(finally)) end)
  end

  on_emulated_ranks(
    "on GPUs #cuda",
    function() ranks.pass(2, "blocks", support.scratch_folder(finally), { device = "cuda" }) end
  )
end)

describe("the ideas of the gallery", function()
  on_ranks("give one rank's result with their experts on two", function()
    local ideas, path, outcomes =
      require "spec.support.ideas", support.scratch_folder(finally) .. "/one.safetensors", {}
    for _, name in ipairs(ideas.names) do
      outcomes[name] = ideas.outcome(name, { 1, 2 })
    end
    require("moe").safetensors.save(path, outcomes)
    ranks.pass(2, "ideas", path)
  end)
end)

describe("optimizers in Lua and hand-written loops", function()
  for _, count in ipairs { 2, 4 } do
    on_ranks(
      ("on %d ranks"):format(count),
      function() ranks.pass(count, "optimizers", support.scratch_folder(finally)) end
    )
  end
end)

describe("expert and tensor parallelism together", function()
  on_ranks("give one rank's result", function() ranks.pass(4, "expert_and_tensor", support.scratch_folder(finally)) end)
  on_emulated_ranks(
    "give it on GPUs #cuda",
    function()
      ranks.pass(4, "expert_and_tensor", "- quick", { device = "cuda", env = "CUDA_EMU_DEVICES='80 80 80 80'" })
    end
  )
end)

describe("the exchange", function()
  on_ranks("overlaps other work, and changes no result", function() ranks.pass(2, "exchange") end)
  on_emulated_ranks(
    "waits at most once, and leaves NCCL room #cuda",
    function() ranks.pass(2, "exchange", "", { device = "cuda", env = "CUDA_EMU_ORDER=reverse" }) end
  )
end)

describe("training equals that of one rank", function()
  for count = 1, 4 do
    on_ranks(("on %d ranks"):format(count), function() ranks.pass(count, "layouts", support.sanitized and "quick") end)
  end

  on_ranks(
    "over TCP",
    function() ranks.pass(2, "layouts", "quick", { env = "OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo" }) end
  )

  for _, order in ipairs(support.sanitized and { "1" } or { "reverse", "1" }) do
    on_emulated_ranks(
      "on two emulated GPUs, in order " .. order,
      function() ranks.pass(2, "layouts", "quick", { device = "cuda", env = "CUDA_EMU_ORDER=" .. order }) end
    )
  end

  on_ranks("in each known pitfall, on 2 ranks", function() ranks.pass(2, "training") end)
  on_ranks("in each known pitfall, on 4 ranks", function() ranks.pass(4, "training") end)
  on_emulated_ranks(
    "in each known pitfall, on two emulated GPUs",
    function() ranks.pass(2, "training", "", { device = "cuda" }) end
  )
end)

describe("a checkpoint of several ranks", function()
  local function train(count, ...)
    local output, status = ranks.start(count, "spec/distributed/ranks/resume.lua " .. table.concat({ ... }, " "))
    assert(status == 0, output)
  end

  -- As any other program would read it.
  local function tensors_in(folder)
    local all = {}
    for file in lfs.dir(folder) do
      local object = file:match("^(%w+)[.%d]*%.safetensors$")
      for name, tensor in pairs(object and moe.safetensors.load(folder .. "/" .. file) or {}) do
        all[object .. " " .. name] = tensor
      end
    end
    return all
  end

  local function same_tensors(folder, reference)
    local got, want = tensors_in(folder), tensors_in(reference)
    assert.truthy(want["optimizer tensors.steps"] and want["model policy.expert_bias"])
    for name, tensor in pairs(want) do
      support.close(got[name] or error(name), tensor, 1e-4, 1e-2)
      got[name] = nil
    end
    assert.same({}, got)
  end

  local RESUMED = {
    stacked = { { 1, "-" }, { 2, "expert=2" }, { 4, "expert=4" }, { 3, "tensor=3" }, { 4, "expert=2,tensor=2" } },
    modules = { { 1, "-" }, { 4, "expert=4,mp=2" } },
  }
  for kind, layouts in pairs(RESUMED) do
    on_ranks(("of %s experts goes on under any layout"):format(kind), function()
      local folder = support.scratch_folder(finally)
      train(1, kind, "-", 10, folder .. "/unbroken")
      train(2, kind, "expert=2", 5, folder .. "/half")
      assert.truthy(lfs.attributes(folder .. "/half/model.1.safetensors"))
      for _, layout in ipairs(layouts) do
        train(layout[1], kind, layout[2], 10, folder .. "/resumed", folder .. "/half")
        same_tensors(folder .. "/resumed", folder .. "/unbroken")
      end
    end)
  end

  on_ranks("goes on bit for bit, with noise, moved experts and each rank's own values", function()
    local folder = support.scratch_folder(finally)
    train(4, "noisy", "expert=2", 10, folder .. "/unbroken")
    train(4, "noisy", "expert=2", 5, folder .. "/half")
    train(4, "noisy", "expert=2", 10, folder .. "/resumed", folder .. "/half")
    assert.same({ "", 0 }, { support.shell(("diff -r %s/unbroken %s/resumed"):format(folder, folder)) })
  end)

  on_ranks("is refused if it is for other experts, or if a rank's file is damaged or missing", function()
    local folder = support.scratch_folder(finally)
    local function refused(text, kind)
      local output, status =
        ranks.start(2, ("spec/distributed/ranks/resume.lua %s expert=2 1 %s/b %s/a"):format(kind, folder, folder))
      assert.are_not.equal(0, status)
      assert.matches(text, output)
    end
    train(2, "stacked", "expert=2", 1, folder .. "/a")
    refused("has shape %[8, [%d, ]*%], but this model needs %[4, ", "fewer")
    local path = folder .. "/a/model.1.safetensors"
    support.write_file(path, support.read_file(path):sub(1, -2) .. "!")
    refused("model.1.safetensors is damaged", "stacked")
    os.remove(path)
    refused("model.1.safetensors is missing", "stacked")
  end)
end)

describe("a job", function()
  on_ranks("runs under plain mpirun with the stock luajit, or alone", function()
    local script = quote [[local moe = require "moe"; local mesh = moe.parallel.init()
      io.write(mesh.world:all_reduce(moe.tensor(mesh.rank + 1)):item(), "\n")]]
    local mpirun = "ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root --oversubscribe -np 2 luajit -e "
    assert.same({ "3\n3\n", 0 }, { support.shell(mpirun .. script .. " </dev/null") })
    assert.same({ "1\n", 0 }, { support.shell("luajit -e " .. script) })
  end)

  on_ranks("trains the example, and only rank 0 reports, in plain lines where that is no terminal", function()
    local folder = support.scratch_folder(finally)
    image_files.write_folder(folder, 24)
    local arguments = "examples/train.lua --expert-parallel 2 --overlap true --rebalance-every 2 --steps 3"
      .. " --shard-optimizer --reduce-dtype bfloat16 --data %s --out %s/out"
    local output, status = ranks.start(2, arguments:format(folder, folder))
    assert(status == 0, output)
    assert.matches("^%d+ parameters on cpu", output)
    assert.equal(1, select(2, output:gsub("\nstep 3/3 ", "")))
    assert.equal(1, select(2, output:gsub("test accuracy", "")))
    assert.falsy(output:find("[\r\27]"))
  end)

  on_ranks("ends if a rank never starts", function()
    local output, status = ranks.start(2, "spec/distributed/ranks/job_failures.lua late", { env = "MOE_TIMEOUT=0.5" })
    assert(status ~= 0 and status ~= ranks.TIMED_OUT, output)
    assert.matches("a rank has not called moe.parallel.init after 0.5 s", output)
  end)

  local FAILURES = {
    error = "the data has run out",
    kill = "rank 1 [^\n]*signal 9",
    exit = "MoE layer 1's sizes in the group 'expert': rank 1 has ended without calling it",
    hang = "all_to_all of int64 %[2, 1, 3%] for MoE layer 1's sizes in the group 'expert': rank 1 has not called it",
    caught_hang = "barrier in the group 'world': rank 1 has not called it after 1 s",
    other_group = "has not called it after 1 s",
    save_alone = "barrier for moe.save to checkpoint",
    kill_in_save = "rank 1 [^\n]*signal 9",
    full_disk = "cannot write [^\n]*model.1.safetensors: No space left on device",
  }
  for way, message in pairs(FAILURES) do
    on_ranks(("ends with the cause, and keeps its checkpoint: %s"):format(way), function()
      local path = support.scratch_folder(finally) .. "/checkpoint"
      local output, status = ranks.start(2, ("spec/distributed/ranks/job_failures.lua %s %s"):format(way, path))
      assert(status ~= 0 and status ~= ranks.TIMED_OUT, output)
      assert.matches(message, output)
      assert.equal(1, moe.load(path, { model = moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 4 } }).step)
    end)
  end
end)

describe("the load balancer's search", function()
  it("moves nothing without load, or within the tolerance", function()
    assert.same({ { 0, 1, 2, 3 }, 0, 0 }, { moe.parallel.balance { { 0, 0 }, { 0, 0 } } })
    assert.same({ 0, 1, 2, 3 }, (moe.parallel.balance { { 10, 11 }, { 9, 10 } }))
    assert.near(0, select(3, moe.parallel.balance({ { 10, 11 }, { 9, 10 } }, { tolerance = 0.01 })), 1e-12)
  end)

  it("evens many experts out, or leaves a hot one with the idlest", function()
    local loads = (1000 * (0.3 * moe.randn({ 64, 4 }, { seed = 1 })):exp()):floor()
    local placement, before, after = moe.parallel.balance(loads:totable())
    placement = moe.tensor(placement, { dtype = "int64" })
    support.equal(placement:sort(), moe.arange(256))
    assert.is_true(before > 0.2 and after <= 0.025)
    local even = loads:flatten()[placement]:view(64, 4):totable()
    assert.same(moe.arange(256):totable(), (moe.parallel.balance(even)))
    loads[5]:narrow(1, 1, 1):fill_(50000)
    local least = 50000 + loads:flatten():sort():narrow(1, 1, 3):sum():item()
    assert.near(least / (loads:sum():item() / 64) - 1, select(3, moe.parallel.balance(loads:totable())), 1e-6)
  end)

  it("gives a placement with the imbalance that it reports, and never a worse one", function()
    moe.seed(1)
    for trial = 1, 50 do
      local loads = (moe.rand { 1 + trial % 7, 1 + trial % 5 } ^ 4 * 1000):floor()
      local placement, before, after = moe.parallel.balance(loads:totable(), { beam_width = 1 + trial % 8 })
      placement = moe.tensor(placement, { dtype = "int64" })
      support.equal(placement:sort(), moe.arange(loads:numel()))
      local totals = loads:flatten()[placement]:view(loads:shape()):sum(2)
      support.close((totals - totals:mean()):abs():max() / totals:mean():maximum(1e-9), after)
      assert.is_true(after <= before)
    end
  end)
end)
