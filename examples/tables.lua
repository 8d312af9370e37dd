-- What classify_text.lua and recommend.lua share: the options of a table, and a main function's errors.
local moe = require "moe"

local tables = {}

---A converter for argparse.
---@param least integer
---@return fun(text: string): number?, string?
function tables.at_least(least)
  return function(text)
    local number = tonumber(text) or -1
    return number >= least and number % 1 == 0 and number or nil,
      ("'%s' is not a whole number from %d"):format(text, least)
  end
end

local function fraction(text)
  local number = tonumber(text) or -1
  return number >= 0 and number <= 1 and number or nil, ("'%s' is not a number from 0 to 1"):format(text)
end

---@param parser table
---@param rows integer The default.
function tables.add_options(parser, rows)
  parser:option("--rows", "Rows of the embedding tables, in all.", tostring(rows), tables.at_least(1))
  parser:option(
    "--cache-ratio",
    "The share of them on the device; 0 is a plain table, with no cache.",
    "0.01",
    fraction
  )
  parser:option("--table-in", "Keep the table in a file in this folder, and not in memory."):argname("<dir>")
  parser:option("--seed", "Seed of the weights and of the data's order.", "1", tables.at_least(0))
end

local function is_cached(args)
  if args.cache_ratio == 0 and args.table_in then
    io.stderr:write("warning: --table-in does not apply, as --cache-ratio 0 keeps the rows on the device\n")
  end
  return args.cache_ratio > 0
end

---A table that starts with the same values whether or not it is cached.
---@param args table
---@param width integer
---@param mode string
---@return moe.Module
function tables.new(args, width, mode)
  if not is_cached(args) then
    local values = moe.nn.Parameter({ args.rows, width }, { uniform = 1 / args.rows })
    return moe.nn.EmbeddingBag.from_pretrained(values, { mode = mode, sparse = true, freeze = false })
  end
  local options = { mode = mode, cache_ratio = args.cache_ratio, evict_strategy = "lfu", warmup_ratio = 0 }
  options.path = args.table_in and args.table_in .. "/"
  return moe.nn.CachedEmbeddingBag(args.rows, width, options)
end

---Tables that share one cache.
---@param args table
---@param configs moe.TableConfig[]
---@return moe.Module
function tables.new_collection(args, configs)
  if not is_cached(args) then return moe.nn.EmbeddingBagCollection { tables = configs } end
  return moe.nn.EmbeddingBagCollection { tables = configs, cache_ratio = args.cache_ratio, path = args.table_in }
end

---@param bag moe.Module
---@return string
function tables.cache_report(bag) return "cache: " .. tostring(bag.stats and bag:stats() or "none") end

---Takes the results of pcall, and after an error ends the program with its message alone.
---@param ok boolean
---@param problem any
function tables.exit(ok, problem)
  if ok then return end
  io.stderr:write(tostring(problem), "\n")
  os.exit(1)
end

return tables
