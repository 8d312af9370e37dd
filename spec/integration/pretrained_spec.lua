-- Real models beside transformers and tokenizers. It downloads 3.3 GB and needs PyTorch, so it is not among the tests
-- of ./run spec. Python runs offline, and so finds only what our downloader has put in the cache.
local check = require "moe.util.check"
local checkpoints = require "spec.support.checkpoints"
local json = require "dkjson"
local lfs = require "lfs"
local moe = require "moe"
local sources = require "moe.hf.sources"
local python = require "spec.support.python"
local support = require "spec.support"

local quote = support.quote

local SMALL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
local PROMPT = "A mixture of experts sends each token to a few of its experts, so that"

local TUNE = [[
  folder=%s
  cat docs/routing.md docs/architecture.md docs/distributed.md >"$folder/text"
  ./run examples/train_lm.lua "$folder/text" --from %s --out "$folder/model" \
    --upcycle --experts 4 --layers 9 19 29 --train moe --steps 12 --batch-size 2 --lr 3e-4
]]

-- Runs the jobs in one Python, and returns their results.
local function ask_peer(folder, jobs)
  for i, job in ipairs(jobs) do
    job.out = ("%s/out.%d"):format(folder, i)
    if job.inputs then moe.safetensors.save(job.out .. ".in", job.inputs) end
    job.inputs = job.inputs and job.out .. ".in"
  end
  support.write_file(folder .. "/jobs.json", json.encode(jobs))
  python.run("transformers_peer.py", folder .. "/jobs.json")
  local results = {}
  for i, job in ipairs(jobs) do
    results[i] = job.model and moe.safetensors.load(job.out) or json.decode(support.read_file(job.out))
  end
  return results
end

local function same_logits(name, got, want)
  assert.same(want:shape(), got:shape())
  local difference, largest = (got - want):abs():max():item(), want:abs():max():item()
  print(("\n%s: logits of up to %.1f differ by at most %.1e"):format(name, largest, difference))
  assert(difference <= 2e-5 * largest, name)
end

-- Loading and saving give no warning, and the saved weights have the size of the hub's.
local function load_and_save(name, folder)
  local said, model = checkpoints.warnings(function()
    local loaded = moe.hf.load(name)
    moe.hf.save(folder .. "/again", loaded)
    return loaded
  end)
  assert.equal("", said)
  local source = sources.open("hf.load", name, { revision = "main" })
  assert.same(checkpoints.read_json(source:find("config.json")), checkpoints.read_json(folder .. "/again/config.json"))
  local before, after =
    lfs.attributes(source:find("model.safetensors")), lfs.attributes(folder .. "/again/model.safetensors")
  assert.near(before.size, after.size, 1e4)
  return model
end

-- Frees the model before Python loads its own.
local function run_decoder(name, folder, new_tokens)
  local model = load_and_save(name, folder)
  local ids = moe.tensor({ moe.hf.tokenizer(name):encode(PROMPT) }, { dtype = "int64" })
  local greedy = model:generate(ids, { max_new_tokens = new_tokens, do_sample = false })
  local job = { model = folder .. "/again", inputs = { input_ids = ids }, new_tokens = new_tokens }
  return job, moe.no_grad(model, ids), greedy
end

local function check_decoder(name, folder, ...)
  local job, logits, greedy = run_decoder(name, folder, 24)
  support.memory_at_rest()
  moe.empty_cache()
  local results = ask_peer(folder, { job, check.merge(job, { model = name }), ... })
  for i, title in ipairs { name .. ", saved again", name } do
    same_logits(title, logits, results[i].logits)
    support.equal(greedy, results[i].greedy)
  end
  return unpack(results, 3)
end

