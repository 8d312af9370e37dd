local moe = require "moe"
local support = require "spec.support"

describe("the runtime", function()
  it("serves a C program without Lua", function()
    local output, status = support.shell(support.quote(os.getenv("MOE_BUILD") .. "/spec/runtime_test"))
    assert.equal("", output)
    assert.equal(0, status)
  end)

  it(
    "names a kernel that a back end lacks",
    function() support.raises("lacks the kernel 'cumsum'", moe.cumsum, moe.empty({ 2 }, { device = "bare" }), 1) end
  )

  it("trains the C example's layer", function()
    local output = support.shell(support.quote(os.getenv("MOE_BUILD") .. "/spec/layer_example"))
    local first, last = output:match("^step   1  loss ([%d.]+).*step 200  loss ([%d.]+)\n$")
    assert.is_true(tonumber(last) < tonumber(first) / 10)
  end)
end)
