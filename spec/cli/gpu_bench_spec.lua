-- How the GPU benchmark judges and survives what it measures. It runs on the CPU here, beside a stand-in for Python.
local support = require "spec.support"

if support.sanitized then return pending "the GPU benchmark" end

local quote = support.quote

local function has(text, output) assert.matches(text, output, 1, true) end

describe("the GPU benchmark", function()
  local folder

  before_each(function() folder = support.shell("mktemp -d"):match("[^\n]+") end)
  after_each(function() support.shell("rm -rf " .. quote(folder)) end)

  local function bench(wanted_status, variables, arguments)
    local command = "%s MOE_DEVICE=cpu luajit bench/gpu.lua --tiny --seconds 0 --repeats 1 %s"
    local output, status = support.shell(command:format(variables, arguments))
    assert(status == wanted_status, output)
    return output
  end

  local function stand_in(program, script)
    support.write_file(folder .. "/" .. program, "#!/bin/sh\n" .. script)
    support.shell("chmod +x " .. quote(folder .. "/" .. program))
  end

  local function beside_peer(status, script, arguments)
    stand_in("python", '[ "$1" = -c ] && exit\n' .. script)
    return bench(status, ("PATH=%s:$PATH MOE_BENCH_PYTHON=%s/python"):format(quote(folder), quote(folder)), arguments)
  end

  local function answer(fields) return ([[echo '{"way": "a stand-in", "is_peer": true, %s}']]):format(fields) end

  it("says whether a layer beats PyTorch, and passes either way", function()
    has("met: narrow beats PyTorch", beside_peer(0, answer '"forward_ms": 1e6, "step_ms": 2e6', "narrow"))
    local output = beside_peer(0, answer '"forward_ms": 1e-6, "step_ms": 2e6', "wide")
    has("MISSED: wide beats PyTorch", output)
    has("MISSED: wide reaches 600 / 600 TFLOP/s", output)
  end)

  it(
    "fails if the two sides have different models",
    function() has("FAILED: 5 parameters, but", beside_peer(1, answer '"step_ms": 1, "parameters": 5', "decoding")) end
  )

  it("keeps what a process said before it crashed, and goes on", function()
    local output = beside_peer(1, answer '"forward_ms": 1, "step_ms": 2' .. "\nexit 3", "attention")
    assert.matches("a stand%-in +1%.000 +2%.000.*PyTorch +FAILED: ended with status 3.*without cuDNN +%d", output)
  end)

  it("stops a process that hangs, and has time left for the rest", function()
    -- Only the peer's wait is cut short, so a busy machine changes nothing.
    stand_in(
      "timeout",
      [[case $* in *gpu_peer.py*) shift 3; set -- 0.1 "$@";; esac; PATH=${PATH#*:} exec timeout "$@"]]
    )
    local output = beside_peer(1, "exec sleep 600", "--time-limit 3000 narrow wide")
    assert.is_true(tonumber(output:match("stopped after (%d+) s")) < 2000, output)
    assert.matches("PyTorch +FAILED: stopped after.*dense cuBLAS +%d.*\nwide: [^\n]*\n[^\n]*\n  luamoe +%d", output)
    has("not judged: narrow", output)
  end)

  local INJECTED = {
    narrow = [[local forward = moe.nn.MoE.forward
      function moe.nn.MoE:forward(x) local y, plan = forward(self, x) return y * 1.05, plan end]],
    window = [[local attention = moe.attention
      function moe.attention(q, k, v) return attention(q, k, v, { causal = true }) end]],
    training = [[local AdamW = moe.optim.AdamW
      function moe.optim.AdamW(model) return AdamW(model, { lr = 0 }) end]],
    decoding = [[local stream = moe.models.Decoder.stream
      function moe.models.Decoder:stream(...)
        local next_token = stream(self, ...)
        return function() return (next_token() + 1) % 64 end
      end]],
  }
  for workload, bug in pairs(INJECTED) do
    it(("passes %s, but not with an injected bug"):format(workload), function()
      has("Every result passed its check", bench(0, "", "--alone " .. workload))
      local output = bench(1, "LUA_INIT=" .. quote("local moe = require 'moe' " .. bug), "--alone " .. workload)
      assert.matches("\n  luamoe +[-%d][^\n]*FAILED: ", output)
    end)
  end
end)
