-- Stands between the library and the file system, to count its calls there and to make any of them fail.
local core = require "moe.core"

local faults = { CAUSE = "No space left on device" }

local FILE = getmetatable(io.stdout).__index
local CALLS = {
  { io, "open" },
  { FILE, "read" },
  { FILE, "write" },
  { FILE, "close" },
  { os, "rename" },
  { os, "remove" },
  { core, "read_into" },
  { core, "make_folder" },
  { core, "list_folder" },
  { core, "copy_permissions" },
  { core, "exchange_paths" },
  { core, "sync_path" },
}

-- Calls `fn` as pcall does, and first returns the calls that it has made, each as "name path". One fails if
-- `fails(number, name, path)` says so. A sync is left out, since no test could tell, and a close is made even so.
function faults.during(fails, fn, ...)
  local calls, originals, paths = {}, {}, {}
  for i, call in ipairs(CALLS) do
    local holder, name = unpack(call)
    local original = holder[name]
    originals[i] = original
    rawset(holder, name, function(subject, ...)
      local path = paths[subject] or subject
      if type(path) ~= "string" then return original(subject, ...) end
      calls[#calls + 1] = name .. " " .. path
      if fails(#calls, name, path) then
        if name == "close" then original(subject) end
        return nil, path .. ": " .. faults.CAUSE
      end
      if name == "sync_path" then return true end
      local result, message = original(subject, ...)
      if name == "open" and result then paths[result] = path end
      return result, message
    end)
  end
  local ok, result = pcall(fn, ...)
  for i, call in ipairs(CALLS) do
    rawset(call[1], call[2], originals[i])
  end
  return calls, ok, result
end

function faults.none() return false end

return faults
