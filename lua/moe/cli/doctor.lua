-- Which of the parts that load on demand are there, and why the others are not.
local check = require "moe.util.check"
local core = require "moe.core"
local has_pairs_fault = require "moe.util.pairs_fault"
local home = require "moe.util.home"
local version = require "moe.version"
require "moe.tensor"

local doctor = {}

local function absent(cause) error(cause, 0) end

-- Each probe returns what it found, or raises why it found nothing.

local function cpu()
  local sum = core.ones({ 64, 64 }, "float32", "cpu", 1):matmul(core.ones({ 64 }, "float32", "cpu", 1)):sum():item()
  return sum == 64 * 64 and "a test matmul is right" or absent("a test matmul is wrong")
end

local function has_driver() return (pcall(require("ffi").load, "libcuda.so.1")) end

local function cuda()
  local opened, cause = pcall(core.device_name, "cuda")
  local driver = has_driver() and "" or "there is no NVIDIA driver (libcuda.so.1)"
  if not opened and cause:find("is not built") then
    absent("not built, which takes the CUDA toolkit" .. (driver ~= "" and "; and " .. driver or ""))
  end
  if not opened then absent(cause:find("no cuda device") and driver ~= "" and driver or cause) end
  core.ones({ 1 }, "float32", "cuda", 1):item()
  return ("%d GPU%s"):format(core.device_count("cuda"), core.device_count("cuda") == 1 and "" or "s")
end

local function mpi()
  return core.has_transport("mpi") and "several ranks"
    or absent("not built, which takes MPI's headers (libopenmpi-dev)")
end

local function nccl()
  local loaded, found = pcall(core.has_transport, "nccl")
  if loaded and found then return "tensors straight between GPUs" end
  local cause = loaded and "not built, which takes the CUDA toolkit and NCCL's headers" or found
  absent(cause .. "; tensors go between GPUs by MPI, through host memory")
end

local function lua_module(name, purpose)
  return function()
    local loaded, cause = pcall(require, name)
    if loaded then return purpose end
    cause = tostring(cause)
    absent(cause:find("^module '[^']*' not found") and "no Lua module " .. name or cause:match("[^\n\t]*$"))
  end
end

local function lapack()
  local loaded, cause = pcall(require("moe.tensor.lapack").load, "svd")
  if not loaded then absent(tostring(cause):match(".*%): (.*)")) end
  return "svd, qr and eigh"
end

local function libarchive()
  local loaded, cause = pcall(require("ffi").load, "libarchive.so.13")
  return loaded and "text compressed with zstd, xz or bzip2" or absent(tostring(cause))
end

local function sound_pairs()
  if not has_pairs_fault() then return "no loop ended early in a test" end
  absent(
    "in your own scripts a compiled loop can end early; install luajit2 (apt-get install luajit2 libluajit2-5.1-dev), "
      .. "or call jit.off()"
  )
end

---@type { title: string, [integer]: { [1]: string, [2]: (fun(): string), vital: boolean? } }[]
local PARTS = {
  { title = "back ends", { "cpu", cpu, vital = true }, { "cuda", cuda } },
  {
    title = "transports",
    { "mpi", mpi },
    { "nccl", nccl },
  },
  {
    title = "libraries",
    { "argparse", lua_module("argparse", "the examples' flags") },
    { "libedit", lua_module("moe.editline", "line editing at the REPL") },
    { "libpng, libjpeg", lua_module("moe.codecs", "reading and writing images, with libexif") },
    { "libcurl, crypto", lua_module("moe.http", "downloading models") },
    { "Oniguruma", lua_module("moe.unicode", "tokenizers") },
    { "libarchive", libarchive },
    { "LAPACK", lapack },
  },
  { title = "LuaJIT", { "sound pairs", sound_pairs } },
}

local function cause_of(problem) return (tostring(problem):gsub("^[^\n]-%.lua:%d+: ", ""):gsub("^[%l_]+: ", "")) end

local PATH_STATES = {
  passed = { "yes", "passed its self-check" },
  forced_on = { "yes", "forced on by MOE_FAST_PATHS, unchecked" },
  forced_off = { "no", "switched off by MOE_FAST_PATHS" },
  failed = { "no", "FAILED its self-check: " },
  unavailable = { "no", "" },
}

-- Those of the default device if it is a GPU, or else of the first GPU. Listing them runs their self-checks.
local function fast_path_lines(device)
  local has_gpu, gpu = pcall(core.device_name, tostring(device):match("^cuda:%d+$") or "cuda")
  if not has_gpu then return { "\nfast paths", "  there is no GPU to check them on" } end
  local lines, listed, paths = { "\nfast paths of " .. gpu }, pcall(core.fast_paths, gpu)
  if not listed then return { lines[1], "  " .. cause_of(paths) } end
  for _, name in ipairs(check.sorted_keys(paths)) do
    local usable, state = unpack(PATH_STATES[paths[name].state])
    lines[#lines + 1] = ("  %-26s %-4s %s%s"):format(name, usable, state, paths[name].reason or "")
  end
  return lines
end

---The version, and the back ends and transports that were found.
---@return string
function doctor.summary()
  local lines = { ("luamoe %s on %s"):format(version, jit.version) }
  for _, group in ipairs { PARTS[1], PARTS[2] } do
    local found, missing = {}, {}
    for _, part in ipairs(group) do
      local ok, problem = pcall(part[2])
      table.insert(ok and found or missing, ok and part[1] or ("\n  no %s: %s"):format(part[1], cause_of(problem)))
    end
    lines[#lines + 1] = ("%s: %s%s"):format(
      group.title,
      found[1] and table.concat(found, ", ") or "none",
      table.concat(missing)
    )
  end
  return table.concat(lines, "\n")
end

---Every part, and whether luamoe can run at all.
---@return string
---@return boolean
function doctor.report()
  local healthy, device = pcall(core.device_name)
  local lines = {
    ("luamoe %s on %s, %s %s"):format(version, jit.version, jit.os, jit.arch),
    "module          " .. (core.real_path(home.library) or home.library),
    "examples        " .. (home.folder("examples") or "missing"),
    "editor's types  " .. (home.folder("types") or "missing"),
    "default device  " .. (healthy and device or cause_of(device)),
  }
  for _, group in ipairs(PARTS) do
    lines[#lines + 1] = "\n" .. group.title
    for _, part in ipairs(group) do
      local ok, finding = pcall(part[2])
      lines[#lines + 1] = ("  %-16s %-4s %s"):format(part[1], ok and "yes" or "no", cause_of(finding))
      healthy = healthy and (ok or not part.vital)
    end
  end
  lines[#lines + 1] = table.concat(fast_path_lines(device), "\n")
  return table.concat(lines, "\n"), healthy
end

return doctor
