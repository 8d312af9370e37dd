-- Jobs on two network namespaces, which stand for two machines.
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local UNSHARE = "unshare --net --pid --fork --kill-child --mount-proc "
local has_namespaces = select(2, support.shell(UNSHARE .. "ip link add near type veth peer name far")) == 0
local with_namespaces = has_namespaces and not io.open("BUNDLE") and it or pending

with_namespaces("experts that are sharded over two machines give one rank's result", function()
  local folder = support.scratch_folder(finally)
  local command = "%s %s timeout 400 bash spec/distributed/across_link.sh %s %s %s </dev/null"
  local script = "spec/distributed/ranks/expert_and_tensor.lua"
  local output, status =
    support.shell(command:format(ranks.SETTINGS .. " MOE_THREADS=1 MOE_DEVICE=cpu", UNSHARE, folder, script, folder))
  assert(status == 0, output)
  assert.equal(4, select(2, output:gsub("rank %d: [1-9]%d* passed\n", "")))
  assert(tonumber(output:match("bytes over the link: (%d+)")) > 1e6, output)
end)

with_namespaces("a job whose machines lose their link fails after the timeout, and leaves no process", function()
  local output =
    support.shell(UNSHARE .. "bash spec/distributed/cut_link.sh " .. support.scratch_folder(finally) .. " 90")
  assert.matches("after 3 s", output)
  assert.matches("left: nothing\nthe launcher has failed\n$", output)
end)
