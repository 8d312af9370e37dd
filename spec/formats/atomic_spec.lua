local atomic = require "moe.formats.atomic"
local core = require "moe.core"
local files = require "moe.formats.files"
local support = require "spec.support"

describe("replacing a file", function()
  it("does not wait for a lock that an interrupted call of this process has left", function()
    local path = support.scratch_folder(finally) .. "/a"
    coroutine.wrap(function() assert(core.lock_file(assert(io.open(atomic.beside(path, "lock"), "ab")))) end)()
    atomic.exclusively(path, function() support.write_file(path, "new") end)
    assert.equal("new", files.read(path))
  end)
end)
