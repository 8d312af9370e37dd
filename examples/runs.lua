-- What the training scripts share: starting a run in a folder, and resuming it as the same run.
local moe = require "moe"

local runs = {}

-- These say where and on how many ranks a run goes on. Every other flag is a setting, which its checkpoint keeps.
local NOT_SETTINGS = {
  out = true,
  resume = true,
  text = true,
  examples = true,
  merge = true,
  dry_run = true,
  memory = true,
  expert_cache = true,
  save_every = true,
  expert_parallel = true,
  tensor_parallel = true,
  mp = true,
  overlap = true,
  rebalance_every = true,
  shard_optimizer = true,
  reduce_dtype = true,
}

-- A resumed run may be made longer, and its data may have moved: a checksum tells whether it is the same.
local MAY_CHANGE = { steps = true, epochs = true, data = true }

local function fail(text, ...) error(text:format(...), 0) end

local function notify(text, ...)
  if moe.parallel.mesh().rank == 0 then io.stderr:write(text:format(...), "\n") end
end

local function flag_of(name) return "--" .. name:gsub("_", "-") end

local function as_typed(name, value)
  if not value then return "no " .. flag_of(name) end
  if value == true then return flag_of(name) end
  return flag_of(name) .. " " .. (type(value) == "table" and table.concat(value, " ") or value)
end

---Adds the flags for `shard_optimizer` and `reduce_dtype` of `moe.parallel.init`, and returns them.
---@param parser table
---@return table
---@return table
function runs.add_sharding_flags(parser)
  return parser:flag("--shard-optimizer", "Shard the optimizer's state over the data-parallel ranks."),
    parser:option("--reduce-dtype", "The type that gradients travel in.", "float32"):choices { "float32", "bfloat16" }
end

---Starts the ranks with a layout, and with what those flags say.
---@param args table
---@param layout table
function runs.init_ranks(args, layout)
  layout.shard_optimizer, layout.reduce_dtype = args.shard_optimizer, args.reduce_dtype
  moe.parallel.init(layout)
end

---Whether a flag is on the command line, since argparse does not tell that from its default.
---@param name string
---@return boolean
function runs.is_given(name)
  for _, word in ipairs(arg) do
    if word:match("^[^=]*") == flag_of(name) then return true end
  end
  return false
end

---The flags that a checkpoint keeps.
---@param args table
---@return table
function runs.settings(args)
  local settings = {}
  for name, value in pairs(args) do
    settings[name] = not NOT_SETTINGS[name] and value or nil
  end
  return settings
end

---Gives `args` the saved settings, and raises if a flag contradicts one.
---@param args table
---@param saved table
---@param is_partial? boolean The checkpoint is from a version that kept only these.
function runs.take_settings(args, saved, is_partial)
  local names, conflicts = runs.settings(is_partial and {} or args), {}
  for name in pairs(saved) do
    names[name] = true
  end
  for name in pairs(names) do
    local given, trained = as_typed(name, args[name]), as_typed(name, saved[name])
    if not runs.is_given(name) then
      args[name] = saved[name]
    elseif given ~= trained and not MAY_CHANGE[name] then
      conflicts[#conflicts + 1] = ("%s conflicts with the checkpoint, which was trained with %s"):format(given, trained)
    end
  end
  table.sort(conflicts)
  if conflicts[1] then fail("--resume: %s", table.concat(conflicts, "; ")) end
  if is_partial then notify("this checkpoint does not record all its flags, so give those that it was trained with") end
end

---Raises if a resumed run is to end before its checkpoint, and says so if its length has changed.
---@param saved table The checkpoint's plain values.
---@param steps integer
function runs.check_length(saved, steps)
  if steps < saved.step then fail("--resume: the checkpoint is at step %d, beyond --steps %d", saved.step, steps) end
  local before = saved.settings and saved.settings.steps or steps
  if steps ~= before then
    notify("--steps was %d and is now %d; the learning rate follows the new schedule", before, steps)
  end
end

local BLOCK, MODULUS = 2 ^ 16, 2 ^ 31 - 1

---A number that depends on the values and the order of integer tensors, and is the same on any machine.
---@param ... moe.Tensor
---@return integer
function runs.checksum(...)
  local sum, weights = 0, moe.arange(1, BLOCK + 1, { device = "cpu" })
  for _, tensor in ipairs { ... } do
    for _, block in ipairs(tensor:to("cpu"):flatten():split(BLOCK)) do
      sum = (sum * 65599 + (block:long() * weights:narrow(1, 1, #block)):sum():item() % MODULUS) % MODULUS
    end
  end
  return sum
end

local function exists(path)
  local file = io.open(path)
  return file and file:close()
end

local function copy(from, to)
  local source, target = assert(io.open(from, "rb")), assert(io.open(to, "wb"))
  for block in source:lines(2 ^ 24) do
    assert(target:write(block))
  end
  source:close()
  return target:close()
end

-- A save that was killed may have left the checkpoint under the second name.
local CHECKPOINTS = { "checkpoint", ".checkpoint.previous" }

local MODEL_FILES = [[config.json generation_config.json model.safetensors model.safetensors.index.json tokenizer.json
  tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja]]

-- The files of a model that was saved in a folder, with the shards that its index names.
local function model_files(folder)
  local index, names = io.open(folder .. "/model.safetensors.index.json"), {}
  if not (index or exists(folder .. "/model.safetensors")) then return names end
  for name in MODEL_FILES:gmatch("%S+") do
    names[name] = exists(folder .. "/" .. name)
  end
  for name in (index and index:read("*a") or ""):gmatch('"([^"/]+%.safetensors)"') do
    names[name] = exists(folder .. "/" .. name)
  end
  if index then index:close() end
  return names
end

-- Returns the number of the folder that an earlier run is to go in, or 0 if there is none, and what is to go there.
local function find_earlier_run(out, model, others)
  local files, folders, number = model and model_files(out) or {}, {}, 1
  for _, name in ipairs(CHECKPOINTS) do
    folders[name] = exists(("%s/%s/_index.safetensors"):format(out, name))
  end
  for _, name in ipairs(others or {}) do
    folders[name] = exists(out .. "/" .. name)
  end
  while exists(out .. "/previous-" .. number) do
    number = number + 1
  end
  return (next(files) or next(folders)) and number or 0, files, folders
end

local function set_aside(out, model, others)
  local world = moe.parallel.mesh().world
  local number, files, folders = find_earlier_run(out, model, others)
  number = world:broadcast(moe.tensor(number, { dtype = "int64", device = "cpu" })):item()
  if number == 0 then return end
  local aside = out .. "/previous-" .. number
  local unlock = moe.lock_folder(aside)
  -- If the new run starts from the model in this very folder, it still needs the files.
  local is_source = model and model.from and exists(model.from .. "/previous-" .. number)
  for name in pairs(world.rank == 0 and files or {}) do
    assert((is_source and copy or os.rename)(out .. "/" .. name, aside .. "/" .. name))
  end
  for name in pairs(world.rank == 0 and folders or {}) do
    assert(os.rename(out .. "/" .. name, aside .. "/" .. name))
  end
  world:barrier { purpose = "setting an earlier run aside" }
  unlock()
  notify("starting afresh without --resume; the earlier run in %s is set aside in %s", out, aside)
end

---Puts what an earlier run has trained in `out/previous-N`, and says so. All ranks call it.
---@param out string
---@param model? { from: string? } For a run that saves a model beside its checkpoint: the model that it starts from.
---@param others? string[] More files or folders that a run leaves.
function runs.set_aside(out, model, others) moe.parallel.propagate_errors(set_aside, out, model, others) end

return runs
