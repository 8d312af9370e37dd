local support = require "spec.support"

describe("the test for LuaJIT's fault in pairs", function()
  local PROBE = [[-e 'io.write(tostring(require "moe.util.pairs_fault"()))']]

  it(
    "finds nothing with the compiler off",
    function() assert.equal("false", (support.shell("luajit -joff " .. PROBE))) end
  )

  it("is what doctor reports, with the cure", function()
    local report, status = support.shell("./run doctor")
    local is_faulty = support.shell("luajit " .. PROBE) == "true"
    assert.matches(is_faulty and "\n  sound pairs +no .*install luajit2" or "\n  sound pairs +yes", report)
    assert.equal(0, status)
  end)
end)
