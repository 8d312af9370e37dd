-- Hash layers: a token's id fixes its experts, and the gate is unused.
local check = require "moe.util.check"
local common = require "moe.routing.presets.common"
local create = require "moe.tensor.create"
local route = require "moe.routing"

local OPTIONS = { top_k = { "count", 1 }, seed = { "natural", 0 } }
local GOLDEN = 2654435769 -- 2^32 over the golden ratio, which spreads any run of ids evenly.

return common.preset("hash", { OPTIONS }, function(o)
  return function(_, ctx)
    local ids = ctx.token_ids
    if not ids or ids:is_floating_point() then check.fail("it needs integer ids: layer(x, { token_ids = ids })") end
    if o.top_k > ctx.num_experts then check.fail("cannot choose %d of only %d experts", o.top_k, ctx.num_experts) end
    ---@cast ids -nil
    local first = ((ids:long() + o.seed) * GOLDEN % 2 ^ 32 * ctx.num_experts):floor_divide(2 ^ 32)
    local experts = (first:unsqueeze(2) + create.arange(o.top_k, { device = ctx.device })) % ctx.num_experts
    local weights = create.full(experts:shape(), 1 / o.top_k, { device = ctx.device })
    return route.plan { experts = experts, weights = weights }
  end
end)
