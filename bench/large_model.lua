-- LoRA and generation on a model of Qwen3-30B-A3B's shape, in a bounded memory:  ./run bench/large_model.lua --help
--
-- The memory that counts is all of the process's own, and every page of the model's file that the system holds, mapped
-- or not. Pages that the expert cache has given up are dropped from the system's cache after each layer, as a limit
-- would force, so a miss reads the disk.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local core = require "moe.core"
local ffi = require "ffi"
local lfs = require "lfs"
local moe = require "moe"
local parameter = require "moe.nn.parameter"
local targets = require "moe.quantization.targets"
local timing = require "timing"

local parser = argparse("large_model.lua", "Tunes and runs a large model on the CPU, and fails if it passes the limit.")
parser:argument("folder", "Where the int4 model is. If there is none, one with random weights is written: 19 GB.")
parser:option("--layers", "Of a new model.", "48", tonumber)
parser:option("--limit", "In GB.", "8", tonumber)
parser:option("--expert-cache", "In GB.", "1", tonumber)
parser:option("--tokens", "In a step.", "512", tonumber)
parser:option("--steps", "Of LoRA.", "2", tonumber)
parser:option("--new-tokens", "To generate.", "16", tonumber)
local args = parser:parse()

local PATH = args.folder .. "/quantized.safetensors"
moe.set_default_device("cpu")
io.stdout:setvbuf("line")

-- ---- A model to measure

-- Matrices of one shape share their rows until they are written, so this takes the memory of one layer.
local function write_model()
  local model, allocate = parameter.with_deferred_matrices(moe.models.Decoder, {
    model_type = "qwen3_moe",
    vocab_size = 151936,
    hidden_size = 2048,
    intermediate_size = 6144,
    moe_intermediate_size = 768,
    num_hidden_layers = args.layers,
    num_attention_heads = 32,
    num_key_value_heads = 4,
    head_dim = 128,
    num_experts = 128,
    num_experts_per_tok = 8,
    norm_topk_prob = true,
    dtype = "bfloat16",
  })
  local made = {}
  for _, target in ipairs(targets.of("large_model", model)) do
    local kind, encoding = target.name:gsub("%d+", ""), targets.encoding(target, "int4")
    if not made[kind] then
      local values = moe.randn(target.weight:shape(), { dtype = "bfloat16" })
      made[kind] = core.quantize_rows(values:mul_(kind:find("embed") and 1 or 0.02), encoding)
      values:free()
    end
    core.set_stored_rows(target.weight, encoding, made[kind])
    allocate[target.weight] = nil
  end
  for _, allocate_one in pairs(allocate) do
    allocate_one()
  end
  moe.hf.save(args.folder, model)
end

-- ---- Counting memory

ffi.cdef [[
  int open(const char *path, int flags);
  void *mmap(void *address, size_t bytes, int protection, int flags, int file, long offset);
  int mincore(void *address, size_t bytes, unsigned char *pages);
  int posix_fadvise(int file, long offset, long bytes, int advice);
  int getpagesize(void);
]]

local PROT_READ, MAP_SHARED, FADV_DONTNEED = 1, 1, 4

-- Returns the function that gives the file's bytes in memory, and then drops those that are not mapped.
local function file_watcher()
  local file, bytes, page = ffi.C.open(PATH, 0), lfs.attributes(PATH, "size"), ffi.C.getpagesize()
  local mapping = ffi.C.mmap(nil, bytes, PROT_READ, MAP_SHARED, file, 0)
  local pages = moe.zeros({ math.ceil(bytes / page) }, { dtype = "uint8" })
  return function()
    assert(ffi.C.mincore(mapping, bytes, ffi.cast("unsigned char *", pages:data_ptr())) == 0)
    ffi.C.posix_fadvise(file, 0, 0, FADV_DONTNEED)
    return page * pages:sum():item()
  end
end

local function status_bytes(field)
  for line in io.lines("/proc/self/status") do
    if line:find("^" .. field) then return 1024 * line:match("%d+") end
  end
end

if not lfs.attributes(PATH) then
  write_model()
  return print(("wrote %.1f GB; run this again to measure"):format(lfs.attributes(PATH, "size") / 1e9))
end

-- ---- The run

local started = moe.clock()
local model = moe.hf.load(args.folder, { dtype = "bfloat16", expert_cache = args.expert_cache * 1e9 })
print(
  ("%.2f billion parameters in %.1f GB, loaded in %.0f s"):format(
    model:num_parameters() / 1e9,
    lfs.attributes(PATH, "size") / 1e9,
    moe.clock() - started
  )
)

local file_bytes, peak, counting = file_watcher(), 0, 0
file_bytes()
local function count()
  local before = moe.clock()
  peak = math.max(peak, status_bytes("RssAnon") + file_bytes())
  counting = counting + moe.clock() - before
end

-- The seconds that `run` takes, less those spent counting.
local function timed(run)
  local before, counted = moe.clock(), counting
  run()
  count()
  return moe.clock() - before - (counting - counted)
end

moe.lora.apply(model, { rank = 4 })
local hooks = {}
for i, layer in ipairs(model.layers) do
  hooks[i] = layer:register_forward_hook(count)
end
model.gradient_checkpointing = true
local optimizer, ids =
  moe.optim.AdamW(model:train(), { lr = 1e-3 }), moe.randint(model.config.vocab_size, { 1, args.tokens })
for step = 1, args.steps do
  local value, used = 0, os.clock()
  local seconds = timed(function()
    optimizer:zero_grad()
    local loss = model(ids, { labels = ids })
    loss:backward()
    optimizer:step()
    value = loss:item()
  end)
  local text = "step %d: loss %.3f, %.1f s, %.1f tokens/s, %.0f s of processor time"
  print(text:format(step, value, seconds, args.tokens / seconds, os.clock() - used))
end

-- A token loads far less than a step, so it is counted once.
for i = 1, #hooks - 1 do
  hooks[i]:remove()
end
local options = { max_new_tokens = args.new_tokens, do_sample = true, top_k = 0, eos_token_id = {} }
local seconds = timed(function() model:eval():generate({ 1 }, options) end)
print(("generated %d tokens at %.2f tokens/s"):format(args.new_tokens, args.new_tokens / seconds))
print(moe.expert_cache_stats(model))
print(
  ("peak: %.2f GB resident, and %.2f GB with the system's cache of the file"):format(
    status_bytes("VmHWM") / 1e9,
    peak / 1e9
  )
)
if math.max(peak, status_bytes("VmHWM")) > args.limit * 1e9 then timing.fail("that is over %g GB", args.limit) end
