-- The gated delta rule, the short convolution and rotary positions beside transformers, run by recurrent_peer.py.
local moe = require "moe"
local python = require "spec.support.python"
local support = require "spec.support"

local it_on_each_device = support.on_each_device(it)

local function delta_rule(t)
  return moe.gated_delta_rule(t.q, t.k, t.v, t.g, t.beta, { normalize = true, state = t.state })
end

local function rotary(options)
  return function(t) return moe.rotary(t.x, t.angles:cos(), t.angles:sin(), options) end
end

local CASES = {
  chunked = delta_rule,
  ["fast decay"] = delta_rule,
  recurrent = delta_rule,
  convolution = function(t) return (moe.causal_conv1d(t.x, t.weight, { bias = t.bias, activation = "silu" })) end,
  halves = rotary {},
  interleaved = rotary { interleaved = true },
}

describe("beside transformers", function()
  local saved

  setup(function() saved = python.tensors_of("recurrent_peer.py") end)

  for name, run in pairs(CASES) do
    it_on_each_device(name .. " gives the same results and gradients", function(device)
      local function compare(got, key)
        local want = assert(saved[name .. ": " .. key], key)
        support.close(got, want, 1e-5, want:abs():max():item())
      end
      local inputs, loss = {}, 0
      for key, tensor in pairs(saved) do
        local input = key:match("^" .. name .. ": (%a+)$")
        if input then inputs[input] = tensor:to(device):detach():requires_grad_(input ~= "angles") end
      end
      for i, result in ipairs { run(inputs) } do
        compare(result, "result " .. i)
        loss = loss + (result * moe.arange(result:numel()):float():cos():view(result:shape())):sum()
      end
      loss:backward()
      for key, input in pairs(inputs) do
        if input.requires_grad then compare(input.grad, "gradient of " .. key) end
      end
    end)
  end
end)
