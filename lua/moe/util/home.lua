-- Where luamoe's own files are, in a checkout or an installation.
local core = require "moe.core"

local home = {}

---The folder of `require "moe"`, as LuaJIT spells it in the names of its chunks.
home.library = debug.getinfo(1, "S").source:match("^@(.*)/util/")

---Whether a chunk is one of the library's.
---@param source string From debug.getinfo.
---@return boolean
function home.owns(source) return source:sub(1, #home.library + 2) == "@" .. home.library .. "/" end

-- From the library's folder: a checkout's root, a prefix's share/luamoe, and a rock's folder of data.
local SHARED = { "/../..", "/../../../luamoe", "/share" }

---The folder "docs", "examples" or "types".
---@param name string
---@return string?
function home.folder(name)
  for _, path in ipairs(SHARED) do
    local shared = home.library .. path
    if core.path_kind(shared .. "/types/tensor.lua") then return (core.real_path(shared .. "/" .. name)) end
  end
end

return home
