-- The comments of a Lua file, which help reads for a user's own functions too.
local fuzz = require "spec.fuzz.support"

local SEED = [==[
-- A file's header,
-- on two lines.

---A box.
---@class Box: Thing
---@field size? integer How large
---it is.
---@field open fun(self, how: { wide: boolean }, ...): boolean, string?
---@field package _key string
local Box = {}

---@alias Side "left"|"right"

---Fills it.
---@param what table<string, number> What with.
---@return integer count Of the things.
function Box:fill(what, ...) end

local OPTIONS = {
  ---How fast.
  speed = 1,
}

return Box --[[@as fun(size: integer): Box]]
]==]

-- The module remembers each file and class, so each input gets a new one.
local new_module = assert(loadfile(assert(package.searchpath("moe.cli.help.annotations", package.path))))

local function run(input) return fuzz.try(new_module().of_file, fuzz.file("input.lua", input)) end

return { seeds = { SEED }, run = run, sources = { "moe.cli.help.annotations" }, words = { "\n---@", "fun(", "\r\n" } }
