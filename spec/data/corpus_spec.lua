-- Reading token shards and Megatron's files, and batches of them.
local corpora = require "spec.support.corpora"
local lfs = require "lfs"
local moe = require "moe"
local permuted = require "moe.data.corpus.permutation"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local Corpus, CorpusLoader = moe.data.Corpus, moe.data.CorpusLoader
local raises, read_file, write_file = support.raises, support.read_file, support.write_file

local function of_lines(path, count, letter, tokenizer)
  local options = { document = "line", shard_tokens = 100, tokenizer = tokenizer }
  return corpora.prepare(path, corpora.lines(count, letter), options)
end

local function edit(path, change) write_file(path, (change(read_file(path)))) end

local function with_byte(at, byte)
  return function(bytes) return bytes:sub(1, at - 1) .. string.char(byte) .. bytes:sub(at + 1) end
end

local function rows_of(loader, batches)
  local rows = {}
  for i = 1, batches do
    rows[i] = loader:next()
  end
  return moe.cat(rows):totable()
end

describe("a corpus", function()
  it("is read across its shards, and split", function()
    local corpus = of_lines(support.scratch_folder(finally) .. "/a", 50, "a")
    assert.equal(corpora.lines(50, "a"), table.concat(corpora.texts(corpus), "\n") .. "\n")
    local rest, held_out = corpus:split(0.5, 120)
    assert.same({ corpus.num_tokens - 120, 120, 50 }, { rest.num_tokens, held_out.num_tokens, corpus.num_documents })
    support.equal(held_out:read(2, 119), (corpus:read(rest.num_tokens + 2, 119)))
    raises("has 120 tokens, and so no token 121", held_out.read, held_out, 2, 120)
  end)

  it("is refused by name if a shard is cut, lost, swapped or damaged", function()
    local folder = support.scratch_folder(finally)
    local corpus = of_lines(folder .. "/a", 50, "a")
    local shard = corpus.path .. "/shard-00002.safetensors"
    local whole = read_file(shard)
    write_file(shard, whole:sub(1, -2))
    raises(shard .. " is cut short", Corpus, corpus.path)
    write_file(shard, whole)
    corpus:verify()
    write_file(shard, whole:sub(1, 600))
    raises(shard .. " has been cut or replaced", corpus.read, corpus, 150, 10)
    os.remove(shard)
    raises(shard .. ": No such file", Corpus, corpus.path)
    write_file(shard, read_file(of_lines(folder .. "/b", 50, "A").path .. "/shard-00002.safetensors"))
    raises(shard .. " is not the shard that corpus.json lists", corpus.read, Corpus(corpus.path), 150, 10)
    write_file(shard, with_byte(513, 1)(whole))
    raises(shard .. " is damaged: it does not match its checksum", corpus.verify, Corpus(corpus.path))
    edit(corpus.path .. "/corpus.json", function(text) return text:gsub('"version": 1', '"version": 2') end)
    raises("corpus.json has version 2 of its format", Corpus, corpus.path)
    raises(folder .. " is neither a folder with a corpus.json", Corpus, folder)
  end)

  it("is refused by name with another tokenizer, or with a shard of one", function()
    local folder, gpt2 = support.scratch_folder(finally), corpora.tokenizer("gpt2")
    local ours, theirs = of_lines(folder .. "/a", 50, "a"), of_lines(folder .. "/b", 50, "a", gpt2)
    raises(ours.path .. " was made with another tokenizer", Corpus, ours.path, { tokenizer = gpt2 })
    raises("b.out was made with another tokenizer than", CorpusLoader, { ours, theirs }, { batch_size = 1, length = 1 })
    local definition = corpora.tokenizer().files["tokenizer.json"]
    write_file(folder .. "/tokenizer.json", (definition:gsub('"add_prefix_space": false', '"add_prefix_space": true')))
    raises("was made with another tokenizer", Corpus, ours.path, { tokenizer = moe.hf.tokenizer(folder) })
    write_file(ours.path .. "/shard-00001.safetensors", read_file(theirs.path .. "/shard-00001.safetensors"))
    raises("a.out/shard-00001.safetensors was made with another tokenizer", function() Corpus(ours.path):read(1, 1) end)
  end)

  it("knows its tokenizer again after that has been saved under another class", function()
    local folder = support.scratch_folder(finally)
    write_file(folder .. "/tokenizer.json", read_file("spec/fixtures/tokenizers/gpt2/tokenizer.json"))
    write_file(folder .. "/tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')
    local tokenizer = moe.hf.tokenizer(folder)
    local corpus = of_lines(folder .. "/a", 5, "a", tokenizer)
    local sizes = { vocab_size = 8, hidden_size = 4, intermediate_size = 4, num_hidden_layers = 1 }
    sizes.model_type, sizes.num_attention_heads = "mistral", 1
    moe.hf.save(folder .. "/model", moe.models.Decoder(sizes), { tokenizer = tokenizer })
    for _, saved in ipairs { folder .. "/model", corpus.tokenizer_folder } do
      assert.equal(corpus.checksum, Corpus(corpus.path, { tokenizer = moe.hf.tokenizer(saved) }).checksum)
    end
  end)
end)

describe("Megatron's files", function()
  it("are read by either name or their prefix", function()
    for _, suffix in ipairs { "", ".bin", ".idx" } do
      local sentences = Corpus("spec/fixtures/megatron/sentences" .. suffix)
      assert.same({ { 1, 2, 3, 4, 60000 }, { 5 }, { 6, 7, 8 } }, corpora.documents(sentences))
    end
    assert.same({ { 1, 100000 }, { 2, 3, 4 } }, corpora.documents(Corpus("spec/fixtures/megatron/items")))
  end)

  it("are refused by name if cut, damaged, or made with a larger tokenizer", function()
    local prefix = support.scratch_folder(finally) .. "/sentences"
    local function read_all(options) Corpus(prefix, options):verify() end
    local function restore() support.shell(("cp spec/fixtures/megatron/sentences.* %s"):format(prefix:match(".*/"))) end
    for _, case in ipairs {
      { ".bin", " is cut short", function(bytes) return bytes:sub(1, -3) end },
      { ".bin", " is not that of its index", function(bytes) return bytes .. "\0\0" end },
      { ".idx", " is cut short", function(bytes) return bytes:sub(1, -2) end },
      { ".idx", " is multimodal", function(bytes) return bytes .. ("\0"):rep(5) end },
      { ".idx", " is no index of Megatron's", with_byte(1, 0) },
      { ".idx", " has version 2", with_byte(10, 2) },
      { ".idx", ": the type with the code 7 is no integer type", with_byte(18, 7) },
      { ".idx", " is damaged at the start of document", with_byte(34 + 4 * 5 + 8 * 2 + 1, 11) },
    } do
      restore()
      edit(prefix .. case[1], case[3])
      raises(prefix .. case[1] .. case[2], read_all)
    end
    restore()
    local cause = ".bin is damaged or was made with another tokenizer: token 5 is 60000"
    raises(prefix .. cause, read_all, { tokenizer = corpora.tokenizer() })
  end)
end)

describe("a shuffled order", function()
  it("is a permutation for any count, and an even one", function()
    for _, count in ipairs { 1, 2, 3, 16, 17, 1000 } do
      local items = {}
      for position = 1, count do
        items[position] = permuted(position - 1, count, { 1 })
      end
      table.sort(items)
      assert.same(moe.arange(count):totable(), items)
    end
    local pairs_seen, squares = {}, 0
    for seed = 1, 4000 do
      local pair = 5 * permuted(0, 5, { seed }) + permuted(1, 5, { seed })
      pairs_seen[pair] = (pairs_seen[pair] or 0) + 1
    end
    for _, count in pairs(pairs_seen) do
      squares = squares + (count - 200) ^ 2 / 200
    end
    assert.is_true(squares < 44, squares) -- Chi-squared with 19 degrees of freedom, at one in a thousand.
    assert.is_true(permuted(0, 2 ^ 40, { 1 }) > 2 ^ 32)
  end)
end)

describe("CorpusLoader", function()
  support.on_each_device(it)("packs documents that see nothing of each other", function(device)
    local path = support.scratch_folder(finally) .. "/a"
    local corpus = corpora.prepare(path, "abc\nd\nefghi\n", { document = "line" })
    local ids, labels, documents = CorpusLoader(corpus, { batch_size = 2, length = 4, shuffle = false }):next()
    assert.matches(device, ids.device, 1, true)
    assert.same({ { 97, 98, 99, 100 }, { 101, 102, 103, 104 } }, ids:totable())
    assert.same({ { 98, 99, -100, -100 }, { 102, 103, 104, 105 } }, labels:totable())
    assert.same({ { 1, 1, 1, 2 }, { 1, 1, 1, 1 } }, documents:totable())
    local sizes = { vocab_size = 128, hidden_size = 8, intermediate_size = 8, num_hidden_layers = 1 }
    sizes.model_type, sizes.num_attention_heads = "llama", 1
    local model = moe.models.Decoder(sizes)
    support.close(model(ids, { document_ids = documents })[1][4], model(moe.tensor { { 100 } }:long())[1][1])
  end)

  it("serves each row once in an epoch, in an order of the seed and the epoch", function()
    local corpus = of_lines(support.scratch_folder(finally) .. "/a", 50, "a")
    local count = math.floor((corpus.num_tokens - 1) / 16)
    local function epochs(options)
      options.batch_size, options.length = count, 16
      local loader = CorpusLoader(corpus, options)
      return rows_of(loader, 1), rows_of(loader, 1), loader
    end
    local function sorted(rows)
      local texts = {}
      for i, row in ipairs(rows) do
        texts[i] = string.char(unpack(row))
      end
      table.sort(texts)
      return texts
    end
    local in_order, first, second, loader = epochs { shuffle = false }, epochs { seed = 1 }
    assert.same(corpus:read(1, 16 * count):view(count, 16):totable(), in_order)
    assert.same({ sorted(in_order), sorted(in_order) }, { sorted(first), sorted(second) })
    assert.same({ { 2 }, 32 * count }, { loader.epochs_done, loader.tokens_done })
    for _, other in ipairs { in_order, second, (epochs { seed = 2 }) } do
      assert.not_same(first, other)
    end
  end)

  it("mixes by weight, and resumes at the same token with another batch size or other weights", function()
    local folder = support.scratch_folder(finally)
    local sources = { of_lines(folder .. "/a", 20, "a"), of_lines(folder .. "/b", 60, "A") }
    local function new(batch_size, weights, seed)
      return CorpusLoader(sources, { batch_size = batch_size, length = 4, weights = weights, seed = seed })
    end
    local function from_first(rows) return moe.tensor(rows):select(2, 1):ge(97):sum():item() end
    assert.near(25, from_first(rows_of(new(100), 1)), 1)
    assert.equal(0, from_first(rows_of(new(100, { 0, 1 }), 1)))
    local loader = new(3, { 7, 3 }, 5)
    assert.equal(21, from_first(rows_of(loader, 10)))
    moe.save(folder .. "/checkpoint", { loader = loader })
    local resumed, reweighted = new(5, { 7, 3 }, 6), new(10, { 1, 1 })
    moe.load(folder .. "/checkpoint", { loader = resumed })
    assert.same(rows_of(loader, 20), rows_of(resumed, 12))
    moe.load(folder .. "/checkpoint", { loader = reweighted })
    assert.equal(5, from_first(rows_of(reweighted, 1)))
    assert.equal(160, reweighted.tokens_done)

    local function load_into(list, length)
      moe.load(folder .. "/checkpoint", { loader = CorpusLoader(list, { batch_size = 1, length = length }) })
    end
    raises("b.out holds other tokens than corpus 1 of the state", load_into, { sources[2], sources[1] }, 4)
    raises("a.out holds other tokens", load_into, { sources[1]:split(0.1), sources[2] }, 4)
    raises("the state is for length = 4, but this has 5", load_into, sources, 5)
    raises("the state is for 2 corpora, but this has 1", load_into, sources[1], 4)
    raises("there are 1 weights for 2 corpora", new, 1, { 1 })
    raises("the sum of the weights must be a number above 0", new, 1, { 0, 0 })
    raises({ "a.out has 14", "a row of length 150" }, load_into, sources, 150)
  end)

  local on_ranks = lfs.attributes("BUNDLE") and pending or it -- A bundle has no MPI.
  on_ranks("gives one rank's batches on 1 to 4, each going on from the checkpoint of another count", function()
    local folder = support.scratch_folder(finally)
    write_file(folder .. "/text", corpora.lines(60, "a"))
    for turn, count in ipairs { 3, 1, 4, 2 } do
      ranks.pass(count, "corpus", ("%s %d"):format(folder, turn))
    end
  end)
end)

describe("token shards of version 1", function()
  it("still open, and their checkpoint still resumes at the same rows", function()
    local sample = "spec/formats/corpus/1"
    local corpus = Corpus(sample .. "/shards", { tokenizer = corpora.tokenizer() })
    corpus:verify()
    assert.equal(corpora.lines(12, "a"), table.concat(corpora.texts(corpus), "\n") .. "\n")
    local loader = CorpusLoader(corpus, { batch_size = 40, length = 4 })
    local next_ids = moe.load(sample .. "/checkpoint", { loader = loader }, { random = false }).next_ids
    support.equal(loader:next(), next_ids)
    assert.equal("b376e04ee053a148828b19ff", corpora.tokenizer("llama2"):_fingerprint())
  end)
end)

describe("train_lm.lua", function()
  local function train(arguments, ...)
    local command = "MOE_DEVICE=cpu luajit examples/train_lm.lua %s --batch-size 2 --length 8 --experts 2"
    return support.shell(command:format(arguments:format(...)))
  end

  it("mixes shards with Megatron's files, and gives its speed", function()
    local folder = support.scratch_folder(finally)
    local corpus, pack = of_lines(folder .. "/a", 50, "a"), require("moe.formats.little_endian").pack
    write_file(folder .. "/b.bin", ("text "):rep(8))
    local header = "MMIDIDX\0\0" .. pack(1, 8) .. "\1" .. pack(1, 8) .. pack(2, 8)
    write_file(folder .. "/b.idx", header .. pack(40, 4) .. pack(0, 8) .. pack(0, 8) .. pack(1, 8))
    assert.matches("b.bin does not name its tokenizer", (train("%s/b.bin --out %s/out", folder, folder)))
    local output, status =
      train("%s %s/b.bin --weights 1 3 --top-k 1 --steps 2 --out %s/out", corpus.path, folder, folder)
    assert.equal(0, status, output)
    local tokens, teraflops = output:match("\n(%d+) tokens/s and (%S+) TFLOP/s, without")
    -- Each of 4 layers has attention, a gate, 1 expert of 2, and 2 norms. Then come the last norm and the head.
    local weights = 4 * (3 * 128 * 128 + 2 * 128 + 3 * 128 * 128 + 2 * 128) + 128 + 256 * 128
    assert.near(1, teraflops * 1e12 / tokens / (6 * weights + 6 * 4 * 8 * 128), 0.01 + 1 / tokens)
  end)

  it("saves every so many steps, and goes on from there to the same model", function()
    local folder = support.scratch_folder(finally)
    local corpus, path = of_lines(folder .. "/a", 50, "a"), folder .. "/out/model.safetensors"
    local output, status = train("%s --steps 3 --save-every 2 --out %s/out", corpus.path, folder)
    assert.equal(0, status, output)
    local unbroken = moe.safetensors.load(path)
    os.remove(path)
    assert.matches("held out\nstep 2: held%-out", (train("%s --resume --out %s/out", corpus.path, folder)))
    local resumed = moe.safetensors.load(path)
    for name, weight in pairs(unbroken) do
      assert.is_true(weight:equal(resumed[name]), name)
    end
  end)

  it("goes on from a checkpoint of a run that held its text in memory", function()
    local folder = support.scratch_folder(finally)
    write_file(folder .. "/text", ("one two three\n"):rep(20))
    local sizes = { model_type = "mixtral", vocab_size = 256, hidden_size = 128, intermediate_size = 128 }
    sizes.num_hidden_layers, sizes.num_attention_heads, sizes.num_key_value_heads = 4, 4, 2
    sizes.num_experts, sizes.num_experts_per_tok = 2, 2
    local model = support.on("cpu", moe.models.Decoder, sizes)
    local loader = moe.data.Loader({ moe.zeros { 31 } }, { batch_size = 2 })
    moe.save(folder .. "/checkpoint", { model = model, optimizer = moe.optim.AdamW(model), loader = loader, step = 1 })
    local output, status = train("%s/text --out %s --resume --steps 2", folder, folder)
    assert.equal(0, status, output)
    assert.matches("248 tokens to learn from.*step 1: held%-out.*step 2: held%-out", output)
  end)
end)
