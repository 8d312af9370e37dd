-- Tests this LuaJIT for the fault in its compiled `pairs` loops. Once the compiler gives up on an outer loop, it
-- patches the loop's bytecode, and traces that are already compiled then leave the loop early.

-- It is source text so that each call has bytecode of its own, which is compiled as a user's code would be.
local PROBE = [[
  local rows = {}
  for name in ("abcdef"):gmatch(".") do rows[name] = { 1, 2, 3, 4, 5, 6 } end
  local function leave_trace(...) for _ = 1, 100 do end end
  for _ = 1, 100000 do
    leave_trace()
    local visited = 0
    for _, row in pairs(rows) do
      for _ in pairs(row) do end
      visited = visited + 1
    end
    if visited ~= 6 then return true end
  end
  return false
]]

---Whether a loop was seen to end early. Compilation has random delays, so the probe runs several times.
---@return boolean
return function()
  for _ = 1, 3 do
    if assert(loadstring(PROBE))() then return true end
  end
  return false
end
