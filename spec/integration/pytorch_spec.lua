-- Composed operations and Muon beside PyTorch. pytorch_peer.py has the same cases.
local moe = require "moe"
local python = require "spec.support.python"
local support = require "spec.support"

local einsum = moe.einsum

local function results_of(t)
  local a, b, m, ties, source, index, chances = t.a, t.b, t.m, t.ties, t.source, t.index, t.chances
  local values, inverse, counts = index:unique { return_inverse = true, return_counts = true }
  local results = {
    einsum = einsum("bij,bjk->kib", a, b),
    ["einsum implicit"] = einsum("bij,bjA", a, b),
    ["einsum broadcast"] = einsum("...ij,...jk->...ik", a:unsqueeze(2), b),
    ["einsum summed ellipsis"] = einsum("...j,kj->k", a, a[1]),
    ["einsum size 1"] = einsum("ij,ij->i", m, m:narrow(2, 1, 1)),
    ["einsum three"] = einsum("ri,bij,bjk->rk", m, a, b),
    ["einsum diagonal"] = einsum("ibi->bi", a:narrow(3, 1, 3)),
    ["einsum outer"] = einsum("i,j", m[1], m[2]),
    normalize = a:normalize(3, 2),
    pad = a:pad({ 1, -2, -1, 3 }, nil, 7),
    roll = a:roll({ 2, -7 }, { 1, 3 }),
    ["roll flat"] = a:roll(11),
    ["diag of a matrix"] = m:diag(-3),
    ["diag of a vector"] = m[1]:diag(1),
    cumprod = source:cumprod(1),
    ["quantile of all"] = a:quantile(0.37, nil, true),
    searchsorted = source:t():sort():searchsorted(ties:t()),
    ["searchsorted right"] = source:flatten():sort():searchsorted(ties, { right = true }),
    unique = moe.cat { values, inverse:flatten(), counts },
    lerp = m:lerp(m:sin(), chances),
    logsigmoid = (40 * m):logsigmoid(),
    ["soft labels"] = moe.cross_entropy(m, chances, { label_smoothing = 0.2 }),
    kl_div = moe.kl_div(m, chances, { reduction = "batchmean" }),
    ["kl_div of logs"] = moe.kl_div(m, m:cos(), { reduction = "sum", log_target = true }),
    svd = (select(2, a:detach():svd())),
    qr = select(2, m:detach():qr()):abs(),
    eigh = (a:detach():narrow(3, 1, 4):eigh()),
  }
  for _, mode in ipairs { "reflect", "replicate", "circular" } do
    results["pad " .. mode] = a:pad({ 4, 2, 1, 3 }, mode)
  end
  for _, way in ipairs { "linear", "lower", "higher", "nearest", "midpoint" } do
    results["quantile " .. way] = a:quantile({ 0, 0.125, 0.375, 0.7, 1 }, 3, false, { interpolation = way })
  end
  for _, reduce in ipairs { "sum", "mean", "prod", "amax", "amin" } do
    results[reduce .. " true"] = ties:scatter_reduce(1, index, source, reduce)
    results[reduce .. " false"] = (ties + 0.5):scatter_reduce(1, index, source, reduce, { include_self = false })
  end
  return results
end

local MUON = {
  default = { lr = 0.02 },
  plain = { lr = 0.02, nesterov = false, momentum = 0.8, weight_decay = 0, ns_steps = 3 },
  match_rms_adamw = { lr = 0.02, adjust_lr_fn = "match_rms_adamw", ns_coefficients = { 2, -1.5, 0.5 } },
  spectral_unclamped = { lr = 0.02, adjust_lr_fn = "spectral_unclamped" },
}

describe("beside PyTorch", function()
  local saved

  setup(function() saved = python.tensors_of("pytorch_peer.py") end)

  it("operations give the same results and gradients", function()
    local leaves, faults, compared = { "a", "b", "m", "ties", "source" }, {}, 0
    local function compare(name, got)
      local ok, message = pcall(support.close, got, saved[name], 2e-5)
      faults[#faults + 1], compared = not ok and ("%s: %s"):format(name, tostring(message)) or nil, compared + 1
    end
    for _, leaf in ipairs(leaves) do
      saved[leaf]:requires_grad_()
    end
    for name, result in pairs(results_of(saved)) do
      compare(name .. ": result", result)
      local weights = moe.arange(result:numel()):float():cos():view(result:shape())
      for _, leaf in ipairs(leaves) do
        if saved[name .. ": " .. leaf] then
          compare(
            name .. ": " .. leaf,
            moe.autograd.grad(result, saved[leaf], { grad_outputs = weights, retain_graph = true })[1]
          )
        end
      end
    end
    assert.equal("", table.concat(faults, "\n"))
    assert.is_true(compared > 90)
  end)

  -- Both sides round the Newton-Schulz steps to bfloat16, so the measure is PyTorch's own distance from float64.
  it("Muon takes the same steps, with each expert as a matrix and AdamW for the rest", function()
    for name, options in pairs(MUON) do
      local experts = moe.nn.GroupedLinear(3, 32, 24, { bias = true })
      local parts = { stack = experts.weight, bias = experts.bias }
      parts.tall, parts.wide = moe.nn.Parameter { 48, 16 }, moe.nn.Parameter { 16, 40 }
      for part, weight in pairs(parts) do
        weight:detach():copy_(saved["start " .. part])
      end
      local optimizer = moe.optim.Muon(parts, options)
      for step = 1, 4 do
        for part, weight in pairs(parts) do
          weight.grad = saved["grads " .. part][step]
        end
        optimizer:step()
      end
      for part, weight in pairs(parts) do
        local decayed = saved["start " .. part] * (1 - 0.02 * (options.weight_decay or 0.1)) ^ 4
        local want = saved[name .. " " .. part]
        local function distance(other) return ((other - want):norm() / (want - decayed):norm()):item() end
        local ours, rounding = distance(weight), distance(saved[("%s %s unrounded"):format(name, part)])
        print(("%s, %s: differs by %.2g of the update, and float64 by %.2g"):format(name, part, ours, rounding))
        assert(ours < 2 * rounding + 1e-5)
      end
    end
  end)
end)
