-- The CPU back end at sizes that reach its blocked, split and threaded paths, on each instruction set.
-- Its settings are read once per process, so each test runs this file again as `luajit FILE COMMAND`.
package.path = "./?.lua;./?/init.lua;" .. package.path

local cases = require "spec.support.cases"
local core = require "moe.core"
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

-- ---- Workloads: each takes a function that draws an input of a shape, and returns tensors.

local workloads = {}
local function workload(name, fn) workloads[#workloads + 1] = { name = name, fn = fn } end

local function product(name, m, k, n)
  workload(name, function(draw) return moe.linear(draw(m, k), draw(n, k), draw(n)) end)
end

product("a tall product, whose weight gradient is summed in parts", 1100, 70, 67)
product("a product whose result is staged", 50, 260, 520)
product("a product whose left side is staged", 300, 260, 70)
product("a product of a few rows", 7, 203, 301)
product("a product of an odd depth, in several blocks of pairs", 340, 531, 66)
product("a product of whole tiles of AMX, with half a block at each edge", 160, 96, 112)
workload("a batch of small products", function(draw) return draw(90, 9, 20):matmul(draw(90, 20, 33)) end)

workload("long sums", function(draw) return draw(2, 20000):sum(-1), draw(700, 70):mean(1), draw(3, 600, 5):sum(2) end)
workload(
  "running sums and extremes",
  function(draw) return draw(5, 40, 70):cumsum(2), draw(300, 70):detach():max(-1) end
)
workload("maps whose tasks end inside rows", function(draw)
  local x = draw(37, 29, 43)
  return x:gelu() * draw(29, 1), x:transpose(1, 3):silu(), x:tanh() + draw(43), x:sin()
end)
workload(
  "short and long softmax rows",
  function(draw)
    return draw(700, 9):softmax(-1),
      draw(300, 40):log_softmax(-1),
      draw(50, 301):softmax(-1),
      draw(700, 9):logsumexp(-1)
  end
)
workload(
  "norms in parts",
  function(draw) return moe.layer_norm(draw(501, 70), draw(70), draw(70)), moe.rms_norm(draw(70, 600), draw(600)) end
)
workload("sorting with ties", function()
  local x = moe.randint(40, { 90, 130 }):float() - 20
  return select(2, x:topk(5, -1)), select(2, x:topk(30, -1)), select(2, x:sort(-1))
end)
workload("repeated rows", function(draw) return moe.embedding(moe.randint(11, { 900 }), draw(11, 70)) end)

-- Low ids are the commonest, so the sums differ in length. The last call has too few ids to be grouped by a bitmap.
workload("bags of skewed ids", function(draw)
  local function skewed(rows, shape) return moe.minimum(moe.randint(rows, shape), moe.randint(rows, shape)) end
  local weighted = { mode = "sum", per_sample_weights = draw(1500, 6), padding_idx = 2 }
  return moe.embedding_bag(skewed(300, { 400, 3 }), draw(300, 203)),
    moe.embedding_bag(skewed(2000, { 1500, 6 }), draw(2000, 5), nil, weighted),
    moe.embedding_bag(skewed(9000, { 20, 3 }), draw(9000, 1))
end)
workload("dropout", function(draw) return moe.dropout(draw(9001), 0.3) end)

local function attention(name, sizes, options)
  workload(name, function(draw)
    local batch, heads, kv_heads, queries, keys, width = unpack(sizes)
    local q, kv = draw(batch, queries, heads, width):transpose(2, 3), draw(2, batch, kv_heads, keys, width)
    local mask = options.masked and moe.rand { queries, keys }:lt(0.7) or nil
    return moe.attention(q, kv[1], kv[2], { causal = options.causal, dropout = options.dropout, mask = mask })
  end)
end

attention("short attention, a head in each lane", { 7, 5, 5, 17, 17, 16 }, {})
attention("short causal attention of an odd width", { 9, 2, 2, 5, 11, 21 }, { causal = true })
attention("long causal attention, in parts", { 1, 2, 1, 130, 270, 9 }, { causal = true })
attention("decoding, in several blocks of keys", { 2, 12, 1, 1, 530, 20 }, { masked = true })
attention("more queries than keys", { 1, 1, 1, 210, 130, 8 }, { causal = true })
attention("long attention with a mask and dropout", { 1, 2, 2, 70, 140, 8 }, { masked = true, dropout = 0.2 })

workload("long attention that skips tiles, with sinks and values of their own width", function(draw)
  local q, k, v, at = draw(1, 2, 400, 9), draw(1, 1, 400, 9), draw(1, 1, 400, 21), moe.arange(400):view(1, 400)
  local options = { causal = true, sliding_window = 290, document_ids = at:ge(37), sinks = draw(2) }
  options.key_mask = at:lt(120):logical_or(at:ge(260))
  return moe.attention(q, k, v, options)
end)

workload("a convolution in several blocks", function(draw)
  local options = { bias = draw(270), activation = "silu", starts = moe.rand({ 2, 140 }):lt(0.1) }
  return moe.causal_conv1d(draw(2, 140, 270), draw(270, 4), options)
end)

-- With two key heads, the heads of one share a task only on up to two threads.
for _, positions in ipairs { 2, 150 } do
  workload(("the delta rule over %d positions"):format(positions), function(draw)
    local q, k, v = draw(1, positions, 2, 70), draw(1, positions, 2, 70), draw(1, positions, 4, 81)
    local g, beta = -draw(1, positions, 4):float():square() / 16, draw(1, positions, 4):sigmoid()
    return moe.gated_delta_rule(q, k, v, g, beta, { normalize = true, state = draw(1, 4, 70, 81):float() })
  end)
end

-- Most routes go to expert 0, and none to the last. A second call adds to the first one's gradients.
local function experts(name, tokens, options)
  workload(name, function(draw, dtype, inputs)
    options.num_experts, options.dtype = 4, dtype
    local layer, x = moe.Experts(options), draw(tokens, options.d_model)
    for _, parameter in ipairs(layer:parameters()) do
      moe.no_grad(parameter.copy_, parameter, moe.randn(parameter:shape()) / math.sqrt(parameter:size(-1)))
      inputs[#inputs + 1] = parameter
    end
    local chosen = moe.randint(3, { tokens, 2 }) * moe.rand { tokens, 2 }:lt(0.4):long()
    local plan = moe.route.plan { experts = chosen, weights = draw(tokens, 2):float(), num_experts = 4 }
    return layer(x, plan), layer(x, plan)
  end)
end

local function gated(d_model, d_ff)
  local options = { activation = "silu", gated = true, bias = true, dropout = 0.1, output_dropout = 0.1 }
  options.d_model, options.d_ff = d_model, d_ff
  return options
end

experts("an expert's rows in several tasks", 300, { activation = "gelu", bias = true, d_model = 12, d_ff = 70 })
experts("an expert's task in several tiles", 250, { activation = "gelu", bias = true, d_model = 100, d_ff = 20 })
experts("an expert's task in several blocks", 130, gated(5, 300))
experts("an expert's gradients turned, over two depths", 190, { d_model = 130, d_ff = 130 })
experts("an expert's units in several tasks", 6, gated(130, 700))
experts("a few rows, whose units and then outputs are in several tasks", 3, gated(130, 700))

workload("an optimizer over long parameters", function(draw)
  local first, second = moe.nn.Parameter(draw(9001):detach()), moe.nn.Parameter(draw(130, 131):detach())
  local optimizer = moe.optim.AdamW({ first, second }, { lr = 0.1, eps = 1e-3 })
  local loss = first:float():square():sum() + second:float():sin():sum()
  loss:backward()
  return optimizer:step(), first:detach(), second:detach()
end)

-- A workload's results, and then the gradients of its inputs. These are multiples of 1 / 64, exact in both types.
local function run(work, dtype)
  moe.seed(3)
  local inputs, loss = {}, nil
  local function draw(...)
    inputs[#inputs + 1] = ((moe.randint(257, { ... }):float() - 128) / 64):to(dtype):requires_grad_()
    return inputs[#inputs]
  end
  local results = { work.fn(draw, dtype, inputs) }
  for _, result in ipairs(results) do
    if result.requires_grad then loss = (result:float() * moe.randn(result:shape())):sum() + (loss or 0) end
  end
  if loss then loss:backward() end
  for _, input in ipairs(inputs) do
    results[#results + 1] = input.grad
  end
  return results
end

local function for_each_workload(fn, only_bfloat16)
  for _, work in ipairs(workloads) do
    if not only_bfloat16 then fn(work, "float32") end
    fn(work, "bfloat16")
  end
end

local function on_reference(tensor) return tensor:detach():to("reference"):float() end

-- ---- What a child process does

local commands = {}

function commands.workloads(only_bfloat16)
  for_each_workload(function(work, dtype)
    local got, want = run(work, dtype), support.on("reference", run, work, dtype)
    assert(#got == #want and #want > 0, work.name)
    for i = 1, #want do
      local miss = (on_reference(got[i]) - on_reference(want[i])):abs():max():item()
      local allowed = (dtype == "float32" and 1e-5 or 2e-2) * on_reference(want[i]):abs():max():item()
      assert(miss <= allowed, ("%s in %s: result %d is off by %g, over %g"):format(work.name, dtype, i, miss, allowed))
    end
  end, only_bfloat16)
end

function commands.bfloat16_workloads() commands.workloads(true) end

function commands.operations()
  for _, family in ipairs {
    "elementwise",
    "shapes",
    "reductions",
    "indexing",
    "bags",
    "layers",
    "recurrent",
    "routing",
    "optimizers",
  } do
    for _, case in ipairs(require("spec.ops." .. family)) do
      local ok, problem = pcall(cases.check_against_reference, case, "cpu")
      assert(ok, ("%s: %s"):format(case[1], tostring(problem)))
    end
  end
end

-- Each function over the whole range of floats, within 4 ulp and the absolute error given.
function commands.functions()
  local tiny, sizes = 2 ^ -125, (moe.arange(4000):float() / 4000 * 277 - 149) * math.log(2)
  local special = moe.tensor { 0 / 0, 1 / 0, 0, 88.7, 88.8 }
  sizes = moe.cat { on_reference(sizes):exp():to("cpu"), moe.arange(4000):float() / 256, special }
  local x = moe.cat { sizes, -sizes }
  local allowances = { exp = tiny, log = 0, tanh = 0, erf = tiny, sigmoid = tiny, silu = 1e-35, gelu = 1e-7 }
  for name, absolute in pairs(allowances) do
    local tolerance = 4 * 2 ^ -23
    local ok, problem = pcall(support.close, x[name](x), x[name](on_reference(x)), tolerance, absolute / tolerance)
    assert(ok, ("%s: %s"):format(name, type(problem) == "table" and problem.message or tostring(problem)))
  end
end

local function checksums(work, dtype)
  local sums = {}
  for i, result in ipairs(run(work, dtype)) do
    local values = result:detach():float():contiguous()
    sums[i] = core.crc32(0, ffi.string(ffi.cast("char *", values:data_ptr()), 4 * values:numel()))
  end
  return table.concat(sums, " ")
end

function commands.checksums()
  for_each_workload(function(work, dtype) print(work.name, dtype, checksums(work, dtype)) end)
end

local function thread_count() return tonumber(support.read_file("/proc/self/status"):match("Threads:%s*(%d+)")) end

-- Both sides of a fork go on with a full pool, and leave through the exit handlers.
function commands.fork()
  ffi.cdef "int fork(void); int wait(int *status); unsigned alarm(unsigned seconds);"
  local before, threads = checksums(workloads[1], "float32"), thread_count()
  local child, status = ffi.C.fork(), ffi.new("int[1]")
  ffi.C.alarm(120) -- A hang fails.
  assert(checksums(workloads[1], "float32") == before and thread_count() == threads)
  if child == 0 then os.exit(0) end
  assert(ffi.C.wait(status) == child and status[0] == 0, "the child failed")
end

function commands.threads()
  moe.ones { 100 }:sum()
  local after_small_work = thread_count()
  moe.ones { 1e6 }:sum()
  print(after_small_work, thread_count())
end

function commands.fresh() print(moe.empty { 9 }:isnan():all():item()) end

-- Mid-sized blocks share slabs. Giving some back must leave their neighbours whole.
function commands.slabs()
  local blocks = {}
  for round = 1, 3 do
    for i = 1, 40 do
      blocks[i] = blocks[i] or moe.zeros { 17000 + 9001 * i }:fill_(i)
    end
    for i = round, 40, round + 1 do
      blocks[i] = nil
    end
    collectgarbage()
    moe.empty_cache()
    for i, block in pairs(blocks) do
      assert(block:min():item() == i and block:max():item() == i, "a block was overwritten")
    end
  end
  for i in pairs(blocks) do
    blocks[i] = nil
  end
  collectgarbage()
  moe.empty_cache()
  assert(moe.ones { 20000 }:sum():item() == 20000)
end

if not describe then return commands[...]() end

-- ---- The tests

local function child(settings, command)
  return support.shell(("MOE_DEVICE=cpu %s luajit spec/backends/cpu_spec.lua %s"):format(settings, command))
end

local function passes(settings, command)
  local output, status = child(settings, command)
  assert(status == 0, output)
  return output
end

local function has_flags(...)
  local flags = support.read_file("/proc/cpuinfo")
  for _, flag in ipairs { ... } do
    if not flags:find(" " .. flag .. "%s") then return false end
  end
  return true
end

local INSTRUCTION_SETS = {
  { "portable", supported = true },
  { "avx2", supported = has_flags("avx2", "fma") },
  { "avx512", supported = has_flags("avx512f", "avx512bw", "avx512dq", "avx512vl") },
}

describe("the CPU back end #cpu", function()
  for index, set in ipairs(INSTRUCTION_SETS) do
    local settings, wider = "MOE_POISON=1 MOE_CPU_ISA=" .. set[1], INSTRUCTION_SETS[index + 1]
    describe("with " .. set[1], function()
      if not set.supported then
        it(
          "says that the processor lacks it",
          function() assert.matches("MOE_CPU_ISA is '" .. set[1] .. "'", (child(settings, "fresh"))) end
        )
        return
      end

      it("matches the reference on every path", function() passes(settings .. " MOE_THREADS=3", "workloads") end)
      it("computes elementary functions to a few ulp", function() passes(settings, "functions") end)

      it("gives the same bits for any number of threads", function()
        local alone = passes(settings .. " MOE_THREADS=1", "checksums")
        assert.equal(2 * #workloads, select(2, alone:gsub("%d\n", "")))
        assert.equal(alone, passes(settings .. " MOE_THREADS=2", "checksums"))
        assert.equal(alone, passes(settings .. " MOE_THREADS=7", "checksums"))
      end)

      -- avx512 has the instructions by default where the processor does, and the others can imitate them.
      it(
        "matches the reference with the other way of multiplying bfloat16",
        function()
          passes(("%s MOE_CPU_BFLOAT16=%d"):format(settings, set[1] == "avx512" and 0 or 1), "bfloat16_workloads")
        end
      )

      it("matches the reference with an imitation of AMX", function()
        local pairs_too = (set[1] ~= "avx512" or has_flags("avx512_bf16")) and " MOE_CPU_BFLOAT16=1"
        if not pairs_too then return pending "AVX-512 BF16" end
        passes(settings .. pairs_too .. " MOE_CPU_AMX=imitate", "bfloat16_workloads")
      end)

      -- The widest set is the default, which the table's own spec covers.
      if wider and wider.supported then
        it("passes the table of operations", function() passes(settings, "operations") end)
      end
    end)
  end

  it(
    "starts its threads only for work that needs them",
    function() assert.equal("1\t5\n", passes("MOE_THREADS=5", "threads")) end
  )

  it("uses only the cores that it may", function()
    local core_number = support.read_file("/proc/self/status"):match("Cpus_allowed_list:%s*(%d+)")
    assert.equal("1\t1\n", passes("MOE_THREADS= taskset -c " .. core_number, "threads"))
  end)

  it("goes on after a fork", function() passes("MOE_THREADS=3", "fork") end)
  it("keeps blocks apart", function() passes("MOE_POISON=1", "slabs") end)
  it("fills fresh memory with NaN on request", function() assert.equal("true\n", passes("MOE_POISON=1", "fresh")) end)

  it("names a bad setting", function()
    assert.matches(
      "MOE_CPU_ISA is 'mmx', but on this processor it must be portable",
      (child("MOE_CPU_ISA=mmx", "fresh"))
    )
    assert.matches("MOE_CPU_BFLOAT16 is 'yes', but here it must be 0", (child("MOE_CPU_BFLOAT16=yes", "fresh")))
    assert.matches(
      "MOE_CPU_AMX is '1', but here it must be 0\n",
      (child("MOE_CPU_ISA=portable MOE_CPU_AMX=1", "fresh"))
    )
    for _, threads in ipairs { "0", "-2", "2x", "100000" } do
      assert.matches("but must be a whole number from 1 to 1024", (child("MOE_THREADS=" .. threads, "fresh")))
    end
  end)
end)
