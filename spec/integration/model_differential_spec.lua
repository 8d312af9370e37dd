-- Random checkpoints beside transformers: loading, running, generating, preprocessing, and saving after a change.
-- Refusing a rare setting by name is right, and any other difference is a fault. MOE_DIFFERENTIAL_CASES and
-- MOE_DIFFERENTIAL_SEED choose the cases, and MOE_DIFFERENTIAL_KEEP names a new folder to keep them in.
local check = require "moe.util.check"
local json = require "dkjson"
local moe = require "moe"
local python = require "spec.support.python"
local support = require "spec.support"

local COUNT = tonumber(os.getenv("MOE_DIFFERENTIAL_CASES") or 80)
local SEED = tonumber(os.getenv("MOE_DIFFERENTIAL_SEED") or 1)
local NEW_TOKENS, DRAWS = 6, 400

local function ask_peer(action, root) python.run("model_differential_peer.py", action, root, SEED, COUNT) end

local function read_json(path) return json.decode(support.read_file(path)) end

local function same_values(what, got, want)
  assert(check.shape_text(got:shape()) == check.shape_text(want:shape()), what .. " have another shape")
  local difference = (got - want):abs():max():item()
  assert(difference <= 2e-4 * want:abs():max():item(), ("%s differ by %g"):format(what, difference))
end

