-- The code blocks of the manual. CI runs them all, and help() takes its examples from them.
local files = require "moe.formats.files"
local home = require "moe.util.home"

---@class moe.CodeBlock
---@field page string
---@field line integer Of its first line of code.
---@field heading string
---@field language string
---@field code string
---@field notes table<string, string> From the comments `<!-- KEY: VALUE -->` right above it.

local manual = {}

---@param path string
---@return moe.CodeBlock[]
function manual.blocks(path)
  local blocks, heading, prose, open, number = {}, "", {}, nil, 0
  for line in files.read(path):gmatch("([^\n]*)\n") do
    local indent, language = line:match("^( *)```(%S*)")
    number = number + 1
    if open and indent then
      blocks[#blocks + 1], open.code, open, prose = open, table.concat(prose, "\n"), nil, {}
    elseif indent then
      open = { page = path, line = number + 1, heading = heading, language = language, notes = {} }
      for key, value in table.concat(prose, "\n"):gmatch("<!%-%-%s*(%a+):%s*(.-)%s*%-%->") do
        open.notes[key] = value
      end
      prose = {}
    else
      heading = not open and line:match("^#+ (.*)") or heading
      prose[#prose + 1] = line
    end
  end
  return blocks
end

local snippets

-- A block in which each line stands alone is a list of examples.
local function add_snippets(block)
  local lines = {}
  for line in block.code:gmatch("[^\n]+") do
    local stands_alone = (line:find("^moe%.") or line:find("^print%(")) and loadstring(line)
    lines[#lines + 1] = line:gsub("%s+%-%- ", "  -- ")
    if not stands_alone then return table.insert(snippets, { code = block.code, block = block }) end
  end
  for _, line in ipairs(lines) do
    table.insert(snippets, { code = line, block = block })
  end
end

local function read_snippets()
  snippets = {}
  local folder = home.folder("docs")
  for _, name in ipairs(folder and files.list(folder) or {}) do
    for _, block in ipairs(name:find("%.md$") and manual.blocks(folder .. "/" .. name) or {}) do
      if block.language == "lua" then add_snippets(block) end
    end
  end
end

---The shortest piece of the manual that uses a name such as "moe.randn" or "Tensor:topk". One that starts with the name
---is preferred, and for a method one under a heading that names its class.
---@param name string
---@return string? code
---@return string? page
function manual.example(name)
  if not snippets then read_snippets() end
  local class, method = name:match("([%w_]+)(:[%w_]+)$")
  local use = method and method .. '%s*[({"]' or name:gsub("^moe", ""):gsub("%.", "%%.") .. "%f[^%w_]"
  if not method then use = 'moe"?%)?' .. use end
  local best, least = nil, math.huge
  for _, snippet in ipairs(snippets) do
    local elsewhere = class and not snippet.block.heading:lower():find(class:lower(), 1, true)
    local in_passing = not class and snippet.code:find(use) ~= 1
    local cost = #snippet.code + (elsewhere and 1e6 or 0) + (in_passing and 60 or 0)
    if cost < least and snippet.code:find(use) then
      best, least = snippet, cost
    end
  end
  return best and best.code, best and best.block.page:match("[^/]*$")
end

return manual
