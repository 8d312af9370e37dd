-- For finetune.lua: the memory that a run will take, and the flags that would make it fit.
local moe = require "moe"

local memory = {}

local UNITS = { [""] = 1, k = 1e3, m = 1e6, g = 1e9, t = 1e12, ki = 2 ^ 10, mi = 2 ^ 20, gi = 2 ^ 30, ti = 2 ^ 40 }

---Reads a size such as "512MB", "1.5G" or "2GiB", for argparse.
---@param text string
---@return integer? bytes
---@return string? cause
function memory.parse(text)
  local number, unit = text:lower():match("^([%d.e]+)%s*([kmgt]?i?)b?$")
  local bytes = tonumber(number or "") and UNITS[unit] and math.floor(number * UNITS[unit])
  if bytes and bytes > 0 then return bytes end
  return nil, ("'%s' is no size, such as 512MB or 8GB"):format(text)
end

local function size(bytes) return bytes < 1e9 and ("%.0f MB"):format(bytes / 1e6) or ("%.1f GB"):format(bytes / 1e9) end

local function number_in(path, pattern)
  local file = io.open(path)
  local text = file and file:read("*a")
  if file then file:close() end
  return tonumber(text and text:match(pattern) or "")
end

-- What is free on the host, within a container's limit. The ranks on a machine share it.
local function free_on_host()
  local free = 1024 * (number_in("/proc/meminfo", "MemAvailable:%s*(%d+)") or math.huge)
  for _, path in ipairs { "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes" } do
    free = math.min(free, number_in(path, "^%d+") or math.huge)
  end
  return free / (tonumber(os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") or "") or 1)
end

local function with(args, changes)
  local changed = {}
  for _, source in ipairs { args, changes } do
    for name, value in pairs(source) do
      changed[name] = value
    end
  end
  return changed
end

local function estimate(args)
  return moe.lora.estimate_memory(args.model, {
    dtype = args.dtype,
    quantize = args.quantize or nil,
    expert_cache = args.expert_cache or nil,
    rank = args.rank,
    targets = args.targets,
    train_router = args.train_router,
    tokens = args.batch_size * args.length,
    recompute = not args.no_recompute,
  })
end

-- The largest cache that fits, but no less than a twentieth of the experts.
local function with_cache(args, limit)
  local experts = estimate(args).experts
  if experts == 0 then return nil end
  local least, most =
    estimate(with(args, { expert_cache = 1 })).total, estimate(with(args, { expert_cache = false })).total
  local megabytes = math.max(1, math.floor(experts * math.max(0.05, (limit - least) / (most - least)) / 1e6))
  return ("--expert-cache %dMB"):format(megabytes), { expert_cache = megabytes * 1e6 }
end

-- Each gives its flags and their effect. Those that change the result least come first.
---@type (fun(args: table, limit: number): string?, table?, string?)[]
local REMEDIES = {
  function() return "no --no-recompute", { no_recompute = false } end,
  function(a) return ("--batch-size 1 --accumulate %d"):format(a.batch_size * a.accumulate), { batch_size = 1 } end,
  function() return "--dtype bfloat16", { dtype = "bfloat16" } end,
  function() return "--quantize int8", { quantize = "int8" }, "only alone" end,
  function() return "--quantize int4", { quantize = "int4" } end,
  with_cache,
  function(a) return ("--rank %d"):format(math.ceil(a.rank / 2)), { rank = math.ceil(a.rank / 2) } end,
  function(a) return ("--length %d"):format(math.ceil(a.length / 2)), { length = math.ceil(a.length / 2) } end,
  function() return "--targets attention", { targets = { "attention" } } end,
}

local function advice(args, limit)
  local alone, together, joined = {}, {}, args
  for _, remedy in ipairs(REMEDIES) do
    local flags, changes, only_alone = remedy(args, limit)
    local total = flags and estimate(with(args, changes)).total
    if total and total <= limit then alone[#alone + 1] = ("%s (%s)"):format(flags, size(total)) end
    flags, changes = remedy(joined, limit)
    local before = estimate(joined).total
    if flags and not only_alone and before > limit and estimate(with(joined, changes)).total < before then
      together[#together + 1], joined = flags, with(joined, changes)
    end
  end
  if alone[1] then return "it would fit with any of: " .. table.concat(alone, ", ") end
  local total = estimate(joined).total
  local text = total <= limit and "it would fit with %s (%s)" or "even with %s it would take %s"
  return text:format(together[1] and table.concat(together, " ") or "any flags", size(total))
end

---Says how much memory the run will take, and raises if that is more than there is.
---@param args table The flags of finetune.lua.
function memory.check(args)
  local device, needs = moe.default_device(), estimate(args)
  local limit = args.memory or moe.memory().free or free_on_host()
  local text = "this run will take about %s of %s on %s: %s for weights, %s for adapters and %s for activations"
  local parts = { size(needs.weights), size(needs.adapters), size(needs.activations) }
  moe.parallel.print(text:format(size(needs.total), size(limit), device, unpack(parts)))
  if needs.total > limit then
    error(("the run will not fit in %s; %s. --memory gives another limit"):format(size(limit), advice(args, limit)), 0)
  end
  if not args.merge then return end
  local whole, room = needs.unquantized, free_on_host()
  room = device == "cpu" and args.memory or room
  moe.parallel.print(("--merge will then take about %s on the host"):format(size(whole)))
  if whole > room then
    error(("--merge will not fit in %s; without it the run writes the adapter"):format(size(room)), 0)
  end
end

return memory
