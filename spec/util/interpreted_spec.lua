-- Compiled `pairs` loops can skip an element, so the library's must never be compiled.
local support = require "spec.support"

local SCRIPT = [[
  local state, moe = require "moe.formats.state", require "moe"
  local compiled = {}
  -- The compiler looks at a function's header, instruction 0, before it turns back.
  jit.attach(function(_, fn, instruction)
    if instruction > 0 then compiled[debug.getinfo(fn, "S").short_src:match("[^/]*$")] = true end
  end, "record")
  local layer = moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 2 }
  for round = 1, 100 do
    jit.flush()
    jit.opt.start("hotloop=" .. round % 40 + 1, "hotexit=" .. round % 7 + 1)
    for i = 1, 60 do
      assert(state.encode("test", i) == ('["n:%d"]'):format(i))
    end
    layer(moe.ones { 1, 2 }):sum():backward()
  end
  for name in pairs(compiled) do print(name) end
]]

it(
  "only a user's own code is compiled",
  function() assert.same({ "(command line)\n", 0 }, { support.shell("luajit -e " .. support.quote(SCRIPT)) }) end
)
