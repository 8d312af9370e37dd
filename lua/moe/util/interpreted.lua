-- Keeps the library's own Lua from being compiled. LuaJIT's compiled `pairs` loops now and then skip an element
-- (Debian 12's version does), which here would lose a parameter or part of a checkpoint. The heavy loops are in C, so
-- little is lost. A user's own code is compiled as ever.
--
-- A module with hot loops and no `pairs` or `next` may take the compiler back with jit.on(true, true).

-- A loader for `require`: the chunk of one of our Lua modules, marked as never to be compiled.
local function interpreted_chunk(name)
  if not name:find("^moe%.") then return nil end
  local path = package.searchpath(name, package.path)
  local chunk = path and assert(loadfile(path))
  if chunk then jit.off(chunk, true) end
  return chunk
end

table.insert(package.loaders, 2, interpreted_chunk)

-- Our modules that are already on the call stack were loaded before that loader was there.
local folder = debug.getinfo(1, "S").source:match("^(.*/)util/")
for level = 1, math.huge do
  local frame = debug.getinfo(level, "Sf")
  if not frame then break end
  if frame.source:sub(1, #folder) == folder then jit.off(frame.func, true) end
end
