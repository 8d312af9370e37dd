local core = require "moe.core"

---A tensor that shares the memory of another library's, and calls its deleter when the last view has gone. Use a
---pointer once. After an error it is still yours.
---@param managed lightuserdata|ffi.cdata* A `DLManagedTensor *` or a `DLManagedTensorVersioned *`.
---@return moe.Tensor
return function(managed)
  if type(managed) ~= "cdata" then return core.from_dlpack(managed) end
  local ffi = require "ffi"
  local is_number = tonumber(managed) -- As a literal such as 8LL is.
  return core.from_dlpack(is_number or ffi.cast("void *", managed))
end
