-- Runs the code blocks of one page of the manual, in the current folder:  run_page.lua PAGE ROOT
-- docs/commands.md says what the notes above a block mean.
local Session = require "moe.cli.repl.session"
local files = require "moe.formats.files"
local manual = require "moe.cli.help.manual"
local moe = require "moe"
local support = require "spec.support"

local page, root = arg[1], arg[2]
local quote = support.quote

local function shell(command)
  local output, status = support.shell("bash -euo pipefail -c " .. quote(command) .. " </dev/null")
  return status == 0 and output or error(output, 0)
end

local function claims(want, got)
  if type(want) == "string" or type(got) == "boolean" then
    return want == got or error(("this gives %s, not %s"):format(tostring(got), tostring(want)), 2)
  end
  moe.testing.assert_close(got, want, 1e-3)
end

-- A name that no block or note has defined would quietly be nil.
setmetatable(_G, {
  __index = function(_, name)
    if debug.getinfo(2, "S").source == "@" .. page then error(name .. " is not defined", 2) end
  end,
})

local session = Session()
session:declare("moe", moe)
session:declare("claims", claims)

-- A line `EXPRESSION --> VALUE` is a claim. Blank lines put the code at its own line numbers.
local function run_lua(code, line)
  code = ("\n"):rep(line - 1) .. code:gsub("([^\n]-) +%-%-> ([^\n]*)", "claims(%2, (%1))")
  assert(loadstring(code, "@" .. page))
  local _, failure = session:run(code, "@" .. page)
  if failure then error(failure, 0) end
end

local RUNNERS = { text = function() end }

function RUNNERS.lua(block)
  local notes = block.notes
  if notes.needs then return assert(loadstring(block.code, "@" .. page)) end
  if notes.file then return files.replace(notes.file, block.code .. "\n") end
  if notes.ranks then
    files.replace("block.lua", ('local moe = require "moe"\n%s\n%s\n'):format(notes.setup or "", block.code))
    return shell(("timeout 600 ./run -n %d block.lua"):format(notes.ranks))
  end
  run_lua(block.code, block.line)
end

-- A command that is a step of CI has been run there.
function RUNNERS.sh(block)
  if block.notes.install then return assert(page:find("installing.md$"), "only that page is installed from") end
  if block.notes.needs then return shell("bash -n -c " .. quote(block.code)) end
  local steps = files.read(root .. "/.ci/run")
  shell(
    (
      block.code:gsub(
        "[^\n]+",
        function(line) return steps:find('" ' .. line:gsub("%s*#.*", "") .. "\n", 1, true) and ":" or line end
      )
    )
  )
end

-- A session at the REPL. Decimals and the shapes of plots vary between processors, so they are not compared.
function RUNNERS.console(block)
  local typed, shown = { block.notes.setup }, {}
  for line in block.code:gmatch("[^\n]+") do
    local input = line:match("^>>? (.*)")
    table.insert(input and typed or shown, input or line)
  end
  local function outline(text) return (text:gsub("%-?%d+%.%d+", "0.0"):gsub("[%s\128-\255]+", "")) end
  files.replace("typed", table.concat(typed, "\n"))
  local output = support.shell(("luajit %s/lua/moe/command.lua <typed"):format(quote(root)))
  assert(outline(output) == outline(table.concat(shown)), "the REPL shows this instead:\n" .. output)
end

local function run(block)
  local notes = block.notes
  if notes.from then
    return assert(
      files.read(root .. "/" .. notes.from):find(block.code, 1, true),
      "this is no longer in " .. notes.from
    )
  end
  if notes.setup and not notes.ranks and block.language ~= "console" then run_lua(notes.setup, 1) end
  assert(RUNNERS[block.language], "a block must be lua, sh, console or text, or have a `from` note")(block)
end

for _, block in ipairs(manual.blocks(page)) do
  local ok, problem = pcall(run, block)
  if not ok then
    io.stderr:write(("the block at %s:%d failed: %s\n"):format(page, block.line, tostring(problem)))
    os.exit(1)
  end
end
