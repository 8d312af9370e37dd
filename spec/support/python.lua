-- The Python that has PyTorch and transformers, for the integration tests.
local moe = require "moe"
local support = require "spec.support"

local python = {}

local found

-- The first call may install it.
function python.path()
  if not found then
    local output, status = support.shell("tools/find-pytorch cpu")
    assert(status == 0, output)
    found = output:match("([^\n]*)\n$")
  end
  return found
end

-- Runs a script of spec/integration, with no access to the hub.
function python.run(script, ...)
  local words = { python.path(), "-B", "spec/integration/" .. script, ... }
  for i, word in ipairs(words) do
    words[i] = support.quote(tostring(word))
  end
  local output, status = support.shell("HF_HUB_OFFLINE=1 " .. table.concat(words, " "))
  assert(status == 0, output)
  return output
end

-- The tensors that a script saves in the file that it is given.
function python.tensors_of(script)
  local path = os.tmpname()
  python.run(script, path)
  local tensors = moe.safetensors.load(path)
  os.remove(path)
  return tensors
end

return python
