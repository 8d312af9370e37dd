-- The rules that docs/architecture.md gives for lua/moe and runtime.
local files = require "moe.formats.files"
local home = require "moe.util.home"
local support = require "spec.support"

-- From the bottom up. Each may require itself and those before it.
local PARTS = [[
  version.lua util tensor autograd formats cuda_graph distributed nn optim checkpoint routing experts embedding
  quantization nn.lua parallel.lua data jinja tokenizer models hf lora monitor testing cli init.lua command.lua
]]

local heights, count = {}, 0
for part in PARTS:gmatch("%S+") do
  count = count + 1
  heights[part] = count
end

local function part_of(path) return path:sub(#home.library + 2):match("^[^/]+") end

-- Every `require` counts, wherever it stands. The modules written in C have no Lua file, and lie below all.
local function upward_requires(part, source)
  local found = {}
  for name in source:gsub("%-%-[^\n]*", ""):gmatch("require[%s(,]*[\"'](moe[%w_.]*)[\"']") do
    local path = package.searchpath(name, ("%s/../?.lua;%s/../?/init.lua"):format(home.library, home.library))
    local target = path and path:match(".*/%.%./moe/([^/]+)")
    if target and heights[target] > heights[part] then found[#found + 1] = name end
  end
  return found
end

local function run(script)
  local output, status = support.shell("luajit -e " .. support.quote(script))
  assert.equal(0, status, output)
  return output
end

describe("the parts of the library", function()
  it("require only downwards", function()
    local seen = {}
    for _, path in ipairs(files.below(home.library, { share = true })) do
      local part = part_of(path)
      assert.is_number(heights[part], part .. " has no place among the parts")
      assert.same({}, upward_requires(part, files.read(path)), path)
      seen[part] = heights[part]
    end
    assert.same(heights, seen)
  end)

  it("would be caught requiring upwards, even on first use", function()
    local source = [[
      local check = require "moe.util.check"
      local function later() return require("moe.experts.layer"), pcall(require, "moe") end
    ]]
    assert.same({ "moe.experts.layer", "moe" }, upward_requires("nn", source))
  end)

  it("leave the REPL, help, the plots, the hub client and Jinja until they are used", function()
    local script = [[
      local moe = require "moe"
      %s
      for _, name in ipairs { "cli.repl", "cli.help", "cli.help.topics", "monitor.plot.line", "hf.hub", "jinja" } do
        if package.loaded["moe." .. name] then print(name) end
      end
    ]]
    assert.equal("", run(script:format("")))
    assert.equal("monitor.plot.line\n", run(script:format("moe.plot.line { 1, 2 }")))
  end)
end)

describe("the parts of the runtime", function()
  if not require("lfs").attributes("runtime") then return pending "call only downwards, which takes their sources" end

  local ORDER = { core = 1, autograd = 2, ops = 3, io = 4, comm = 5, routing = 6, embedding = 7, optim = 8 }
  local sources, defined_in = {}, {}
  for _, path in ipairs(files.below("runtime", { share = true })) do
    local part = path:match("^runtime/(%w+)/.*%.[ch]u?h?$")
    if part and part ~= "include" then
      local code = files.read(path):gsub("//[^\n]*", "")
      sources[path] = { part = part, code = code }
      for start, name in code:gmatch("\n(%a[%w_ *]-)(moe_[%w_]+)%b() {") do
        if ORDER[part] and not start:find("^static") then defined_in[name] = part end
      end
    end
  end

  -- Public headers hide who defines what, so calls count as well as includes. A back end may use no other part.
  local function upward_uses(part, code)
    local found, height = {}, part == "backends" and 0 or assert(ORDER[part], part .. " has no place among the parts")
    for name in code:gmatch("moe_[%w_]+") do
      if defined_in[name] and ORDER[defined_in[name]] > height then found[#found + 1] = name end
    end
    for folder, header in code:gmatch('#include "(%w+)/(.-)"') do
      if height > 0 and (ORDER[folder] or 0) > height then found[#found + 1] = header end
    end
    return found
  end

  it("call only downwards", function()
    for path, source in pairs(sources) do
      assert.same({}, upward_uses(source.part, source.code), path)
    end
  end)

  it("would be caught calling upwards", function()
    local code = '#include "embedding/internal.h"\nmoe_add(moe_cache_of(x), moe_empty_like(x));'
    assert.same({ "moe_cache_of", "internal.h" }, upward_uses("ops", code))
    assert.same({ "moe_cache_of", "moe_empty_like" }, upward_uses("backends", code))
  end)
end)

it("on one rank, a layer never enters the code for several", function()
  local entered = run([[
    local moe = require "moe"
    local sizes = { d_model = 4, d_ff = 4, num_experts = 2 }
    local with_totals = moe.policy.topk { aux_loss_coef = 1, aux_loss_scope = "step" }
    local layers = {
      moe.nn.MoE(sizes),
      moe.nn.MoE { d_model = 4, experts = { moe.nn.Linear(4, 4), moe.nn.Linear(4, 4) }, recompute = true },
      moe.nn.MoE { d_model = 4, experts = moe.Experts(sizes), policy = with_totals },
    }
    local x, seen = moe.randn { 3, 4 }, {}
    debug.sethook(function()
      local file = debug.getinfo(2, "S").source:match("/moe/(.*)%.lua$")
      if file and not seen[file] then print(file) end
      seen[file or ""] = true
    end, "l")
    for _, layer in ipairs(layers) do
      layer(x):sum():backward()
      layer.training = false
      layer(x)
    end
  ]])
  assert.matches("experts/dispatch\n", entered)
  assert.not_matches("distributed/", entered)
  assert.not_matches("experts/parallel/", entered)
end)