describe("as in transformers", function()
  it(
    "a dense model gives its logits and greedy tokens",
    function() check_decoder(SMALL, support.scratch_folder(finally)) end
  )

  it(
    "an MoE gives its logits and greedy tokens #large",
    function() check_decoder(GRANITE, support.scratch_folder(finally)) end
  )

  it("a ViT gives its pixels and logits", function()
    local name = "google/vit-base-patch16-224"
    local folder, image = support.scratch_folder(finally), "spec/fixtures/samples/large-progressive.jpg"
    local model, jobs = load_and_save(name, folder), {}
    local pixels = moe.cat { model:preprocess(image), moe.rand { 1, 3, 224, 224 } }
    for i, source in ipairs { name, folder .. "/again" } do
      jobs[i] = { model = source, inputs = { pixel_values = pixels }, image = image }
    end
    for _, want in ipairs(ask_peer(folder, jobs)) do
      same_logits(name, moe.no_grad(model, pixels), want.logits)
      support.close(pixels[1], want.preprocessed[1], 1e-5)
    end
    assert.equal("goldfish, Carassius auratus", model.id2label[1])
  end)

  it("an upcycled model learns, and gives the same logits once saved", function()
    local folder = support.scratch_folder(finally)
    local output, status = support.shell(TUNE:format(quote(folder), SMALL))
    assert(status == 0, output)
    local after, before = output:match("held%-out loss ([%d.]+), from ([%d.]+)")
    print(("\nupcycled: the held-out loss goes from %s to %s"):format(before, after))
    assert(tonumber(after) < tonumber(before), output)
    local saved = folder .. "/model"
    local words = check_decoder(saved, folder, { tokenizer = saved, through_transformers = true, texts = { PROMPT } })
    assert.same(words.ids[1], moe.hf.tokenizer(saved):encode(PROMPT))
  end)

  it("each family that is saved, as it is or upcycled, gives the same logits", function()
    local folder, jobs, logits = support.scratch_folder(finally), {}, {}
    for i, variant in ipairs(checkpoints.VARIANTS) do
      local model, inputs, saved = checkpoints.variant(variant), checkpoints.inputs(variant.case), folder .. "/" .. i
      moe.hf.save(saved, model, { max_shard_size = i % 2 == 0 and 8000 or nil, tokenizer = moe.hf.byte_tokenizer() })
      jobs[i], logits[i] = { model = saved, inputs = inputs }, moe.no_grad(model, select(2, next(inputs)))
    end
    table.insert(jobs, { tokenizer = folder .. "/1", through_transformers = true, texts = { "é 1\n" } })
    local results = ask_peer(folder, jobs)
    assert.same({ 195, 169, 32, 49, 10 }, table.remove(results).ids[1])
    for i, result in ipairs(results) do
      support.close(logits[i], result.logits, 1e-4)
    end
  end)
end)

-- The recorded texts, this project's prose and code, and random mixtures of the recorded texts' characters.
local function sample_texts()
  local texts, characters = {}, {}
  for i, case in ipairs(json.decode(support.read_file("spec/fixtures/tokenizers/gpt2/cases.json"))) do
    texts[i] = case.text
    for character in case.text:gmatch(".[\128-\191]*") do
      characters[#characters + 1] = character
    end
  end
  for _, path in ipairs { "docs/routing.md", "runtime/include/moe/kernels.h", "lua/moe/util/check.lua", ".ci/run" } do
    texts[#texts + 1] = support.read_file(path)
  end
  for _, row in ipairs(moe.randint(#characters, { 500, 12 }, { seed = 1 }):totable()) do
    for i, first in ipairs(row) do
      row[i] = table.concat(characters, "", first + 1, math.min(#characters, first + 1 + first % 5))
    end
    texts[#texts + 1] = table.concat(row)
  end
  texts[#texts + 1] = "<|im_start|>user\nHi<|im_end|>\n<|endoftext|> <|start_of_role|>"
    .. (" "):rep(5000)
    .. ("ab"):rep(5000)
  return texts
end

it("tokenizers give the ids and the text of transformers, and of the tokenizers package for a lone file", function()
  local folder, texts, names, tokenizers, jobs = support.scratch_folder(finally), sample_texts(), {}, {}, {}
  local warn = spy.on(require "moe.util.check", "warn")
  local function add(name, through_transformers)
    local tokenizer = moe.hf.tokenizer(name)
    local source = through_transformers and name or tokenizer.files["tokenizer.json"]
    names[#names + 1], tokenizers[#tokenizers + 1] = name, tokenizer
    jobs[#jobs + 1] = { tokenizer = source, through_transformers = through_transformers, texts = texts }
    return tokenizer
  end
  for _, name in ipairs { SMALL, "openai-community/gpt2", GRANITE } do
    support.write_file(folder .. "/tokenizer.json", add(name, true).files["tokenizer.json"])
    add(folder)
  end
  for style in support.shell("ls spec/fixtures/tokenizers"):gmatch("%S+") do
    add("spec/fixtures/tokenizers/" .. style)
  end
  warn:revert()
  assert.spy(warn).was_not_called()
  for i, want in ipairs(ask_peer(folder, jobs)) do
    for j, text in ipairs(texts) do
      assert.same(want.ids[j], tokenizers[i]:encode(text), ("%s on %q"):format(names[i], text:sub(1, 200)))
      assert.equal(want.texts[j], tokenizers[i]:decode(want.ids[j]), names[i])
    end
  end
end)