-- Calls `fn`, and gives false if it refuses one of `names`.
local function unless_refused(names, fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then return result or true end
  for _, name in ipairs(names) do
    if tostring(result):find(name, 1, true) then return false end
  end
  error(result, 0)
end

local function greedy(model, want)
  local stored = model.generation_config
  local length = not (stored.max_length or stored.max_new_tokens) and NEW_TOKENS or nil
  return model:generate(want.prompt, { attention_mask = want.prompt_mask, max_new_tokens = length })
end

local function compare_tokens(model, want)
  local got, known = greedy(model, want), want.prompt:size(2) + want.clear_steps:item()
  assert(known < want.tokens:size(2) or got:size(2) == known, "another number of tokens is generated")
  local tokens = want.tokens:narrow(2, 1, known) -- A negative pad token is replaced here, with a warning.
  assert(got:narrow(2, 1, known):eq(tokens):logical_or(tokens:lt(0)):all():item(), "the greedy tokens differ")
end

-- No draw may lie outside the distribution, and each token's share must be within five deviations of its probability.
local function compare_draws(model, want)
  local function repeated(rows) return rows and rows:repeat_interleave(DRAWS, 1) end
  local options = { attention_mask = repeated(want.prompt_mask), max_new_tokens = 1, seed = SEED }
  local tokens = model:generate(repeated(want.prompt), options):select(2, -1):reshape(2, DRAWS)
  for row = 1, 2 do
    local p = want.probabilities[row]
    local shares = tokens[row]:bincount(#p) / DRAWS
    assert(not shares:gt(0):logical_and(p:eq(0)):any():item(), "a token is drawn that transformers rules out")
    assert((shares - p):abs():le(5 * (p * (1 - p) / DRAWS):sqrt() + 3 / DRAWS):all():item(), "the draws differ")
  end
end

local function compare_decoder(model, want, case)
  local logits = model(want.ids, { attention_mask = want.mask }) * want.mask:unsqueeze(3)
  same_values("the logits", logits:detach(), want.logits)
  logits:square():mean():backward()
  same_values("the embeddings' gradients", model.embed_tokens.weight.grad, want.embedding_grad)
  return unless_refused(case.exotic, want.tokens and compare_tokens or compare_draws, model, want)
end

local function compare_pixels(model, want, image)
  local pixels = model:preprocess(image)
  same_values("the pixels", pixels, want.preprocessed)
end

local function compare_vit(model, want, case, folder)
  same_values("the logits", moe.no_grad(model, want.pixels), want.logits)
  return unless_refused(case.exotic, compare_pixels, model, want, folder .. "/image.png")
end

local TYPE_KEYS = "dtype torch_dtype "

-- Each has the keys that the change may alter in the files, and the names by which saving may be refused.
local CHANGES = {
  { name = "nothing" },
  { name = "nothing" },
  {
    name = "a watching hook",
    apply = function(model)
      model.layers[1]:register_forward_hook(function() end)
    end,
  },
  {
    name = "training",
    keys = TYPE_KEYS,
    apply = function(model) model:parameters()[2]:detach():mul_(1.0123) end,
  },
  {
    name = "dropping a layer",
    keys = "num_hidden_layers layer_types mlp_only_layers decoder_sparse_step "
      .. "router_aux_loss_coef output_router_logits",
    apply = function(model) model.layers[math.max(2, #model.layers)] = nil end,
  },
  {
    name = "upcycling",
    keys = TYPE_KEYS .. [[
      num_experts num_local_experts num_experts_per_tok norm_topk_prob router_aux_loss_coef
      moe_intermediate_size shared_expert_intermediate_size mlp_only_layers decoder_sparse_step
    ]],
    refusals = { "each family", "no moe.nn.MLP", "differ in", "no ViT with experts" },
    apply = function(model)
      moe.upcycle(model, { num_experts = 3, layers = function(id) return id % 2 == 0 end })
    end,
  },
  {
    name = "another k",
    keys = "num_experts_per_tok norm_topk_prob router_aux_loss_coef",
    refusals = { "each family" },
    apply = function(model)
      for _, layer in ipairs(model.layers) do
        if layer.mlp.experts then layer.mlp:set_policy(moe.policy.topk { top_k = 2, norm_topk_prob = false }) end
      end
    end,
  },
  {
    name = "new heads",
    keys = TYPE_KEYS .. "vocab_size tie_word_embeddings id2label label2id num_labels",
    apply = function(model)
      local width = model.config.hidden_size
      if model.classifier then
        model.classifier, model.id2label = moe.nn.Linear(width, 4), {}
      else
        model.embed_tokens, model.lm_head = moe.nn.Embedding(80, width), moe.nn.Linear(width, 80, { bias = false })
      end
    end,
  },
  {
    name = "editing generation_config",
    keys = "repetition_penalty eos_token_id _from_model_config",
    apply = function(model)
      local settings = model.generation_config or {}
      settings.repetition_penalty, settings.eos_token_id = 2, nil
    end,
  },
  {
    name = "editing the window",
    keys = "sliding_window layer_types",
    refusals = { "sliding_window" },
    apply = function(model) model.config.sliding_window = not model.config.sliding_window and 4 or nil end,
  },
  {
    name = "editing rope_theta",
    keys = "rope_theta",
    refusals = { "rope_theta" },
    apply = function(model) model.config.rope_theta = 7 end,
  },
  {
    name = "a hook that scales",
    refusals = { "hook" },
    apply = function(model)
      model.layers[1].mlp:register_forward_hook(function(_, _, y) y:mul_(2) end)
    end,
  },
}

local function words(text)
  local list = {}
  for word in (text or ""):gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

-- Leaves what the peer needs to check the saved folder.
local function change_and_save(model, want, folder, change, generates)
  local function save()
    if change.apply then change.apply(model) end
    moe.hf.save(folder .. "/saved", model, { max_shard_size = change.keys and 6000 or nil })
  end
  if not unless_refused(change.refusals or {}, save) then return false end
  local live = { logits = moe.no_grad(model, want.ids or want.pixels) }
  live.tokens = generates and want.tokens and greedy(model, want) or nil
  moe.safetensors.save(folder .. "/live.safetensors", live)
  local new_family = moe.hf.load(folder .. "/saved").config.model_type ~= model.config.model_type
  local record = { name = change.name, keys = words(change.keys), new_family = new_family }
  support.write_file(folder .. "/change.json", json.encode(record))
  return true
end

local EXPECTED_WARNINGS = { "normalizing a token's only route", "my_option", "pad_token_id is negative" }

-- Each unknown key must have its warning, and nothing else may have one.
local function compare_warnings(warnings, case)
  local unexplained = check.merge(warnings)
  for _, name in ipairs(case.unknown) do
    assert(table.concat(warnings):find(name, 1, true), "no warning names " .. name)
  end
  for i, warning in ipairs(warnings) do
    for _, names in ipairs { case.unknown, case.exotic, EXPECTED_WARNINGS } do
      for _, name in ipairs(names) do
        if warning:find(name, 1, true) then unexplained[i] = nil end
      end
    end
  end
  assert(not next(unexplained), select(2, next(unexplained)))
end

local function run_case(folder, change, warnings, count)
  local case = read_json(folder .. "/case.json")
  if case.rejected then return count("rejected by transformers") end
  local want = moe.safetensors.load(folder .. "/want.safetensors")
  local model = unless_refused(case.exotic, moe.hf.load, folder .. "/model")
  if not model then return count("refused when loading") end
  local is_usable = (want.pixels and compare_vit or compare_decoder)(model, want, case, folder)
  count(is_usable and "agree" or "refused when generating or preprocessing")
  compare_warnings(warnings, case)
  count(change_and_save(model, want, folder, change, is_usable) and "saved" or "refused when saving")
end

it("random checkpoints mean what they mean to transformers, before and after saving", function()
  local root = os.getenv("MOE_DIFFERENTIAL_KEEP") or support.scratch_folder(finally)
  ask_peer("make", root)
  local faults, counts, warn = {}, {}, check.warn
  local function count(outcome) counts[outcome] = (counts[outcome] or 0) + 1 end
  for number = 1, COUNT do
    local warnings, change = {}, CHANGES[(number + SEED) % #CHANGES + 1]
    check.warn = function(message) warnings[#warnings + 1] = message end
    moe.seed(number)
    local ok, fault = pcall(run_case, root .. "/" .. number, change, warnings, count)
    check.warn = warn
    faults[#faults + 1] = not ok and ("case %d, with %s: %s"):format(number, change.name, fault) or nil
  end
  ask_peer("check", root)
  for _, fault in ipairs(read_json(root .. "/faults.json")) do
    faults[#faults + 1] = fault
  end
  print(("\n%d cases from seed %d:"):format(COUNT, SEED))
  for _, outcome in ipairs(check.sorted_keys(counts)) do
    print(("%6d %s"):format(counts[outcome], outcome))
  end
  assert(#faults == 0, table.concat(faults, "\n"))
  assert((counts.agree or 0) >= COUNT / 2 and (counts.saved or 0) >= COUNT / 3, "too few cases were compared")
end)
