-- For the tests of your own models and policies. Under busted there is also `assert.close(expected, actual, options)`.
local check = require "moe.util.check"
local close = require "moe.testing.close"

local testing = { gradcheck = require "moe.testing.gradcheck", check_policy = require "moe.testing.policy" }

local function with_both_tolerances(options)
  return type(options) == "number" and { rtol = options, atol = options } or options
end

---Raises an error that shows the worst elements unless the shapes are equal, and each element is within
---`atol + rtol * |expected|`. Either side may be a tensor on any device, a number or nested lists.
---@param actual moe.Tensor|number|table
---@param expected moe.Tensor|number|table
---@param options? moe.CloseOptions|number A number is both tolerances.
function testing.assert_close(actual, expected, options)
  local difference =
    close.difference(actual, expected, check.options("assert_close", close.OPTIONS, with_both_tolerances(options)))
  if difference then check.fail("assert_close: %s", difference) end
end

-- In luassert's order, and like its own assertions it may end with a message.
local function assertion(state, arguments)
  local options, message = arguments[3], arguments[4]
  if type(options) == "string" then
    options, message = nil, options
  end
  local difference =
    close.difference(arguments[2], arguments[1], check.options("close", close.OPTIONS, with_both_tolerances(options)))
  state.failure_message = (message and message .. ": " or "")
    .. (difference or "the values are close, but should not be")
  return not difference
end

if package.loaded.luassert then package.loaded.luassert:register("assertion", "close", assertion) end

return testing
