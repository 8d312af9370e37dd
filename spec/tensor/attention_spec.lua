-- What the options of moe.attention mean, against the textbook's formula with a dense mask.
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises

local function heads(positions, head_dim) return moe.randn { 2, 2, positions, head_dim or 4 } end

describe("attention", function()
  before_each(function() moe.seed(1) end)

  it("gives the bits of a dense mask for a window, documents and padding", function()
    local q, k, v, at = heads(300), heads(300), heads(300), moe.arange(300)
    local ids = moe.stack { at:floor_divide(140), at:floor_divide(7) * -3 }
    local present = moe.stack { at:ge(150), at:lt(20):logical_or(at:ge(260):logical_and(at:lt(290))) }
    local dense = {
      sliding_window = { 33, at:gt(at:unsqueeze(2) - 33) },
      document_ids = { ids, ids:view(2, 1, 300, 1):eq(ids:view(2, 1, 1, 300)) },
      key_mask = { present, present:view(2, 1, 1, 300):expand(2, 1, 300, 300):contiguous() },
    }
    for name, way in pairs(dense) do
      for _, causal in ipairs(name == "sliding_window" and { true } or { true, false }) do
        local want = moe.attention(q, k, v, { causal = causal, mask = way[2] })
        equal(moe.attention(q, k, v, { causal = causal, [name] = way[1] }), want)
      end
    end
  end)

  it("takes a run of equal ids for a document, even if the id comes again", function()
    local zeros, v = moe.zeros { 1, 1, 5, 1 }, moe.tensor { 1, 3, 10, 20, 40 }:view(1, 1, 5, 1)
    local ids = moe.tensor { { 7, 7, 0, 7, 7 } }:long()
    close(moe.attention(zeros, zeros, v, { document_ids = ids }):view(5), { 2, 2, 10, 30, 30 })
  end)

  it("gives zeros for a row that is all padding", function()
    local nothing = moe.zeros({ 2, 5 }, { dtype = "bool" })
    equal(moe.attention(heads(5), heads(5), heads(5), { key_mask = nothing }), moe.zeros { 2, 2, 5, 4 })
  end)

  it("takes documents and padding for a sequence of no positions", function()
    local x, ids = heads(0), moe.zeros({ 2, 0 }, { dtype = "int64" })
    assert.same({ 2, 2, 0, 4 }, moe.attention(x, x, x, { document_ids = ids, key_mask = ids:bool() }):shape())
  end)

  it("takes a sink for one more score, whose value is zeros", function()
    local q, k, v, sinks = heads(5), heads(6), heads(6, 3), moe.tensor { 1.5, -math.huge }:requires_grad_()
    local scores = moe.cat({ q:matmul(k:transpose(3, 4)) / 2, sinks:view(2, 1, 1):expand(2, 2, 5, 1) }, 4)
    local want = scores:softmax(4):narrow(4, 1, 6):matmul(v)
    want:square():sum():backward()
    local want_grad = sinks.grad:clone()
    sinks.grad = nil
    local got = moe.attention(q, k, v, { sinks = sinks })
    got:square():sum():backward()
    close(got, want)
    close(sinks.grad, want_grad)
  end)

  it("refuses options that do not fit", function()
    local x, ids, present = heads(5), moe.zeros({ 2, 5 }, { dtype = "int64" }), moe.ones({ 2, 5 }, { dtype = "bool" })
    local function refuses(text, options) raises(text, moe.attention, x, x, x, options) end
    refuses("sliding_window needs causal", { sliding_window = 2 })
    refuses("sliding_window must be an integer of at least 1", { sliding_window = 0, causal = true })
    refuses("document_ids must have shape [2, 5], not [5]", { document_ids = ids[1] })
    refuses("document_ids must be integers", { document_ids = ids:float() })
    refuses("key_mask must be bool", { key_mask = ids })
    refuses("key_mask must have shape [2, 5], not [5]", { key_mask = present[1] })
    refuses("mask or key_mask", { key_mask = present, mask = present[1] })
    refuses("the sinks", { sinks = moe.zeros { 3 } })
    raises("each query must be a key too", moe.attention, heads(6), x, x, { document_ids = ids })
    raises("head_dim of v is 577; allowed are 1 to 576", moe.attention, x, x, heads(5, 577))
    raises({ "head_dim of v is 512", "no gradient" }, moe.attention, x, x, heads(5, 512):requires_grad_())
  end)
end)
