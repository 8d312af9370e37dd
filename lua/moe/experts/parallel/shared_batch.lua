-- A layer whose ranks hold the same batch: each takes a share of the rows, and all get the whole result.
--
-- An optimizer averages over these ranks as over any others, while their shares must add up. So the gradient is
-- multiplied by their number on its way into the layer, and divided again on its way out.
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"

local shared_batch = {}

local function own_rows(group, tensor) return tensor:narrow(1, meshes.part(#tensor, group.size, group.rank)) end

local function all_rows(group, share, rows, purpose)
  return group:all_gather(share, { sizes = meshes.lengths(rows, group.size), purpose = purpose })
end

local enter = autograd.Function {
  name = "taking a share of the batch",
  always = true,
  forward = function(ctx, group, x)
    ctx.group, ctx.rows = group, #x
    return own_rows(group, x)
  end,
  backward = function(ctx, grad)
    return nil, all_rows(ctx.group, grad / ctx.group.size, ctx.rows, "the gradient of a shared batch")
  end,
}

local leave = autograd.Function {
  name = "joining the shares of the batch",
  forward = function(ctx, group, share, rows)
    ctx.group = group
    return all_rows(group, share, rows, "the results of a shared batch")
  end,
  backward = function(ctx, grad) return nil, own_rows(ctx.group, grad) * ctx.group.size end,
}

local function share_of(group, x) return x.requires_grad and enter(group, x) or own_rows(group, x) end

-- More random keys than a share can use, so that the ranks' streams meet again after it.
local KEYS_PER_SHARE = 2 ^ 14

local function with_own_noise(mesh, fn, ...)
  local seed, initial, shared, keys, subsequence = unpack(core.random_state())
  local function restore()
    local after = core.random_state()
    after[4], after[5] = keys + KEYS_PER_SHARE, subsequence
    core.set_random_state(after)
  end
  core.set_random_state { seed, initial, shared, keys, mesh.size + mesh.rank }
  return check.finally(restore, pcall(fn, ...))
end

---Raises unless the ranks of a group hold the same tensor. It waits for the device.
---@param group moe.Group
---@param x moe.Tensor
function shared_batch.check_same(group, x)
  local first = group:broadcast(x:detach(), { purpose = "the check that the ranks share a batch" })
  if (x:detach() - first):abs():gt(1e-2 * first:abs() + 1e-3):any():item() then
    check.fail(
      "MoE: with shared_batch = %d, ranks %s must hold the same batch",
      group.size,
      table.concat(group.ranks, ", ")
    )
  end
end

-- Of the tensors among a call's extra inputs, only scalars and those with a row for each token can be shared out.
local function share_of_extra(group, extra, tokens)
  local share = {}
  for _, name in ipairs(check.sorted_keys(extra)) do
    local value = extra[name]
    share[name] = value
    if check.is_tensor(value) and value:dim() > 0 then
      if #value ~= tokens then
        local text = "MoE: with shared_batch, extra.%s must have a row for each of %d tokens, not shape %s"
        check.fail(text, name, tokens, check.shape_text(value:shape()))
      end
      share[name] = share_of(group, value)
    end
  end
  return share
end

---Runs `fn` on this rank's share of a layer's call, and returns the whole of its first result, and its second.
---@param mesh moe.Mesh
---@param call { input: moe.Tensor, mask: moe.Tensor?, token_ids: moe.Tensor?, [string]: any }
---@param fn fun(share: table): moe.Tensor, any
---@return moe.Tensor
---@return any
function shared_batch.run(mesh, call, fn)
  local group, x, share = mesh.shared_batch, call.input, check.merge(call)
  share.input, share.router_input = share_of(group, x), call.router_input and share_of(group, call.router_input)
  share.mask = call.mask and own_rows(group, call.mask:flatten())
  share.token_ids = call.token_ids and own_rows(group, call.token_ids:flatten())
  share.extra = call.extra and share_of_extra(group, call.extra, #x)
  if #x % (group.size * call.sequence_length) ~= 0 then share.sequence_length = #share.input end
  local y, second = with_own_noise(mesh, fn, share)
  return leave(group, y, #x), second
end

return shared_batch
