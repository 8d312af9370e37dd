-- Random tokenizer folders, loaded, run and saved beside transformers and tokenizers. A refusal or a warning that names
-- its cause may stand in for the same result. MOE_DIFFERENTIAL_CASES and MOE_DIFFERENTIAL_SEED choose the cases, and
-- MOE_DIFFERENTIAL_KEEP names a folder to keep them in.
local check = require "moe.util.check"
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local python = require "spec.support.python"
local support = require "spec.support"

local COUNT = tonumber(os.getenv("MOE_DIFFERENTIAL_CASES")) or 80
local SEED = tonumber(os.getenv("MOE_DIFFERENTIAL_SEED")) or 1

local FAMILIES = { "llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe" }

-- Any other message is a failure, so that refusing everything cannot pass.
local REFUSALS = { "will_corrupt_output is not supported", "would share the id" }
local AMBIGUOUS, FORCED_CLASS = "are the same once normalized", "ignore tokenizer_class and use"

local function tiny_model(family)
  local options = { model_type = family, vocab_size = 8, hidden_size = 4, intermediate_size = 4 }
  options.num_hidden_layers, options.num_attention_heads = 1, 1
  if family:find("moe") or family == "mixtral" then
    options.num_experts, options.num_experts_per_tok = 2, 2
  end
  if family == "qwen2_moe" then options.shared_expert_intermediate_size = 4 end
  return moe.models.Decoder(options)
end

-- Returns the warnings as one text, and then what `pcall` does.
local function with_warnings(fn, ...)
  local warn, warnings = check.warn, {}
  check.warn = function(message) warnings[#warnings + 1] = message end
  local ok, result = pcall(fn, ...)
  check.warn = warn
  return table.concat(warnings, "\n"), ok, result
end

local function behaviour(tokenizer, case)
  local results = { tokens = {}, encoded = {}, bare = {}, decoded = {}, skipped = {} }
  for id = 0, case.id_count - 1 do
    results.tokens[id + 1] = tokenizer:id_to_token(id) or ""
  end
  local function decode(ids)
    table.insert(results.decoded, tokenizer:decode(ids))
    table.insert(results.skipped, tokenizer:decode(ids, { skip_special_tokens = true }))
  end
  for i, text in ipairs(case.texts) do
    results.encoded[i], results.bare[i] = tokenizer:encode(text), tokenizer:encode(text, { add_special_tokens = false })
    decode(results.encoded[i])
  end
  for _, ids in ipairs(case.ids) do
    decode(ids)
  end
  return results
end

local function load_and_run(folder, case)
  local warnings, ok, tokenizer = with_warnings(moe.hf.tokenizer, folder)
  if not ok then return { error = tokenizer } end
  local has_run, results = pcall(behaviour, tokenizer, case)
  return { warnings = warnings, tokenizer = tokenizer, results = results, error = not has_run and results or nil }
end

local function first_difference(want, got, path)
  if type(want) ~= "table" or type(got) ~= "table" then
    return want ~= got and ("%s is %q, not %q"):format(path, tostring(got), tostring(want)) or nil
  end
  for _, key in ipairs(check.sorted_keys(check.merge(want, got))) do
    local difference = first_difference(want[key], got[key], path .. "." .. key)
    if difference then return difference end
  end
end

-- Returns "same", "refused", "warned" or "invalid"; or nil and the difference.
local function compare(want, got)
  if want.error then return "invalid" end
  for _, refusal in ipairs(REFUSALS) do
    if got.error and got.error:find(refusal, 1, true) then return "refused" end
  end
  if got.error then return nil, got.error end
  if got.warnings:find(AMBIGUOUS, 1, true) then return "warned" end
  if got.warnings ~= "" then return nil, got.warnings end
  local difference = first_difference(want.results, got.results, "results")
  return not difference and "same" or nil, difference
end

local function compare_saved(want, got)
  if want.loaded.error then return "invalid" end
  if want.saved.error then return nil, want.saved.error end
  if got.loaded.warnings:find(AMBIGUOUS, 1, true) then return "warned" end
  if got.save_warnings:find(FORCED_CLASS, 1, true) then return "warned" end
  local difference = first_difference(want.loaded, want.saved, "in transformers")
  return not difference and "same" or nil, difference
end

-- Each tokenizer is saved over the one before it, none of whose files may stay in force.
local function run_cases(root, cases)
  local models, outcomes, previous = {}, {}, nil
  for i, family in ipairs(FAMILIES) do
    models[i] = tiny_model(family)
  end
  for number, case in ipairs(cases) do
    local folder, model = root .. "/" .. number, models[number % #models + 1]
    local got = { loaded = load_and_run(folder, case) }
    got.plain = load_and_run(folder .. ".plain", case)
    local tokenizer = got.loaded.tokenizer
    if tokenizer then
      with_warnings(moe.hf.save, folder .. ".saved", model, { tokenizer = previous })
      local warnings, saved, problem = with_warnings(moe.hf.save, folder .. ".saved", model, { tokenizer = tokenizer })
      assert(saved, problem)
      got.save_warnings = warnings
      got.saved, previous = load_and_run(folder .. ".saved", case), tokenizer
      got.saved.tokenizer = nil
    end
    outcomes[number], got.loaded.tokenizer, got.plain.tokenizer = got, nil, nil
  end
  return outcomes
end

it("random tokenizers load, run and save as in transformers", function()
  local root = os.getenv("MOE_DIFFERENTIAL_KEEP") or support.scratch_folder(finally)
  python.run("tokenizer_cases.py", root, COUNT, SEED)
  local outcomes = run_cases(root, checkpoints.read_json(root .. "/cases.json"))
  python.run("tokenizer_peer.py", root)

  local counts, differences = {}, {}
  for number, got in ipairs(outcomes) do
    local function count(step, verdict, difference)
      counts[step] = counts[step] or { same = 0, refused = 0, warned = 0, invalid = 0 }
      if not verdict then return table.insert(differences, ("case %d, %s: %s"):format(number, step, difference)) end
      counts[step][verdict] = counts[step][verdict] + 1
    end
    local want = checkpoints.read_json(("%s/%d.json"):format(root, number))
    count("loading", compare(want.loaded, got.loaded))
    if want.plain then count("tokenizer.json alone", compare(want.plain, got.plain)) end
    if got.saved then
      count("saving", compare_saved(want, got))
      count("loading again", compare(want.saved, got.saved))
    end
  end
  for _, step in ipairs(check.sorted_keys(counts)) do
    local c = counts[step]
    print(
      ("%s: %d same, %d refused, %d warned of, %d invalid in Python"):format(
        step,
        c.same,
        c.refused,
        c.warned,
        c.invalid
      )
    )
  end
  assert(
    #differences == 0,
    ("with seed %d, %d differ:\n%s"):format(
      SEED,
      #differences,
      table.concat(differences, "\n", 1, math.min(#differences, 40))
    )
  )
  assert(counts.loading.same >= 0.6 * COUNT and counts.saving.same >= 0.5 * COUNT, "too few cases were compared")
end)
