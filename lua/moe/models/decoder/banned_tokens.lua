-- The tokens that the options of `generate` rule out at a step.
local core = require "moe.core"

local banned_tokens = {}

---Whether the ban differs from one later step to the next, so that no CUDA graph can hold it.
---@param o table The options of `generate`.
---@param made integer The new tokens so far.
---@return boolean
function banned_tokens.vary(o, made)
  return made < o.min_new_tokens or o.no_repeat_ngram_size > 0 or #o.bad_sequences > 0
end

local function latest(history, count) return history:narrow(2, history:size(2) - count + 1, count) end

-- Adds 1 at each token that would complete an n-gram of `history` a second time.
local function count_repeats(counts, history, size)
  local windows = history:size(2) - size + 1
  if windows < 1 then return counts end
  local matches = core.ones({ #history, windows }, "bool", history.device, true)
  for offset = 1, size - 1 do
    matches = matches:logical_and(history:narrow(2, offset, windows):eq(history:narrow(2, windows + offset, 1)))
  end
  return counts:scatter_add(2, latest(history, windows), matches:float())
end

-- Adds 1 at the sequence's last token, in the rows that end with the rest of it.
local function count_completions(counts, history, sequence)
  local ids, rest = core.tensor(sequence, "int64", history.device), #sequence - 1
  if rest > history:size(2) then return counts end
  local matches = latest(history, rest):eq(ids:narrow(1, 1, rest)):all(2, true)
  return counts:index_add(2, ids:narrow(1, #sequence, 1), matches:float())
end

local function mask_of(ids, vocabulary, device) return core.tensor(ids, "int64", device):bincount(vocabulary):gt(0) end

---The ban that holds at every step.
---@param o table
---@param vocabulary integer
---@param device string
---@return moe.Tensor? banned bool [vocabulary]
function banned_tokens.always(o, vocabulary, device)
  return #o.suppress_tokens > 0 and mask_of(o.suppress_tokens, vocabulary, device) or nil
end

---The further ban of the next step.
---@param run moe.Generation
---@return moe.Tensor? banned bool [batch, vocabulary]
function banned_tokens.at_step(run)
  local o, made, prompt = run.options, run.made, run.prompt
  local at_start = made == 0 and #o.begin_suppress_tokens > 0
  if not (at_start or banned_tokens.vary(o, made)) then return nil end
  local counts = core.zeros({ #prompt, run.vocabulary }, "float32", prompt.device, 0)
  if at_start then counts = counts + mask_of(o.begin_suppress_tokens, run.vocabulary, prompt.device):float() end
  if made < o.min_new_tokens then
    counts = counts + core.arange(run.vocabulary, prompt.device):unsqueeze(2):eq(run.end_ids):any(2):float()
  end
  -- As in transformers, the prompt's padding counts as tokens.
  local history = run:sequences()
  if o.no_repeat_ngram_size > 0 then counts = count_repeats(counts, history, o.no_repeat_ngram_size) end
  for _, sequence in ipairs(o.bad_sequences) do
    counts = count_completions(counts, history, sequence)
  end
  return counts:gt(0)
end

return banned_tokens
