local check = require "moe.util.check"

---Returns an id that tokenizer.json gives a token, or raises.
---@param token any
---@param id any
---@return integer
return function(token, id)
  if type(token) ~= "string" or type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= 2 ^ 24 then
    check.fail("the id of the token %s is not a whole number below 2^24", check.describe(token))
  end
  return id
end
